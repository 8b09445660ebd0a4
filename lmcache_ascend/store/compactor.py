"""Makes a hole for an object when the pool's free bytes are scattered.

Eviction follows the policy and not the addresses, so in an aged pool it would give up much of the
pool before a large hole appeared. Instead it frees a few bytes anywhere, and the unpinned objects
of one stretch move there:

    before   |P|a|b| |c|P| |x| |y| |       P is pinned
    after    |P|       |P|a|x|b|y|c|

Each search goes on from the last stretch, so the large objects end up side by side.
"""

from lmcache_ascend.store.allocator import SPARE_SHARE, Allocator, Evict, Hole
from lmcache_ascend.store.chain import Link
from lmcache_ascend.store.objects import PoolRange, aligned
from lmcache_ascend.store.slices import SLICE_WORK, Steps

# Evicting is much cheaper than copying, and often makes the hole. So before anything is moved, an
# object evicts up to this many times its size, while less than `SPARE_SHARE` is free.
_EVICTED_SIZES = 2
_MAX_PLANS = 32  # stretches that are tried before more is evicted

_EVICTION_WORK = 16  # covers the candidates that one call passes over
_BYTES_PER_WORK = 8 << 10  # of a copy

_Stretch = list[PoolRange | Hole]  # neighbours, none of them pinned
_Moves = list[tuple[PoolRange, Hole]]


class Compactor:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._cursor: Link = allocator.chain.end  # the next stretch starts after it. Never a hole
        self._useless_bytes = 0  # free, but in holes that took no stretch's objects

    def make_hole(self, size: int, evicted_bytes: int, evict: Evict) -> Steps[bool]:
        """Ends with a hole of this size, or with False if pinned objects leave no place for one.

        `evicted_bytes` is what has been evicted for this object already.
        """
        allocator = self._allocator
        while not allocator.has_hole(size):
            self._useless_bytes = min(self._useless_bytes, allocator.free_bytes)
            spare_bytes = allocator.free_bytes - self._useless_bytes
            may_evict_more = (
                evicted_bytes < _EVICTED_SIZES * size and spare_bytes < SPARE_SHARE * allocator.size
            )
            if (spare_bytes < size or may_evict_more) and (evicted := evict(1)) is not None:
                allocator.free(evicted)
                evicted_bytes += sum(aligned(allocation.size) for allocation in evicted)
                yield _EVICTION_WORK + len(evicted)
            elif spare_bytes < size or not (yield from self._compact(size)):
                return False
        return True

    def _compact(self, size: int) -> Steps[bool]:
        """Moves objects out of a stretch, if the holes can take them. False if none is found."""
        for _ in range(_MAX_PLANS):
            stretch = yield from self._find_stretch(size)
            if stretch is None:
                return False
            if (moves := self._plan(stretch)) is not None:
                self._useless_bytes = 0
                yield len(stretch) + self._move(moves)
                return True
            self._cursor = _largest_first(stretch)[0]
            yield len(stretch)
        self._useless_bytes = self._allocator.free_bytes
        return True

    def _find_stretch(self, size: int) -> Steps[_Stretch | None]:
        """The next one of this size, in one round of the pool."""
        end, passed_bytes = self._allocator.chain.end, 0
        while passed_bytes <= self._allocator.size + size:
            if self._cursor.after is None:  # its object has been freed
                self._cursor = next(self._allocator.holes(), end).before
            stretch: _Stretch = []
            link, found_bytes = self._cursor.after, 0
            while isinstance(link, Hole) or (
                found_bytes < size and link is not end and not link.node.pins
            ):
                stretch.append(link)
                found_bytes += aligned(link.size)
                link = link.after
            if found_bytes >= size:
                return stretch
            self._cursor = link
            passed_bytes += found_bytes + (0 if link is end else aligned(link.size))
            yield 1 + len(stretch)
        return None

    def _plan(self, stretch: _Stretch) -> _Moves | None:
        """A hole elsewhere for each of the stretch's objects, or None if some do not fit."""
        inside = set(stretch)
        holes = (hole for hole in self._allocator.holes() if hole not in inside)
        moves: _Moves = []
        hole, room = None, 0
        for allocation in _largest_first(stretch):
            size = aligned(allocation.size)
            if room < size and (hole := next(holes, None)):
                room = hole.size
            if hole is None or room < size:
                return None
            room -= size
            moves.append((allocation, hole))
        return moves

    def _move(self, moves: _Moves) -> int:
        """Makes one slice of the moves, and returns the work. The rest must be planned anew."""
        work = 0
        for allocation, hole in moves:
            self._allocator.move(allocation, hole)
            work += 2 + allocation.size // _BYTES_PER_WORK
            if work >= SLICE_WORK:
                break
        return work


def _largest_first(stretch: _Stretch) -> list[PoolRange]:
    allocations = (link for link in stretch if isinstance(link, PoolRange))
    return sorted(allocations, key=lambda allocation: -allocation.size)
