"""Splits a transfer's copies into batches. A batch is one launch and fits one staging buffer.

This is arithmetic only: nothing here touches the device.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import msgspec

from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.npu.pool import MappedPool
from lmcache_ascend.npu.routes import Route

# These bound the kernel's table. A batch takes no more once it has MAX_RANGES or MAX_BLOCKS, and
# the last piece that it took added at most MAX_BLOCKS + 1 blocks.
MAX_RANGES = 64
MAX_BLOCKS = 4096
MAX_BLOCK_IDS = 2 * MAX_BLOCKS + 1

# Small DMAs are slow, so a copy is split only into pieces of at least 1/8 of a full batch.
_MAX_PIECES_PER_BATCH = 8


class Copy(NamedTuple):
    """Blocks of one group that lie back to back in the pool from `offset`, aligned or not."""

    group: int
    block_ids: Sequence[int]
    offset: int


class BlockRange(msgspec.Struct, gc=False):
    """What a copier moves: `nbytes` of some blocks, starting `begin` bytes into the first."""

    group: GroupPlanes
    block_ids: list[int]
    begin: int
    nbytes: int
    packed: int  # where they lie back to back: a device address if direct, else a staging offset


class Span(msgspec.Struct, gc=False):
    """What one DMA or CPU copy moves: bytes that are adjacent both in a buffer and in the pool."""

    buffer_offset: int
    pool_offset: int
    nbytes: int


class Batch:
    """The same bytes, described as ranges on the cache's side and as spans on the pool's."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.is_direct = route is Route.DIRECT  # asked in hot loops, where enums are slow
        self.ranges: list[BlockRange] = []
        self.spans: list[Span] = []
        self.nbytes = 0
        self.num_blocks = 0

    def add(self, group: GroupPlanes, copy: Copy, done: int, nbytes: int, pool: MappedPool) -> None:
        """Adds the bytes [done, done + nbytes) of a copy, which lie in one segment of the pool.

        They extend the last range and the last span where they follow on. Nothing that addresses
        the pool is extended into a new segment, which is where `within` is 0.
        """
        offset = copy.offset + done
        segment, within = divmod(offset, pool.segment_bytes)
        block_bytes = group.block_bytes
        first, begin = divmod(done, block_bytes)
        block_ids = copy.block_ids[first : -(-(done + nbytes) // block_bytes)]
        packed = pool.device_addresses[segment] + within if self.is_direct else self.nbytes
        last = self.ranges[-1] if self.ranges else None
        if (
            last
            and last.group is group
            and (within or not self.is_direct)
            and last.packed + last.nbytes == packed
            and begin == 0 == (last.begin + last.nbytes) % block_bytes
        ):
            last.block_ids.extend(block_ids)
            last.nbytes += nbytes
        else:
            self.ranges.append(BlockRange(group, list(block_ids), begin, nbytes, packed))

        span = self.spans[-1] if self.spans else None
        if span and span.pool_offset + span.nbytes == offset and within:
            span.nbytes += nbytes
        else:
            self.spans.append(Span(self.nbytes, offset, nbytes))
        self.nbytes += nbytes
        self.num_blocks += len(block_ids)


def split_into_batches(
    groups: Mapping[int, GroupPlanes],
    copies: Sequence[Copy],
    pool: MappedPool,
    capacity: int,
    bounces: bool,
) -> list[Batch]:
    """Returns batches of at most `capacity` bytes that cover the copies.

    Each takes the route of its segments of the pool, unless `bounces` is set.
    """
    batches: list[Batch] = []
    filling: dict[Route, Batch] = {}
    for copy in _join_neighbours(groups, copies):
        group = groups[copy.group]
        block_bytes = group.block_bytes
        done, total = 0, len(copy.block_ids) * block_bytes
        while done < total:
            # Segments are registered one by one, so neither a DMA nor a kernel may run across two.
            segment, within = divmod(copy.offset + done, pool.segment_bytes)
            end = min(total, done + pool.segment_bytes - within)
            route = Route.BOUNCE if bounces else pool.routes[segment]
            batch = filling.get(route)
            if not (batch and (nbytes := _bytes_to_take(batch, done, end, block_bytes, capacity))):
                batch = filling[route] = Batch(route)
                batches.append(batch)
                nbytes = _bytes_to_take(batch, done, end, block_bytes, capacity)
            batch.add(group, copy, done, nbytes, pool)
            done += nbytes
            if done < end:  # the batch is full
                del filling[route]
    return batches


def _join_neighbours(groups: Mapping[int, GroupPlanes], copies: Sequence[Copy]) -> list[Copy]:
    """Sorts the copies by offset, and makes one of those that follow on, as most chunks do."""
    joined: list[Copy] = []
    last_group, last_end, last_ids = None, None, list[int]()
    for group, block_ids, offset in sorted(copies, key=attrgetter("offset")):
        if offset != last_end or group != last_group:
            last_group, last_ids = group, []
            joined.append(Copy(group, last_ids, offset))
        last_ids.extend(block_ids)
        last_end = offset + len(block_ids) * groups[group].block_bytes
    return joined


def _bytes_to_take(batch: Batch, done: int, end: int, block_bytes: int, capacity: int) -> int:
    """How much of [done, end) the batch should take. An empty batch always takes something."""
    if len(batch.ranges) >= MAX_RANGES or batch.num_blocks >= MAX_BLOCKS:
        return 0
    room = min(capacity - batch.nbytes, MAX_BLOCKS * block_bytes)
    if end - done <= room:
        return end - done
    min_piece = min(capacity, MAX_BLOCKS * block_bytes) // _MAX_PIECES_PER_BATCH or 1
    nbytes = min(room, end - done - min_piece)
    # The split is best made between blocks, because the torch copier is fastest on whole ones.
    whole_blocks = nbytes - (done + nbytes) % block_bytes
    if whole_blocks >= min_piece:
        return whole_blocks
    return 0 if batch.ranges else nbytes
