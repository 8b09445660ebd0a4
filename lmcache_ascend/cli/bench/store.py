"""A host store of the benchmark's own."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from lmcache_ascend.cli.bench.results import Invalid
from lmcache_ascend.config import Settings
from lmcache_ascend.store import admin, protocol
from lmcache_ascend.store.client import StoreClient

_PATIENCE_SECONDS = 180.0
_CPU_CLOCK_OF_A_PROCESS = 2  # in the clock id that clock_getcpuclockid(3) would give


class Store:
    def __init__(self, pool_bytes: int, settings: dict[str, Any]) -> None:
        self.pool_bytes = pool_bytes
        self.settings = settings  # for the engines that are to use it
        self.pid = self.status().pid

    def status(self) -> protocol.Status:
        status = admin.read_status(Settings(**self.settings), _PATIENCE_SECONDS)
        if status is None:
            raise Invalid("the store has gone")
        return status

    def cpu_seconds(self) -> float:
        return time.clock_gettime(~self.pid << 3 | _CPU_CLOCK_OF_A_PROCESS)

    def wait_until_idle(self) -> None:
        def is_idle() -> bool:
            status = self.status()
            return not (status.leases or status.reservations or status.tier_jobs)

        wait_until(is_idle, "the store to finish its work")


@contextmanager
def running_store(pool_bytes: int, **settings: Any) -> Iterator[Store]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        settings |= {"store_dir": folder, "max_local_cpu_size": pool_bytes / 2**30}
        hello = protocol.Hello("bench", "none")
        with closing(StoreClient(Settings(**settings), hello, 1)) as client:
            welcome = next(iter(client.receive(_PATIENCE_SECONDS)), None)
            if not isinstance(welcome, protocol.Welcome):
                raise Invalid(f"the store did not start: {welcome}")
            os.close(welcome.pool_fd)
            if welcome.pool_bytes < pool_bytes:
                raise Invalid(f"there is no memory for a pool of {pool_bytes / 2**30:.1f} GiB")
            store = Store(pool_bytes, settings)
            yield store
        wait_until(lambda: not _is_running(store.pid), "the store to leave")


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise Invalid(f"waited in vain for {what}")
        time.sleep(0.01)


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False
