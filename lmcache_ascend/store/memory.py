"""The memory tier: which objects the pool holds, who pins them, and which go first.

Nodes form trees, each chunk a child of the one before it. Only an unpinned leaf is evicted, the
least recently used first, so a prefix loses its tail before its head however it was saved.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lmcache_ascend.store.manager import Manager, Space, aligned
from lmcache_ascend.store.objects import Kind, Node, Place, Recent, Stored

REMEMBERED_PLACES = 1 << 17


class Absence(NamedTuple):
    """Why a place is not in memory."""

    reason: str
    kinds: tuple[bytes, ...]
    ancestor: Place | None = None  # where there was no room: the last place that got some


class Memory:
    def __init__(
        self, manager: Manager, keeps: bool, on_drop: Callable[[Node], None] = lambda node: None
    ) -> None:
        self.manager = manager
        self.nodes: dict[Place, Node] = {}
        self.absences: Recent[Place, Absence] = Recent(REMEMBERED_PLACES)
        self.model_bytes: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.objects = 0
        self.keeps = keeps  # else the pool only stages for lower tiers
        self._on_drop = on_drop
        self._children: dict[Place, int] = {}
        # Oldest first. Eviction takes out the pinned nodes and the parents that it meets; they
        # come back when they are unpinned or childless, so none is passed over twice.
        self._order: OrderedDict[Node, None] = OrderedDict()

    def pin_place(self, place: Place, previous: bytes, model: str) -> Node:
        """Pins the place's node, which is made if need be and goes again if it stays empty."""
        node = self.nodes.get(place)
        if node is None:
            parent = self._parent(place, previous)
            node = self.nodes[place] = Node(place, parent, model)
            if parent:
                self._children[parent] = self._children.get(parent, 0) + 1
        node.pins += 1
        return node

    def pin(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.pins += 1

    def unpin(self, nodes: Sequence[Node]) -> None:
        """Takes them head first. They become the most recently used."""
        order, unwanted = self._order, []
        for node in reversed(nodes):
            node.pins -= 1
            if node.pins:
                continue
            if node.ready and self.keeps and not node.is_cleared:
                order[node] = None
                order.move_to_end(node)
            else:
                unwanted += self._drop(node)
        if unwanted:
            self.manager.delete(unwanted)

    def reserve(self, wanted: Sequence[tuple[Node, Kind]]) -> list[Stored]:
        """Makes room for objects of pinned nodes, in their order, and returns those that fit."""
        granted = []
        for size, group in itertools.groupby(wanted, _size):
            run = list(group)
            spaces = self._allocate(size, len(run))
            for (node, kind), space in zip(run, spaces, strict=False):
                stored = node.arriving[kind.name] = Stored(node, kind, space)
                granted.append(stored)
            for node, kind in run[len(spaces) :]:
                ancestor = self._past_refusal(node.parent)
                self.absences.put(node.place, Absence("no_room", (kind.name,), ancestor))
        return granted

    def publish(self, objects: Sequence[Stored]) -> None:
        for stored in objects:
            node = stored.node
            node.ready[stored.kind.name] = node.arriving.pop(stored.kind.name)
            self.model_bytes[node.model] += stored.space.size
            self.absences.entries.pop(node.place, None)
        self.objects += len(objects)

    def abandon(self, objects: Sequence[Stored]) -> None:
        for stored in objects:
            del stored.node.arriving[stored.kind.name]
        self.manager.delete([stored.space for stored in objects])

    def clear(self) -> None:
        """Nothing is found from now on, but what is pinned keeps its bytes until it is unpinned."""
        nodes = list(self.nodes.values())
        for node in nodes:
            self.absences.put(node.place, Absence("evicted", tuple(node.ready)))
        self.pin(nodes)
        self.forget(nodes)
        self.unpin(nodes)

    def forget(self, nodes: Iterable[Node]) -> None:
        """Takes pinned nodes out of the index, so that their places can be saved anew."""
        for node in nodes:
            if not node.is_cleared:
                self._unlink(node)
                node.is_cleared = True

    def check_integrity(self, pins: Counter[Node]) -> None:
        """Checks the books against LMCache's and against the pins that their holders know of."""
        nodes = set(self.nodes.values()) | set(pins)
        assert all(node.pins == pins[node] for node in nodes), "a pin has no holder"
        parents = Counter(node.parent for node in self.nodes.values() if node.parent)
        assert self._children == parents, "children are miscounted"
        for node in nodes:
            assert node.pins or (node.ready and not node.arriving), "a reservation has no holder"
            assert node.pins or node.place in parents or node in self._order, "never evicted"
        ready = [stored.space for node in nodes for stored in node.ready.values()]
        arriving = [stored.space for node in nodes for stored in node.arriving.values()]
        spaces = sorted(ready + arriving, key=lambda space: space.offset)
        assert all(a.offset + a.size <= b.offset for a, b in itertools.pairwise(spaces)), "overlap"
        free_bytes = self.manager.size - sum(aligned(space.size) for space in spaces)
        assert self.manager.census() == (len(spaces), free_bytes), "space is lost"
        assert (self.objects, self.manager.free_bytes) == (len(ready), free_bytes), "miscounted"

    def _parent(self, place: Place, previous: bytes) -> Place | None:
        key, chunk, is_resume_point = place
        if is_resume_point:
            return self._past_refusal((key, chunk, False))
        return self._past_refusal((previous, chunk - 1, False)) if previous else None

    def _past_refusal(self, parent: Place | None) -> Place | None:
        """Bridges the gap in a prefix longer than the pool, lest its tail evict its head."""
        absence = self.absences.get(parent) if parent else None
        if parent and absence and absence.reason == "no_room":
            node = self.nodes.get(parent)
            if node is None or not (node.ready or node.arriving):
                return absence.ancestor
        return parent

    def _allocate(self, size: int, count: int) -> list[Space]:
        needed = aligned(size)
        if needed > self.manager.size:
            return []
        evicted = self._evict(count * needed - self.manager.free_bytes)
        # In a full pool most saves fit what they evict, which spares the allocator's work.
        spaces = [space for space in evicted if space.size == size][:count]
        if len(spaces) < len(evicted):
            self.manager.delete(sorted(set(evicted).difference(spaces)))
        batch = count - len(spaces)
        while len(spaces) < count:
            if granted := self.manager.reserve(size, batch):
                spaces += granted
            elif batch > 1:
                batch = 1
            elif evicted := self._evict(needed):  # the free bytes are not in one piece
                self.manager.delete(evicted)
            else:
                break
        return spaces

    def _evict(self, wanted_bytes: int) -> list[Space]:
        """Takes that many bytes from the oldest objects, if it can. The caller gets their space."""
        evicted: list[Space] = []
        while wanted_bytes > 0 and self._order:
            node, _ = self._order.popitem(last=False)
            if node.pins or node.place in self._children:
                continue
            self.absences.put(node.place, Absence("evicted", tuple(node.ready)))
            for space in self._drop(node):
                wanted_bytes -= aligned(space.size)
                evicted.append(space)
        self.counts["evicted_objects"] += len(evicted)
        return evicted

    def _drop(self, node: Node) -> list[Space]:
        """Forgets an unpinned node, and returns the space to delete."""
        if not node.is_cleared:
            self._unlink(node)
        spaces = [stored.space for stored in node.ready.values()]
        node.ready.clear()
        self.objects -= len(spaces)
        self.model_bytes[node.model] -= sum(space.size for space in spaces)
        return spaces

    def _unlink(self, node: Node) -> None:
        self._on_drop(node)
        del self.nodes[node.place]
        self._order.pop(node, None)
        if node.parent is None:
            return
        self._children[node.parent] -= 1
        if self._children[node.parent] == 0:
            del self._children[node.parent]
            parent = self.nodes.get(node.parent)
            if parent is not None and not parent.pins and parent not in self._order:
                self._order[parent] = None
                self._order.move_to_end(parent, last=False)


def _size(wanted: tuple[Node, Kind]) -> int:
    node, kind = wanted
    return kind.shape.object_bytes(node.place[1])
