"""Tells each engine where the chunks that it watches are, for its KV events.

Memory's changes are known as they happen. Whether a lower tier has a chunk is only ever taken from
that tier's answer: a write, a read, a deletion or a purge puts the chunk in doubt, and
`tiers/checks.py` asks.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable

import msgspec

from lmcache_ascend.protocol.messages import Changed, Held, Watch
from lmcache_ascend.store.cutoffs import Cutoffs
from lmcache_ascend.store.engines import Engine, Session
from lmcache_ascend.store.index import Index
from lmcache_ascend.store.objects import Node, NodeId, ObjectSpec
from lmcache_ascend.store.outbox import Outbox
from lmcache_ascend.store.slices import Steps
from lmcache_ascend.store.tables import Parts, empty_parts

ALL_TIERS = -1  # as bits
_DIGEST_BYTES = 32  # the end of an object's name, which is the same with an owner and without


class WatchedNode(msgspec.Struct, eq=False, gc=False):
    """Outlives the node. The bits are as in `StoredObject`, but for all of an engine's objects."""

    id: NodeId
    owner: bytes
    in_memory: bool = False
    tier_bits: int = 0
    ownerless_bits: int = 0
    computed_at: int = 0  # 0 until the node has been seen in memory
    names: tuple[bytes, ...] = ()  # without the owner. Empty until a tier has been asked


class Subscriber:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.nodes: dict[NodeId, WatchedNode] = {}  # the engine bounds their number
        self.by_name: Parts[bytes, WatchedNode] = empty_parts()
        self.unsent: set[WatchedNode] = set()
        self.serial = 0

    def watches(self, watched: WatchedNode) -> bool:
        return self.session.is_open and self.nodes.get(watched.id) is watched

    def specs(self, watched: WatchedNode) -> list[ObjectSpec]:
        required = self.session.engine.required
        return required.tail if watched.id.is_resume_point else required.full

    def name(self, watched: WatchedNode) -> tuple[bytes, ...]:
        """Returns the names of the node's objects, and notes their deletion from now on."""
        self.forget_names(watched)
        watched.names = tuple(spec.object_name(watched.id.key) for spec in self.specs(watched))
        for name in watched.names:
            self.by_name[name[-1:]][name] = watched
        return watched.names

    def forget_names(self, watched: WatchedNode) -> None:
        for name in watched.names:
            self.by_name[name[-1:]].pop(name, None)

    def set_tier(self, watched: WatchedNode, bit: int, has_it: bool) -> None:
        bits = watched.tier_bits | bit if has_it else watched.tier_bits & ~bit
        if bits != watched.tier_bits and self.watches(watched):
            watched.tier_bits = bits
            self.unsent.add(watched)


class KVEvents:
    def __init__(self, outbox: Outbox, cutoffs: Cutoffs, keeps_in_memory: bool) -> None:
        self.has_subscribers = False  # spares eviction a call for each node
        # By the bit of each tier that can be read. `TierCheck` adds its own.
        self.doubts: dict[int, OrderedDict[WatchedNode, Subscriber]] = {}
        self._outbox, self._cutoffs, self._keeps_in_memory = outbox, cutoffs, keeps_in_memory
        self._subscribers: dict[Session, Subscriber] = {}
        # For each engine that has sent no `Watch`, whether each key is now in memory.
        self._broadcasts: dict[Session, dict[bytes, bool]] = {}

    def subscribe(self, session: Session) -> None:
        """Until its first `Watch` it hears of all of memory, as an earlier release expects."""
        self._broadcasts[session] = {}
        self.has_subscribers = True

    def unsubscribe(self, session: Session) -> None:
        self._broadcasts.pop(session, None)
        if subscriber := self._subscribers.pop(session, None):
            for watched in list(subscriber.nodes.values()):
                self._settle(watched)
        self.has_subscribers = bool(self._broadcasts or self._subscribers)

    def watch(self, session: Session, request: Watch, index: Index) -> None:
        self._broadcasts.pop(session, None)
        if (subscriber := self._subscribers.get(session)) is None:
            subscriber = self._subscribers[session] = Subscriber(session)
        self.has_subscribers = True
        for each in request.dropped:
            node_id = NodeId(each.key, each.chunk, each.is_resume_point)
            if watched := subscriber.nodes.pop(node_id, None):
                subscriber.forget_names(watched)
                self._settle(watched)
        for each in request.added:
            node_id = NodeId(each.key, each.chunk, each.is_resume_point)
            watched = subscriber.nodes.setdefault(node_id, WatchedNode(node_id, each.owner))
            self._see(subscriber, watched, index.nodes.get(node_id))
            subscriber.unsent.add(watched)
            if each.asks_tiers:
                self._doubt(subscriber, watched, ALL_TIERS)

    def note(self, nodes: Collection[Node], is_stored: bool) -> None:
        """Memory has gained objects of these nodes, or is about to lose them all."""
        for subscriber in self._subscribers.values():
            for node in nodes:
                if watched := subscriber.nodes.get(node.id):
                    self._see(subscriber, watched, node if is_stored else None)
        for session, changes in self._broadcasts.items():
            required = session.engine.required
            if names := required.full_names or required.tail_names:
                for node in nodes:
                    if node.ready.keys() >= names:
                        changes[node.id.key] = is_stored

    def note_written(self, nodes: Collection[Node], bit: int) -> None:
        """This tier has ended its writes of these nodes, well or not."""
        for subscriber in self._subscribers.values():
            for node in nodes:
                if watched := subscriber.nodes.get(node.id):
                    watched.ownerless_bits &= ~bit
                    self._doubt(subscriber, watched, bit)

    def note_deleted(self, names: Iterable[bytes], bit: int) -> None:
        for name in names:
            for subscriber in self._subscribers.values():
                if watched := subscriber.by_name[name[-1:]].get(name[-_DIGEST_BYTES:]):
                    self._doubt(subscriber, watched, bit)

    def note_ranks(self, engine: Engine, index: Index) -> Steps[None]:
        """A rank has attached, so a whole chunk of this engine may have more objects."""
        for subscriber, watched in self._each(
            lambda subscriber: subscriber.session.engine is engine
        ):
            self._see(subscriber, watched, index.nodes.get(watched.id))
            self._doubt(subscriber, watched, ALL_TIERS)
            yield 1

    def note_purged(self, is_purged: Callable[[bytes], bool]) -> Steps[None]:
        """The tiers may have lost the objects of the owners for which this is true."""
        for subscriber, watched in self._each():
            if watched.tier_bits and is_purged(watched.owner):
                self._doubt(subscriber, watched, watched.tier_bits)
            yield 1

    def note_tier(self, bit: int, is_up: bool) -> Steps[None]:
        """A tier has gone out of use, or has come back with who knows what."""
        for subscriber, watched in self._each():
            if watched.tier_bits & bit or (is_up and watched.names):
                self._doubt(subscriber, watched, bit)
            yield 1

    def expire(self) -> Steps[None]:
        """Expired KV is never served, though a remote tier may still have it."""
        for subscriber, watched in self._each():
            if watched.computed_at < self._cutoffs.expired_before:
                subscriber.set_tier(watched, ALL_TIERS, has_it=False)
            yield 1

    def flush(self) -> None:
        """Puts one `Changed` in the outbox for each subscriber that has news."""
        for session, subscriber in self._subscribers.items():
            if subscriber.unsent:
                heads_first = sorted(subscriber.unsent, key=lambda watched: watched.id.chunk)
                subscriber.unsent = set()
                subscriber.serial += 1
                held = [self._held(watched) for watched in heads_first]
                self._outbox.send(session, Changed([], [], held, subscriber.serial))
        for session, changes in self._broadcasts.items():
            if changes:
                stored = [key for key, is_stored in changes.items() if is_stored]
                evicted = [key for key, is_stored in changes.items() if not is_stored]
                self._outbox.send(session, Changed(stored, evicted))
                changes.clear()

    def _see(self, subscriber: Subscriber, watched: WatchedNode, node: Node | None) -> None:
        """Takes over what memory knows. A chunk counts only with all of the engine's objects."""
        specs, is_whole = subscriber.specs(watched), False
        if node is not None and node.ready:
            watched.computed_at = node.computed_at
            objects = [node.ready[spec.name] for spec in specs if spec.name in node.ready]
            if is_whole := 0 < len(objects) == len(specs):
                watched.ownerless_bits |= objects[0].ownerless_bits
                self._doubt(subscriber, watched, objects[0].tier_bits & ~watched.tier_bits)
        if watched.in_memory != (is_whole and self._keeps_in_memory):
            watched.in_memory = not watched.in_memory
            subscriber.unsent.add(watched)

    def _held(self, watched: WatchedNode) -> Held:
        is_fresh = watched.computed_at >= self._cutoffs.expired_before
        in_storage = is_fresh and watched.tier_bits != 0
        return Held(watched.id.key, watched.id.is_resume_point, watched.in_memory, in_storage)

    def _doubt(self, subscriber: Subscriber, watched: WatchedNode, bits: int) -> None:
        for bit, doubts in self.doubts.items():
            if bit & bits:
                doubts[watched] = subscriber

    def _settle(self, watched: WatchedNode) -> None:
        for doubts in self.doubts.values():
            doubts.pop(watched, None)

    def _each(
        self, where: Callable[[Subscriber], bool] = lambda subscriber: True
    ) -> Iterable[tuple[Subscriber, WatchedNode]]:
        """Nodes and subscribers may come and go between two of these."""
        for subscriber in list(filter(where, self._subscribers.values())):
            for watched in list(subscriber.nodes.values()):
                if subscriber.watches(watched):
                    yield subscriber, watched
