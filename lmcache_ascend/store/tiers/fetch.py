"""The part of a lookup that asks lower tiers what they have, and brings that into the pool."""

from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

from lmcache_ascend.core.labels import Medium, MissReason
from lmcache_ascend.protocol.messages import Lookup
from lmcache_ascend.store.objects import (
    AbsentObject,
    Node,
    NodeId,
    ObjectSpec,
    RequiredSpecs,
    StoredObject,
)
from lmcache_ascend.store.tiers.items import marker_name
from lmcache_ascend.store.tiers.lower import LowerTiers
from lmcache_ascend.store.tiers.runner import Queue, Task, TierRunner

Waits = Generator[float, None, None]  # yields, whenever it waits, the time at which it gives up

# A lookup that has a hit in memory gives a tier this share of its time to show that it has more.
_PROBE_SHARE = 0.1


class _Wanted(NamedTuple):
    chunk: int
    spec: ObjectSpec


class Fetch:
    """Chunks are counted from the request's first key. The caller must `close` it."""

    def __init__(
        self,
        lower: LowerTiers,
        request: Lookup,
        required: RequiredSpecs,
        model: str,
        deadline: float,
    ) -> None:
        self.pinned: list[Node] = []
        self.known = 0  # chunks that some tier has, with or without a resume point
        self.miss_reason: MissReason | None = None  # if the tiers gave one
        self._reader, self._memory, self._clock = lower.reader, lower.memory, lower.clock
        self._request, self._required = request, required
        self._model, self._deadline = model, deadline
        self._awaited: set[Task] = set()
        self._in_tier: set[bytes] = set()  # names that the current tier says it has
        self._sources: dict[int, str] = {}

    def run(self, runner: TierRunner, known: int, hits: int) -> Waits:
        """Lengthens from this tier a hit of `hits` chunks, where memory has `known` chunks."""
        total, deadline, full = len(self._request.keys), self._deadline, self._required.full
        if hits and not self._request.expected:
            seconds = _PROBE_SHARE * self._request.tier_seconds
            deadline = 0 if runner.is_lagging(seconds) else min(deadline, self._clock() + seconds)
        # The next chunk alone is asked for first, so that a plain miss costs one short question.
        first = self._objects(range(known, min(known + 1, total)), range(hits, known))
        markers = self._markers() if self._request.first_chunk == hits == 0 else []
        yield from self._probe(runner, self._absent_names(first) + markers, deadline)
        if known < total and self._has(known, full):
            rest = self._objects(range(known + 1, total), range(known, total))
            yield from self._probe(runner, self._absent_names(rest), self._deadline)
        elif markers and self._in_tier == {markers[0]}:
            self.miss_reason = MissReason.LAYOUT_DIFFERS
        reach = known
        while reach < total and self._has(reach, full):
            reach += 1
        end = self._last_resume_point(hits, reach)
        if not runner.is_down and end > hits:
            self.miss_reason = None
            yield from self._read(runner, known, hits, end)
        self._in_tier.clear()  # from here on, only what has arrived in memory counts
        if all(self._has(chunk, full) for chunk in range(known, end)):
            self.known = max(self.known, reach)

    def sources(self, hits: int) -> list[str]:
        """The `Medium` that each chunk of the hit came from."""
        memory = Medium.MEMORY.value
        return [self._sources.get(chunk, memory) for chunk in range(hits)]

    def close(self) -> None:
        """Cancels the queued tasks that no other lookup waits for, and unpins."""
        for task in self._awaited:
            task.waiters -= 1
            if not task.waiters:
                task.future.cancel()
        self._memory.unpin(self.pinned)
        self.pinned = []

    def _node_id(self, chunk: int, spec: ObjectSpec) -> NodeId:
        request = self._request
        return NodeId(request.keys[chunk], request.first_chunk + chunk, spec.is_resume_point)

    def _objects(self, chunks: range, resume_points: range) -> list[_Wanted]:
        full = [_Wanted(chunk, spec) for chunk in chunks for spec in self._required.full]
        return full + [_Wanted(end, spec) for end in resume_points for spec in self._required.tail]

    def _in_memory(self, chunk: int, spec: ObjectSpec) -> StoredObject | None:
        node = self._memory.index.nodes.get(self._node_id(chunk, spec))
        return node.find(spec) if node else None

    def _absent_names(self, objects: Iterable[_Wanted]) -> list[bytes]:
        keys = self._request.keys
        return [spec.object_name(keys[i]) for i, spec in objects if not self._in_memory(i, spec)]

    def _markers(self) -> list[bytes]:
        """The marker for any spec, then those for this engine's."""
        return [marker_name(self._request.keys[0], spec) for spec in (None, *self._required.all)]

    def _has(self, chunk: int, specs: Sequence[ObjectSpec]) -> bool:
        """Whether each of these objects is in memory or in the tier."""
        key = self._request.keys[chunk]
        return all(self._in_memory(chunk, s) or s.object_name(key) in self._in_tier for s in specs)

    def _last_resume_point(self, hits: int, reach: int) -> int:
        while reach > hits and not self._has(reach - 1, self._required.tail):
            reach -= 1
        return reach

    def _probe(self, runner: TierRunner, names: list[bytes], deadline: float) -> Waits:
        if not names or runner.is_down:
            return
        if self._clock() >= deadline:
            self.miss_reason = self.miss_reason or MissReason.DEADLINE
            return
        task = runner.submit_has(Queue.PROBE, names)
        yield from self._await([task], deadline)
        if task.succeeded:
            self._in_tier.update(name for name, has in zip(names, task.result, strict=True) if has)

    def _await(self, tasks: Sequence[Task], deadline: float) -> Waits:
        for task in set(tasks) - self._awaited:
            self._awaited.add(task)
            task.waiters += 1
        for task in tasks:
            while not task.has_ended:
                if self._clock() >= deadline:
                    self.miss_reason = self.miss_reason or MissReason.DEADLINE
                    return
                yield deadline

    def _read(self, runner: TierRunner, known: int, hits: int, end: int) -> Waits:
        """Reads up to the resume point `end`, or to the last one that there is room for."""
        while end > hits:
            objects = self._objects(range(known, end), range(end - 1, end))
            granted = self._reserve(objects)
            refused = next((each.chunk for each in objects if not self._in_memory(*each)), None)
            if refused is None:
                break
            self._memory.abandon(granted)
            self.miss_reason = MissReason.NO_ROOM
            end = self._last_resume_point(hits, min(refused, end - 1))
        else:
            return
        self._reader.read(runner, granted)
        tasks, medium = [], runner.capabilities.medium.value
        for chunk, spec in objects:
            stored = self._in_memory(chunk, spec)
            if stored is not None and (task := self._reader.task_of(stored)):
                tasks.append(task)
                self._sources[chunk] = medium
        yield from self._await(tasks, self._deadline)

    def _reserve(self, objects: list[_Wanted]) -> list[StoredObject]:
        """Pins these objects' nodes, and makes room for those objects that memory lacks."""
        absent = []
        for chunk, spec in objects:
            previous_key = self._request.keys[chunk - 1] if chunk else b""
            node = self._memory.pin_or_add(self._node_id(chunk, spec), previous_key, self._model)
            self.pinned.append(node)
            if not node.find(spec):
                absent.append(AbsentObject(node, spec))
        return self._memory.reserve(absent)
