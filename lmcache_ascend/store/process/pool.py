"""The shared pool: a preallocated memfd, so /dev/shm does not matter and nothing outlives it."""

import contextlib
import errno
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lmcache_ascend import linux
from lmcache_ascend.store.process import pages
from lmcache_ascend.store.process.host_memory import HostMemory

_STEP_BYTES = 256 << 20
_MAX_THREADS = 16


class SharedPool:
    """`size` bytes at `address` here, and behind `fd` for other processes.

    `populate` also clears and maps every page now, which a store that reads lower tiers into the
    pool would otherwise pay for during its first hits. `patience` is how many seconds to wait for
    more memory to come free before settling for less, since workers may be letting go of the pool
    of the store before this one.
    """

    def __init__(
        self,
        wanted_bytes: int,
        populate: bool = False,
        host: HostMemory | None = None,
        patience: float = 0.0,
    ) -> None:
        self._host = host or HostMemory(Path("/"))
        self.wanted_bytes = wanted_bytes
        self.notes: list[str] = []
        self.size = linux.round_up(max(wanted_bytes, 1), mmap.PAGESIZE)
        self._makes_huge_pages = False
        if self._host.all_huge_bytes() >= self.size:
            self._await(self._host.free_huge_bytes, patience)
        self.has_huge_pages = self._take_huge_pages()
        if not self.has_huge_pages:
            self._await(self._host.room_for_pool, patience)
            # Small pages may be scattered, and a disk then reads each as a segment of its own.
            self._makes_huge_pages = populate and self._host.can_make_huge_pages()
            self._take_pages(populate or self._host.has_transparent_huge_pages())
        linux.seal_size(self.fd)  # truncating it would SIGBUS the others
        self.view = memoryview(self._mapping)[: self.size]

    def close(self) -> None:
        """The mapping goes with its last view, since a tier's thread may still hold one."""
        os.close(self.fd)

    def _map(self, size: int, flags: int = 0) -> None:
        self.fd = linux.memfd_create("lmcache-ascend", linux.MFD_ALLOW_SEALING | flags)
        try:
            os.ftruncate(self.fd, size)
            self._mapping = mmap.mmap(self.fd, size)
        except OSError:
            os.close(self.fd)
            raise
        self.address = linux.address_of(self._mapping)

    def _take_huge_pages(self) -> bool:
        size = linux.round_up(self.size, linux.HUGE_PAGE_BYTES)
        if self._host.free_huge_bytes() < size:
            return False
        try:
            self._map(size, linux.MFD_HUGETLB | linux.MFD_HUGE_2MB)
        except OSError:
            return False
        if self._fill(size, populate=True) < size:  # a cgroup may forbid what the host has
            self._mapping.close()
            os.close(self.fd)
            return False
        self.size = size
        return True

    def _await(self, free_bytes: Callable[[], int], patience: float) -> None:
        best, deadline = free_bytes(), time.monotonic() + patience
        while (room := free_bytes()) < self.size and time.monotonic() < deadline:
            if room >= best + _STEP_BYTES:
                best, deadline = room, time.monotonic() + patience
            time.sleep(0.05)

    def _take_pages(self, populate: bool) -> None:
        size = min(self.size, self._host.room_for_pool() // mmap.PAGESIZE * mmap.PAGESIZE)
        if size > 0:
            self._map(size)
            with contextlib.suppress(OSError):
                self._mapping.madvise(linux.MADV_HUGEPAGE)
            size = self._fill(size, populate, watch_memory=True)
        if size <= 0:
            raise MemoryError("this host or cgroup has no memory to spare for the pool")
        if size < self.size:
            os.ftruncate(self.fd, size)
            self.notes.append(
                f"the pool is {size / 2**30:.3g} GiB, not {self.size / 2**30:.3g} GiB, because "
                "this host or cgroup has no more memory to spare: lower "
                "LMCACHE_MAX_LOCAL_CPU_SIZE or raise the memory limit"
            )
        self.size = size

    def _fill(self, size: int, populate: bool, watch_memory: bool = False) -> int:
        """Backs the pool with memory from its start, and returns how far that went."""

        def fill_step(start: int) -> bool:
            # Others allocate too, so the room that there was at first may be gone.
            if watch_memory and self._host.is_short_of_memory():
                return False
            return self._back(start, min(_STEP_BYTES, size - start), populate)

        starts = range(0, size, _STEP_BYTES)
        threads = min(_MAX_THREADS, os.cpu_count() or 1) if populate else 1
        with ThreadPoolExecutor(threads, initializer=self._interleave) as executor:
            for start, is_backed in zip(starts, executor.map(fill_step, starts), strict=True):
                if not is_backed:
                    executor.shutdown(cancel_futures=True)
                    return start
        return size

    def _back(self, start: int, length: int, populate: bool) -> bool:
        if self._makes_huge_pages:
            try:
                pages.make_huge(self.fd, start, length, len(self._host.numa_nodes()) or 1)
            except OSError as error:
                # Unless a page was merely busy, more tries would only compact memory in vain.
                self._makes_huge_pages &= error.errno == errno.EAGAIN
        if populate:
            try:
                pages.populate(self.address + start, length)
                return True
            except OSError as error:
                if error.errno != errno.EINVAL:
                    return False
        try:
            os.posix_fallocate(self.fd, start, length)
        except OSError:
            return False
        return True

    def _interleave(self) -> None:
        """Spreads what this thread allocates over all NUMA nodes: every NPU uses all the pool."""
        nodes = self._host.numa_nodes()
        if len(nodes) > 1 and not pages.set_interleave(nodes):
            note = (
                f"the pool is not interleaved over the {len(nodes)} NUMA nodes, because "
                "set_mempolicy was refused: a container needs CAP_SYS_NICE for it"
            )
            if note not in self.notes:
                self.notes.append(note)
