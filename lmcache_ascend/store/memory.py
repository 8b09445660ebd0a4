"""The memory tier: takes objects into the pool, and keeps them while they are pinned or wanted.

pin_or_add -> reserve -> (the bytes are written) -> publish or abandon -> unpin
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from lmcache_ascend.store.allocator import Allocator
from lmcache_ascend.store.events import KVEvents
from lmcache_ascend.store.eviction import Evictor
from lmcache_ascend.store.index import Index
from lmcache_ascend.store.misses import MissHistory
from lmcache_ascend.store.objects import (
    AbsentObject,
    Node,
    NodeId,
    PoolRange,
    StoredObject,
    aligned,
)
from lmcache_ascend.store.policy import EvictionPolicy
from lmcache_ascend.store.stats import Counts


class MemoryTier:
    def __init__(
        self,
        allocator: Allocator,
        policy: EvictionPolicy,
        events: KVEvents,
        counts: Counts,
        only_stages: bool,
    ) -> None:
        self.allocator, self.policy = allocator, policy
        self.only_stages = only_stages  # for lower tiers: a node goes with its last pin
        self.index = Index()
        self.misses = MissHistory(self.index)
        self.num_objects = 0
        self.model_bytes: Counter[str] = Counter()
        self._evictor = Evictor(policy, self.index)
        self._events, self._counts = events, counts

    def pin_or_add(self, node_id: NodeId, previous_key: bytes, model: str) -> Node:
        """Pins the node, which is added if need be and goes again at `unpin` if it stays empty."""
        node = self.index.nodes.get(node_id)
        if node is None:
            parent = None
            if node_id.is_resume_point:
                parent = NodeId(node_id.key, node_id.chunk, False)
            elif previous_key:
                parent = NodeId(previous_key, node_id.chunk - 1, False)
            node = Node(node_id, parent and self.misses.nearest_with_room(parent), model)
            self.index.add(node)
        node.pins += 1
        self._evictor.on_device.discard(node)
        return node

    def pin(self, nodes: Sequence[Node]) -> None:
        """Keeps these nodes' bytes where they are, until `unpin`."""
        for node in nodes:
            node.pins += 1
        if self._evictor.on_device:
            self._evictor.on_device.difference_update(nodes)

    def mark_on_device(self, keys: Sequence[bytes]) -> None:
        """Has this prompt's chunks evicted first, each until it is next pinned."""
        found = (self.index.nodes.get(NodeId(key, chunk, False)) for chunk, key in enumerate(keys))
        nodes = [node for node in found if node is not None]
        self._evictor.on_device.update(nodes)
        self._evictor.offer_first(reversed(nodes))

    def unmark_all(self) -> None:
        self._evictor.on_device.clear()

    def unpin(self, nodes: Sequence[Node]) -> None:
        """Takes nodes head first. With its last pin, each is offered for eviction or freed."""
        kept, unwanted = [], []
        for node in reversed(nodes):
            node.pins -= 1
            if node.pins:
                continue
            if node.ready and not (self.only_stages or node.is_invalid):
                node.is_candidate = True
                kept.append(node)
            else:
                unwanted += self._remove(node)
        if kept:
            self.policy.on_release(kept)
            if self._evictor.on_device:
                self._evictor.offer_first(kept)
        if unwanted:
            self.allocator.free(unwanted)

    def reserve(self, wanted: Sequence[AbsentObject]) -> list[StoredObject]:
        """Makes room for these objects in their order, and returns those that fit.

        The caller must `publish` or `abandon` each before it unpins the node.
        """
        granted = []
        for size, group in itertools.groupby(wanted, _size):
            run = list(group)
            allocations = self.allocator.allocate(size, len(run), self._evict)
            for absent, allocation in zip(run, allocations, strict=False):
                stored = StoredObject(absent.node, absent.spec, allocation)
                absent.node.arriving[absent.spec.name] = stored
                granted.append(stored)
            for absent in run[len(allocations) :]:
                self.misses.note_no_room(absent.node, absent.spec)
        return granted

    def publish(self, objects: Sequence[StoredObject]) -> None:
        """Lets lookups find these reserved objects, whose bytes have been written."""
        inserted = []
        for stored in objects:
            node = stored.node
            if not (node.ready or node.is_invalid):
                inserted.append(node)
            node.ready[stored.spec.name] = node.arriving.pop(stored.spec.name)
            self.model_bytes[node.model] += stored.allocation.size
        self.num_objects += len(objects)
        nodes = [stored.node for stored in objects]
        self.misses.note_stored(nodes)
        self._events.note(nodes, is_stored=True)
        if inserted:
            self.policy.on_insert(inserted)

    def abandon(self, objects: Sequence[StoredObject]) -> None:
        """Frees these reserved objects, which nobody is writing any more."""
        for stored in objects:
            del stored.node.arriving[stored.spec.name]
        self.allocator.free([stored.allocation for stored in objects])

    def invalidate(self, nodes: Iterable[Node]) -> None:
        """Takes pinned nodes out of the index, so that they can be saved anew elsewhere."""
        for node in nodes:
            if not node.is_invalid:
                self._events.note((node,), is_stored=False)
                self._evictor.remove(node)
                node.is_invalid = True

    def clear(self) -> None:
        """Nothing is found from now on, but what is pinned keeps its bytes until it is unpinned."""
        nodes = list(self.index.nodes.values())
        for node in nodes:
            self.misses.note_evicted(node)
        self.pin(nodes)
        self.invalidate(nodes)
        self.unpin(nodes)

    def check_integrity(self, pins: Counter[Node]) -> None:
        """Asserts that these are all the pins, and that every byte of the pool is accounted for."""
        nodes = set(self.index.nodes.values()) | set(pins)
        assert all(node.pins == pins[node] for node in nodes), "a pin has no holder"
        self.index.check_integrity()
        for node in nodes:
            assert node.pins or (node.ready and not node.arriving), "a reservation has no holder"
            is_parent = node.id in self.index.child_counts
            assert node.pins or is_parent or node.is_candidate, "a node will never be evicted"
        ready = [stored.allocation for node in nodes for stored in node.ready.values()]
        arriving = [stored.allocation for node in nodes for stored in node.arriving.values()]
        self.allocator.check_integrity(ready + arriving)
        assert self.num_objects == len(ready), "objects are miscounted"

    def _evict(self, wanted_bytes: int) -> list[PoolRange]:
        evicted: list[PoolRange] = []
        while wanted_bytes > 0 and (node := self._evictor.next_victim()) is not None:
            self.misses.note_evicted(node)
            for allocation in self._remove(node):
                wanted_bytes -= aligned(allocation.size)
                evicted.append(allocation)
        self._counts.evicted_objects += len(evicted)
        return evicted

    def _remove(self, node: Node) -> list[PoolRange]:
        """Forgets an unpinned node. The caller must free or reuse the ranges that it had."""
        if not node.is_invalid:
            if self._events.has_subscribers:
                self._events.note((node,), is_stored=False)
            self._evictor.remove(node)
        allocations = []
        for stored in node.ready.values():
            allocations.append(stored.allocation)
            self.model_bytes[node.model] -= stored.allocation.size
        node.ready.clear()
        self.num_objects -= len(allocations)
        return allocations


def _size(absent: AbsentObject) -> int:
    return absent.spec.chunk_bytes or absent.spec.shape.object_bytes(absent.node.id.chunk)
