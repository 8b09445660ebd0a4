"""Linux's calls and constants that some builds of Python lack, taken from the C library instead.

conda-forge builds Python against old headers, so `os`, `fcntl` and `mmap` have none of these there,
however new the host is. The numbers are the same on x86-64 and on Arm.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
import re

HUGE_PAGE_BYTES = 2 << 20
MADV_HUGEPAGE = 14
MFD_ALLOW_SEALING = 2
MFD_HUGETLB = 4
MFD_HUGE_2MB = 21 << 26

_MFD_CLOEXEC = 1
_PROT_NONE, _MAP_FIXED, _MAP_FAILED = 0, 0x10, 2**64 - 1
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)
_RANGE = ctypes.c_void_p, ctypes.c_size_t
_libc.munmap.argtypes = _libc.mlock.argtypes = _RANGE
_libc.madvise.argtypes = *_RANGE, ctypes.c_int
_libc.mmap.argtypes = *_RANGE, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.mmap.restype = ctypes.c_void_p


class AlignedMapping:
    """A shared mapping of part of a file, at an `address` that is a multiple of a huge page."""

    def __init__(self, fd: int, start: int, length: int) -> None:
        """Raises OSError. The caller must call `close`."""
        self._room = round_up(length, HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES
        self._window = _map(None, self._room, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
        self.address = round_up(self._window, HUGE_PAGE_BYTES)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        try:
            _map(self.address, length, access, mmap.MAP_SHARED | _MAP_FIXED, fd, start)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        _libc.munmap(self._window, self._room)


def _map(address: int | None, length: int, access: int, flags: int, fd: int, start: int) -> int:
    mapped: int = _libc.mmap(address, length, access, flags, fd, start)
    if mapped == _MAP_FAILED:
        raise last_error()
    return mapped


def advise(address: int, length: int, advice: int) -> None:
    if _libc.madvise(address, length, advice):
        raise last_error()


def lock_pages(address: int, length: int) -> None:
    """Keeps the pages in memory until they are unmapped. Raises OSError beyond `ulimit -l`."""
    if _libc.mlock(address, length):
        raise last_error()


def version() -> tuple[int, ...]:
    """Linux's major and minor version."""
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def memfd_create(name: str, flags: int = 0) -> int:
    """Returns the descriptor of a new file in memory, which the caller must close."""
    fd: int = _libc.memfd_create(name.encode(), flags | _MFD_CLOEXEC)
    if fd < 0:
        raise last_error()
    return fd


def seal_size(fd: int) -> None:
    """Fixes for good the size of a memfd that was made with `MFD_ALLOW_SEALING`."""
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)


def read_would_wait(fd: int, offset: int) -> bool:
    """Whether this byte must come from the disk. False where the file system cannot tell.

    It asks `mincore`, since a read with RWF_NOWAIT would bring the byte into the page cache.
    """
    start, is_cached = offset - offset % mmap.ALLOCATIONGRANULARITY, ctypes.c_ubyte(1)
    with (
        contextlib.suppress(OSError, ValueError),  # the second if the file has become shorter
        mmap.mmap(fd, 1, access=mmap.ACCESS_COPY, offset=start) as page,
    ):
        _libc.mincore(
            ctypes.c_void_p(address_of(page)), ctypes.c_size_t(1), ctypes.byref(is_cached)
        )
    return not is_cached.value & 1


def address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def last_error() -> OSError:
    """The error of this thread's latest call through ctypes."""
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))
