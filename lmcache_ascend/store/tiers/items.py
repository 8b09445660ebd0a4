"""Turns objects in the pool into what a lower tier's calls take."""

from collections import deque

from lmcache_ascend.core.keys import digest
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import ObjectSpec, StoredObject
from lmcache_ascend.store.tiers.base import Item

BATCH_OBJECTS = 256  # the most in one call


def name_of(stored: StoredObject, owner: bytes) -> bytes:
    return owner + stored.spec.object_name(stored.node.id.key)


def item_of(stored: StoredObject, owner: bytes, memory: MemoryTier) -> Item:
    name, data = name_of(stored, owner), memory.allocator.view(stored.allocation)
    return Item(name, data, stored.used_at, stored.computed_at, stored.node.model)


def marker_name(key: bytes, spec: ObjectSpec | None, owner: bytes) -> bytes:
    """Names a one-byte object that says: this spec, or with None any, has saved this first chunk.

    An engine that finds the marker for any spec but none for its own knows that layouts differ.
    """
    return owner + digest(b"mark", key, spec.name if spec else b"")


def take_batch(objects: deque[StoredObject], max_bytes: int) -> list[StoredObject]:
    """Removes and returns the first objects, at least one."""
    batch = [objects.popleft()]
    size = batch[0].allocation.size
    while objects and len(batch) < BATCH_OBJECTS:
        size += objects[0].allocation.size
        if size > max_bytes:
            break
        batch.append(objects.popleft())
    return batch
