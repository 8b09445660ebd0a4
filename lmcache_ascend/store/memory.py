"""The memory tier: takes objects into the pool, and keeps them while they are pinned or wanted.

pin_or_add -> reserve -> (the bytes are written) -> publish or abandon -> unpin
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from lmcache_ascend.config import StoreSettings
from lmcache_ascend.store.allocator import Allocator, Evict
from lmcache_ascend.store.compactor import Compactor
from lmcache_ascend.store.cutoffs import Cutoffs
from lmcache_ascend.store.events import KVEvents
from lmcache_ascend.store.eviction import Evictor
from lmcache_ascend.store.index import Index
from lmcache_ascend.store.misses import MissHistory
from lmcache_ascend.store.objects import (
    ALIGN_BYTES,
    AbsentObject,
    Node,
    NodeId,
    PoolRange,
    StoredObject,
    aligned,
)
from lmcache_ascend.store.policy import EvictionPolicy
from lmcache_ascend.store.policy.quota import Quota
from lmcache_ascend.store.slices import Steps
from lmcache_ascend.store.stats import Counts, EvictionAges

# The most that one step does. Steps are what `slices.py` makes its slices of.
_MAX_GRANTED_OBJECTS = 256
_MAX_EVICTED_OBJECTS = 512


class MemoryTier:
    def __init__(
        self,
        settings: StoreSettings,
        allocator: Allocator,
        policy: EvictionPolicy,
        cutoffs: Cutoffs,
        events: KVEvents,
        counts: Counts,
        clock: Callable[[], float],
    ) -> None:
        self.allocator, self.policy, self.cutoffs = allocator, policy, cutoffs
        self.only_stages = not settings.local_cpu  # for lower tiers: a node goes with its last pin
        self.retained = Counter[NodeId]()  # by how many of the requests' pins. See pins.py
        self.eviction_ages = EvictionAges()
        self.index = Index()
        self.misses = MissHistory(self.index)
        self.num_objects = 0
        self.model_bytes: defaultdict[str, int] = defaultdict(int)  # quicker than a Counter
        share = settings.tenant_quota
        self._quota = None if share is None else Quota(int(share * allocator.size))
        self._evictor = Evictor(policy, self.index, self._quota, self.retained)
        self._compactor = Compactor(allocator)
        self._set_aside: set[StoredObject] = set()
        self.events, self._counts, self._clock = events, counts, clock

    def pin_or_add(
        self, node_id: NodeId, previous_key: bytes, model: str, owner: bytes = b""
    ) -> Node:
        """Pins the node, which is added if need be and goes again at `unpin` if it stays empty."""
        node = self.index.nodes.parts[node_id.key[-1:]].get(node_id)
        if node is not None and node.computed_at < self.cutoffs.expired_before:
            self.expire([node])
            node = None
        if node is None:
            parent = None
            if node_id.is_resume_point:
                parent = NodeId(node_id.key, node_id.chunk, False)
            elif previous_key:
                parent = NodeId(previous_key, node_id.chunk - 1, False)
            node = Node(node_id, parent and self.misses.nearest_with_room(parent), model, owner)
            self.index.add(node)
        node.pins += 1
        if node.mark is not None:
            self._evictor.unmark(node)
        return node

    def pin(self, nodes: Sequence[Node]) -> None:
        """Keeps these nodes' bytes where they are, until `unpin`."""
        for node in nodes:
            node.pins += 1
            if node.mark is not None:
                self._evictor.unmark(node)

    def mark_on_device(self, keys: Sequence[bytes]) -> None:
        """Has this prompt's chunks evicted first, each until it is next pinned."""
        found = (self.index.nodes.get(NodeId(key, chunk, False)) for chunk, key in enumerate(keys))
        self._evictor.mark(reversed([node for node in found if node is not None]))

    def unmark_all(self) -> None:
        self._evictor.unmark_all()

    def unpin(self, nodes: Sequence[Node]) -> None:
        """Takes nodes head first. With its last pin, each is offered for eviction or freed."""
        kept, unwanted, now = [], [], self._clock()
        for node in reversed(nodes):
            node.pins -= 1
            if node.pins:
                continue
            if node.is_removed:
                unwanted += self._take_ranges(node)
            elif node.epoch.is_over:
                continue  # `free_cleared` has yet to come to it
            elif node.ready and not self.only_stages:
                node.is_candidate, node.released_at = True, now
                kept.append(node)
                if node.mark is not None:
                    node.mark.queue.extend([node.mark])
            else:
                self._remove(node)
                unwanted += self._take_ranges(node)
        if kept:
            self._evictor.offer(kept)
        if unwanted:
            self.allocator.free(unwanted)

    def reserve(self, wanted: Sequence[AbsentObject], granted: list[StoredObject]) -> Steps[None]:
        """Makes room for these objects in their order, and adds those that fit to `granted`.

        The caller must `publish` or `abandon` each before it unpins the node, and may give up after
        any step. An object that someone else has reserved meanwhile is left out.
        """
        for size, group in itertools.groupby(wanted, _size):
            run, done = list(group), 0
            while done < len(run) and aligned(size) <= self.allocator.size:
                owner, room = run[done].node.owner, _MAX_GRANTED_OBJECTS
                if self._quota:  # a batch is wholly within the quota, or wholly beyond it
                    room = min(room, self._quota.room(owner, aligned(size)))
                batch = run[done : done + (room or _MAX_GRANTED_OBJECTS)]
                evict = partial(self._evict, full_owner=None if room else owner)
                count = yield from self._reserve_batch(batch, size, granted, evict)
                done += count
                if count < len(batch):
                    break
            for absent in run[done:]:
                self.misses.note_no_room(absent.node, absent.spec)

    def publish(self, objects: Sequence[StoredObject]) -> None:
        """Lets lookups find these reserved objects, whose bytes have been written."""
        inserted = []
        for stored in objects:
            node = stored.node
            if not (node.ready or node.is_removed):
                inserted.append(node)
            node.ready[stored.spec.name] = node.arriving.pop(stored.spec.name)
            if stored.computed_at < node.computed_at:
                node.computed_at = stored.computed_at
            self.model_bytes[node.model] += stored.allocation.size
        self.num_objects += len(objects)
        nodes = [stored.node for stored in objects]
        self.misses.note_stored(nodes)
        if self.events.has_subscribers:
            self.events.note([node for node in nodes if not node.is_invalid], is_stored=True)
        if inserted:
            self.policy.on_insert(inserted)

    def abandon(self, objects: Sequence[StoredObject]) -> None:
        """Frees these reserved objects, which nobody is writing any more."""
        for stored in objects:
            del stored.node.arriving[stored.spec.name]
        self._free(objects)

    def set_aside(self, objects: Sequence[StoredObject]) -> None:
        """Lets others reserve these reserved objects anew. Their ranges stay until `take_back`."""
        for stored in objects:
            del stored.node.arriving[stored.spec.name]
        self._set_aside.update(objects)

    def take_back(self, objects: Sequence[StoredObject]) -> list[StoredObject]:
        """Returns, reserved again, those that nobody else has reserved. Frees the others."""
        self._set_aside.difference_update(objects)
        reserved = []
        for stored in objects:
            if stored.node.find(stored.spec) is None:
                stored.node.arriving[stored.spec.name] = stored
                reserved.append(stored)
            else:
                self._free([stored])
        return reserved

    def invalidate(self, nodes: Iterable[Node]) -> None:
        """Takes pinned nodes out of the index, so that they can be saved anew elsewhere."""
        for node in nodes:
            if not node.is_invalid:
                self._remove(node)
                node.is_removed = True

    def discard(self, nodes: Sequence[Node]) -> None:
        """Takes nodes out of the index. One that is in use keeps its bytes until `unpin`."""
        self.pin(nodes)
        self.invalidate(nodes)
        self.unpin(nodes)

    def expire(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._counts.expired_objects += len(node.ready)
            self.misses.note_expired(node, node.ready)
        self.discard(nodes)

    def clear(self) -> None:
        """Nothing is found from now on. The caller must then run `free_cleared`."""
        self.index.clear()

    def free_cleared(self) -> Steps[None]:
        """Frees all that has been cleared, but what is pinned keeps its bytes until `unpin`."""
        while (node := self.index.pop_cleared()) is not None:
            allocations = self._remove_cleared(node)
            self.allocator.free(allocations)
            yield 2 + 2 * len(allocations)  # making a hole is twice the work of a save

    def close(self) -> None:
        """Breaks the nodes' cycles, which the garbage collector does not see."""
        for node in self.index.all_nodes():
            node.ready.clear()
            node.arriving.clear()
            self._evictor.unmark(node)
            node.quota_mark = None

    def check_integrity(self, pins: Counter[Node]) -> None:
        """Asserts that these are all the pins, and that every byte of the pool is accounted for."""
        nodes = set(self.index.all_nodes()) | set(pins)
        assert all(node.pins == pins[node] for node in nodes), "a pin has no holder"
        self.index.check_integrity()
        for node in nodes:
            assert node.pins or not node.arriving, "a reservation has no holder"
            if not (node.pins or node.epoch.is_over):
                assert node.ready, "an empty node is kept"
                is_kept = node.id in self.index.child_counts or node.id in self.retained
                assert is_kept or node.is_candidate, "a node will never be evicted"
        ready = [stored for node in nodes for stored in node.ready.values()]
        arriving = [stored for node in nodes for stored in node.arriving.values()]
        objects = [*ready, *arriving, *self._set_aside]
        self.allocator.check_integrity([stored.allocation for stored in objects])
        assert all(s.allocation.node is s.node for s in objects), "a range has the wrong node"
        assert all(stored.node.pins for stored in self._set_aside), "a range may be moved in use"
        assert self.num_objects == len(ready), "objects are miscounted"
        if self._quota:
            self._quota.check_integrity(objects)

    def _reserve_batch(
        self, batch: list[AbsentObject], size: int, granted: list[StoredObject], evict: Evict
    ) -> Steps[int]:
        """Evicts once for all, then makes a hole for each that lacks one. Counts as `_grant`."""
        num_evicted, free_bytes = self._counts.evicted_objects, self.allocator.free_bytes
        done = self._grant(batch, size, granted, evict)
        yield 1 + done + self._counts.evicted_objects - num_evicted
        while done < len(batch):
            unused_bytes = max(0, self.allocator.free_bytes - free_bytes)  # of those evicted
            if not (yield from self._compactor.make_hole(aligned(size), unused_bytes, evict)):
                break
            count = self._grant(batch[done:], size, granted, evict=lambda _: None)
            done += count
            yield 1 + count
        return done

    def _grant(
        self, wanted: list[AbsentObject], size: int, granted: list[StoredObject], evict: Evict
    ) -> int:
        """Reserves what fits without a move. Returns how many, from the first, have room now."""
        absent = [
            each
            for each in wanted
            if each.spec.name not in each.node.arriving and each.spec.name not in each.node.ready
        ]
        allocations = self.allocator.allocate(size, len(absent), evict)
        for each, allocation in zip(absent, allocations, strict=False):
            node = allocation.node = each.node
            stored = StoredObject(node, each.spec, allocation, each.computed_at)
            node.arriving[each.spec.name] = stored
            granted.append(stored)
        if self._quota and allocations:
            self._quota.count(granted[-len(allocations) :], 1)
        if len(allocations) == len(absent):
            return len(wanted)
        return wanted.index(absent[len(allocations)])

    def _free(self, objects: Sequence[StoredObject]) -> None:
        if self._quota:
            self._quota.count(objects, -1)
        self.allocator.free([stored.allocation for stored in objects])

    def _evict(self, wanted_bytes: int, full_owner: bytes | None = None) -> list[PoolRange] | None:
        """An `allocator.Evict`. What has been cleared goes before anything that can be found."""
        if self.index.has_cleared:
            node = self.index.pop_cleared()
            return [] if node is None else self._remove_cleared(node)
        evicted: list[PoolRange] = []
        while wanted_bytes > 0 and len(evicted) < _MAX_EVICTED_OBJECTS:
            if (node := self._evictor.next_victim(full_owner)) is None:
                if self._evictor.is_exhausted and not evicted:
                    return None
                break
            if not evicted and node.mark is None:  # one that a device holds goes at any age
                self.eviction_ages.add(self._clock() - node.released_at)
            self.misses.note_evicted(node)
            if self.events.has_subscribers:
                self.events.note((node,), is_stored=False)
            self._evictor.remove(node)
            for allocation in self._take_ranges(node):
                wanted_bytes -= allocation.size + -allocation.size % ALIGN_BYTES
                evicted.append(allocation)
        self._counts.evicted_objects += len(evicted)
        return evicted

    def _remove(self, node: Node) -> None:
        if self.events.has_subscribers:
            self.events.note((node,), is_stored=False)
        self._evictor.remove(node)

    def _remove_cleared(self, node: Node) -> list[PoolRange]:
        """Returns its ranges unless it is pinned. Its chunk may have been saved anew meanwhile."""
        self._remove(node)
        node.is_removed = True
        if (successor := self.index.nodes.get(node.id)) is None:
            self.misses.note_evicted(node)
        else:
            self.events.note((successor,), is_stored=True)
        return [] if node.pins else self._take_ranges(node)

    def _take_ranges(self, node: Node) -> list[PoolRange]:
        """Empties a node that has been removed. The caller must free or reuse its ranges."""
        allocations = []
        for stored in node.ready.values():
            allocations.append(stored.allocation)
            self.model_bytes[node.model] -= stored.allocation.size
        if self._quota:
            self._quota.count(node.ready.values(), -1)
        node.ready.clear()
        self.num_objects -= len(allocations)
        return allocations


def _size(absent: AbsentObject) -> int:
    return absent.spec.chunk_bytes or absent.spec.shape.object_bytes(absent.node.id.chunk)
