"""A worker's mappings of the store's pools: the live one, and dead ones that loads still need.

A pool is dead once its store has gone. Its memory lasts for as long as some rank has it mapped.
"""

import os
from collections.abc import Collection, Iterable

from lmcache_ascend.npu.connector import MappedPool, NpuConnector
from lmcache_ascend.protocol.messages import Welcome


class MappedPools:
    def __init__(self, npu: NpuConnector) -> None:
        self._npu = npu
        self._by_generation: dict[int, MappedPool] = {}
        self._last_lease: dict[MappedPool, int] = {}
        self.live: MappedPool | None = None

    @property
    def has_dead(self) -> bool:
        return len(self._by_generation) > (self.live is not None)

    def open(self, welcome: Welcome) -> None:
        """Makes this store's pool the live one, and closes the message's descriptor."""
        try:
            if welcome.generation not in self._by_generation:
                pool = self._npu.map_pool(welcome.pool_fd, welcome.pool_bytes)
                self._by_generation[welcome.generation] = pool
        finally:
            os.close(welcome.pool_fd)
        self.live = self._by_generation[welcome.generation]

    def find(self, generations: Iterable[int]) -> tuple[int, MappedPool] | None:
        """The one of these pools that this rank has mapped. The others are on other hosts."""
        for generation in generations:
            if generation in self._by_generation:
                return generation, self._by_generation[generation]
        return None

    def note_lease(self, lease: int) -> None:
        """Keeps the live pool mapped, even if its store dies, while this lease is open."""
        if self.live is not None:
            self._last_lease[self.live] = max(lease, self._last_lease.get(self.live, lease))

    def close_dead(self, first_open_lease: int, in_use: Collection[MappedPool | None]) -> None:
        """Unmaps each dead pool that no load can come from. The next store may need the memory."""
        for generation, pool in list(self._by_generation.items()):
            is_leased = pool in self._last_lease and self._last_lease[pool] >= first_open_lease
            if not (pool is self.live or is_leased or pool in in_use):
                self._last_lease.pop(pool, None)
                self._by_generation.pop(generation).close(wait=False)

    def close(self) -> None:
        self.live = None
        while self._by_generation:
            self._by_generation.popitem()[1].close()
