"""Loads and saves, as the scheduler describes them to the workers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec

from lmcache_ascend.core.groups import Chunking, Retention
from lmcache_ascend.core.keys import OWNER_BYTES

# By group, as vLLM keeps them: the block id at each position of a request.
BlockTables = Sequence[Sequence[int]]

# By pool generation, shard fingerprint and group: the pool offset of each leased object.
PoolOffsets = Mapping[int, Mapping[bytes, Mapping[int, Sequence[int]]]]

NULL_BLOCK = 0  # vLLM's shared placeholder for positions that a group no longer needs


class Origin(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The request that a lookup or a save is for. Lower tiers take or shed its prefix whole."""

    request: int  # unique within the engine
    owner: Annotated[bytes, msgspec.Meta(min_length=OWNER_BYTES, max_length=OWNER_BYTES)]


# Objects are Structs, since a long prompt has hundreds and a NamedTuple is slow to pickle.
class ObjectToLoad(msgspec.Struct, frozen=True, gc=False):
    """One leased object, and the blocks that it fills."""

    group: int
    object_index: int  # among the group's leased objects
    skipped_blocks: int  # at the object's head: the device has them already
    block_ids: Sequence[int]


class Load(NamedTuple):
    """Every rank copies its shard of a lease into a request's blocks, and releases the lease."""

    request_id: str
    lease: int | None  # None if there is nothing to load from, which fails the load
    offsets: PoolOffsets
    objects: list[ObjectToLoad]

    @classmethod
    def failing(cls, request_id: str, block_ids: Sequence[int]) -> "Load":
        """A load with no source. It names its blocks, since some releases report by block id."""
        return cls(request_id, None, {}, [ObjectToLoad(0, 0, 0, block_ids)])

    @property
    def block_ids(self) -> list[int]:
        return [block_id for each in self.objects for block_id in each.block_ids]


class ObjectToSave(msgspec.Struct, frozen=True, gc=False):
    key: bytes
    chunk: int
    group: int
    previous_key: bytes  # of the chunk before; empty for the first
    block_ids: Sequence[int]
    computed_at: int | None = None  # as in `NewObject`


class Save(NamedTuple):
    """The objects of one request that are whole once this step has run, from head to tail."""

    request_id: str
    objects: list[ObjectToSave]
    origin: Origin | None = None


def objects_to_load(
    chunking: Chunking, tables: BlockTables, first_chunk: int, start: int, end: int
) -> Iterator[ObjectToLoad]:
    """Maps a lease that begins at `first_chunk` onto the blocks of tokens start..end-1."""
    end_chunk = -(-end // chunking.tokens)
    for group, extent in chunking.extents.items():
        span, table = chunking.groups[group].span, tables[group]
        low, high = start // span, -(-end // span)
        chunks = range(first_chunk if extent.tail_blocks is None else end_chunk - 1, end_chunk)
        for index, chunk in enumerate(chunks):
            positions = extent.positions(chunk)
            first = positions.start if positions.start > low else low
            last = positions.stop if positions.stop < high else high
            while first < last and table[first] == NULL_BLOCK:
                first += 1
            if first < last:
                yield ObjectToLoad(group, index, first - positions.start, table[first:last])


def blocks_after(chunking: Chunking, tables: BlockTables, tokens: int) -> list[int]:
    """The blocks of every group, from the one that holds the token at this position on."""
    blocks: list[int] = []
    for group, table in zip(chunking.groups, tables, strict=False):
        # All blocks of a group that keeps nothing count, since its table may be a ring.
        blocks += table[0 if group.retention is Retention.NONE else tokens // group.span :]
    return [block_id for block_id in blocks if block_id != NULL_BLOCK]
