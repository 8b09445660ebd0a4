"""Remembers why nodes are not in memory, so that a miss can say why."""

from collections.abc import Iterable

import msgspec
from cachetools import FIFOCache

from lmcache_ascend.core.labels import MissReason
from lmcache_ascend.store.index import Index
from lmcache_ascend.store.objects import Node, NodeId, ObjectSpec, RequiredSpecs

REMEMBERED_CHUNKS = 1 << 17


class _Absence(msgspec.Struct, gc=False):
    reason: MissReason
    spec_names: tuple[bytes, ...]
    ancestor: NodeId | None = None  # after NO_ROOM: the nearest ancestor that did get room


class MissHistory:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._absences: FIFOCache[NodeId, _Absence] = FIFOCache(REMEMBERED_CHUNKS)

    def note_evicted(self, node: Node) -> None:
        """Call it while the node still has its objects."""
        self._absences[node.id] = _Absence(MissReason.EVICTED, tuple(node.ready))

    def note_no_room(self, node: Node, spec: ObjectSpec) -> None:
        ancestor = node.parent and self.nearest_with_room(node.parent)
        self._absences[node.id] = _Absence(MissReason.NO_ROOM, (spec.name,), ancestor)

    def note_damaged(self, node: Node, spec: ObjectSpec) -> None:
        self._absences[node.id] = _Absence(MissReason.DAMAGED, (spec.name,))

    def note_stored(self, nodes: Iterable[Node]) -> None:
        absences = self._absences
        for node in nodes:
            if node.id in absences:
                del absences[node.id]

    def nearest_with_room(self, node_id: NodeId) -> NodeId | None:
        """This node, or if it was refused room, its nearest ancestor that was not.

        A prompt longer than the pool skips chunks. Its later chunks must still count as children
        of the first ones, or they would evict them.
        """
        if node_id in self._absences:
            absence, node = self._absences[node_id], self._index.nodes.get(node_id)
            if absence.reason is MissReason.NO_ROOM and not (
                node and (node.ready or node.arriving)
            ):
                return absence.ancestor
        return node_id

    def reason(self, node_id: NodeId, required: RequiredSpecs) -> MissReason | None:
        """Why memory lacks the required objects of this node, if that is known."""
        node, absence = self._index.nodes.get(node_id), self._absences.get(node_id)
        if absence and not required.names.isdisjoint(absence.spec_names):
            return absence.reason
        seen = {*(node.ready if node else ()), *(absence.spec_names if absence else ())}
        return MissReason.LAYOUT_DIFFERS if seen and required.names.isdisjoint(seen) else None
