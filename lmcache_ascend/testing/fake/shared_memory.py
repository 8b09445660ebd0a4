"""torch_npu's sharing of device memory between processes.

Sharing an allocation puts a file in memory under its pages, at the same address. The importer maps
that file, so each side sees the other's writes once they have run, and no sooner.
"""

import mmap
import os
import uuid
import weakref

import torch

from lmcache_ascend import linux
from lmcache_ascend.testing.fake import acl, memory, streams

# As torch_npu's: device, handle, size, offset, then a reference counter and an event, both unused.
_Description = tuple[int, bytes, int, int, bytes, int, bytes, bool]

_handles: weakref.WeakKeyDictionary[mmap.mmap, bytes] = weakref.WeakKeyDictionary()
_opened: weakref.WeakValueDictionary[bytes, mmap.mmap] = weakref.WeakValueDictionary()


def install() -> None:
    torch.UntypedStorage._share_npu_ = _share
    torch.UntypedStorage._new_shared_npu = staticmethod(_open)


def _share(storage: torch.UntypedStorage) -> _Description:
    pages = memory.pages_of(storage.data_ptr())
    if pages is None:
        raise NotImplementedError(
            f"the fake NPU shares only tensors of {memory.OWN_PAGES_BYTES} bytes or more that a "
            "factory such as torch.empty, or a copy to the device, has made"
        )
    # torch_npu orders the importer behind the exporter's current stream.
    streams.current_stream(storage.device).drain()
    if pages not in _handles:
        _handles[pages] = _move_to_a_file(pages)
    return storage.device.index, _handles[pages], storage.nbytes(), 0, b"", 0, b"", False


def _move_to_a_file(pages: mmap.mmap) -> bytes:
    name = f"fake-npu-shared-{uuid.uuid4().hex}"
    descriptor = linux.memfd_create(name)
    weakref.finalize(pages, os.close, descriptor)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(pages)
    memory.map_over(linux.address_of(pages), len(pages), descriptor, mmap.MAP_SHARED)
    return f"/proc/{os.getpid()}/fd/{descriptor} {name}".encode()


def _open(
    device: int, handle: bytes, nbytes: int, offset: int, *unused: object
) -> torch.UntypedStorage:
    pages = _opened.get(handle)
    if pages is None:
        pages = _opened[handle] = _map(handle, device)
    tensor = torch.frombuffer(pages, dtype=torch.uint8, count=nbytes, offset=offset)
    return memory.device_view(tensor, device).untyped_storage()


def _map(handle: bytes, device: int) -> mmap.mmap:
    path, name = handle.decode().split()
    if not os.path.exists(path) or name not in os.readlink(path):
        raise RuntimeError("The process that shared this memory has freed it")
    with open(path, "r+b") as file:
        pages = mmap.mmap(file.fileno(), 0)
    address = linux.address_of(pages)
    acl.runtime.lib.emu_declare(address, len(pages), device)
    weakref.finalize(pages, acl.runtime.lib.emu_forget, address).atexit = False
    return pages
