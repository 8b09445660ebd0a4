"""A worker's mappings of the store's pools: the live one, and dead ones that loads still need."""

import os
from collections.abc import Collection

from lmcache_ascend.core.transfers import Places
from lmcache_ascend.npu.connector import NpuConnector, Pool
from lmcache_ascend.store.protocol import Welcome


class Pools:
    def __init__(self, npu: NpuConnector) -> None:
        self._npu = npu
        self._by_generation: dict[int, Pool] = {}
        self._last_lease: dict[Pool, int] = {}
        self.live: Pool | None = None

    @property
    def has_dead(self) -> bool:
        return len(self._by_generation) > (self.live is not None)

    def open(self, welcome: Welcome) -> None:
        try:
            if welcome.generation not in self._by_generation:
                pool = self._npu.map_pool(welcome.pool_fd, welcome.pool_bytes)
                self._by_generation[welcome.generation] = pool
        finally:
            os.close(welcome.pool_fd)
        self.live = self._by_generation[welcome.generation]

    def find(self, places: Places) -> tuple[int, Pool] | None:
        """The pool, among those of all the engine's hosts, that this rank has mapped."""
        for generation in places:
            if generation in self._by_generation:
                return generation, self._by_generation[generation]
        return None

    def note_lease(self, lease: int) -> None:
        if self.live is not None:
            self._last_lease[self.live] = max(lease, self._last_lease.get(self.live, -1))

    def close_dead(self, first_open_lease: int, in_use: Collection[Pool | None]) -> None:
        """As soon as no load can come from one, since the next store may need its memory."""
        for generation, pool in list(self._by_generation.items()):
            is_promised = self._last_lease.get(pool, -1) >= first_open_lease
            if not (pool is self.live or is_promised or pool in in_use):
                self._last_lease.pop(pool, None)
                self._by_generation.pop(generation).close(wait=False)

    def close(self) -> None:
        self.live = None
        while self._by_generation:
            self._by_generation.popitem()[1].close()
