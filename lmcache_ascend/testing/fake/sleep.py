"""The memory pools behind vllm-ascend's sleep mode. Memory that slept holds poison on waking."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lmcache_ascend.testing.fake import acl, memory, streams

Handle = tuple[int, int, int, int]  # device, bytes, address, and a field that we do not use

_callbacks: dict[str, Callable[..., Any]] = {}


class PluggableAllocator:
    def __init__(self, library: object, malloc: str, free: str) -> None:
        self._allocator = self


class MemPool:
    """Every tensor is an allocation of its own."""

    def __init__(self, allocator: object = None) -> None:
        self._live: dict[int, int] = {}

    def add(self, storage: torch.UntypedStorage, device: int) -> None:
        address = storage.data_ptr()
        self._live[address] = storage.nbytes()
        _callbacks["malloc"]((device, storage.nbytes(), address, 0))
        weakref.finalize(storage, self._remove, address).atexit = False

    def _remove(self, address: int) -> None:
        del self._live[address]
        _callbacks["free"](address)

    def snapshot(self) -> list[dict[str, Any]]:
        return [
            {
                "address": address,
                "allocated_size": nbytes,
                "blocks": [{"address": address, "state": "active_allocated"}],
            }
            for address, nbytes in list(self._live.items())
        ]


@contextlib.contextmanager
def use_mem_pool(pool: MemPool) -> Iterator[None]:
    previous, memory.thread.observer = memory.thread.observer, pool.add
    try:
        yield
    finally:
        memory.thread.observer = previous


def memcpy(target: int, limit: int, source: int, nbytes: int, kind: int) -> int:
    """`acl.rt.memcpy`, which is synchronous."""
    acl.runtime.lib.emu_count_copies(kind, 1, nbytes)
    ctypes.memmove(target, source, nbytes)
    return 0


def patch_allocator(camem: Any) -> None:
    """Supplies what vllm-ascend's allocator takes from its compiled extension."""

    def init_module(malloc: Callable[[Handle], None], free: Callable[[int], Handle]) -> None:
        # vllm-ascend's `free` is replaced, because it waits for the device. A tensor may be freed
        # by queued work, which cannot wait.
        known = camem.CaMemAllocator.get_instance().pointer_to_data
        _callbacks.update(malloc=malloc, free=lambda address: known.pop(address, None))

    camem.camem_available = True
    camem.init_module = init_module
    camem.python_unmap_and_release = _unmap
    camem.python_create_and_map = _map


def _unmap(device: int, nbytes: int, address: int, unused: int) -> None:
    streams.synchronize(device)
    ctypes.memset(address, memory.POISON, nbytes)
    acl.runtime.lib.emu_forget(address)
    memory.allocated_bytes[device] -= nbytes


def _map(device: int, nbytes: int, address: int, unused: int) -> None:
    acl.runtime.lib.emu_declare(address, nbytes, device)
    memory.allocated_bytes[device] += nbytes
