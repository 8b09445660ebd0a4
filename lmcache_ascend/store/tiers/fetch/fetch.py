"""The part of a lookup that brings its prefix from lower tiers into the pool.

    locate -> plan -> wait in the prefetch queue -> read, head first

A read that ends early leads to a new plan, for what another tier has or for a shorter prefix.
"""

from collections.abc import Generator, Iterator

from lmcache_ascend.core.labels import Medium, MissReason
from lmcache_ascend.store.engines import Session
from lmcache_ascend.store.match import Match
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.tiers.fetch.locator import Locator, Waits
from lmcache_ascend.store.tiers.fetch.patience import patience_for
from lmcache_ascend.store.tiers.fetch.read_ahead import ReadAhead
from lmcache_ascend.store.tiers.fetch.read_plan import ReadPlan, Sizes
from lmcache_ascend.store.tiers.lower import LowerTiers
from lmcache_ascend.store.tiers.prefetch import PrefetchQueue, QueueEntry
from lmcache_ascend.store.tiers.runner import TierRunner


class Fetch:
    """Chunks are counted from the request's first key. Call `close` when the lease ends."""

    def __init__(
        self,
        lower: LowerTiers,
        queue: PrefetchQueue,
        match: Match,
        requester: Session,
        start: float,
    ) -> None:
        self.known = 0  # chunks that some tier has, with or without a resume point
        self.miss_reason: MissReason | None = None  # if the tiers gave one
        self._lower, self._queue, self._clock = lower, queue, lower.clock
        self._match, self._request, self._requester = match, match.request, requester
        self._patience = patience_for(match.request, start, lower.clock)
        self._sizes = Sizes.of(match.required, match.request.first_chunk + len(match.request.keys))
        self._entry: QueueEntry | None = None
        self._has_queued, self._queue_deadline = False, start
        self._ahead: ReadAhead | None = None
        self._media: dict[int, str] = {}  # by the chunk's index in its prompt
        self._limit = 0  # chunks that there may be room and time for
        self._is_late = False  # time has run out for all but a last resume point

    def run(self) -> Waits:
        """Lengthens the match as far as there are objects, room and time."""
        match, total = self._match, len(self._request.keys)
        room = max(0, self._lower.memory.allocator.size - self._sizes.point)
        self._limit = min(total, room // max(1, self._sizes.chunk))
        self.miss_reason, self._is_late, self._has_queued = None, False, False
        entry = self._entry = self._entry or self._join_queue()
        locator = Locator(self._lower, match, self._patience)
        nbytes = self._sizes.of_hit(total - match.known)
        for runner in self._lower.readable:  # a tier that cannot pay is not even asked
            pays = self._patience.pays(runner, nbytes, total - match.hits)
            if pays is False or (runner.speed.is_behind and self._request.chunk_seconds):
                locator.leave_out(runner, MissReason.TIER_TOO_SLOW)
        while match.hits < self._limit and (yield from self._lengthen(locator, entry)):
            pass
        match.scan()
        entry.worth_seconds, entry.read_seconds = 0, {}
        if not self._media:
            self.close()
        if self.miss_reason is None and max(self.known, match.hits) == self._limit < total:
            self.miss_reason = MissReason.NO_ROOM
        self.miss_reason = self.miss_reason or locator.miss_reason

    def media(self, hits: int) -> list[str]:
        """The `Medium` that each chunk of the hit came from."""
        memory, first = Medium.MEMORY.value, self._request.first_chunk
        return [self._media.get(chunk, memory) for chunk in range(first, first + hits)]

    def pinned(self) -> Iterator[Node]:
        return iter(self._ahead.pinned if self._ahead else ())

    def close(self) -> None:
        """Gives up the fetch's share of the pool."""
        if entry := self._entry:
            self._entry = None
            self._queue.leave(entry)

    def _lengthen(self, locator: Locator, entry: QueueEntry) -> Generator[float, None, bool]:
        """Makes a plan and follows it. Returns whether another plan might get further."""
        match = self._match
        reach = yield from locator.locate(self._limit)
        plan = ReadPlan(match, locator, reach, self._sizes, self._lower.memory.allocator.size)
        if not plan.nodes:
            self.known = reach
            return False
        if too_slow := [runner for runner in plan.nbytes if self._pays(runner, plan) is False]:
            locator.leave_out(too_slow[0], MissReason.TIER_TOO_SLOW)
            return True
        if not self._has_queued:
            self._has_queued = True
            return (yield from self._await_admission(entry, plan))
        match.scan(plan.end)  # chunks past the last resume point would only take room
        ahead = self._ahead = ReadAhead(self._lower, match, plan, self._requester.model)
        try:
            was_in_time = yield from self._read(ahead, plan, locator)
            match.scan(self._limit)
        finally:
            self._media |= ahead.media
            self._ahead = None
            ahead.close()
        if was_in_time:
            return True
        may_resume = bool(match.required.tail) and not self._is_late
        self._is_late, self._limit = True, min(match.known, plan.end - 1)
        return may_resume

    def _pays(self, runner: TierRunner, plan: ReadPlan) -> bool | None:
        if runner not in plan.nbytes:  # it is reading these objects for another lookup
            return not runner.speed.is_too_slow
        return self._patience.pays(runner, plan.nbytes[runner], plan.chunks[runner])

    def _join_queue(self) -> QueueEntry:
        entry = QueueEntry(
            self._requester.engine,
            self._sizes.of_hit(self._limit),
            self._patience.worth(self._limit - self._match.hits),
            # While a scheduler waits for this lookup, none of its leases can end.
            is_admitted=not self._request.can_defer,
        )
        self._queue.join(entry)
        return entry

    def _await_admission(self, entry: QueueEntry, plan: ReadPlan) -> Generator[float, None, bool]:
        """Returns whether the fetch has been admitted. Memory may have changed by then."""
        match, queue = self._match, self._queue
        entry.worth_seconds = self._patience.worth(plan.end - match.hits)
        entry.read_seconds = {r: r.speed.seconds_for(n, n) for r, n in plan.nbytes.items()}
        queue.resize(entry, self._sizes.of_hit(plan.end))
        reads_ahead, worth_ahead = queue.ahead_of(entry)
        spare_seconds = max(0, entry.worth_seconds - sum(entry.read_seconds.values()))
        if reads_ahead > worth_ahead + spare_seconds:
            self.miss_reason = MissReason.DEADLINE  # other engines keep the tier too busy to pay
            return False
        self._queue_deadline = self._patience.queue_deadline(reads_ahead + worth_ahead)
        if not entry.is_admitted:
            match.release()  # or the heads of the waiting prompts could fill the pool
            while not entry.is_admitted and self._clock() < self._queue_deadline:
                yield self._queue_deadline
            match.scan(self._limit)
        if not entry.is_admitted:
            self.miss_reason = MissReason.NO_ROOM
        return entry.is_admitted

    def _read(
        self, ahead: ReadAhead, plan: ReadPlan, locator: Locator
    ) -> Generator[float, None, bool]:
        """Returns False if time ran out."""
        patience, chunks = self._patience, plan.end - self._match.hits
        needs_last_point = bool(self._match.required.tail and not self._is_late)
        patience.start_reading(chunks, needs_last_point)
        while True:
            arrived = ahead.advance(is_urgent=self._is_late)
            if ahead.lost and ahead.lost.source:
                locator.note_lost(ahead.lost.source, ahead.lost.node_id)
            if ahead.has_ended:
                return True
            if (runner := ahead.awaited_runner) is None:
                if not (yield from self._await_turn(ahead, plan)):
                    return ahead.lacks_room
                if ahead.next_runner and self._pays(ahead.next_runner, plan) is False:
                    return True
                patience.start_reading(chunks, needs_last_point)
                continue
            pays = self._pays(runner, plan)
            if pays or not self._match.required.tail:  # else they may never reach a resume point
                patience.note_arrival(arrived)
            deadline = patience.read_deadline(pays, ahead.round_seconds(runner))
            if self._clock() >= deadline:
                runner.speed.is_behind = self._request.chunk_seconds is not None
                if not pays:
                    runner.speed.note_verdict(plan.nbytes[runner], pays=False)
                self.miss_reason = (
                    MissReason.TIER_TOO_SLOW if pays is False else MissReason.DEADLINE
                )
                return False
            yield deadline

    def _await_turn(self, ahead: ReadAhead, plan: ReadPlan) -> Generator[float, None, bool]:
        """Waits until a read can start. The tier is not to blame, so this has its own deadlines."""
        turn_deadline = max(self._queue_deadline, self._patience.queue_deadline(0))
        room_deadline = None
        while not ahead.can_start():
            if ahead.lacks_room and room_deadline is None:
                may_wait = self._request.can_defer and self._limit == len(self._request.keys)
                room_deadline = self._patience.queue_deadline(0) if may_wait else self._clock()
            deadline = turn_deadline if room_deadline is None else room_deadline
            if self._clock() >= deadline:
                self.miss_reason = MissReason.NO_ROOM if ahead.lacks_room else MissReason.DEADLINE
                self._limit = ahead.next_index if ahead.lacks_room else self._limit
                return False
            yield deadline
            if ahead.next_runner and self._pays(ahead.next_runner, plan) is False:
                break
        return True
