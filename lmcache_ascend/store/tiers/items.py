"""Turns objects in the pool into what a lower tier's calls take."""

from collections.abc import Iterator, Sequence

from lmcache_ascend.core.keys import digest
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import NodeId, ObjectSpec, StoredObject
from lmcache_ascend.store.tiers.base import Item

_BATCH_OBJECTS = 64


def item_of(stored: StoredObject, memory: MemoryTier) -> Item:
    node_id, data = stored.node.id, memory.allocator.view(stored.allocation)
    return Item(stored.spec.object_name(node_id.key), depth_of(node_id), data)


def depth_of(node_id: NodeId) -> int:
    """A resume point is deeper than its chunk, and less deep than the next chunk."""
    return 2 * node_id.chunk + node_id.is_resume_point


def marker_name(key: bytes, spec: ObjectSpec | None) -> bytes:
    """Names a one-byte object that says: this spec, or with None any, has saved this first chunk.

    An engine that finds the marker for any spec but none for its own knows that layouts differ.
    """
    return digest(b"mark", key, spec.name if spec else b"")


def batches(objects: Sequence[StoredObject], max_bytes: int) -> Iterator[list[StoredObject]]:
    batch: list[StoredObject] = []
    size = 0
    for stored in objects:
        if batch and (size + stored.allocation.size > max_bytes or len(batch) == _BATCH_OBJECTS):
            yield batch
            batch, size = [], 0
        batch.append(stored)
        size += stored.allocation.size
    if batch:
        yield batch
