"""Linux's calls that decide which pages back a mapping. Through ctypes, which drops the GIL."""

import ctypes
import mmap
import os
import platform
from contextlib import closing

from lmcache_ascend import linux
from lmcache_ascend.linux import HUGE_PAGE_BYTES

_MADV_POPULATE_WRITE = 23  # Linux 5.14
_MADV_COLLAPSE = 25  # Linux 6.1
_MPOL_INTERLEAVE = 3
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}

_libc = ctypes.CDLL(None, use_errno=True)


def populate(address: int, length: int) -> None:
    """Allocates, clears and maps. Raises OSError, with EINVAL where the kernel is too old."""
    linux.advise(address, length, _MADV_POPULATE_WRITE)


def make_huge(fd: int, start: int, length: int, numa_nodes: int) -> None:
    """Backs an empty, aligned range of a memfd with transparent huge pages, or raises OSError."""
    length -= length % HUGE_PAGE_BYTES
    small_pages = HUGE_PAGE_BYTES // mmap.PAGESIZE
    for number in range(start // HUGE_PAGE_BYTES, (start + length) // HUGE_PAGE_BYTES):
        # A huge page grows from a small one, on the same node. Interleaving goes by the small
        # page's index, so this one's is the huge page's own, modulo the number of nodes.
        first = number * small_pages
        os.pwrite(fd, b"\0", (first + (number - first) % numa_nodes) * mmap.PAGESIZE)
    if length:
        with closing(linux.AlignedMapping(fd, start, length)) as mapping:
            linux.advise(mapping.address, length, _MADV_COLLAPSE)


def set_interleave(nodes: list[int]) -> bool:
    """For what the calling thread allocates."""
    number = _SET_MEMPOLICY.get(platform.machine())
    mask = (ctypes.c_uint64 * (max(nodes) // 64 + 1))()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    bits = ctypes.c_ulong(64 * len(mask) + 1)
    return number is not None and _libc.syscall(number, _MPOL_INTERLEAVE, mask, bits) == 0
