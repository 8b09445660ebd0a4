"""Asks the lower tiers where each node of a lookup's prefix is.

A node's objects are written together, so one of them is asked for. If a read then finds another
missing, the node is looked for elsewhere.
"""

import itertools
from collections.abc import Generator, Sequence

from lmcache_ascend.core.labels import MissReason
from lmcache_ascend.store.match import Match
from lmcache_ascend.store.objects import NodeId, ObjectSpec
from lmcache_ascend.store.tiers.fetch.patience import Patience
from lmcache_ascend.store.tiers.items import BATCH_OBJECTS, marker_name
from lmcache_ascend.store.tiers.lower import LowerTiers
from lmcache_ascend.store.tiers.reader import Source
from lmcache_ascend.store.tiers.runner import Queue, Task, TierRunner, one_each

Waits = Generator[float, None, None]  # yields, whenever it waits, the time at which it gives up


class Locator:
    """Chunks are counted from the request's first key."""

    def __init__(self, lower: LowerTiers, match: Match, patience: Patience) -> None:
        self.miss_reason: MissReason | None = None  # if the tiers gave one
        self._lower, self._match, self._patience = lower, match, patience
        self._owner = match.request.origin.owner if match.request.origin else b""
        owners = dict.fromkeys((self._owner, b""))
        # What each source has said of each node. The fastest source comes first.
        self._answers: dict[Source, dict[NodeId, bool]] = {
            Source(runner, owner): {} for runner in lower.readable for owner in owners
        }
        self._with_chunks: dict[Source, None] = {}  # the sources that have some of the prefix

    def locate(self, limit: int) -> Generator[float, None, int]:
        """Returns how many chunks can be had, up to `limit`, and locates their resume points."""
        match = self._match
        reach = self._advance(min(match.known, limit), limit)
        while reach < limit:
            # The next chunk alone is asked for first, so that a plain miss costs one question.
            chunk = match.node_id(reach, False)
            yield from self._search(list(self._answers), [chunk])
            if (source := self.source_of(chunk)) is None:
                break
            self._with_chunks[source] = None
            reach = yield from self._follow(source, reach, limit)
        if match.required.tail and reach > match.hits:
            points = [match.node_id(index, True) for index in range(match.hits, reach)]
            yield from self._search(list(self._with_chunks or self._answers), points)
        return reach

    def can_get(self, node_id: NodeId) -> bool:
        return self.source_of(node_id) is not None or not self.lacking(node_id)

    def source_of(self, node_id: NodeId) -> Source | None:
        for source, answers in self._answers.items():
            if answers.get(node_id) and not source.runner.is_down:
                return source
        return None

    def lacking(self, node_id: NodeId) -> list[ObjectSpec]:
        """The node's objects that are neither in memory nor on their way from a tier."""
        required, is_reading = self._match.required, self._lower.reader.is_reading
        specs = required.tail if node_id.is_resume_point else required.full
        if (node := self._lower.memory.index.nodes.get(node_id)) is None:
            return specs
        coming = {name for name, stored in node.arriving.items() if is_reading(stored)}
        return [spec for spec in specs if spec.name not in node.ready and spec.name not in coming]

    def note_lost(self, source: Source, node_id: NodeId) -> None:
        if source in self._answers:
            self._answers[source][node_id] = False

    def leave_out(self, runner: TierRunner, reason: MissReason) -> None:
        """This tier is not asked again, and its answers no longer count."""
        self.miss_reason = reason
        self._answers = {s: a for s, a in self._answers.items() if s.runner is not runner}

    def _advance(self, reach: int, limit: int) -> int:
        while reach < limit and self.can_get(self._match.node_id(reach, False)):
            reach += 1
        return reach

    def _follow(self, source: Source, reach: int, limit: int) -> Generator[float, None, int]:
        """Asks a source that has the chunk at `reach` for the later ones, up to its first gap."""
        end = reach = self._advance(reach, limit)
        while reach >= end and reach < limit:
            end = min(reach + BATCH_OBJECTS, limit)
            chunks = [self._match.node_id(index, False) for index in range(reach, end)]
            yield from self._ask([source], chunks, is_optional=False)
            reach = self._advance(reach, limit)
        return reach

    def _search(self, sources: list[Source], node_ids: list[NodeId]) -> Waits:
        """Asks one medium after another, until the last of these nodes is found."""
        for _, same in itertools.groupby(sources, lambda source: source.runner.capabilities.medium):
            group = list(same)
            if self.can_get(node_ids[-1]):
                return
            has_hit = bool(self._match.hits or self._with_chunks)
            is_optional = has_hit and not (node_ids[0].is_resume_point and self._with_chunks)
            for start in range(0, len(node_ids), BATCH_OBJECTS):
                yield from self._ask(group, node_ids[start : start + BATCH_OBJECTS], is_optional)

    def _ask(self, sources: Sequence[Source], node_ids: list[NodeId], is_optional: bool) -> Waits:
        """Sends each tier one question, and waits for all the answers."""
        clock, tasks = self._lower.clock, {}
        wanted = [(each, specs[0]) for each in node_ids if (specs := self.lacking(each))]
        asked_at = clock()

        def deadline(runner: TierRunner) -> float:
            return self._patience.probe_deadline(runner, asked_at, is_optional)

        for runner, same in itertools.groupby(sources, lambda source: source.runner):
            questions = [
                (source, node_id, spec)
                for source in same
                if source in self._answers and not runner.is_down
                for node_id, spec in wanted
                if node_id not in self._answers[source]
            ]
            if questions and asked_at >= deadline(runner):
                self.miss_reason = MissReason.DEADLINE
            elif questions:
                tasks[runner] = self._submit(runner, questions)
        try:
            for runner, task in tasks.items():
                while not task.has_ended and clock() < deadline(runner):
                    yield deadline(runner)
                if not task.has_ended:
                    self.miss_reason = MissReason.DEADLINE
        finally:
            for task in tasks.values():
                task.future.cancel()

    def _submit(
        self, runner: TierRunner, questions: list[tuple[Source, NodeId, ObjectSpec]]
    ) -> Task:
        names = [source.owner + spec.object_name(each.key) for source, each, spec in questions]
        markers, (_, first, spec) = [], questions[0]
        if first.chunk == self._match.hits == 0:
            markers = [marker_name(first.key, each, self._owner) for each in (None, spec)]
        # A question is asked once, whether or not it is answered in time.
        answers = {source: self._answers[source] for source, _, _ in questions}
        for source, node_id, _ in questions:
            answers[source][node_id] = False

        def end(task: Task) -> None:
            found = task.result or []
            for (source, node_id, _), is_there in zip(questions, found, strict=False):
                answers[source][node_id] = is_there
            if found[len(names) :] == [True, False] and not any(found[: len(names)]):
                self.miss_reason = MissReason.LAYOUT_DIFFERS

        asked = names + markers
        return runner.submit(Queue.PROBE, lambda: one_each(runner.tier.has(asked), asked), end)
