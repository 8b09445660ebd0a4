"""A real disk tier that is no faster than it is told to be. The benchmark's store imports it."""

import threading
import time
from collections.abc import Sequence

from lmcache_ascend.store.tiers import Item, ReadResult
from lmcache_ascend.store.tiers.disk import DiskTier

_LIMIT_BYTES = 1 << 40


class _Link:
    """All threads share its rate, in bytes a second. With None it has no limit."""

    def __init__(self, rate: float | None) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def book(self, items: Sequence[Item]) -> float:
        """Returns the time by which these items may have passed."""
        seconds = sum(len(item.data) for item in items) / self._rate if self._rate else 0.0
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic()) + seconds
            return self._free_at


class PacedDisk(DiskTier):
    def __init__(
        self, path: str, read_rate: float | None = None, write_rate: float | None = None
    ) -> None:
        super().__init__(path, _LIMIT_BYTES)
        self._reads, self._writes = _Link(read_rate), _Link(write_rate)

    def read(self, items: Sequence[Item]) -> list[ReadResult]:
        end = self._reads.book(items)
        results = super().read(items)
        time.sleep(max(0.0, end - time.monotonic()))
        return results

    def write(self, items: Sequence[Item]) -> None:
        end = self._writes.book(items)
        super().write(items)
        time.sleep(max(0.0, end - time.monotonic()))
