"""The owner of every save, from its `Reserve` until its `Commit`.

A reservation pins its nodes. It never expires, since a rank may still be copying to them.
"""

from collections.abc import Callable, Iterator

import msgspec

from lmcache_ascend.protocol.messages import NoOffset, ProtocolError, Reserve
from lmcache_ascend.store.engines import Session
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import AbsentObject, Node, NodeId, StoredObject
from lmcache_ascend.store.stats import Counts
from lmcache_ascend.store.tiers.lower import LowerTiers


class _Reservation(msgspec.Struct):
    pinned: list[Node]  # of all the objects that were asked for, present or not
    granted: list[StoredObject]


class Reservations:
    def __init__(
        self, memory: MemoryTier, lower: LowerTiers, counts: Counts, on_end: Callable[[], None]
    ) -> None:
        """`on_end` is called as each reservation ends, while its nodes are still pinned."""
        self._memory, self._lower, self._counts, self._on_end = memory, lower, counts, on_end
        self._reservations: dict[tuple[Session, int], _Reservation] = {}  # with the ticket

    def __len__(self) -> int:
        return len(self._reservations)

    def reserve(self, session: Session, request: Reserve) -> list[int]:
        """Returns an offset or a `NoOffset` for each object. If any has room, `commit` follows."""
        if (session, request.ticket) in self._reservations:
            raise ProtocolError(f"ticket {request.ticket} is in use")
        offsets: list[int] = [NoOffset.NO_ROOM] * len(request.objects)
        pinned: list[Node] = []
        absent: list[AbsentObject] = []
        positions: dict[tuple[Node, bytes], int] = {}  # in the request, of the absent objects
        for position, new in enumerate(request.objects):
            if (spec := session.specs.get(new.group)) is None:
                continue
            node_id, name = NodeId(new.key, new.chunk, spec.is_resume_point), spec.name
            node = self._memory.pin_or_add(node_id, new.previous, session.model)
            pinned.append(node)
            if name in node.ready or name in node.arriving or (node, name) in positions:
                offsets[position] = NoOffset.PRESENT
            else:
                absent.append(AbsentObject(node, spec))
                positions[node, name] = position
        if self._lower.runners:
            self._lower.writer.note_order([(new.previous, new.key) for new in request.objects])
        granted = self._reserve_admitted(absent) if absent else []
        for stored in granted:
            offsets[positions[stored.node, stored.spec.name]] = stored.allocation.offset
        self._counts.refused_objects += offsets.count(NoOffset.NO_ROOM)
        self._reservations[session, request.ticket] = _Reservation(pinned, granted)
        if not granted:
            self.commit(session, request.ticket, written=True)
        return offsets

    def commit(self, session: Session, ticket: int, written: bool) -> None:
        """Publishes the objects and sends them to lower tiers, or frees them if not `written`."""
        reservation = self._reservations.pop((session, ticket), None)
        if reservation is None:
            return
        if written:
            self._memory.publish(reservation.granted)
            self._counts.saved_objects += len(reservation.granted)
            self._lower.writer.write(reservation.pinned, [*session.specs.values()], session.hello)
        else:
            self._memory.abandon(reservation.granted)
        self._on_end()
        self._memory.unpin(reservation.pinned)

    def abandon_all(self, session: Session) -> None:
        """For a session that has ended."""
        for owner, ticket in list(self._reservations):
            if owner is session:
                self.commit(session, ticket, written=False)

    def pinned(self) -> Iterator[Node]:
        return (node for reservation in self._reservations.values() for node in reservation.pinned)

    def _reserve_admitted(self, absent: list[AbsentObject]) -> list[StoredObject]:
        nodes = list({each.node: None for each in absent})
        admitted = self._memory.policy.admit(nodes)
        if admitted >= len(nodes):
            return self._memory.reserve(absent)
        refused = set(nodes[admitted:])
        granted = self._memory.reserve([each for each in absent if each.node not in refused])
        for each in absent:
            if each.node in refused:
                self._memory.misses.note_no_room(each.node, each.spec)
        return granted
