"""Allocates the pool's space, through LMCache's StorageManager.

That is an internal API, so the version is pinned, and only this module and `tiers.adapter` use it.
Its own eviction and prefetch stay idle: they work on timers, and can neither make room for a
save that is waiting nor give up at a deadline.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Protocol

import lmcache
import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc
from lmcache.v1.distributed.config import (
    EvictionConfig,
    L1ManagerConfig,
    L1MemoryManagerConfig,
    StorageManagerConfig,
)
from lmcache.v1.distributed.storage_manager import StorageManager

from lmcache_ascend.store.objects import ALIGN_BYTES, PoolRange, aligned

_NEVER_SECONDS = 2**31 - 1  # by default a reservation expires, even under a live copy
_NOTIFIER_MILLISECONDS = 60_000  # nothing here waits for its ticks


class Pool(Protocol):
    """What the store's logic knows of `process.pool.SharedPool`."""

    size: int
    wanted_bytes: int
    address: int
    view: memoryview
    has_huge_pages: bool


class Allocator:
    def __init__(self, pool: Pool) -> None:
        self.size = self.free_bytes = pool.size
        self._pool = pool
        self._handles = itertools.count()
        lmcache.device_ops.bind_native(
            SimpleNamespace(
                alloc_pinned_ptr=lambda size, flags=0, address=pool.address: address,
                free_pinned_ptr=lambda address: None,
            )
        )
        memory = L1MemoryManagerConfig(
            pool.size, use_lazy=False, shm_name="", align_bytes=ALIGN_BYTES
        )
        self._manager = StorageManager(
            StorageManagerConfig(
                L1ManagerConfig(
                    memory, write_ttl_seconds=_NEVER_SECONDS, read_ttl_seconds=_NEVER_SECONDS
                ),
                EvictionConfig("noop", trigger_watermark=float("inf")),
                periodic_notifier_interval_ms=_NOTIFIER_MILLISECONDS,
            )
        )
        (self._l1,) = self._manager.l1_managers()

    def allocate(
        self, size: int, count: int, evict: Callable[[int], list[PoolRange]]
    ) -> list[PoolRange]:
        """Up to `count` ranges of this size, which the caller must `free` in the end.

        `evict(n)` is called for room. It gives up ranges of at least n bytes in all, if it can.
        """
        needed = aligned(size)
        if needed > self.size:
            return []
        evicted = evict(count * needed - self.free_bytes)
        # In a full pool most saves fit what they evict, which spares LMCache's allocator.
        granted = [allocation for allocation in evicted if allocation.size == size][:count]
        if len(granted) < len(evicted):
            self.free(sorted(set(evicted).difference(granted)))
        batch = count - len(granted)
        while len(granted) < count:
            if more := self._allocate_all_or_none(size, batch):
                granted += more
            elif batch > 1:
                batch = 1
            elif evicted := evict(needed):  # the free bytes are not in one piece
                self.free(evicted)
            else:
                break
        return granted

    def free(self, allocations: Sequence[PoolRange]) -> None:
        self._l1.delete([allocation.handle for allocation in allocations])
        self.free_bytes += sum(aligned(allocation.size) for allocation in allocations)

    def view(self, allocation: PoolRange) -> memoryview:
        return self._pool.view[allocation.offset : allocation.offset + allocation.size]

    def check_integrity(self, in_use: Sequence[PoolRange]) -> None:
        """Asserts that these ranges are all that is allocated, by our count and by LMCache's."""
        ordered = sorted(in_use, key=lambda allocation: allocation.offset)
        assert all(a.offset + a.size <= b.offset for a, b in itertools.pairwise(ordered)), "overlap"
        used_bytes = sum(aligned(allocation.size) for allocation in in_use)
        status = self._l1.report_status()
        counted = status["total_object_count"], status["memory_used_bytes"]
        assert counted == (len(in_use), used_bytes), "space is lost"
        assert self.free_bytes == self.size - used_bytes, "free bytes are miscounted"

    def close(self) -> None:
        # In the background, since it waits for threads that sleep a second at a time.
        threading.Thread(target=self._manager.close, name="lmcache-close").start()

    def _allocate_all_or_none(self, size: int, count: int) -> list[PoolRange]:
        if aligned(size) * count > self.free_bytes:
            return []
        handles = list(itertools.islice(self._handles, count))
        # Temporary objects do not wake the thread that feeds LMCache's own lower tiers.
        results = self._l1.reserve_write(handles, [True] * count, _layout(size))
        if results[handles[0]][1] is None:
            return []
        self._l1.finish_write(handles)  # an object's node says whether it has been written
        self.free_bytes -= aligned(size) * count
        return [PoolRange(handle, results[handle][1].meta.address, size) for handle in handles]


@functools.lru_cache(maxsize=256)
def _layout(size: int) -> MemoryLayoutDesc:
    return MemoryLayoutDesc([torch.Size([size])], [torch.uint8])
