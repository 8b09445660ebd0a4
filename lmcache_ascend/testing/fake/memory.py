"""Device and pinned memory. Both are host memory that the runtime has been told about."""

import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from lmcache_ascend import linux
from lmcache_ascend.testing import emulator
from lmcache_ascend.testing.fake import acl

# What fresh memory holds: NaN in every floating-point type, and -1 as an integer.
POISON = 0xFF
PINNED = -1  # in place of a device index
CPU = torch.device("cpu")
# A device allocation of this size has pages of its own, so it can be shared between processes.
OWN_PAGES_BYTES = 64 << 10

_POISON_TILE_BYTES = 16 << 20
_TILED_BYTES = 4 * _POISON_TILE_BYTES
_MAP_FIXED = 0x10
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_DLPACK_DEVICE_OFFSET = 8  # in a DLTensor, after the data pointer
_KINDS_OF_PINNED_MEMORY = (emulator.PINNED, emulator.REGISTERED)

_lib = acl.runtime.lib
_libc = ctypes.CDLL(None, use_errno=True)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLDevice = ctypes.c_int32 * 2

_lock = threading.RLock()
_live: dict[int, weakref.ref[torch.UntypedStorage]] = {}
_pages: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
allocated_bytes: Counter[int] = Counter()
peak_bytes: Counter[int] = Counter()


class _Thread(threading.local):
    # Called, if set, with the storage and the device of each new device allocation.
    observer: Callable[[torch.UntypedStorage, int], None] | None = None


thread = _Thread()


def _relabel(tensor: Tensor, device_type: int, index: int) -> Tensor:
    """The same memory on another device: DLPack carries the device in a field we can rewrite."""
    capsule = torch._C._to_dlpack(tensor)
    device = _DLDevice.from_address(_capsule_pointer(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET)
    device[0], device[1] = device_type, index
    return torch._C._from_dlpack(capsule)


def host_view(tensor: Tensor) -> Tensor:
    """A CPU tensor over a device tensor's memory. It waits for no stream."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    # The view holds an alias, because `set_` on the tensor itself would free the memory under it.
    return _relabel(tensor.detach(), _DLPACK_CPU, 0)


def device_view(tensor: Tensor, index: int) -> Tensor:
    """A device tensor over a CPU tensor's memory, which the runtime must know already."""
    return _relabel(tensor, _DLPACK_EXTENSION, index)


def move_to_device(tensor: Tensor, index: int) -> Tensor:
    """Turns a new CPU tensor into a device tensor. The CPU tensor must not be used again."""
    _declare(tensor.untyped_storage(), index)
    return device_view(tensor, index)


def pin(tensor: Tensor) -> Tensor:
    _declare(tensor.untyped_storage(), PINNED)
    return tensor


def is_pinned(tensor: Tensor, device: object = None) -> bool:
    return tensor.is_cpu and _lib.emu_kind_of(tensor.data_ptr()) in _KINDS_OF_PINNED_MEMORY


def _declare(storage: torch.UntypedStorage, index: int) -> None:
    address, nbytes = storage.data_ptr(), storage.nbytes()
    # A storage that cannot be resized is a host view of memory that is declared already, unless
    # `poisoned` mapped it.
    if not nbytes or address in _live or not (storage.resizable() or hasattr(storage, "is_ours")):
        return

    def forget(_: object) -> None:
        _lib.emu_forget(address)
        with _lock:
            del _live[address]
            allocated_bytes[index] -= nbytes

    _lib.emu_declare(address, nbytes, index)
    with _lock:
        _live[address] = weakref.ref(storage, forget)
        allocated_bytes[index] += nbytes
        peak_bytes[index] = max(peak_bytes[index], allocated_bytes[index])
    if thread.observer is not None and index != PINNED:
        thread.observer(storage, index)


def poisoned(tensor: Tensor, own_pages_from_bytes: int = _TILED_BYTES) -> Tensor:
    """Takes an uninitialised CPU tensor, and returns one like it that holds poison."""
    storage = tensor.untyped_storage()
    if storage.nbytes() < own_pages_from_bytes:
        ctypes.memset(storage.data_ptr(), POISON, storage.nbytes())
        return tensor
    storage = torch.frombuffer(_map_poison(storage.nbytes()), dtype=torch.uint8).untyped_storage()
    storage.is_ours = True
    return tensor.set_(storage, 0, tensor.shape, tensor.stride())


def pages_of(address: int) -> mmap.mmap | None:
    """The pages of the allocation that starts here, if it has pages of its own."""
    return _pages.get(address)


def map_over(address: int, nbytes: int, descriptor: int, flags: int) -> None:
    """Replaces the pages at this address by the start of a file."""
    mapped = _libc.mmap(
        ctypes.c_void_p(address),
        ctypes.c_size_t(nbytes),
        mmap.PROT_READ | mmap.PROT_WRITE,
        flags | _MAP_FIXED,
        descriptor,
        ctypes.c_long(0),
    )
    if mapped == -1:
        raise RuntimeError(f"NPU out of memory: {os.strerror(ctypes.get_errno())}")


def _map_poison(nbytes: int) -> mmap.mmap:
    """A large buffer is copy-on-write mappings of one tile, so it costs nothing until written."""
    region = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ | mmap.PROT_WRITE)
    start = linux.address_of(region)
    _pages[start] = region
    if nbytes < _TILED_BYTES:
        ctypes.memset(start, POISON, nbytes)
        return region
    for offset in range(0, nbytes, _POISON_TILE_BYTES):
        tile_bytes = min(_POISON_TILE_BYTES, nbytes - offset)
        map_over(start + offset, tile_bytes, _poison_tile(), mmap.MAP_PRIVATE)
    return region


@functools.cache
def _poison_tile() -> int:
    descriptor = linux.memfd_create("fake-npu-poison")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(bytes([POISON]) * _POISON_TILE_BYTES)
    return descriptor
