"""Starts a host store for the benchmark alone, so that the operator's store is not touched."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from lmcache_ascend.bench.results import Invalid
from lmcache_ascend.client import admin
from lmcache_ascend.client.store_client import StoreClient
from lmcache_ascend.config import Settings
from lmcache_ascend.protocol.messages import Hello, Status, Welcome

_TIMEOUT_SECONDS = 180.0
_CPU_CLOCK_OF_A_PROCESS = 2  # in the clock id that clock_getcpuclockid(3) would give


class BenchStore:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings  # for the engines that are to use it
        self.pid = self.status().pid

    def status(self) -> Status:
        status = admin.read_status(Settings(**self.settings), _TIMEOUT_SECONDS)
        if status is None:
            raise Invalid("the store has gone")
        return status

    def cpu_seconds(self) -> float:
        return time.clock_gettime(~self.pid << 3 | _CPU_CLOCK_OF_A_PROCESS)

    def wait_until_asleep(self) -> None:
        """Waits until the store has handled all that was sent. Sends nothing, so costs it none."""
        wait_until(lambda: _state(self.pid) != "R", "the store to handle its messages")

    def wait_until_idle(self) -> None:
        def is_idle() -> bool:
            status = self.status()
            return not (status.leases or status.reservations or status.tier_jobs)

        wait_until(is_idle, "the store to finish its work")


@contextmanager
def running_store(pool_bytes: int, **settings: Any) -> Iterator[BenchStore]:
    """Starts a store and stays connected to it. On leaving, waits for its process to exit."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        settings |= {"store_dir": folder, "max_local_cpu_size": pool_bytes / 2**30}
        hello = Hello("bench", "none")
        with closing(StoreClient(Settings(**settings), hello, 1)) as client:
            welcome = next(iter(client.receive(_TIMEOUT_SECONDS)), None)
            if not isinstance(welcome, Welcome):
                raise Invalid(f"the store did not start: {welcome}")
            os.close(welcome.pool_fd)
            if welcome.pool_bytes < pool_bytes:
                raise Invalid(f"there is no memory for a pool of {pool_bytes / 2**30:.1f} GiB")
            store = BenchStore(settings)
            yield store
        wait_until(lambda: _state(store.pid) in "ZX", "the store to leave")


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise Invalid(f"waited in vain for {what}")
        time.sleep(0.01)


def _state(pid: int) -> str:
    """Linux's letter for the main thread: R if it can run, Z or X once it has exited."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "X"
