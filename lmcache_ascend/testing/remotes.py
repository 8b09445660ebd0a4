"""Real remote stores for tests, on loopback: Valkey or Redis, an S3 server, and Mooncake."""

import contextlib
import fcntl
import http.client
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import pytest

from lmcache_ascend.testing.mooncake import MasterView, search_paths
from lmcache_ascend.testing.process import LoggedProcess
from lmcache_ascend.testing.store import wait_until

HOST = "127.0.0.1"
SECRET = "not-a-real-secret"
S3_DOMAIN = "s3.localhost"

_OWN_NETWORK = "TEST_HAS_OWN_NETWORK"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_KEYLESS_COMMANDS = ("auth", "hello", "info", "ping", "select")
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


def unshare(*namespaces: str) -> list[str]:
    """Put before a command, runs it in new namespaces. Skips or fails as `find_program` does."""
    command = [find_program("unshare"), "--map-root-user", *namespaces]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        skip_outside_ci("this user cannot make namespaces")
    return command


def passes_in_own_network(request: pytest.FixtureRequest) -> bool:
    """Runs the test again in a network of its own, for a server that listens everywhere.

    The test returns if this is true. It is false in that second run, where loopback is then up.
    """
    if os.environ.get(_OWN_NETWORK):
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return False
    command = [*unshare("--net"), sys.executable, "-m", "pytest", "-q", request.node.nodeid]
    env = {**os.environ, _OWN_NETWORK: "1"}
    run = subprocess.run(command, cwd=request.config.rootpath, env=env, stdout=subprocess.PIPE)
    report = run.stdout.decode(errors="replace")
    assert run.returncode == 0, report
    if "1 passed" not in report:
        pytest.skip(report)
    return True


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class RemoteServer:
    """Has its `url` from the first, and listens between each `start` and `kill`."""

    url: str
    port: int
    host = HOST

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

    def _make_certificate(self, names: str) -> None:
        request = [find_program("openssl"), "req", "-x509", "-nodes", "-newkey", "ec"]
        request += ["-pkeyopt", "ec_paramgen_curve:prime256v1", "-subj", f"/CN={HOST}"]
        request += ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"]
        request += ["-keyout", "key.pem", "-out", "cert.pem"]
        subprocess.run(request, cwd=self.folder, check=True, capture_output=True)
        self.env["SSL_CERT_FILE"] = str(self.folder / "cert.pem")

    def _signal(self, number: int) -> None:
        assert self._process, "the server has not been started"
        os.kill(self._process.pid, number)

    def _is_listening(self) -> bool:
        assert self._process
        if not self._process.is_running():
            raise self._process.error("the server ended")
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0


class Valkey(RemoteServer):
    """With a password, and on request with TLS under a certificate made for it."""

    def __init__(self, folder: Path, tls: bool = False, config: Sequence[str] = ()) -> None:
        """`config` is more lines for the server's file."""
        super().__init__(folder)
        (self.port,) = free_ports(1)
        self.url = f"{'valkeys' if tls else 'valkey'}://:{SECRET}@{HOST}:{self.port}"
        lines = [f"bind {HOST}", 'save ""', f"requirepass {SECRET}", *config]
        lines += self._tls_lines() if tls else [f"port {self.port}"]
        (folder / "server.conf").write_text("\n".join(lines))
        self._command = [find_program("valkey-server", "redis-server"), "server.conf"]

    def run(self, *command: object) -> str:
        """The server's reply to a command, as its own command line prints it. Not over TLS."""
        program = [find_program("valkey-cli", "redis-cli"), "-h", HOST, "-p", str(self.port)]
        env = {**os.environ, "REDISCLI_AUTH": SECRET}
        return subprocess.check_output([*program, *map(str, command)], env=env, text=True).strip()

    def take_command_counts(self) -> dict[str, int]:
        """The commands on keys that the server has run since the last call, by name."""
        counts = re.findall(r"cmdstat_(\w+):calls=(\d+)", self.run("INFO", "commandstats"))
        self.run("CONFIG", "RESETSTAT")
        return {name: int(calls) for name, calls in counts if name not in _KEYLESS_COMMANDS}

    def _tls_lines(self) -> list[str]:
        self._make_certificate(f"IP:{HOST}")
        files = ["tls-cert-file cert.pem", "tls-key-file key.pem", "tls-auth-clients no"]
        return ["port 0", f"tls-port {self.port}", *files]


class ValkeyCluster:
    """Three primaries. `url` lists two of them, and lacks the option `valkey_mode`."""

    def __init__(self, folder: Path) -> None:
        self.nodes: list[Valkey] = []
        self._folder = folder

    @property
    def url(self) -> str:
        return f"{self.nodes[0].url}, {HOST}:{self.nodes[1].port}"

    def start(self) -> None:
        for first, last in (0, 5460), (5461, 10922), (10923, 16383):
            (bus_port,) = free_ports(1)
            config = ["cluster-enabled yes", f"cluster-port {bus_port}"]
            self.nodes.append(node := Valkey(self._folder / str(first), config=config))
            node.start()
            node.run("CLUSTER", "ADDSLOTSRANGE", first, last)
            self.nodes[0].run("CLUSTER", "MEET", HOST, node.port, bus_port)
        wait_until(self._is_formed, "the cluster to form")

    def close(self) -> None:
        for node in self.nodes:
            node.close()

    def _is_formed(self) -> bool:
        return all("cluster_state:ok" in node.run("CLUSTER", "INFO") for node in self.nodes)


class S3(RemoteServer):
    """SeaweedFS, with fixed keys. It makes the bucket at the first write of the key `test`.

    The key `reader` can only read. The bucket is also the virtual host `cache.S3_DOMAIN`, which
    the caller must make resolve. With `tls`, it serves that too, on `tls_port`.
    """

    def __init__(self, folder: Path, tls: bool = False) -> None:
        super().__init__(folder)
        parts = ("s3", "master", "volume", "filer")
        names = [f"{part}.port{suffix}" for part in parts for suffix in ("", ".grpc")]
        names += ["s3.port.https"] if tls else []
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port, self._ports = ports["s3.port"], ports
        self.url = f"s3://test:{SECRET}@{HOST}:{self.port}/cache?disable_tls=true"
        self.env["AWS_EC2_METADATA_DISABLED"] = "true"
        self.tls_port, self.filer_port = ports.get("s3.port.https"), ports["filer.port"]
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": can}
            for key, can in (("test", ["Admin"]), ("reader", ["Read", "List"]))
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self._command = [
            *(find_program("weed"), "server", "-s3", "-dir=.", "-s3.config=s3.json"),
            *(f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-s3.port.iceberg=0"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
            *(f"-{name}={port}" for name, port in ports.items()),
            f"-s3.domainName={S3_DOMAIN}",
        ]
        if tls:
            self._make_certificate(f"IP:{HOST},DNS:cache.{S3_DOMAIN}")
            files = f"-s3.cert.file={folder / 'cert.pem'}", f"-s3.key.file={folder / 'key.pem'}"
            self._command = [*self._command, *files]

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

    def __init__(self, folder: Path, host: str = HOST) -> None:
        super().__init__(folder)
        self.host, (self.port, metrics_port) = host, free_ports(2)
        self.address, self.view = f"{host}:{self.port}", MasterView(host, metrics_port)
        sizes = f"global_segment_size={64 << 20}&local_buffer_size={32 << 20}"
        self.url = f"mooncakestore://{self.address}?{sizes}"
        self.env |= search_paths()
        if host == HOST:  # for clients that are not a store's, and to keep them on loopback
            self.url += f"&local_hostname={HOST}"
            self.env |= {"MC_TCP_BIND_ADDRESS": HOST, "MC_FORCE_TCP": "1"}
        self._command = [
            *(find_program("mooncake_master"), f"-rpc_address={host}", f"-rpc_port={self.port}"),
            *(f"-metrics_host={host}", f"-metrics_port={metrics_port}"),
        ]


@pytest.fixture
def valkey(tmp_path: Path) -> Iterator[Valkey]:
    """A running server. Give its `url` to engines as LMCACHE_REMOTE_URL."""
    with contextlib.closing(Valkey(tmp_path / "valkey")) as server:
        server.start()
        yield server
