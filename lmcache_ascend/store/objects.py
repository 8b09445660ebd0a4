"""The records of what the store holds.

An object is one chunk of one KV cache group of one shard. A node holds the objects of one chunk,
or of one resume point, for all groups and shards.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from lmcache_ascend.core.keys import digest
from lmcache_ascend.protocol.messages import GroupShape, Shard

ALIGN_BYTES = 4096


def aligned(size: int) -> int:
    """The bytes that an object of this size takes in the pool."""
    return -(-size // ALIGN_BYTES) * ALIGN_BYTES


class PoolRange(NamedTuple):
    """A range of the pool."""

    handle: int  # LMCache's key. Not an object's name, since a range passes from one to the next
    offset: int
    size: int


@dataclass(frozen=True)
class ObjectSpec:
    """What the objects of one group of one shard have in common."""

    name: bytes  # covers the sizes, so that a hit never has another size
    fingerprint: bytes  # of the shard
    shape: GroupShape
    is_resume_point: bool  # an object for each resume point, and not for each chunk
    chunk_bytes: int | None  # None for resume points, whose window is cut short near the start

    @classmethod
    def of(cls, shard: Shard, shape: GroupShape) -> "ObjectSpec":
        extent = shape.extent
        sizes = (shape.group, shape.block_bytes, extent.blocks_per_chunk, extent.tail_blocks or 0)
        name = digest(shard.fingerprint, b"%d %d %d %d" % sizes)
        is_resume_point = extent.tail_blocks is not None
        chunk_bytes = None if is_resume_point else shape.object_bytes(0)
        return cls(name, shard.fingerprint, shape, is_resume_point, chunk_bytes)

    def object_name(self, key: bytes) -> bytes:
        """The name in lower tiers of the object for the chunk with this key."""
        return digest(key, self.name)


class RequiredSpecs:
    """The objects that a hit needs for some shards: `full` at every chunk, `tail` at its end."""

    def __init__(self, specs: Iterable[ObjectSpec] = ()) -> None:
        distinct = {spec.name: spec for spec in specs}
        self.full = [spec for spec in distinct.values() if not spec.is_resume_point]
        self.tail = [spec for spec in distinct.values() if spec.is_resume_point]
        self.all = self.full + self.tail
        self.full_names = frozenset(spec.name for spec in self.full)
        self.tail_names = frozenset(spec.name for spec in self.tail)
        self.names = frozenset(distinct)


# The records below are structs, which are quick to make. A save makes some for every chunk.


class NodeId(msgspec.Struct, frozen=True, gc=False):
    key: bytes  # of the chunk
    chunk: int  # the chunk's index in its prompt
    is_resume_point: bool  # the resume point at the chunk's end, and not the chunk itself


class Node(msgspec.Struct, eq=False):
    """The unit of pinning and eviction. Nodes compare and hash by identity."""

    id: NodeId
    parent: NodeId | None  # the chunk before, or a resume point's own chunk. It may be absent
    model: str
    ready: dict[bytes, "StoredObject"] = {}  # by the name of their spec
    arriving: dict[bytes, "StoredObject"] = {}  # being saved, or read from a lower tier
    pins: int = 0
    is_candidate: bool = False  # the eviction policy holds it
    is_invalid: bool = False  # out of the index, and freed with its last pin

    @property
    def size_bytes(self) -> int:
        return sum(stored.allocation.size for stored in self.ready.values())

    def find(self, spec: ObjectSpec) -> "StoredObject | None":
        """The object of this spec, whether it is ready or still arriving."""
        return self.ready.get(spec.name) or self.arriving.get(spec.name)


class StoredObject(msgspec.Struct, eq=False):
    node: Node
    spec: ObjectSpec
    allocation: PoolRange
    tier_bits: int = 0  # a bit for each lower tier that has the object, or soon will
    checked_at: float = 0.0  # when `tier_bits` was last known to be true


class AbsentObject(msgspec.Struct):
    """An object that a pinned node lacks."""

    node: Node
    spec: ObjectSpec
