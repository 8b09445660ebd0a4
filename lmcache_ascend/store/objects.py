"""The records that the store keeps, and the names of what it stores."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

import msgspec

from lmcache_ascend.core.keys import digest
from lmcache_ascend.store.protocol import GroupShape, Shard

if TYPE_CHECKING:
    from lmcache_ascend.store.manager import Space
    from lmcache_ascend.store.tiers.tier import Job

# A chunk's key, its index, and whether this is the resume point at its end or the chunk itself.
Place = tuple[bytes, int, bool]


@dataclass(frozen=True)
class Kind:
    """One group of one shard. Its name covers the sizes, so a hit never has another size."""

    name: bytes
    fingerprint: bytes
    shape: GroupShape
    is_resume_point: bool

    @classmethod
    def of(cls, shard: Shard, shape: GroupShape) -> "Kind":
        cut = shape.cut
        sizes = (shape.group, shape.block_bytes, cut.blocks_per_chunk, cut.tail_blocks or 0)
        name = digest(shard.fingerprint, b"%d %d %d %d" % sizes)
        return cls(name, shard.fingerprint, shape, cut.tail_blocks is not None)


class Needs:
    """The objects that some shards need: `full` at every chunk, `tail` where they resume."""

    def __init__(self, kinds: Iterable[Kind]) -> None:
        distinct = {kind.name: kind for kind in kinds}
        self.full = [kind for kind in distinct.values() if not kind.is_resume_point]
        self.tail = [kind for kind in distinct.values() if kind.is_resume_point]
        self.full_names = frozenset(kind.name for kind in self.full)
        self.tail_names = frozenset(kind.name for kind in self.tail)
        self.names = frozenset(distinct)


class Node(msgspec.Struct, eq=False):
    """What host memory has of one place, for all shards: the unit of pinning and eviction."""

    place: Place
    parent: Place | None  # is evicted after this node
    model: str
    ready: dict[bytes, "Stored"] = {}  # by the name of their kind
    arriving: dict[bytes, "Stored"] = {}  # being saved, or read from a lower tier
    pins: int = 0
    is_cleared: bool = False  # out of the index, and freed with its last pin


class Stored(msgspec.Struct, eq=False):
    """One object in the pool."""

    node: Node
    kind: Kind
    space: "Space"
    read: "Job | None" = None  # while it arrives from a lower tier
    tiers: int = 0  # a bit for each lower tier that has it, or soon will
    checked_at: float = 0.0  # when that was last known


def object_name(key: bytes, kind: Kind) -> bytes:
    """An object's name in lower tiers."""
    return digest(key, kind.name)


K = TypeVar("K")
V = TypeVar("V")


@dataclass
class Recent(Generic[K, V]):
    """A mapping that keeps only its latest entries."""

    limit: int
    entries: OrderedDict[K, V] = field(default_factory=OrderedDict)

    def get(self, key: K) -> V | None:
        return self.entries.get(key)

    def put(self, key: K, value: V) -> None:
        self.entries[key] = value
        self.entries.move_to_end(key)
        if len(self.entries) > self.limit:
            self.entries.popitem(last=False)
