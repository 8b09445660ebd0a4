"""`vllm serve` on a loopback port, driven from a test."""

import json
import os
import socket
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from lmcache_ascend.testing.engine import SHUTDOWN_GRACE_S, default_arguments
from lmcache_ascend.testing.process import LoggedProcess
from lmcache_ascend.testing.simulation import NO_USAGE_REPORTS

HOST = "127.0.0.1"

_Self = TypeVar("_Self", bound="HttpProcess")


class HttpProcess:
    """Runs a command that serves HTTP on a loopback port, and waits until it is healthy."""

    NAME: str
    HEALTH_PATH: str

    def __init__(
        self, command: Sequence[str], port: int, log: Path, env: Mapping[str, str], timeout_s: float
    ) -> None:
        self._timeout_s = timeout_s
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.url = f"http://{HOST}:{port}"
        self.process = LoggedProcess(command, log, os.environ | NO_USAGE_REPORTS | dict(env))
        try:
            self._wait_until_healthy()
        except BaseException:
            self.process.end(0)
            raise

    def get(self, path: str) -> str:
        return self._open(urllib.request.Request(self.url + path))

    def post(self, path: str, body: Mapping[str, Any] | None = None, **headers: str) -> Any:
        """Returns the reply's JSON, or None for an empty reply."""
        data, headers = (
            json.dumps(body or {}).encode(),
            {"Content-Type": "application/json", **headers},
        )
        reply = self._open(urllib.request.Request(self.url + path, data, headers))
        return json.loads(reply) if reply else None

    def read_log(self) -> str:
        return self.process.read_log()

    def close(self) -> None:
        self.process.terminate()
        self.process.end(SHUTDOWN_GRACE_S)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, request: urllib.request.Request) -> str:
        try:
            with self._opener.open(request, timeout=self._timeout_s) as response:
                return str(response.read().decode())
        except urllib.error.HTTPError as error:
            reason = error.read().decode(errors="replace")
            raise self.process.error(f"{request.full_url} gave {error.code}: {reason}") from None

    def _wait_until_healthy(self) -> None:
        deadline = time.monotonic() + self._timeout_s
        while self.process.is_running() and time.monotonic() < deadline:
            try:
                self._opener.open(self.url + self.HEALTH_PATH, timeout=5).close()
            except OSError:
                time.sleep(0.25)
            else:
                return
        raise self.process.error(f"{self.NAME} did not become healthy")


class Server(HttpProcess):
    """Starts `vllm serve model` and waits until it is healthy.

    Each of `arguments` becomes a flag: `max_num_seqs=4`, `enable_prefix_caching=False`, or a
    dictionary for one that takes JSON. `env` is added to this process's environment.
    """

    NAME, HEALTH_PATH = "vllm serve", "/health"

    def __init__(
        self,
        model: str | Path,
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        timeout_s: float = 600,
        **arguments: Any,
    ) -> None:
        (port,) = free_ports(1)
        model = str(Path(model).resolve() if Path(model).exists() else model)
        flags = as_flags(default_arguments() | arguments | {"host": HOST, "port": port})
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
        # The development mode adds /reset_prefix_cache, /sleep and /wake_up.
        super().__init__(
            command, port, log, {"VLLM_SERVER_DEV_MODE": "1", **(env or {})}, timeout_s
        )


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def as_flags(arguments: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            flags += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags
