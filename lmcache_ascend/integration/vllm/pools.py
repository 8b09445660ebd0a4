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
        self.retired: set[int] = set()  # the scheduler will plan no more loads from these
        self.live: Pool | None = None

    def __len__(self) -> int:
        return len(self._by_generation)

    def open(self, welcome: Welcome) -> None:
        try:
            if welcome.generation not in self._by_generation:
                pool = self._npu.map_pool(welcome.pool_fd, welcome.pool_bytes)
                self._by_generation[welcome.generation] = pool
        finally:
            os.close(welcome.pool_fd)
        self.retired.discard(welcome.generation)
        self.live = self._by_generation[welcome.generation]

    def find(self, places: Places) -> tuple[int, Pool] | None:
        """The pool, among those of all the engine's hosts, that this rank has mapped."""
        for generation in places:
            if generation in self._by_generation:
                return generation, self._by_generation[generation]
        return None

    def retire_before(self, generations: Collection[int]) -> None:
        """The scheduler has moved on to these. It may never have heard of the ones before."""
        mapped = list(self._by_generation)
        for index, generation in enumerate(mapped):
            if generation in generations:
                self.retired.update(mapped[:index])

    def retire_dead(self) -> None:
        self.retired.update(g for g, pool in self._by_generation.items() if pool is not self.live)

    def close_retired(self, in_use: Collection[Pool | None]) -> None:
        for generation in list(self.retired):
            pool = self._by_generation.get(generation)
            if pool is None:
                self.retired.remove(generation)
            elif pool is not self.live and pool not in in_use:
                self._by_generation.pop(generation).close(wait=False)

    def close(self) -> None:
        self.live = None
        while self._by_generation:
            self._by_generation.popitem()[1].close()
