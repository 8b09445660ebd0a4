"""The part of a lookup that brings objects from lower tiers into the pool."""

from collections.abc import Generator, Iterable, Sequence

from lmcache_ascend.store.objects import Kind, Needs, Node, Place, Stored, object_name
from lmcache_ascend.store.protocol import Lookup
from lmcache_ascend.store.tiers.lower import LowerTiers, mark_name
from lmcache_ascend.store.tiers.tier import Job, Lane, Tier

# A lookup that has a hit in memory gives a tier this share of its time to show that it has more.
_PATIENCE = 0.1


class Fetch:
    """Chunks are counted from the lookup's first key."""

    def __init__(
        self, lower: LowerTiers, lookup: Lookup, needs: Needs, model: str, deadline: float
    ) -> None:
        self.pinned: list[Node] = []
        self.known = 0  # chunks that some tier has, with or without a resume point
        self.trouble: str | None = None  # the miss's reason, if the tiers gave one
        self._lower, self._memory, self._clock = lower, lower.memory, lower.clock
        self._lookup, self._needs, self._model, self._deadline = lookup, needs, model, deadline
        self._jobs: set[Job] = set()
        self._in_tier: set[bytes] = set()
        self._sources: dict[int, str] = {}

    def run(self, tier: Tier, known: int, hits: int) -> Generator[float, None, None]:
        """Lengthens from this tier a hit of `hits` chunks, memory having `known` chunks."""
        total, deadline = len(self._lookup.keys), self._deadline
        if hits and not self._lookup.expected:
            patience = _PATIENCE * self._lookup.tier_seconds
            deadline = 0 if tier.is_lagging(patience) else min(deadline, self._clock() + patience)
        # The next chunk alone is asked for first, so that a plain miss costs one short question.
        first = self._objects(range(known, min(known + 1, total)), range(hits, known))
        marks = self._marks() if self._lookup.first_chunk == hits == 0 else []
        yield from self._probe(tier, self._names(first) + marks, deadline)
        if known < total and self._has(known, self._needs.full):
            rest = self._objects(range(known + 1, total), range(known, total))
            yield from self._probe(tier, self._names(rest), self._deadline)
        elif marks and self._in_tier == {marks[0]}:
            self.trouble = "layout_differs"
        reach = known
        while reach < total and self._has(reach, self._needs.full):
            reach += 1
        end = self._resume_point(hits, reach)
        if tier.is_readable and end > hits:
            self.trouble = None
            yield from self._read(tier, known, hits, end)
        self._in_tier.clear()  # what it claimed counts only if it came
        if all(self._has(index, self._needs.full) for index in range(known, end)):
            self.known = max(self.known, reach)

    def sources(self, hits: int) -> list[str]:
        return [self._sources.get(index, "memory") for index in range(hits)]

    def close(self) -> None:
        for job in self._jobs:
            job.waiters -= 1
            if not job.waiters:
                job.future.cancel()
        self._memory.unpin(self.pinned)

    def _place(self, index: int, kind: Kind) -> Place:
        return self._lookup.keys[index], self._lookup.first_chunk + index, kind.is_resume_point

    def _objects(self, chunks: range, resume_points: range) -> list[tuple[int, Kind]]:
        full = [(index, kind) for index in chunks for kind in self._needs.full]
        return full + [(index, kind) for index in resume_points for kind in self._needs.tail]

    def _in_memory(self, index: int, kind: Kind) -> Stored | None:
        node = self._memory.nodes.get(self._place(index, kind))
        return (node.ready.get(kind.name) or node.arriving.get(kind.name)) if node else None

    def _names(self, objects: Iterable[tuple[int, Kind]]) -> list[bytes]:
        keys = self._lookup.keys
        return [object_name(keys[i], kind) for i, kind in objects if not self._in_memory(i, kind)]

    def _marks(self) -> list[bytes]:
        kinds = [None, *self._needs.full, *self._needs.tail]
        return [mark_name(self._lookup.keys[0], kind) for kind in kinds]

    def _has(self, index: int, kinds: Sequence[Kind]) -> bool:
        return self._in_tier.issuperset(self._names((index, kind) for kind in kinds))

    def _resume_point(self, hits: int, reach: int) -> int:
        while reach > hits and not self._has(reach - 1, self._needs.tail):
            reach -= 1
        return reach

    def _probe(
        self, tier: Tier, names: list[bytes], deadline: float
    ) -> Generator[float, None, None]:
        if not names or not tier.is_readable:
            return
        if self._clock() >= deadline:
            self.trouble = self.trouble or "deadline"
            return
        job = tier.submit(Lane.PROBE, lambda: tier.backend.has(names))
        yield from self._await([job], deadline)
        if job.succeeded:
            self._in_tier.update(name for name, has in zip(names, job.result, strict=True) if has)

    def _await(self, jobs: Sequence[Job], deadline: float) -> Generator[float, None, None]:
        for job in set(jobs) - self._jobs:
            self._jobs.add(job)
            job.waiters += 1
        for job in jobs:
            while not job.has_ended:
                if self._clock() >= deadline:
                    self.trouble = self.trouble or "deadline"
                    return
                yield deadline

    def _read(self, tier: Tier, known: int, hits: int, end: int) -> Generator[float, None, None]:
        """Reads up to the resume point `end`, or to the last one that there is room for."""
        while end > hits:
            objects = self._objects(range(known, end), range(end - 1, end))
            granted, refused = self._reserve(objects)
            if refused is None:
                break
            self._memory.abandon(granted)
            self.trouble = "no_room"
            end = self._resume_point(hits, min(refused, end - 1))
        else:
            return
        self._lower.read(tier, granted)
        jobs = []
        for index, kind in objects:
            stored = self._in_memory(index, kind)
            if stored is not None and stored.read is not None:  # perhaps for another lookup
                jobs.append(stored.read)
                self._sources[index] = tier.backend.kind
        yield from self._await(jobs, self._deadline)

    def _reserve(self, objects: list[tuple[int, Kind]]) -> tuple[list[Stored], int | None]:
        """Room for those that memory lacks, and the first chunk that got none."""
        absent = []
        for index, kind in objects:
            previous = self._lookup.keys[index - 1] if index else b""
            node = self._memory.pin_place(self._place(index, kind), previous, self._model)
            self.pinned.append(node)
            if kind.name not in node.ready and kind.name not in node.arriving:
                absent.append((node, kind))
        granted = self._memory.reserve(absent)
        refused = (index for index, kind in objects if not self._in_memory(index, kind))
        return granted, next(refused, None)
