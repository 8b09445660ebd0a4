"""Cuts a transfer into batches, each of which is one kernel launch and fits one device buffer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.npu.pool import Pool

DIRECT, STAGED, BOUNCE = ROUTES = ("direct", "staged", "bounce")

# These bound the kernel's table. A batch is closed once it has reached either, and its last piece
# has at most MAX_BLOCKS + 1 blocks of its own.
MAX_RUNS = 64
MAX_BLOCKS = 4096
MAX_BLOCK_IDS = 2 * MAX_BLOCKS + 1


class Copy(NamedTuple):
    """These blocks lie one after another in the pool from `offset`, which need not be aligned."""

    group: int
    block_ids: Sequence[int]
    offset: int


@dataclass(slots=True)
class Run:
    """`nbytes` of some blocks, from `begin` bytes into the first, and where they lie packed."""

    group: GroupPlanes
    block_ids: list[int]
    begin: int
    nbytes: int
    packed: int  # a mapped address on the direct route, else an offset in the device buffer


@dataclass(slots=True)
class Span:
    """Bytes that are adjacent both in the buffer and in the pool: one DMA."""

    buffer_offset: int
    pool_offset: int
    nbytes: int


class Batch:
    def __init__(self, route: str) -> None:
        self.route = route
        self.runs: list[Run] = []
        self.spans: list[Span] = []
        self.nbytes = 0
        self.num_blocks = 0

    def add(self, group: GroupPlanes, copy: Copy, done: int, nbytes: int, pool: Pool) -> None:
        """Adds the bytes [done, done + nbytes) of a copy, which lie in one segment of the pool."""
        offset = copy.offset + done
        segment, within = divmod(offset, pool.segment_bytes)
        first, begin = divmod(done, group.block_bytes)
        block_ids = copy.block_ids[first : -(-(done + nbytes) // group.block_bytes)]
        packed = (pool.mapped[segment] or 0) + within if self.route == DIRECT else self.nbytes
        run = self.runs[-1] if self.runs else None
        if (
            run
            and run.group is group
            and (within or self.route != DIRECT)
            and run.packed + run.nbytes == packed
            and begin == 0 == (run.begin + run.nbytes) % group.block_bytes
        ):
            run.block_ids.extend(block_ids)
            run.nbytes += nbytes
        else:
            self.runs.append(Run(group, list(block_ids), begin, nbytes, packed))

        span = self.spans[-1] if self.spans else None
        if span and span.pool_offset + span.nbytes == offset and within:
            span.nbytes += nbytes
        else:
            self.spans.append(Span(self.nbytes, offset, nbytes))
        self.nbytes += nbytes
        self.num_blocks += len(block_ids)


def plan(
    groups: Mapping[int, GroupPlanes], copies: Sequence[Copy], pool: Pool, route: str, capacity: int
) -> list[Batch]:
    """Batches of at most `capacity` bytes. They bounce where the pool is not registered."""
    batches: list[Batch] = []
    filling: dict[str, Batch] = {}
    for copy in sorted(copies, key=attrgetter("offset")):
        group = groups[copy.group]
        done, total = 0, len(copy.block_ids) * group.block_bytes
        while done < total:
            # Segments are registered one by one, so neither a DMA nor a kernel may run across two.
            segment, within = divmod(copy.offset + done, pool.segment_bytes)
            end = min(total, done + pool.segment_bytes - within)
            way = BOUNCE if pool.mapped[segment] is None else route
            batch = filling.get(way)
            if batch and (nbytes := _fit(batch, done, end, group.block_bytes, capacity)):
                batch.add(group, copy, done, nbytes, pool)
                done += nbytes
            else:
                filling[way] = Batch(way)
                batches.append(filling[way])
    return batches


def _fit(batch: Batch, done: int, end: int, block_bytes: int, capacity: int) -> int:
    """How much of [done, end) the batch should take. An empty one always takes something."""
    if len(batch.runs) >= MAX_RUNS or batch.num_blocks >= MAX_BLOCKS:
        return 0
    most = min(capacity, MAX_BLOCKS * block_bytes)
    room = min(most, capacity - batch.nbytes)
    if end - done <= room:
        return end - done
    # Small DMAs are slow, so a cut leaves a fair piece on each side. Whole blocks suit torch best.
    least = max(1, most // 8)
    nbytes = min(room, end - done - least)
    whole_blocks = nbytes - (done + nbytes) % block_bytes
    if whole_blocks >= least:
        return whole_blocks
    return 0 if batch.runs else nbytes
