"""Finds the longest prefix that a lookup can resume from, and pins it.

    keys:   |=== in memory ===|== being saved ==|== in a lower tier ==|---- nowhere ----|
            first_chunk       a brief wait      tier_seconds          the miss's reason

`PrefixLookup.run` is a generator. Whenever it has to wait it yields the time at which it gives up.
`Leases` resumes it then, or sooner if a save or a lower tier's task has ended.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass

from lmcache_ascend.core.labels import Medium, MissReason
from lmcache_ascend.protocol.messages import Lookup, LookupReply
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import Node, NodeId, RequiredSpecs, StoredObject
from lmcache_ascend.store.tiers.fetch import Fetch, Waits
from lmcache_ascend.store.tiers.lower import LowerTiers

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
    """Chunks are counted from the request's first key."""

    def __init__(
        self, context: LookupContext, request: Lookup, required: RequiredSpecs, model: str
    ) -> None:
        self.request, self.required = request, required
        self.leased: list[Node] = []  # the hit, once `run` has ended. The caller must unpin it
        self._context, self._memory, self._model = context, context.memory, model
        self._fetch: Fetch | None = None
        self._known_chunks = 0  # chunks that the groups which keep all blocks have
        self._hit_chunks = 0  # chunks up to the last resume point among those
        self._found: list[Node] = []  # the known chunks, then that resume point; all pinned

    @property
    def pinned(self) -> list[Node]:
        return self.leased + self._found + (self._fetch.pinned if self._fetch else [])

    def run(self) -> Generator[float, None, LookupReply]:
        """However it ends, only `leased` stays pinned."""
        try:
            self._scan()
            if not self._is_complete:
                start = self._context.clock()
                yield from self._await_saves(start + self._context.commit_seconds)
                if self.request.tier_seconds > 0:
                    yield from self._try_lower_tiers(start + self.request.tier_seconds)
            return self._lease()
        finally:
            if self._fetch:
                self._fetch.close()
            if self._found:
                self._memory.unpin(self._found)
                self._found = []

    @property
    def _is_complete(self) -> bool:
        return self._hit_chunks == len(self.request.keys)

    def _node_id(self, index: int, is_resume_point: bool) -> NodeId:
        return NodeId(self.request.keys[index], self.request.first_chunk + index, is_resume_point)

    def _scan(self) -> None:
        """Finds and pins what memory has now."""
        get, required, keys = self._memory.index.nodes.get, self.required, self.request.keys
        nodes = []
        if names := required.full_names:
            for chunk, key in enumerate(keys, self.request.first_chunk):
                node = get(NodeId(key, chunk, False))
                if node is None or not node.ready.keys() >= names:
                    break
                nodes.append(node)
        self._known_chunks = self._hit_chunks = len(nodes) if required.full else len(keys)
        while required.tail and self._hit_chunks:
            node = get(self._node_id(self._hit_chunks - 1, True))
            if node is not None and node.ready.keys() >= required.tail_names:
                nodes.append(node)
                break
            self._hit_chunks -= 1
        self._memory.pin(nodes)
        if self._found:
            self._memory.unpin(self._found)
        self._found = nodes

    def _frontier(self) -> list[NodeId]:
        """The nodes that would each lengthen the hit."""
        ids = [self._node_id(index, True) for index in range(self._hit_chunks, self._known_chunks)]
        if self._known_chunks < len(self.request.keys):
            ids.append(self._node_id(self._known_chunks, False))
        return ids

    def _being_saved(self) -> StoredObject | None:
        for node_id in self._frontier():
            if (node := self._memory.index.nodes.get(node_id)) is not None:
                for name, stored in node.arriving.items():
                    if name in self.required.names and not self._context.lower.reader.task_of(
                        stored
                    ):
                        return stored
        return None

    def _await_saves(self, deadline: float) -> Waits:
        """A prompt that is repeated at once arrives between its Reserve and its Commit."""
        while (stored := self._being_saved()) is not None and self._context.clock() < deadline:
            while stored.spec.name in stored.node.arriving and self._context.clock() < deadline:
                yield deadline
            self._scan()

    def _try_lower_tiers(self, deadline: float) -> Waits:
        lower, clock, pause = self._context.lower, self._context.clock, _FIRST_RETRY_SECONDS
        if lower.runners:
            self._fetch = Fetch(lower, self.request, self.required, self._model, deadline)
        while True:
            for runner in lower.readable:
                if self._fetch and not runner.is_down and not self._is_complete:
                    yield from self._fetch.run(runner, self._known_chunks, self._hit_chunks)
                    self._scan()
            if self._is_complete or not self.request.expected or clock() >= deadline:
                return
            retry_time = min(clock() + pause, deadline)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)
            while clock() < retry_time:
                yield retry_time
            self._scan()

    def _lease(self) -> LookupReply:
        request, required, hits = self.request, self.required, self._hit_chunks
        chunks = self._found[:hits] if required.full else []
        resume_point = self._found[-1:] if required.tail and hits else []
        offsets: dict[bytes, dict[int, list[int]]] = {}
        for spec in required.all if hits else ():
            name, nodes = spec.name, resume_point if spec.is_resume_point else chunks
            groups = offsets.setdefault(spec.fingerprint, {})
            groups[spec.shape.group] = [node.ready[name].allocation.offset for node in nodes]
        known = max(self._known_chunks, self._fetch.known) if self._fetch else self._known_chunks
        reply = LookupReply(
            lease=request.lease,
            generation=self._context.generation,
            end_chunk=request.first_chunk + hits,
            known_chunk=request.first_chunk + known,
            offsets=offsets,
            tiers=self._fetch.sources(hits) if self._fetch else [Medium.MEMORY.value] * hits,
            miss_reason=None if self._is_complete else self._miss_reason(known),
        )
        self.leased = chunks + resume_point
        if len(self.leased) == len(self._found):  # as for most hits, so the pins just pass on
            self._found = []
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
        for node_id in reversed(self._frontier()):
            if reason := self._memory.misses.reason(node_id, self.required):
                return reason
        if self.required.full and known > self._hit_chunks:
            return MissReason.NO_RESUME_POINT
        return MissReason.DEADLINE if self.request.expected else MissReason.NEVER_SEEN
