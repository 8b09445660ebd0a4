"""The records of what the store holds.

An object is one chunk of one KV cache group of one shard. A node holds the objects of one chunk,
or of one resume point, for all groups and shards.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from lmcache_ascend.core.keys import digest
from lmcache_ascend.protocol.messages import GroupShape, Shard
from lmcache_ascend.store.chain import Chain, Link

ALIGN_BYTES = 4096
_NEVER = 2**63 - 1


def aligned(size: int) -> int:
    """The bytes that an object of this size takes in the pool."""
    return -(-size // ALIGN_BYTES) * ALIGN_BYTES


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


class Epoch:
    """The time between two clears. Ending it makes all of its nodes invalid at once."""

    def __init__(self) -> None:
        self.is_over = False


# The records below are structs, which are quick to make. A save makes some for every chunk.
# The garbage collector does not see them, since one pass over a million would hold up the store.
# So whoever drops a node must break its cycles: empty `ready` and `arriving`, and drop its marks.


class NodeId(msgspec.Struct, frozen=True, gc=False):
    key: bytes  # of the chunk
    chunk: int  # the chunk's index in its prompt
    is_resume_point: bool  # the resume point at the chunk's end, and not the chunk itself


class Node(Link):
    """The unit of pinning and eviction. Nodes compare and hash by identity.

    Its links and its `batch` belong to the built-in policies.
    """

    id: NodeId
    parent: NodeId | None  # the chunk before, or a resume point's own chunk. It may be absent
    model: str
    owner: bytes = b""  # see `keys.owner_of`. Empty if the engine is of the first release
    ready: dict[bytes, "StoredObject"] = msgspec.field(default_factory=dict)  # by spec name
    # Being saved, or read from a lower tier.
    arriving: dict[bytes, "StoredObject"] = msgspec.field(default_factory=dict)
    pins: int = 0
    is_candidate: bool = False  # the eviction policy holds it
    is_removed: bool = False  # from the index and the policy while pinned; freed with its last pin
    epoch: Epoch = Epoch()  # the index sets its own
    mark: "Mark | None" = None  # an engine will save it again, so it goes first. See exclusive.py
    batch: Any = None
    quota_mark: "Mark | None" = None  # its place among its tenant's nodes. See policy/quota.py
    computed_at: int = _NEVER  # of its oldest object, as in `StoredObject`
    released_at: float = 0.0  # its last use, on the store's clock

    def __repr__(self) -> str:
        return f"Node({self.id}, pins={self.pins})"

    @property
    def is_invalid(self) -> bool:
        """Whether it is out of the index for good, and keeps its bytes only for its pins."""
        return self.is_removed or self.epoch.is_over

    @property
    def size_bytes(self) -> int:
        return sum(stored.allocation.size for stored in self.ready.values())

    def find(self, spec: ObjectSpec) -> "StoredObject | None":
        """The object of this spec, whether it is ready or still arriving."""
        return self.ready.get(spec.name) or self.arriving.get(spec.name)


class Mark(Link):
    """A node's place in a queue of victims other than the policy's."""

    node: Node
    queue: "Chain[Mark]"


class PoolRange(Link):
    """A range of the pool. Its offset may change whenever its node is not pinned."""

    offset: int
    size: int
    node: Node | None = None


class StoredObject(msgspec.Struct, eq=False, gc=False):
    node: Node
    spec: ObjectSpec
    allocation: PoolRange
    computed_at: int = 0  # nanoseconds since the epoch, or 0 if unknown
    tier_bits: int = 0  # a bit for each lower tier that has the object, or soon will
    ownerless_bits: int = 0  # those of these tiers that have it under a name with no owner
    checked_at: float = 0.0  # when `tier_bits` was last known to be true
    used_at: int = 0  # the last use that lower tiers were told of, as in `tiers.Use`


class AbsentObject(msgspec.Struct, gc=False):
    """An object that a pinned node lacks."""

    node: Node
    spec: ObjectSpec
    computed_at: int = 0  # for a read, the tier tells
