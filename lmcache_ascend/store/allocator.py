"""Allocates the pool's space: a chain of ranges and holes, in the order of their offsets.

LMCache's allocator will not do. It cannot tell what lies beside a hole or put an object at a given
place, and `compactor.py` needs both.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from sortedcontainers import SortedList

from lmcache_ascend.store.chain import Chain, Link
from lmcache_ascend.store.objects import PoolRange, aligned

# Where sizes are mixed, this share of the pool may stay free. Small objects take the smallest
# holes, so large holes gather there, and large objects seldom need anything to be moved.
SPARE_SHARE = 1 / 32

# Gives up ranges of about this many bytes. It may stop early, even with an empty list, so as not
# to hold up the store. None means that nothing can be evicted.
Evict = Callable[[int], list[PoolRange] | None]


class Pool(Protocol):
    """What the store's logic knows of `process.pool.SharedPool`."""

    size: int
    wanted_bytes: int
    view: memoryview
    has_huge_pages: bool


class Hole(Link):
    """Free space. No two holes are neighbours."""

    offset: int
    size: int


class Allocator:
    def __init__(self, pool: Pool) -> None:
        self.size = self.free_bytes = pool.size
        self.chain: Chain[PoolRange | Hole] = Chain()
        self._pool = pool
        self._spare_bytes = 0.0  # that `allocate` leaves free if it can evict instead
        self._holes = SortedList()  # of (size, offset, hole)
        hole = Hole(0, pool.size)
        self.chain.prepend(hole)
        self._list(hole)

    def has_hole(self, size: int) -> bool:
        return bool(self._holes) and self._holes[-1][0] >= size

    def holes(self) -> Iterator[Hole]:
        """Largest first."""
        return (hole for _, _, hole in reversed(self._holes))

    def allocate(self, size: int, count: int, evict: Evict) -> list[PoolRange]:
        """Up to `count` ranges. The caller must set the `node` of each, and `free` it in the end.

        It evicts no more bytes than it is asked for, so it gives fewer if the holes are too small.
        """
        needed = aligned(size)
        lacking_bytes = count * needed - max(0, self.free_bytes - int(self._spare_bytes))
        evicted = (evict(lacking_bytes) or []) if lacking_bytes > 0 else []
        # In a full pool most saves fit what they evict, and then no hole is made.
        granted = [allocation for allocation in evicted if allocation.size == size][:count]
        if len(granted) < len(evicted):
            kept = set(granted)
            self.free(allocation for allocation in evicted if allocation not in kept)
        while len(granted) < count and (hole := self._smallest_hole(needed)):
            fitting = min(count - len(granted), hole.size // needed)
            granted += self._fill(hole, [PoolRange(0, size) for _ in range(fitting)])
        if len(granted) < count and self.free_bytes >= needed:
            self._spare_bytes = SPARE_SHARE * self.size
        elif self._spare_bytes:  # none is left once the pool has turned over without needing it
            self._spare_bytes = max(0, self._spare_bytes - SPARE_SHARE * count * needed)
        return granted

    def free(self, allocations: Iterable[PoolRange]) -> None:
        for allocation in allocations:
            hole = Hole(allocation.offset, aligned(allocation.size))
            self.free_bytes += hole.size
            hole.link_before(allocation)
            allocation.unlink()
            for neighbour in hole.before, hole.after:
                if isinstance(neighbour, Hole):
                    self._unlist(neighbour)
                    neighbour.unlink()
                    hole.offset = min(hole.offset, neighbour.offset)
                    hole.size += neighbour.size
            self._list(hole)

    def move(self, allocation: PoolRange, hole: Hole) -> None:
        """Copies an unpinned range to the start of a hole that is not its neighbour."""
        self._pool.view[hole.offset : hole.offset + allocation.size] = self.view(allocation)
        self.free([allocation])
        self._fill(hole, [allocation])

    def view(self, allocation: PoolRange) -> memoryview:
        return self._pool.view[allocation.offset : allocation.offset + allocation.size]

    def check_integrity(self, in_use: Sequence[PoolRange]) -> None:
        """Asserts that these ranges are all that is allocated, and that holes fill the rest."""
        links = list(self.chain)
        holes = [link for link in links if isinstance(link, Hole)]
        sizes = [link.size if isinstance(link, Hole) else aligned(link.size) for link in links]
        offsets = [*(link.offset for link in links), self.size]
        assert offsets == [0, *itertools.accumulate(sizes)], "ranges overlap or leave a gap"
        assert len(links) == len(in_use) + len(holes), "space is lost"
        assert set(links) == {*in_use, *self.holes()}, "a range or a hole is not in the chain"
        assert not any(isinstance(hole.after, Hole) for hole in holes), "holes are not merged"
        assert self.free_bytes == sum(hole.size for hole in holes), "free bytes are miscounted"

    def _smallest_hole(self, size: int) -> Hole | None:
        """The smallest that fits, which leaves large holes to large objects."""
        return self._holes[self._holes.bisect_left((size,))][2] if self.has_hole(size) else None

    def _fill(self, hole: Hole, allocations: list[PoolRange]) -> list[PoolRange]:
        """Puts these ranges at the start of the hole, which keeps what is left."""
        self._unlist(hole)
        for allocation in allocations:
            size = aligned(allocation.size)
            allocation.offset = hole.offset
            allocation.link_before(hole)
            hole.offset += size
            hole.size -= size
            self.free_bytes -= size
        if hole.size:
            self._list(hole)
        else:
            hole.unlink()
        return allocations

    def _list(self, hole: Hole) -> None:
        self._holes.add((hole.size, hole.offset, hole))

    def _unlist(self, hole: Hole) -> None:
        self._holes.remove((hole.size, hole.offset, hole))
