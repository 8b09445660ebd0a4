"""The owner of every save, from its `Reserve` until its `Commit`.

    Reserve -> waiting for room -> answered -> Commit
                                            -> overdue -> Commit

A reservation pins its nodes, and keeps its ranges however long it takes, since a rank may still be
copying to them. But once it is overdue others may save its objects too, so that a rank that hangs
does not make a prefix miss for everyone.
"""

from collections import deque
from collections.abc import Callable, Iterator

import msgspec

from lmcache_ascend.core.transfers import Origin
from lmcache_ascend.protocol.messages import NoOffset, ProtocolError, Reserve, Reserved
from lmcache_ascend.store.engines import Session
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import AbsentObject, Node, NodeId, StoredObject
from lmcache_ascend.store.outbox import Outbox
from lmcache_ascend.store.slices import Slices, Steps
from lmcache_ascend.store.stats import Counts
from lmcache_ascend.store.tiers.lower import LowerTiers

OVERDUE_SECONDS = 30.0  # being overdue costs a slow save nothing but a second copy elsewhere


class _Reservation(msgspec.Struct, eq=False):
    session: Session
    ticket: int
    origin: Origin | None
    pinned: list[Node] = []  # of all the objects that were asked for, present or not
    granted: list[StoredObject] = []
    answering: Steps[None] | None = None  # until the rank has been told where to write
    is_overdue: bool = False


class Reservations:
    def __init__(
        self,
        memory: MemoryTier,
        lower: LowerTiers,
        outbox: Outbox,
        slices: Slices,
        counts: Counts,
        clock: Callable[[], float],
        on_end: Callable[[], None],
    ) -> None:
        """`on_end` is called as each reservation ends, while its nodes are still pinned."""
        self._memory, self._lower, self._counts, self._on_end = memory, lower, counts, on_end
        self._outbox, self._slices, self._clock = outbox, slices, clock
        self._reservations: dict[tuple[Session, int], _Reservation] = {}  # with the ticket
        # Room is given in the order of the requests, or a prompt's tail could take its head's.
        self._unanswered: deque[Steps[None]] = deque()
        self._deadlines: dict[_Reservation, float] = {}  # earliest first

    def __len__(self) -> int:
        return len(self._reservations)

    def reserve(self, session: Session, request: Reserve) -> None:
        """Sends `Reserved`, now or after some slices. If any object has room, `commit` follows."""
        if (session, request.ticket) in self._reservations:
            raise ProtocolError(f"ticket {request.ticket} is in use")
        reservation = _Reservation(session, request.ticket, request.origin)
        self._reservations[session, request.ticket] = reservation
        offsets: list[int] = [NoOffset.NO_ROOM] * len(request.objects)
        absent: list[AbsentObject] = []
        positions: dict[tuple[Node, bytes], int] = {}  # in the request, of the absent objects
        owner = request.origin.owner if request.origin else b""
        cutoffs = self._memory.cutoffs
        now, oldest_kept = cutoffs.time_ns(), cutoffs.oldest_kept(owner, session.model)
        for position, new in enumerate(request.objects):
            if (spec := session.specs.get(new.group)) is None:
                continue
            computed_at = new.computed_at
            if computed_at is None or computed_at > now:
                computed_at = now
            elif computed_at < oldest_kept:
                offsets[position] = NoOffset.PRESENT  # so that the rank neither writes nor warns
                self._counts.stale_objects += 1
                continue
            node_id, name = NodeId(new.key, new.chunk, spec.is_resume_point), spec.name
            node = self._memory.pin_or_add(node_id, new.previous, session.model, owner)
            reservation.pinned.append(node)
            if name in node.ready or name in node.arriving or (node, name) in positions:
                offsets[position] = NoOffset.PRESENT
            else:
                absent.append(AbsentObject(node, spec, computed_at))
                positions[node, name] = position
        reservation.answering = self._answer(reservation, absent, positions, offsets)
        self._unanswered.append(reservation.answering)
        if len(self._unanswered) == 1:
            self._slices.run(self._answer_all())

    def commit(self, session: Session, ticket: int, written: bool) -> None:
        """Publishes the objects and sends them to lower tiers, or frees them if not `written`."""
        reservation = self._reservations.pop((session, ticket), None)
        if reservation is None:
            return
        self._deadlines.pop(reservation, None)
        granted = reservation.granted
        if reservation.is_overdue:
            granted = self._memory.take_back(granted)
        if reservation.answering is not None:
            reservation.answering.close()
            written = False  # the rank cannot know where to write
        if written:
            self._memory.publish(granted)
            self._counts.saved_objects += len(granted)
            specs = [*session.specs.values()]
            self._lower.writer.write(reservation.pinned, specs, session, reservation.origin)
        else:
            self._memory.abandon(granted)
        self._on_end()
        self._memory.unpin(reservation.pinned)

    def abandon_all(self, session: Session) -> Steps[None]:
        """For a session that has ended."""
        for key in [key for key in self._reservations if key[0] is session]:
            num_nodes = len(self._reservations[key].pinned) if key in self._reservations else 0
            self.commit(*key, written=False)
            yield 1 + 2 * num_nodes

    def deadlines(self) -> list[float]:
        """When to call `tick` next, if at all."""
        return [next(iter(self._deadlines.values()))] if self._deadlines else []

    def tick(self) -> None:
        """Sets aside the objects of the oldest reservation, if that is overdue."""
        oldest = next(iter(self._deadlines), None)
        if oldest is not None and self._clock() >= self._deadlines[oldest]:
            del self._deadlines[oldest]
            oldest.is_overdue = True
            self._memory.set_aside(oldest.granted)

    def pinned(self) -> Iterator[Node]:
        return (node for reservation in self._reservations.values() for node in reservation.pinned)

    def _answer_all(self) -> Steps[None]:
        while self._unanswered:
            yield from self._unanswered[0]
            self._unanswered.popleft()

    def _answer(
        self,
        reservation: _Reservation,
        absent: list[AbsentObject],
        positions: dict[tuple[Node, bytes], int],
        offsets: list[int],
    ) -> Steps[None]:
        granted = reservation.granted
        if absent:
            admitted, refused = self._admit(absent)
            yield from self._memory.reserve(admitted, granted)
            for each in refused:
                self._memory.misses.note_no_room(each.node, each.spec)
        for each in absent if len(granted) < len(absent) else ():
            if each.node.find(each.spec):  # someone else was quicker
                offsets[positions[each.node, each.spec.name]] = NoOffset.PRESENT
        for stored in granted:
            offsets[positions[stored.node, stored.spec.name]] = stored.allocation.offset
        self._counts.refused_objects += offsets.count(NoOffset.NO_ROOM)
        reservation.answering = None
        if granted:
            self._deadlines[reservation] = self._clock() + OVERDUE_SECONDS
        else:
            self.commit(reservation.session, reservation.ticket, written=True)
        self._outbox.send(reservation.session, Reserved(reservation.ticket, offsets))
        if len(granted) < len(offsets):
            yield len(offsets) - len(granted)

    def _admit(self, absent: list[AbsentObject]) -> tuple[list[AbsentObject], list[AbsentObject]]:
        """The objects that the policy admits, and those that it refuses."""
        nodes = list({each.node: None for each in absent})
        num_admitted = self._memory.policy.admit(nodes)
        if num_admitted >= len(nodes):
            return absent, []
        refused = set(nodes[num_admitted:])
        admitted = [each for each in absent if each.node not in refused]
        return admitted, [each for each in absent if each.node in refused]
