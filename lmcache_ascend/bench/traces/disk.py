"""A disk for the sweep. It evicts by last use as `DiskTier` does, keeps no bytes, takes no time."""

import heapq
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

from lmcache_ascend.config.tiers import TierSpec
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.store.tiers.base import Item, ReadResult, Tier, TierCapabilities, Use

PLACE = "the sweep's disk"


class ModelDisk(Tier):
    capabilities = TierCapabilities(Medium.DISK, tracks_use=True)
    spec = TierSpec("disk", {}, PLACE, PLACE)

    def __init__(self, max_objects: int, object_bytes: int) -> None:
        self.limit_bytes, self._max_objects = max_objects * object_bytes, max_objects
        self._used_at: dict[bytes, int] = {}  # by name
        self._uses: list[tuple[int, bytes]] = []  # a heap, in which overtaken uses stay

    def has(self, names: Sequence[bytes]) -> list[bool]:
        return [name in self._used_at for name in names]

    def read(self, items: Sequence[Item]) -> list[ReadResult]:
        found = self.has([item.name for item in items])
        return [ReadResult.INTACT if is_there else ReadResult.MISSING for is_there in found]

    def write(self, items: Sequence[Item]) -> None:
        for item in items:
            self._use(item.name, item.used_at)
        while len(self._used_at) > self._max_objects:
            used_at, name = heapq.heappop(self._uses)
            if self._used_at.get(name) == used_at:
                del self._used_at[name]

    def touch(self, uses: Sequence[Use]) -> list[bool]:
        for name, used_at in uses:
            if name in self._used_at:
                self._use(name, used_at)
        return self.has([use.name for use in uses])

    def _use(self, name: bytes, used_at: int) -> None:
        self._used_at[name] = used_at
        heapq.heappush(self._uses, (used_at, name))


class NoThreads(Executor):
    """Makes each call at once, in the caller's thread."""

    def __init__(self, count: int, name: str) -> None: ...

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        future.set_result(work(*args, **kwargs))
        return future
