"""Follows one plan: keeps a tier's threads busy with its next nodes, and notes what arrives.

    plan:  |==== arrived ====|== being read ==|------ not begun ------|

Room is taken only as reads begin, so a read that is cut short has evicted nothing in vain. Lookups
are resumed oldest first, so a free thread goes to the request that will run first.
"""

from collections import deque

from lmcache_ascend.store.match import Match
from lmcache_ascend.store.objects import AbsentObject, Node, ObjectSpec, StoredObject
from lmcache_ascend.store.slices import SLICE_WORK
from lmcache_ascend.store.tiers.fetch.read_plan import PlannedNode, ReadPlan
from lmcache_ascend.store.tiers.items import BATCH_OBJECTS
from lmcache_ascend.store.tiers.lower import LowerTiers
from lmcache_ascend.store.tiers.reader import batch_bytes
from lmcache_ascend.store.tiers.runner import Queue, TierRunner


class ReadAhead:
    """The caller must `close` it. Reads that have begun go on after that."""

    def __init__(self, lower: LowerTiers, match: Match, plan: ReadPlan, model: str) -> None:
        self.pinned: list[Node] = []
        self.media: dict[int, str] = {}  # by the chunk's index in its prompt
        self.lost: PlannedNode | None = None  # the first that has failed
        self.lacks_room = False  # for the next node
        self._memory, self._reader = lower.memory, lower.reader
        self._request, self._required = match.request, match.required
        self._plan, self._model = plan, model
        self._not_begun = deque(plan.nodes)
        self._begun: deque[tuple[PlannedNode, Node]] = deque()
        self._work = 0
        self._point: Node | None = None  # the last resume point to arrive

    @property
    def has_ended(self) -> bool:
        if self.lost or self._begun:
            return self.lost is not None
        return not self._not_begun or bool(self.next_runner and self.next_runner.is_down)

    @property
    def awaited_runner(self) -> TierRunner | None:
        """The tier that is reading the next node to arrive. None if no read has begun."""
        return self._reader.runner_filling(self._begun[0][1]) if self._begun else None

    @property
    def next_runner(self) -> TierRunner | None:
        source = self._not_begun[0].source if self._not_begun else None
        return source.runner if source else None

    @property
    def next_index(self) -> int:
        """Of the first chunk whose read has not begun, counted from the request's first key."""
        return self._not_begun[0].node_id.chunk - self._request.first_chunk

    def advance(self, is_urgent: bool) -> int:
        """Starts the reads that can start, and returns how many more chunks have arrived.

        Urgent reads are queued even if the tier has no free thread.
        """
        arrived = self._take_arrivals()
        if not self.lost:
            self._start_reads(is_urgent)
            arrived += self._take_arrivals()
        return arrived

    def can_start(self) -> bool:
        """Tries to start reads. False while the next must wait for a thread or for room."""
        self._start_reads(is_urgent=False)
        return bool(self._begun) or self.has_ended

    def round_seconds(self, runner: TierRunner) -> float:
        """How long the tier should take for as many reads as it makes at once."""
        nbytes = self._plan.nbytes[runner]
        batch = max(batch_bytes(runner, nbytes), *self._plan.sizes)
        return runner.speed.seconds_for(min(nbytes, runner.capabilities.max_reads * batch), nbytes)

    def close(self) -> None:
        self._memory.unpin(self.pinned)
        self.pinned = []

    def _specs(self, planned: PlannedNode) -> list[ObjectSpec]:
        return self._required.tail if planned.node_id.is_resume_point else self._required.full

    def _take_arrivals(self) -> int:
        chunks = 0
        while self._begun and not self.lost:
            planned, node = self._begun[0]
            if not node.is_invalid and all(
                spec.name in node.ready for spec in self._specs(planned)
            ):
                self._begun.popleft()
                if planned.node_id.is_resume_point:
                    self._replace_point(node)
                else:
                    chunks += 1
            elif node.is_invalid or self._reader.runner_filling(node) is None:
                self.lost = planned
            else:
                break
        return chunks

    def _replace_point(self, node: Node) -> None:
        if self._point is not None:
            self.pinned.remove(self._point)
            self._memory.unpin([self._point])
        self._point = node

    def _start_reads(self, is_urgent: bool) -> None:
        """Stops after a slice of work in making room. The reads so far bring the next tick."""
        self.lacks_room, self._work = False, 0
        while self._not_begun and not self.lacks_room and self._work < SLICE_WORK:
            if (runner := self.next_runner) is None:
                self._begin_node()
                continue
            is_busy = len(runner.tasks[Queue.READ]) >= runner.capabilities.max_reads
            if runner.is_down or (is_busy and not is_urgent):
                return
            self._start_batch(runner)

    def _start_batch(self, runner: TierRunner) -> None:
        source, fetch_bytes = self._not_begun[0].source, self._plan.nbytes[runner]
        assert source is not None
        objects: list[StoredObject] = []
        room = batch_bytes(runner, fetch_bytes)
        while self._not_begun and self._not_begun[0].source == source and not self.lacks_room:
            room -= self._not_begun[0].nbytes
            if objects and (room < 0 or len(objects) >= BATCH_OBJECTS):
                break
            objects += self._begin_node()
        self._reader.read(source, objects, fetch_bytes)

    def _begin_node(self) -> list[StoredObject]:
        """Pins the next node, and returns the objects to read. It takes all their room or none."""
        memory, request, planned = self._memory, self._request, self._not_begun[0]
        index = self.next_index
        previous_key = request.keys[index - 1] if index else b"".join(request.device_keys[-1:])
        owner = request.origin.owner if request.origin else b""
        node = memory.pin_or_add(planned.node_id, previous_key, self._model, owner)
        specs = self._specs(planned) if planned.source else []
        absent = [AbsentObject(node, spec) for spec in specs if not node.find(spec)]
        granted: list[StoredObject] = []
        self._work += sum(memory.reserve(absent, granted))
        if len(granted) < len(absent):
            memory.abandon(granted)
            memory.unpin([node])
            self.lacks_room = True
            return []
        self.pinned.append(node)
        self._begun.append((self._not_begun.popleft(), node))
        if runner := planned.source.runner if planned.source else self._reader.runner_filling(node):
            self.media[planned.node_id.chunk] = runner.capabilities.medium.value
        return granted
