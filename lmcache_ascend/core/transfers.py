"""What the scheduler side tells the workers to move."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lmcache_ascend.core.groups import Chunking

# By group, as vLLM keeps them: the block id at each position of a request.
BlockTables = Sequence[Sequence[int]]

# By pool generation, shard fingerprint and group: the pool offset of each leased object.
Places = Mapping[int, Mapping[bytes, Mapping[int, Sequence[int]]]]

NULL_BLOCK = 0  # vLLM's shared placeholder for positions that a group no longer needs


class Hit(NamedTuple):
    """The stores' answer to a lookup. Chunks from the first asked up to `end_chunk` are leased."""

    end_chunk: int
    known_chunk: int  # where this prompt leaves the known ones, resume point or not
    places: Places = {}  # noqa: RUF012
    tiers: Sequence[str] = ()  # for each leased chunk
    miss_reason: str | None = None


class Part(NamedTuple):
    """The blocks that one leased object fills."""

    group: int
    object_index: int  # among the group's leased objects
    skipped_blocks: int  # at the object's head: the device has them already
    block_ids: Sequence[int]


class Load(NamedTuple):
    request_id: str
    lease: int
    places: Places  # empty if there is nothing to load from, which fails the load
    parts: list[Part]


# One request's new objects, from head to tail: key, chunk index, group, the key before it,
# and source blocks. Plain tuples, which are the cheapest to build and to pickle.
Save = list[tuple[bytes, int, int, bytes, Sequence[int]]]


def parts_of(
    chunking: Chunking, tables: BlockTables, first_chunk: int, start: int, end: int
) -> Iterator[Part]:
    """Maps a lease that begins at `first_chunk` onto the blocks of tokens start..end-1."""
    end_chunk = -(-end // chunking.tokens)
    for group, cut in chunking.cuts.items():
        span, table = chunking.groups[group].span, tables[group]
        low, high = start // span, -(-end // span)
        chunks = range(first_chunk if cut.tail_blocks is None else end_chunk - 1, end_chunk)
        for index, chunk in enumerate(chunks):
            positions = cut.positions(chunk)
            first, last = max(positions.start, low), min(positions.stop, high)
            while first < last and table[first] == NULL_BLOCK:
                first += 1
            if first < last:
                yield Part(group, index, first - positions.start, table[first:last])
