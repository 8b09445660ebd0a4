"""Real remote stores for tests, on loopback: Valkey or Redis, an S3 server, and Mooncake."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import pytest

from lmcache_ascend.testing.process import LoggedProcess
from lmcache_ascend.testing.store import wait_until

HOST = "127.0.0.1"
SECRET = "not-a-real-secret"

_INSTALLED = Path(sys.prefix, "servers")  # by scripts/install-test-servers.sh


def skip_outside_ci(reason: str) -> NoReturn:
    """Skips the test. In CI the test fails instead, because nobody would notice a skip there."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def find_program(*names: str) -> str:
    """Skips the test if there is none, except in CI, where it fails."""
    folders = [_INSTALLED / "bin", _INSTALLED / "python/mooncake", os.environ.get("PATH", "")]
    for name in names:
        if program := shutil.which(name, path=os.pathsep.join(map(str, folders))):
            return program
    skip_outside_ci(f"{names[0]} is not installed: run scripts/install-test-servers.sh")


def find_conda_python() -> str:
    """conda-forge's build of this Python's minor version. Skips or fails as `find_program` does."""
    program = _INSTALLED / "conda-python/bin/python"
    if not program.exists():
        skip_outside_ci("conda's Python is not installed: run scripts/install-test-servers.sh")
    return str(program)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class RemoteServer:
    """Has its `url` from the first, and listens between each `start` and `kill`."""

    url: str
    port: int

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.env: dict[str, str] = {}  # what a store needs besides the URL
        self._command: Sequence[str] = ()
        self._process: LoggedProcess | None = None

    def start(self) -> None:
        log = self.folder / "server.log"
        self._process = LoggedProcess(self._command, log, {**os.environ, **self.env})
        wait_until(self._is_listening, "the server to listen")

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def kill(self) -> None:
        if self._process:
            self._process.end(grace_s=0)

    def close(self) -> None:
        self.kill()

    def _signal(self, number: int) -> None:
        assert self._process, "the server has not been started"
        os.kill(self._process.pid, number)

    def _is_listening(self) -> bool:
        assert self._process
        if not self._process.is_running():
            raise self._process.error("the server ended")
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


class Valkey(RemoteServer):
    """With a password, and on request with TLS under a certificate made for it."""

    def __init__(self, folder: Path, tls: bool = False) -> None:
        super().__init__(folder)
        (self.port,) = free_ports(1)
        self.url = f"{'valkeys' if tls else 'valkey'}://:{SECRET}@{HOST}:{self.port}"
        lines = [f"bind {HOST}", 'save ""', f"requirepass {SECRET}"]
        lines += self._tls_lines() if tls else [f"port {self.port}"]
        (folder / "server.conf").write_text("\n".join(lines))
        self._command = [find_program("valkey-server", "redis-server"), "server.conf"]

    def _tls_lines(self) -> list[str]:
        request = [find_program("openssl"), "req", "-x509", "-nodes", "-newkey", "ec"]
        request += ["-pkeyopt", "ec_paramgen_curve:prime256v1", "-subj", f"/CN={HOST}"]
        request += ["-addext", f"subjectAltName=IP:{HOST}", "-addext", "basicConstraints=CA:FALSE"]
        request += ["-keyout", "key.pem", "-out", "cert.pem"]
        subprocess.run(request, cwd=self.folder, check=True, capture_output=True)
        self.env["SSL_CERT_FILE"] = str(self.folder / "cert.pem")
        files = ["tls-cert-file cert.pem", "tls-key-file key.pem", "tls-auth-clients no"]
        return ["port 0", f"tls-port {self.port}", *files]


class S3(RemoteServer):
    """SeaweedFS, with fixed keys. It makes the bucket at the first write."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        parts = ("s3", "master", "volume", "filer")
        names = [f"{part}.port{suffix}" for part in parts for suffix in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port, self._ports = ports["s3.port"], ports
        self.url = f"s3://test:{SECRET}@{HOST}:{self.port}/cache?disable_tls=true"
        self.env["AWS_EC2_METADATA_DISABLED"] = "true"
        credentials = [{"accessKey": "test", "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._command = [
            *(find_program("weed"), "server", "-s3", "-dir=.", "-s3.config=s3.json"),
            *(f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-s3.port.iceberg=0"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]

    def start(self) -> None:
        super().start()
        wait_until(self._has_volume, "the server to make a volume")

    def close(self) -> None:
        super().close()
        for port in self._ports.values():  # no option moves these
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()

    def _has_volume(self) -> bool:
        master = http.client.HTTPConnection(HOST, self._ports["master.port"], timeout=60)
        with contextlib.closing(master):
            master.request("GET", "/dir/assign?collection=cache")
            return b'"fid"' in master.getresponse().read()


class Mooncake(RemoteServer):
    """A master alone. Each store that uses `url` lends it 64 MiB."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.port, metrics_port = free_ports(2)
        sizes = f"global_segment_size={64 << 20}&local_buffer_size={32 << 20}"
        self.url = f"mooncakestore://{HOST}:{self.port}?local_hostname={HOST}&{sizes}"
        self.env["MC_TCP_BIND_ADDRESS"] = HOST
        self.env["MC_FORCE_TCP"] = "1"
        for variable, name in ("PYTHONPATH", "python"), ("LD_LIBRARY_PATH", "rdma"):
            entries = (os.environ.get(variable), str(_INSTALLED / name))
            self.env[variable] = os.pathsep.join(filter(None, entries))
        self._command = [
            *(find_program("mooncake_master"), f"-rpc_address={HOST}", f"-rpc_port={self.port}"),
            *(f"-metrics_host={HOST}", f"-metrics_port={metrics_port}"),
        ]


@pytest.fixture
def valkey(tmp_path: Path) -> Iterator[Valkey]:
    """A running server. Give its `url` to engines as LMCACHE_REMOTE_URL."""
    with contextlib.closing(Valkey(tmp_path / "valkey")) as server:
        server.start()
        yield server
