"""Finds the longest prefix that a lookup can resume from, and pins it.

    keys:   |=== in memory ===|== being saved ==|== in a lower tier ==|---- nowhere ----|
            first_chunk       a brief wait      a Fetch               the miss's reason

`PrefixLookup.run` is a generator. Whenever it has to wait it yields the time at which it gives up.
`Leases` resumes it then, or sooner if a save or a lower tier's task has ended.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from operator import attrgetter

from lmcache_ascend.core.labels import Medium, MissReason
from lmcache_ascend.protocol.messages import Lookup, LookupReply
from lmcache_ascend.store.engines import Session
from lmcache_ascend.store.match import Match
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import Node, NodeId, RequiredSpecs, StoredObject
from lmcache_ascend.store.tiers.fetch.fetch import Fetch
from lmcache_ascend.store.tiers.fetch.locator import Waits
from lmcache_ascend.store.tiers.lower import LowerTiers
from lmcache_ascend.store.tiers.prefetch import PrefetchQueue

_FIRST_RETRY_SECONDS = 0.01
_LAST_RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class LookupContext:
    """What the lookups of one store have in common."""

    memory: MemoryTier
    lower: LowerTiers
    clock: Callable[[], float]
    generation: int
    commit_seconds: float  # how long to wait for a save that is under way


def note_request(memory: MemoryTier, request: Lookup, required: RequiredSpecs) -> None:
    """Tells the policy of a new request, and counts its hit on the device as a hit here.

    Otherwise the prompts that are used most, which never leave the device, would be evicted first.
    """
    keys = request.device_keys
    if not request.is_repeat:
        memory.policy.on_request(keys + request.keys)
    if not keys:
        return
    get = memory.index.nodes.get
    found = [get(NodeId(key, chunk, False)) for chunk, key in enumerate(keys)]
    for chunk in reversed(range(len(keys))) if required.tail else ():
        if (resume_point := get(NodeId(keys[chunk], chunk, True))) and resume_point.ready:
            found.append(resume_point)
            break
    if nodes := [node for node in found if node is not None and node.ready]:
        memory.pin(nodes)
        memory.policy.on_hit(nodes)
        memory.unpin(nodes)


class PrefixLookup:
    """Chunks are counted from the request's first key. The caller must `close` it."""

    def __init__(
        self,
        context: LookupContext,
        request: Lookup,
        required: RequiredSpecs,
        requester: Session,
        queue: PrefetchQueue,
    ) -> None:
        """If it reads from lower tiers, it takes its turn in `queue`."""
        self._queue = queue
        self.request, self.required = request, required
        self.leased: list[Node] = []  # the hit, once `run` has ended
        self._context, self._memory, self._requester = context, context.memory, requester
        self._match = Match(context.memory, request, required)
        self._fetch: Fetch | None = None

    @property
    def pinned(self) -> list[Node]:
        return [*self.leased, *self._match.nodes, *(self._fetch.pinned() if self._fetch else ())]

    def run(self) -> Generator[float, None, LookupReply]:
        """However it ends, only `leased` stays pinned."""
        try:
            self._match.scan()
            if not self._match.is_complete:
                start = self._context.clock()
                yield from self._await_saves(start + self._context.commit_seconds)
                if self.request.tier_seconds > 0:
                    yield from self._try_lower_tiers(start)
            return self._lease()
        finally:
            self._match.release()

    def close(self) -> None:
        self._memory.unpin(self.leased)
        if self._fetch:
            self._fetch.close()

    def _being_saved(self) -> StoredObject | None:
        is_reading = self._context.lower.reader.is_reading
        for node_id in self._match.frontier():
            if (node := self._memory.index.nodes.get(node_id)) is not None:
                for name, stored in node.arriving.items():
                    if name in self.required.names and not is_reading(stored):
                        return stored
        return None

    def _await_saves(self, deadline: float) -> Waits:
        """A prompt that is repeated at once arrives between its Reserve and its Commit."""
        while (stored := self._being_saved()) is not None and self._context.clock() < deadline:
            while stored.spec.name in stored.node.arriving and self._context.clock() < deadline:
                yield deadline
            self._match.scan()

    def _try_lower_tiers(self, start: float) -> Waits:
        """An expected prefix is looked for again and again, until `tier_seconds` are over.

        Unless that time is fixed, it begins anew whenever more of the prefix has come.
        """
        context, match, pause = self._context, self._match, _FIRST_RETRY_SECONDS
        deadline, progress = start + self.request.tier_seconds, (match.known, match.hits)
        if context.lower.readable:
            self._fetch = Fetch(context.lower, self._queue, match, self._requester, start)
        while True:
            if self._fetch and not match.is_complete:
                yield from self._fetch.run()
                if self._fetch.miss_reason is MissReason.TIER_TOO_SLOW:
                    return
            if self.request.chunk_seconds is not None and (match.known, match.hits) > progress:
                deadline = context.clock() + self.request.tier_seconds
                progress = match.known, match.hits
            if match.is_complete or not self.request.expected or context.clock() >= deadline:
                return
            retry_time = min(context.clock() + pause, deadline)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)
            while context.clock() < retry_time:
                yield retry_time
            match.scan()

    def _lease(self) -> LookupReply:
        request, required, match, hits = self.request, self.required, self._match, self._match.hits
        chunks = match.nodes[:hits] if required.full else []
        resume_point = match.nodes[-1:] if required.tail and hits else []
        offsets: dict[bytes, dict[int, list[int]]] = {}
        for spec in required.all if hits else ():
            name, nodes = spec.name, resume_point if spec.is_resume_point else chunks
            groups = offsets.setdefault(spec.fingerprint, {})
            groups[spec.shape.group] = [node.ready[name].allocation.offset for node in nodes]
        known = max(match.known, self._fetch.known) if self._fetch else match.known
        self.leased = chunks + resume_point
        computed_at = min(map(attrgetter("computed_at"), self.leased), default=0)
        reply = LookupReply(
            lease=request.lease,
            generation=self._context.generation,
            end_chunk=request.first_chunk + hits,
            known_chunk=request.first_chunk + known,
            offsets=offsets,
            tiers=self._fetch.media(hits) if self._fetch else [Medium.MEMORY.value] * hits,
            miss_reason=None if match.is_complete else self._miss_reason(known),
            computed_at=computed_at,
            fresh_seconds=self._memory.cutoffs.fresh_seconds(computed_at) if hits else None,
        )
        if len(self.leased) == len(match.nodes):  # as for most hits, so the pins just pass on
            match.nodes = []
        else:
            self._memory.pin(self.leased)
        if hits:
            self._memory.policy.on_hit(self.leased)
        return reply

    def _miss_reason(self, known: int) -> MissReason:
        if self._fetch and self._fetch.miss_reason:
            return self._fetch.miss_reason
        if self._being_saved() is not None:
            return MissReason.DEADLINE
        if any(runner.is_down for runner in self._context.lower.readable):
            return MissReason.TIER_DOWN
        for node_id in reversed(self._match.frontier()):
            if reason := self._memory.misses.reason(node_id, self.required):
                return reason
        if self.required.full and known > self._match.hits:
            return MissReason.NO_RESUME_POINT
        return MissReason.DEADLINE if self.request.expected else MissReason.NEVER_SEEN
