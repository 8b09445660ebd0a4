"""The life of every request, as a state machine: events in, actions out.

    match      asks for a lease, and offers what it holds once `found` has brought the answer
    allocated  turns the offer into a load, or gives the lease back
    admitted   the request runs; its `Saver` starts from a fresh block table
    advance    a later step of it
    finish     gives back a lease that no load has taken

A preempted request starts again at `match`. Any event may be skipped, repeated or name an unknown
request. A lease belongs to the tracker until it is handed to the workers in a `Load`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.core.keys import KeyChain
from lmcache_ascend.core.saving import Saver
from lmcache_ascend.core.transfers import BlockTables, Hit, Load, Save, parts_of

# An offer that the scheduler has stopped asking about should not pin the pool for ever.
OFFER_SECONDS = 10.0


class Ask(NamedTuple):
    lease: int
    first_chunk: int
    keys: list[bytes]
    expected: bool


class GiveBack(NamedTuple):
    lease: int


@dataclass(slots=True)
class Subject:
    """What the tracker must know of a request. `tokens` grows as tokens are confirmed."""

    tokens: Sequence[int]
    chain: KeyChain
    saves: bool = True
    hit_limit: int | None = None  # a hit may cover no more tokens than this
    expected: bool = False  # another engine has just computed this prompt


@dataclass(slots=True)
class _Lookup:
    lease: int | None  # None if the stores were not asked
    first_chunk: int
    hit: Hit | None  # None until answered
    local_tokens: int = 0
    asked_at: float = 0.0
    asked_in_step: int = 0
    loaded_tokens: int | None = None  # None until blocks are allocated


class Tracker:
    def __init__(self, chunking: Chunking, first_lease: int = 0) -> None:
        self._chunking = chunking
        self._step = 0
        self._next_lease = first_lease
        self._subjects: dict[str, Subject] = {}
        self._lookups: dict[str, _Lookup] = {}  # of requests that wait to be admitted
        self._leases: dict[int, str] = {}  # those still ours, with their request ids
        self._savers: dict[str, Saver] = {}
        # The actions, for the caller to take away.
        self.errands: list[Ask | GiveBack] = []
        self.loads: list[Load] = []
        self.saves: list[tuple[str, Save]] = []
        self.counts: Counter[tuple[str, str]] = Counter()

    def __len__(self) -> int:
        return len(self._subjects)

    @property
    def first_open_lease(self) -> int:
        """No earlier lease will become a load from now on."""
        return next(iter(self._leases), self._next_lease)

    def track(self, request_id: str, subject: Subject) -> None:
        self.finish(request_id)
        self._subjects[request_id] = subject

    def match(self, request_id: str, local_tokens: int, now: float) -> int | None:
        """Tokens that can be loaded after the device's own, or None while the stores are asked."""
        if request_id not in self._subjects:
            return 0
        first_chunk = local_tokens // self._chunking.tokens
        lookup = self._lookups.get(request_id)
        if lookup is not None and lookup.loaded_tokens:
            # Back without having run: its load failed. Trying again might never end.
            self._subjects[request_id].hit_limit = 0
        if lookup is None or first_chunk < lookup.first_chunk or lookup.loaded_tokens is not None:
            lookup = self._look_up(request_id, first_chunk)
        lookup.local_tokens, lookup.asked_at, lookup.asked_in_step = local_tokens, now, self._step
        if lookup.hit is None:
            return None
        if local_tokens % self._chunking.boundary:
            return 0  # the device's hit ends inside a block, which other requests share
        return max(0, lookup.hit.end_chunk * self._chunking.tokens - local_tokens)

    def found(self, lease: int, hit: Hit) -> None:
        request_id = self._leases.get(lease)
        if request_id is not None:
            lookup = self._lookups[request_id]
            lookup.hit = hit
            if hit.end_chunk <= lookup.first_chunk:
                del self._leases[lease]

    def hit(self, request_id: str) -> Hit | None:
        lookup = self._lookups.get(request_id)
        return None if lookup is None else lookup.hit

    def allocated(self, request_id: str, tables: BlockTables, external_tokens: int) -> None:
        """vLLM has given the request blocks, and counts on us for that many tokens."""
        lookup = self._lookups.get(request_id)
        if lookup is not None and lookup.loaded_tokens is None:
            self._settle(request_id, lookup, tables, external_tokens)
        elif external_tokens and (lookup is None or lookup.loaded_tokens != external_tokens):
            # We promised nothing, but vLLM waits for this load, so it must be seen to fail.
            self.loads.append(Load(request_id, -1, {}, []))

    def admitted(self, request_id: str, tables: BlockTables, computed_tokens: int) -> None:
        """The request is scheduled with these tables, which replace any earlier ones."""
        self._savers.pop(request_id, None)
        lookup = self._lookups.get(request_id)
        if lookup is None:
            return
        if lookup.loaded_tokens is None:
            self._settle(request_id, lookup, tables, 0)
        del self._lookups[request_id]
        subject = self._subjects[request_id]
        foreign_tokens = computed_tokens - lookup.local_tokens - (lookup.loaded_tokens or 0)
        # Another connector's load that runs inside this step may fail after we have saved it.
        unproven = lookup.asked_in_step == self._step and foreign_tokens >= self._chunking.tokens
        if unproven or not subject.saves:
            return
        hit = lookup.hit or Hit(0, 0)
        # Chunks before the lookup's first are the device's: the store may well lack them.
        stored_chunks = hit.end_chunk if lookup.first_chunk == 0 else 0
        marks = hit.known_chunk, self._last_chunk(subject)
        self._savers[request_id] = Saver(
            self._chunking, subject.chain, subject.tokens, tables, stored_chunks, marks
        )

    def saver(self, request_id: str) -> Saver | None:
        return self._savers.get(request_id)

    def advance(
        self,
        requests: Iterable[tuple[str, int, BlockTables | None]],
        scheduled_tokens: Mapping[str, int],
        live_tables: Callable[[str], BlockTables | None] = lambda request_id: None,
    ) -> None:
        """One step: each request's id, its tokens computed before the step, and its new blocks."""
        self._step += 1
        savers = self._savers
        for request_id, computed, new_blocks in requests:
            saver = savers.get(request_id)
            if saver is None:
                continue
            if new_blocks:
                for table, block_ids in zip(saver.tables, new_blocks, strict=True):
                    table += block_ids
            scheduled = scheduled_tokens[request_id]
            if computed + scheduled >= saver.next_save_at and (
                save := saver.collect(computed, scheduled, live_tables(request_id))
            ):
                self.saves.append((request_id, save))

    def finish(self, request_id: str) -> None:
        self._forget_lookup(request_id)
        self._savers.pop(request_id, None)
        self._subjects.pop(request_id, None)

    def finish_all(self) -> None:
        for request_id in list(self._subjects):
            self.finish(request_id)

    def expire(self, now: float) -> None:
        """Gives back stale offers. Their requests are looked up again if they come back."""
        for request_id in list(self._leases.values()):
            if now - self._lookups[request_id].asked_at > OFFER_SECONDS:
                self._forget_lookup(request_id)

    def _look_up(self, request_id: str, first_chunk: int) -> _Lookup:
        self._forget_lookup(request_id)
        self._savers.pop(request_id, None)
        subject = self._subjects[request_id]
        end_chunk = self._last_chunk(subject)
        if end_chunk <= first_chunk:
            lookup = _Lookup(None, first_chunk, Hit(first_chunk, 0))
        else:
            lease = self._next_lease
            self._next_lease += 1
            lookup = _Lookup(lease, first_chunk, None)
            self._leases[lease] = request_id
            keys = subject.chain.keys(subject.tokens, first_chunk, end_chunk)
            self.errands.append(Ask(lease, first_chunk, keys, subject.expected))
            subject.expected = False
        self._lookups[request_id] = lookup
        return lookup

    def _last_chunk(self, subject: Subject) -> int:
        """Where the longest possible hit ends. It must leave a token to compute."""
        limit = len(subject.tokens) - 1
        if subject.hit_limit is not None:
            limit = min(limit, subject.hit_limit)
        return min(limit // self._chunking.tokens, subject.chain.num_chunks(len(subject.tokens)))

    def _settle(self, request_id: str, lookup: _Lookup, tables: BlockTables, tokens: int) -> None:
        lookup.loaded_tokens = tokens
        start, end = lookup.local_tokens, lookup.local_tokens + tokens
        hit, lease = lookup.hit, lookup.lease
        leased_end = hit.end_chunk * self._chunking.tokens if hit else 0
        # Window and state groups can resume only where the lease ends.
        fits = end == leased_end or (end < leased_end and not self._chunking.tail_groups)
        if tokens:
            parts = list(parts_of(self._chunking, tables, lookup.first_chunk, start, end))
            if hit and fits and lease in self._leases:
                del self._leases[lease]
                self.loads.append(Load(request_id, lease, hit.places, parts))
            else:
                self.loads.append(Load(request_id, -1, {}, parts))
        self._give_back(lookup)
        self._count(self._subjects[request_id], lookup, start, end)

    def _count(self, subject: Subject, lookup: _Lookup, start: int, end: int) -> None:
        """Accounts for every token that the device lacked: as a hit, or a miss with its reason."""
        size, counts, num_tokens = self._chunking.tokens, self.counts, len(subject.tokens)
        hit = lookup.hit or Hit(0, 0, miss_reason="deadline")
        counts["asked_tokens", ""] += num_tokens - start
        for chunk, tier in enumerate(hit.tiers, lookup.first_chunk):
            if (tokens := min(end, (chunk + 1) * size) - max(start, chunk * size)) > 0:
                counts["hit_tokens", tier] += tokens
        for reason, until in (
            ("not_taken", hit.end_chunk * size),
            (hit.miss_reason or "never_seen", self._last_chunk(subject) * size),
            ("bypassed", (num_tokens - 1) // size * size),
            ("partial_chunk" if num_tokens > size else "too_short", num_tokens),
        ):
            if until > end:
                counts["missed_tokens", reason] += until - end
                end = until

    def _give_back(self, lookup: _Lookup) -> None:
        if lookup.lease is not None and self._leases.pop(lookup.lease, None) is not None:
            self.errands.append(GiveBack(lookup.lease))

    def _forget_lookup(self, request_id: str) -> None:
        if (lookup := self._lookups.pop(request_id, None)) is not None:
            self._give_back(lookup)
