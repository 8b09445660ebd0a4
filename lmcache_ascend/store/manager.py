"""LMCache's StorageManager, which owns the space in the pool.

It is an internal API, so the version is pinned, and only this module and `tiers.adapter` use it.
Its own eviction and prefetch stay idle: they work on timers, and can neither make room for a
save that is waiting nor give up at a deadline.
"""

import functools
import itertools
import threading
from types import SimpleNamespace
from typing import Any, NamedTuple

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

from lmcache_ascend.store.pool import Pool

ALIGN_BYTES = 4096
_NEVER_SECONDS = 2**31 - 1  # by default a reservation expires, even under a live copy
_NOTIFIER_MILLISECONDS = 60_000  # nothing here waits for its ticks


class Space(NamedTuple):
    handle: int  # LMCache's key. Not an object's name, since a space passes from one to the next
    offset: int
    size: int


def aligned(size: int) -> int:
    return -(-size // ALIGN_BYTES) * ALIGN_BYTES


class Manager:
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
        (self._memory,) = self._manager.l1_managers()

    def reserve(self, size: int, count: int) -> list[Space]:
        """All or nothing."""
        if aligned(size) * count > self.free_bytes:
            return []
        handles = list(itertools.islice(self._handles, count))
        # Temporary objects do not wake the thread that feeds LMCache's own lower tiers.
        results = self._memory.reserve_write(handles, [True] * count, _layout(size))
        if results[handles[0]][1] is None:
            return []
        self._memory.finish_write(handles)  # whether an object is whole is in our own books
        self.free_bytes -= aligned(size) * count
        return [Space(handle, results[handle][1].meta.address, size) for handle in handles]

    def delete(self, spaces: list[Space]) -> None:
        self._memory.delete([space.handle for space in spaces])
        self.free_bytes += sum(aligned(space.size) for space in spaces)

    def view(self, space: Space) -> memoryview:
        return self._pool.view[space.offset : space.offset + space.size]

    def census(self) -> tuple[int, int]:
        """By LMCache's own books: objects and free bytes."""
        status = self._memory.report_status()
        return status["total_object_count"], self.size - status["memory_used_bytes"]

    def close(self) -> None:
        # In the background, since it waits for threads that sleep a second at a time.
        threading.Thread(target=self._manager.close, name="lmcache-close").start()


@functools.lru_cache(maxsize=256)
def _layout(size: int) -> Any:
    return MemoryLayoutDesc([torch.Size([size])], [torch.uint8])
