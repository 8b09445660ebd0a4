"""A host store of a test's own, and the check that the test leaves nothing behind in it."""

import contextlib
import dataclasses
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pytest

from lmcache_ascend.client import admin
from lmcache_ascend.client.address import Address
from lmcache_ascend.config import Settings
from lmcache_ascend.protocol.messages import AskStatus, Status, StepDown

T = TypeVar("T")

PATIENCE_SECONDS = 120.0


def wait_until(
    condition: Callable[[], T | None], what: str, seconds: float = PATIENCE_SECONDS
) -> T:
    """Polls the condition and returns its first true value. Fails the test after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds:g} s in vain for {what}"
        time.sleep(0.02)
    return value


def is_running(pid: int) -> bool:
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state not in "ZX"


class PrivateStore:
    """An address that nobody else uses. The first client to come starts the store there."""

    def __init__(self, pool_gib: float = 0.125) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="store-"))
        self._pool_gib = pool_gib

    @property
    def env(self) -> dict[str, str]:
        """For an engine or a command that is to use this store."""
        return {
            "LMCACHE_ASCEND_STORE": "default",
            "LMCACHE_ASCEND_STORE_DIR": str(self.directory),
            "LMCACHE_MAX_LOCAL_CPU_SIZE": str(self._pool_gib),
        }

    def settings(self, **changes: Any) -> Settings:
        """As `env`, for a client in this process."""
        settings = Settings(store_dir=str(self.directory), max_local_cpu_size=self._pool_gib)
        return dataclasses.replace(settings, **changes)

    def status(self) -> Status:
        """Waits for a store to answer."""
        return wait_until(lambda: admin.read_status(self.settings(), PATIENCE_SECONDS), "a store")

    def wait_for(self, condition: Callable[[Status], object], what: str = "a status") -> Status:
        return wait_until(lambda: status if condition(status := self.status()) else None, what)

    def wait_until_idle(self) -> Status:
        """Waits until no lease or reservation is held, and no lower tier has work left."""
        return self.wait_for(
            lambda status: not (status.leases or status.reservations or status.tier_jobs),
            "the store's leases, reservations and writes to end",
        )

    def kill(self) -> None:
        """As `kill -9`. A client that is left starts another store."""
        pid = self.status().pid
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid), "the store to die")

    def read_log(self) -> str:
        return Address.of(self.settings()).file("log").read_text()

    def close(self) -> None:
        """Call it once the clients have gone. Asserts that the store did not fail, and exits."""
        try:
            wait_until(self._has_left, "the store to leave its last client", 60)
            for log in self.directory.glob("*/*.log"):
                assert "the store has failed" not in log.read_text(), log.read_text()
        finally:
            for pid in self._processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            shutil.rmtree(self.directory, ignore_errors=True)

    def _has_left(self) -> bool:
        """A store that holds pins would wait for an engine to come back, so it is asked to go."""
        if not self._processes():
            return True
        with contextlib.suppress(OSError):
            status = admin.read_status(self.settings(), 1)
            if status and status.pins and status.pins.count and not status.engines:
                admin.ask(self.settings(), [StepDown(), AskStatus()], 1)
        return False

    def _processes(self) -> list[int]:
        """The stores that engines started here, which are those that write to its logs."""
        pids = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (process / "fd/2").readlink().is_relative_to(self.directory.resolve()):
                    pids.append(int(process.name))
        return pids


@pytest.fixture
def private_store(monkeypatch: pytest.MonkeyPatch) -> Iterator[PrivateStore]:
    """A `PrivateStore` that the environment names. Ask for it before the engine's fixture."""
    with contextlib.closing(PrivateStore()) as store:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        yield store
