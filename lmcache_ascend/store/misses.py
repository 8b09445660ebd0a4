"""Remembers why nodes are not in memory, so that a miss can say why."""

from collections import deque
from collections.abc import Iterable

import msgspec

from lmcache_ascend.core.labels import MissReason
from lmcache_ascend.store.index import Index
from lmcache_ascend.store.objects import Node, NodeId, ObjectSpec, RequiredSpecs
from lmcache_ascend.store.tables import NodeTable

REMEMBERED_CHUNKS = 1 << 17
_EVICTED = MissReason.EVICTED  # an enum's members are slow to look up


class _Absence(msgspec.Struct, gc=False):
    node_id: NodeId
    reason: MissReason
    spec_names: tuple[bytes, ...]
    ancestor: NodeId | None = None  # after NO_ROOM: the nearest ancestor that did get room


class MissHistory:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._absences: NodeTable[_Absence] = NodeTable()
        self._order: deque[_Absence] = deque()  # oldest first, with some that have ended

    def note_evicted(self, node: Node) -> None:
        """Call it while the node still has its objects."""
        self._note(_Absence(node.id, _EVICTED, (*node.ready,)))

    def note_no_room(self, node: Node, spec: ObjectSpec) -> None:
        ancestor = node.parent and self.nearest_with_room(node.parent)
        self._note(_Absence(node.id, MissReason.NO_ROOM, (spec.name,), ancestor))

    def note_damaged(self, node: Node, spec: ObjectSpec) -> None:
        self._note(_Absence(node.id, MissReason.DAMAGED, (spec.name,)))

    def note_expired(self, node: Node, spec_names: Iterable[bytes]) -> None:
        self._note(_Absence(node.id, MissReason.EXPIRED, (*spec_names,)))

    def note_stored(self, nodes: Iterable[Node]) -> None:
        parts = self._absences.parts
        for node in nodes:
            parts[node.id.key[-1:]].pop(node.id, None)

    def nearest_with_room(self, node_id: NodeId) -> NodeId | None:
        """This node, or if it was refused room, its nearest ancestor that was not.

        A prompt longer than the pool skips chunks. Its later chunks must still count as children
        of the first ones, or they would evict them.
        """
        absence = self._absences.parts[node_id.key[-1:]].get(node_id)
        if absence is not None and absence.reason is MissReason.NO_ROOM:
            node = self._index.nodes.get(node_id)
            if not (node and (node.ready or node.arriving)):
                return absence.ancestor
        return node_id

    def reason(self, node_id: NodeId, required: RequiredSpecs) -> MissReason | None:
        """Why memory lacks the required objects of this node, if that is known."""
        node, absence = self._index.nodes.get(node_id), self._absences.get(node_id)
        if absence and not required.names.isdisjoint(absence.spec_names):
            return absence.reason
        seen = {*(node.ready if node else ()), *(absence.spec_names if absence else ())}
        return MissReason.LAYOUT_DIFFERS if seen and required.names.isdisjoint(seen) else None

    def _note(self, absence: _Absence) -> None:
        parts, node_id = self._absences.parts, absence.node_id
        known = parts[node_id.key[-1:]].setdefault(node_id, absence)
        if known is not absence:  # it keeps its place, or one prompt's ranks would push out others
            known.reason, known.spec_names = absence.reason, absence.spec_names
            known.ancestor = absence.ancestor
            return
        self._order.append(absence)
        if len(self._order) > REMEMBERED_CHUNKS:
            oldest = self._order.popleft()
            part = parts[oldest.node_id.key[-1:]]
            if part.get(oldest.node_id) is oldest:
                del part[oldest.node_id]
