"""Lookups in flight. Each asks the store of every host, and ends by its deadline at the latest."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lmcache_ascend.config import Settings
from lmcache_ascend.core.actions import DeviceHit, LookupResult, StartLookup
from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.core.labels import Medium, MissReason
from lmcache_ascend.protocol.messages import (
    MAX_SECONDS,
    NO_LEASE,
    CancelLease,
    Fetching,
    Lookup,
    LookupReply,
    Lost,
    Message,
)
from lmcache_ascend.transfer.links import StoreLink, StoreLinks
from lmcache_ascend.transfer.prefill_speed import PrefillSpeed

# What `poll` returns: the lookups that have ended, and all else that the stores have said.
News = list[LookupResult | Message]

_RELAY_STEPS = 3  # for a message's way there and back, plus one for each pipeline stage
_SECOND_ROUND_STEPS = 4
_BLOCKING_TIER_SHARE = 0.25  # of `lookup_timeout`: for lower tiers, while the whole engine waits
_DEADLINE_CHECK_SECONDS = 0.05
_NOT_FINAL = MissReason.NO_ROOM, MissReason.DEADLINE, MissReason.TIER_TOO_SLOW
_FASTEST_FIRST: list[str] = list(Medium)


@dataclass
class _PendingLookup:
    asked: StartLookup
    asked_at: float
    seconds: float  # that a store may stay silent
    deadline: float
    last_step: int  # it is not overdue before this step, since a relayed reply needs that many
    known_chunk: int | None = None  # from the first round of replies
    replies: dict[StoreLink, LookupReply] = field(default_factory=dict)


class Lookups:
    def __init__(
        self,
        links: StoreLinks,
        chunking: Chunking,
        settings: Settings,
        clock: Callable[[], float],
        can_defer: bool,
        pipeline_stages: int,
        is_async: bool = False,
    ) -> None:
        """`can_defer` says that the engine runs other requests while one waits for its lookup.

        `is_async` says that it plans a step while the last one runs.
        """
        self.prefill_speed = PrefillSpeed(steps_in_flight=pipeline_stages + is_async)
        self._waited_seconds = 0.0
        self._chunk_tokens = chunking.tokens
        self._links = links
        self._needs_resume_points = bool(chunking.tail_groups)
        self._settings = settings
        self._clock = clock
        self._can_defer = can_defer
        self._relay_steps = _RELAY_STEPS + pipeline_stages
        self._pending: dict[int, _PendingLookup] = {}  # by lease
        self._next_deadline = math.inf
        self._news: News = []

    def start(self, asked: StartLookup) -> None:
        """A later `poll` or `wait` returns the result, unless the lookup is cancelled first."""
        links, lease = self._links, asked.lease
        if not links.are_up:
            miss = LookupResult(lease, asked.first_chunk, miss_reason=MissReason.STORE_DOWN)
            self._news.append(miss)
            return
        seconds, tier_seconds = self._settings.lookup_timeout, 0.0
        if asked.expected or links.have_lower_tiers:
            if self._can_defer:
                tier_seconds = self._settings.tier_timeout
                seconds += tier_seconds
            else:  # the whole engine waits with this request
                tier_seconds = min(self._settings.tier_timeout, seconds * _BLOCKING_TIER_SHARE)
        chunk_seconds = None
        if tier_seconds and not self._settings.has_fixed_wait:
            chunk_seconds = min(self.prefill_speed.seconds_for(self._chunk_tokens), MAX_SECONDS)
        now = self._clock()
        deadline = now + seconds
        self._pending[lease] = _PendingLookup(asked, now, seconds, deadline, self._last_step())
        self._next_deadline = min(self._next_deadline, deadline)
        for link in links.all:
            link.channel.send(
                Lookup(
                    lease,
                    link.ranks,
                    asked.first_chunk,
                    asked.keys,
                    tier_seconds,
                    asked.expected,
                    asked.device_keys,
                    asked.is_repeat,
                    asked.origin,
                    chunk_seconds,
                    self._can_defer,
                )
            )

    def tell_of(self, hit: DeviceHit) -> None:
        """Has every store count these chunks as used. Nothing waits for that."""
        if self._links.are_up:
            for link in self._links.all:
                link.channel.send(
                    Lookup(NO_LEASE, link.ranks, len(hit.keys), [], 0.0, device_keys=hit.keys)
                )

    def cancel(self, lease: int) -> None:
        """Has every store drop the lease, whether or not it has replied."""
        self._pending.pop(lease, None)
        self._links.send_to_all(CancelLease(lease))

    def poll(self) -> News:
        """Never waits. Raises CachingOff if some rank has switched caching off."""
        self._receive(0.0)
        return self._take_news()

    def wait(self, lease: int, seconds: float) -> News:
        """As `poll`, but first waits for this lookup, unless its reply needs a step to arrive."""
        if not self._links.are_relayed:
            start = self._clock()
            while lease in self._pending and (left := start + seconds - self._clock()) > 0:
                self._receive(min(left, _DEADLINE_CHECK_SECONDS))
            self._waited_seconds += self._clock() - start
        return self._take_news()

    def note_step(self, scheduled_tokens: Mapping[str, int], has_blocking_loads: bool) -> None:
        """Call it as each step is planned. Time spent in `wait` is not taken for prefill."""
        if self._links.have_lower_tiers:
            now = self._clock() - self._waited_seconds
            self.prefill_speed.add_step(scheduled_tokens, now, has_blocking_loads)

    def _last_step(self) -> int:
        return self._links.step + self._relay_steps if self._links.are_relayed else 0

    def _take_news(self) -> News:
        news, self._news = self._news, []
        return news

    def _receive(self, timeout: float) -> None:
        for link, message in self._links.receive(timeout):
            if isinstance(message, LookupReply):
                self._add_reply(link, message)
                continue
            if isinstance(message, Fetching):
                if pending := self._pending.get(message.lease):
                    pending.deadline = self._clock() + pending.seconds
                    pending.last_step = self._last_step()
                continue
            if isinstance(message, Lost):
                for pending in list(self._pending.values()):
                    self._miss(pending, MissReason.STORE_DOWN)
            self._news.append(message)
        if self._pending and (now := self._clock()) >= self._next_deadline:
            self._miss_overdue(now)

    def _add_reply(self, link: StoreLink, reply: LookupReply) -> None:
        if pending := self._pending.get(reply.lease):
            pending.replies[link] = reply
            if len(pending.replies) == len(self._links.all):
                self._agree(pending)

    def _agree(self, pending: _PendingLookup) -> None:
        """Every store has replied. The hit is the shortest of theirs."""
        asked, replies = pending.asked, list(pending.replies.values())
        shortest = min(replies, key=lambda reply: reply.end_chunk)
        end = shortest.end_chunk
        if pending.known_chunk is None:
            pending.known_chunk = min(reply.known_chunk for reply in replies)
        longer = [link for link, reply in pending.replies.items() if reply.end_chunk > end]
        if longer and end <= asked.first_chunk:
            self._miss(pending, shortest.miss_reason)
        elif longer and self._needs_resume_points:
            self._ask_again(pending, longer, end)
        else:
            del self._pending[asked.lease]
            self._add_result(_combine(replies, shortest, pending.known_chunk, pending.asked_at))

    def _add_result(self, result: LookupResult) -> None:
        if self._links.have_lower_tiers and result.miss_reason in _NOT_FINAL:
            result = result._replace(is_final=False)
        self._news.append(result)

    def _ask_again(self, pending: _PendingLookup, links: list[StoreLink], end_chunk: int) -> None:
        """These stores have leased a later resume point, and may lack the one at `end_chunk`."""
        asked = pending.asked
        keys = asked.keys[: end_chunk - asked.first_chunk]
        pending.last_step = max(pending.last_step, self._links.step) + _SECOND_ROUND_STEPS
        for link in links:
            del pending.replies[link]
            link.channel.send(CancelLease(asked.lease))
            link.channel.send(
                Lookup(
                    asked.lease,
                    link.ranks,
                    asked.first_chunk,
                    keys,
                    0.0,
                    is_repeat=True,
                    origin=asked.origin,
                )
            )

    def _miss(self, pending: _PendingLookup, reason: str | None) -> None:
        asked, known_chunk = pending.asked, pending.known_chunk or 0
        self.cancel(asked.lease)
        self._add_result(
            LookupResult(asked.lease, asked.first_chunk, known_chunk, miss_reason=reason)
        )

    def _miss_overdue(self, now: float) -> None:
        for pending in list(self._pending.values()):
            if now >= pending.deadline and self._links.step >= pending.last_step:
                for link in self._links.all:
                    if link not in pending.replies:
                        link.mark_stalled()
                self._miss(pending, MissReason.DEADLINE)
        deadlines = (pending.deadline for pending in self._pending.values())
        self._next_deadline = min(deadlines, default=math.inf)


def _combine(
    replies: list[LookupReply], shortest: LookupReply, known_chunk: int, asked_at: float
) -> LookupResult:
    """One result with every store's offsets. A chunk counts for the slowest medium that held it.

    Its freshness counts from the question, since a reply may have lain unread during a long step.
    """
    offsets: dict[int, dict[bytes, dict[int, list[int]]]] = {}
    for reply in replies:
        by_shard = offsets.setdefault(reply.generation, {})
        for fingerprint, groups in reply.offsets.items():
            by_shard.setdefault(fingerprint, {}).update(groups)
    media = shortest.tiers
    if len(replies) > 1:
        by_chunk = zip(*(reply.tiers for reply in replies), strict=False)
        media = [max(sources, key=_FASTEST_FIRST.index) for sources in by_chunk]
    fresh_seconds = (reply.fresh_seconds for reply in replies if reply.fresh_seconds is not None)
    return LookupResult(
        shortest.lease,
        shortest.end_chunk,
        known_chunk,
        offsets,
        media,
        shortest.miss_reason,
        computed_at=min(reply.computed_at for reply in replies),
        expires_at=asked_at + min(fresh_seconds, default=math.inf),
    )
