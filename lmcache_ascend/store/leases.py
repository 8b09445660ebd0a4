"""The owner of every lease, from its `Lookup` until its last rank has released it.

    Lookup -> waiting for a save or a lower tier -> granted -> ReleaseLease from every rank
                                                 -> a miss, which leaves no lease

A granted lease pins its nodes. It never expires, since a rank may still be copying from them.
A `Prefetch` is a lookup that nobody waits for, and whose lease ends as soon as it is granted.
"""

import itertools
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import msgspec

from lmcache_ascend.core.labels import MissReason
from lmcache_ascend.protocol.messages import (
    NO_LEASE,
    Fetching,
    Leased,
    Lookup,
    LookupReply,
    Prefetch,
)
from lmcache_ascend.store.engines import Engine, Session
from lmcache_ascend.store.exclusive import Exclusivity
from lmcache_ascend.store.lookup import LookupContext, PrefixLookup, note_request
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.outbox import Outbox
from lmcache_ascend.store.stats import StoreStats
from lmcache_ascend.store.tiers.prefetch import PrefetchQueue

_MAX_PREFETCHES = 256  # at a time. Further ones are dropped
_PREFETCH_SECONDS = 60.0


@dataclass(eq=False)
class _Lease:
    requester: Session
    holders: set[Session]  # the ranks that have yet to release it
    lookup: PrefixLookup  # holds the pins
    steps: Generator[float, None, LookupReply]
    next_news: float  # when the requester is next told that it still waits
    reply: LookupReply | None = None  # None while it waits

    @property
    def is_prefetch(self) -> bool:
        return self.lookup.request.lease < NO_LEASE


class Leases:
    def __init__(
        self, context: LookupContext, outbox: Outbox, stats: StoreStats, exclusivity: Exclusivity
    ) -> None:
        self._exclusivity = exclusivity
        self._context, self._outbox, self._stats = context, outbox, stats
        self._leases: dict[tuple[Engine, int], _Lease] = {}  # an id is unique within its engine
        self._deadlines: dict[_Lease, float] = {}  # of those that wait
        self._prefetch_ids = itertools.count(NO_LEASE - 1, -1)
        # A queue of their own, so that no request waits behind them, with half the bound.
        self._prefetches = PrefetchQueue(context.memory.allocator.size // 2)

    def __len__(self) -> int:
        return len(self._leases)

    def look_up(self, requester: Session, request: Lookup) -> None:
        """Answers now, or from a later `resume`. A repeated request gets the same answer."""
        engine = requester.engine
        if lease := self._leases.get((engine, request.lease)):
            if lease.reply:
                self._outbox.send(requester, lease.reply)
            return
        note_request(self._context.memory, request, engine.required)
        if request.lease == NO_LEASE:
            return
        if not request.ranks or not all(rank in engine.ranks for rank in request.ranks):
            self._refuse(requester, request)
            return
        holders = {engine.ranks[rank] for rank in request.ranks}
        queue = self._prefetches if request.lease < NO_LEASE else self._context.lower.prefetch
        lookup = PrefixLookup(self._context, request, engine.required_by(holders), requester, queue)
        is_paced = request.chunk_seconds is not None and request.tier_seconds > 0
        next_news = self._context.clock() + request.tier_seconds if is_paced else math.inf
        lease = _Lease(requester, holders, lookup, lookup.run(), next_news)
        self._leases[engine, request.lease] = lease
        self._advance(lease)

    def prefetch(self, requester: Session, request: Prefetch) -> None:
        """Waits for the tiers however slow they are beside the engine, up to a limit."""
        ranks, has_room = tuple(requester.engine.ranks), len(self._prefetches) < _MAX_PREFETCHES
        if ranks and has_room and not self._context.memory.only_stages:
            lookup = Lookup(
                next(self._prefetch_ids),
                ranks,
                0,
                request.keys,
                _PREFETCH_SECONDS,
                is_repeat=True,  # the policy hears of the request itself, when that comes
                origin=request.origin,
                can_defer=True,
            )
            self.look_up(requester, lookup)

    def release(self, session: Session, lease_id: int) -> None:
        """This rank has finished reading. The lease ends with its last rank."""
        if lease := self._leases.get((session.engine, lease_id)):
            lease.holders.discard(session)
            if not lease.holders:
                self._end(lease)
                self.resume()

    def cancel(self, session: Session, lease_id: int) -> None:
        """Ends the lease for all ranks, answered or not."""
        if lease := self._leases.get((session.engine, lease_id)):
            self._end(lease)
            self.resume()

    def resume(self) -> None:
        """Call it at a deadline, and whenever a save or a lower tier's task has ended."""
        prefetch = self._context.lower.prefetch
        while self._deadlines:
            prefetch.has_admitted = self._prefetches.has_admitted = False
            # Prefetches come last, so that a tier's free thread goes to a request that waits.
            for lease in sorted(self._deadlines, key=lambda lease: lease.is_prefetch):
                self._advance(lease)
            if not (prefetch.has_admitted or self._prefetches.has_admitted):
                return

    def refuse_waiting(self, session: Session) -> None:
        """Answers with a miss each waiting lookup that this session asked for or would load."""
        for lease in list(self._deadlines):
            if session is lease.requester or session in lease.holders:
                self._end(lease)
                if not lease.is_prefetch:
                    self._refuse(lease.requester, lease.lookup.request)
        self.resume()

    def release_all(self, session: Session) -> None:
        """For a session that has ended."""
        self.refuse_waiting(session)
        for (engine, _), lease in list(self._leases.items()):
            lease.holders.discard(session)
            if engine is session.engine and not lease.holders:
                self._end(lease, is_used=False)
        self.resume()

    def deadlines(self) -> list[float]:
        return list(self._deadlines.values())

    def pinned(self) -> Iterator[Node]:
        return (node for lease in self._leases.values() for node in lease.lookup.pinned)

    def check_integrity(self) -> None:
        assert len(self._context.lower.prefetch) <= len(self._leases), "a fetch has no lease"
        for (engine, _), lease in self._leases.items():
            assert lease.holders and lease.holders <= set(engine.sessions), "a lease is orphaned"

    def close(self) -> None:
        for lease in list(self._deadlines):
            self._end(lease)

    def _advance(self, lease: _Lease) -> None:
        try:
            deadline = next(lease.steps)
        except StopIteration as stop:
            reply = lease.reply = stop.value
            self._deadlines.pop(lease, None)
            if lease.is_prefetch:
                return self._end(lease)
            if reply.miss_reason == MissReason.EXPIRED:
                self._context.lower.writer.replace(lease.requester, lease.lookup.request.origin)
            if reply.end_chunk == lease.lookup.request.first_chunk:
                self._end(lease)
            else:
                for session in lease.requester.engine.sessions:
                    if session in lease.holders:
                        self._outbox.send(session, Leased(reply.lease))
            self._answer(lease.requester, reply)
            return
        if (now := self._context.clock()) >= lease.next_news:
            lease.next_news = now + lease.lookup.request.tier_seconds
            self._outbox.send(lease.requester, Fetching(lease.lookup.request.lease))
        self._deadlines[lease] = min(deadline, lease.next_news)

    def _refuse(self, requester: Session, request: Lookup) -> None:
        first, generation = request.first_chunk, self._context.generation
        reason = MissReason.RANKS_NOT_READY
        self._answer(
            requester, LookupReply(request.lease, generation, first, first, {}, [], reason)
        )

    def _answer(self, requester: Session, reply: LookupReply) -> None:
        self._stats.add_lookup(reply.miss_reason)
        if self._exclusivity.applies_to(requester):
            reply = msgspec.structs.replace(reply, is_exclusive=True)
        self._outbox.send(requester, reply)

    def _end(self, lease: _Lease, is_used: bool = True) -> None:
        lookup, lower = lease.lookup, self._context.lower
        del self._leases[lease.requester.engine, lookup.request.lease]
        self._deadlines.pop(lease, None)
        lease.steps.close()
        if is_used and lookup.leased and lower.runners:
            origin = lookup.request.origin
            lower.writer.write(lookup.leased, lookup.required.all, lease.requester, origin)
        lookup.close()
