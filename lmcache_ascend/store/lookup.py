"""One lookup, from its question to its lease.

    keys:   |=== in memory ===|== being saved ==|== in a lower tier ==|---- nowhere ----|
            first_chunk       a brief wait      tier_seconds          the miss's reason

`Search.run` is a generator. Whenever it has to wait it yields the time at which it gives up,
and the store resumes it then, or sooner if a save or a tier's job has finished.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass

from lmcache_ascend.store.memory import Memory
from lmcache_ascend.store.objects import Needs, Node, Place, Stored
from lmcache_ascend.store.protocol import Found, Lookup
from lmcache_ascend.store.tiers.fetch import Fetch
from lmcache_ascend.store.tiers.lower import LowerTiers

_FIRST_RETRY_SECONDS = 0.01
_LAST_RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class Context:
    """What the lookups of one store have in common."""

    memory: Memory
    lower: LowerTiers
    clock: Callable[[], float]
    generation: int
    commit_seconds: float


def miss(lookup: Lookup, generation: int, reason: str) -> Found:
    return Found(lookup.lease, generation, lookup.first_chunk, lookup.first_chunk, {}, [], reason)


class Search:
    def __init__(self, context: Context, lookup: Lookup, needs: Needs, model: str) -> None:
        self._context, self._memory = context, context.memory
        self._lookup, self._needs, self._model = lookup, needs, model
        self._fetch: Fetch | None = None
        self._known = 0  # chunks, from keys[0], that the groups which keep all blocks have
        self._hits = 0  # chunks up to the last resume point among those
        self._nodes: list[Node] = []  # the known chunks, then that resume point; all pinned

    @property
    def pinned(self) -> list[Node]:
        return self._nodes + (self._fetch.pinned if self._fetch else [])

    def run(self) -> Generator[float, None, tuple[Found, list[Node]]]:
        """Returns the answer, and the nodes that stay pinned for it."""
        try:
            self._scan()
            if not self._is_complete:
                start = self._context.clock()
                yield from self._await_saves(start + self._context.commit_seconds)
                if self._lookup.tier_seconds > 0:
                    yield from self._try_lower_tiers(start + self._lookup.tier_seconds)
            return self._lease()
        finally:
            if self._fetch:
                self._fetch.close()
            self._memory.unpin(self._nodes)

    @property
    def _is_complete(self) -> bool:
        return self._hits == len(self._lookup.keys)

    def _place(self, index: int, is_resume_point: bool) -> Place:
        return self._lookup.keys[index], self._lookup.first_chunk + index, is_resume_point

    def _scan(self) -> None:
        get, needs, keys = self._memory.nodes.get, self._needs, self._lookup.keys
        nodes = []
        if names := needs.full_names:
            for chunk, key in enumerate(keys, self._lookup.first_chunk):
                node = get((key, chunk, False))
                if node is None or not node.ready.keys() >= names:
                    break
                nodes.append(node)
        self._known = self._hits = len(nodes) if needs.full else len(keys)
        while needs.tail and self._hits:
            node = get(self._place(self._hits - 1, True))
            if node is not None and node.ready.keys() >= needs.tail_names:
                nodes.append(node)
                break
            self._hits -= 1
        self._memory.pin(nodes)
        self._memory.unpin(self._nodes)
        self._nodes = nodes

    def _frontier(self) -> list[Place]:
        """The places that would each lengthen the hit."""
        places = [self._place(index, True) for index in range(self._hits, self._known)]
        if self._known < len(self._lookup.keys):
            places.append(self._place(self._known, False))
        return places

    def _being_saved(self) -> Stored | None:
        for place in self._frontier():
            if (node := self._memory.nodes.get(place)) is not None:
                for name, stored in node.arriving.items():
                    if name in self._needs.names and stored.read is None:
                        return stored
        return None

    def _await_saves(self, deadline: float) -> Generator[float, None, None]:
        """A prompt that is repeated at once arrives between its Reserve and its Commit."""
        while (stored := self._being_saved()) is not None and self._context.clock() < deadline:
            while stored.kind.name in stored.node.arriving and self._context.clock() < deadline:
                yield deadline
            self._scan()

    def _try_lower_tiers(self, deadline: float) -> Generator[float, None, None]:
        context, pause = self._context, _FIRST_RETRY_SECONDS
        if context.lower.tiers:
            self._fetch = Fetch(context.lower, self._lookup, self._needs, self._model, deadline)
        while True:
            for tier in context.lower.tiers:
                if self._fetch and tier.is_readable and not self._is_complete:
                    yield from self._fetch.run(tier, self._known, self._hits)
                    self._scan()
            if self._is_complete or not self._lookup.expected or context.clock() >= deadline:
                return
            retry_time = min(context.clock() + pause, deadline)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)
            while context.clock() < retry_time:
                yield retry_time
            self._scan()

    def _lease(self) -> tuple[Found, list[Node]]:
        lookup, needs, hits = self._lookup, self._needs, self._hits
        chunks = self._nodes[:hits] if needs.full else []
        resume_point = self._nodes[-1:] if needs.tail and hits else []
        offsets: dict[bytes, dict[int, list[int]]] = {}
        for kind in needs.full + needs.tail if hits else ():
            name, nodes = kind.name, resume_point if kind.is_resume_point else chunks
            groups = offsets.setdefault(kind.fingerprint, {})
            groups[kind.shape.group] = [node.ready[name].space.offset for node in nodes]
        known = max(self._known, self._fetch.known) if self._fetch else self._known
        found = Found(
            lease=lookup.lease,
            generation=self._context.generation,
            end_chunk=lookup.first_chunk + hits,
            known_chunk=lookup.first_chunk + known,
            offsets=offsets,
            tiers=self._fetch.sources(hits) if self._fetch else ["memory"] * hits,
            miss_reason=None if self._is_complete else self._miss_reason(known),
        )
        leased = chunks + resume_point
        self._memory.pin(leased)
        return found, leased

    def _miss_reason(self, known: int) -> str:
        if self._fetch and self._fetch.trouble:
            return self._fetch.trouble
        if self._being_saved() is not None:
            return "deadline"
        if not all(tier.is_readable for tier in self._context.lower.tiers):
            return "tier_down"
        if reason := next(filter(None, map(self._absence, reversed(self._frontier()))), None):
            return reason
        if self._needs.full and known > self._hits:
            return "no_resume_point"
        return "deadline" if self._lookup.expected else "never_seen"

    def _absence(self, place: Place) -> str | None:
        node, absence = self._memory.nodes.get(place), self._memory.absences.get(place)
        if absence and not self._needs.names.isdisjoint(absence.kinds):
            return absence.reason
        seen = {*(node.ready if node is not None else ()), *(absence.kinds if absence else ())}
        return "layout_differs" if seen and self._needs.names.isdisjoint(seen) else None
