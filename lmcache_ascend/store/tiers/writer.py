"""Writes objects from the pool to lower tiers, in the background and within a bounded backlog."""

from collections.abc import Callable, Iterable, Sequence

from cachetools import FIFOCache

from lmcache_ascend.core.labels import Role
from lmcache_ascend.protocol.messages import Hello
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.misses import REMEMBERED_CHUNKS
from lmcache_ascend.store.objects import Node, NodeId, ObjectSpec, StoredObject
from lmcache_ascend.store.stats import Counts
from lmcache_ascend.store.tiers.base import Item, Use
from lmcache_ascend.store.tiers.items import batches, depth_of, item_of, marker_name
from lmcache_ascend.store.tiers.runner import Queue, Task, TierRunner

_BATCH_BYTES = 64 << 20
_MAX_TASKS = 4096
_RECHECK_SECONDS = 5.0  # how long a tier is trusted to still have an object
_MARKER = memoryview(b"\0")


class TierWriter:
    def __init__(
        self,
        memory: MemoryTier,
        runners: Sequence[TierRunner],
        counts: Counts,
        clock: Callable[[], float],
    ) -> None:
        self._memory, self._runners, self._counts, self._clock = memory, runners, counts, clock
        self._is_stopped = False
        self._previous_keys: FIFOCache[bytes, bytes] = FIFOCache(REMEMBERED_CHUNKS)
        # A slow tier may pin half of the pool, or all of one that only stages.
        self._max_backlog_bytes = memory.allocator.size // (1 if memory.only_stages else 2)

    def note_order(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        """Takes the keys of chunks and their successors, so that using a tail uses its head."""
        previous_keys = self._previous_keys
        for previous, key in pairs:
            if previous:
                previous_keys[key] = previous

    def write(self, nodes: Sequence[Node], specs: Sequence[ObjectSpec], hello: Hello) -> None:
        """Sends the tiers that the engine names what they lack of these nodes' objects.

        Call it after each save and each hit. A tier that tracks use is told of the whole prefix.
        """
        runners = [runner for runner in self._runners if runner.place in hello.places]
        if self._is_stopped or not runners:
            return
        nodes = [node for node in dict.fromkeys(nodes) if not node.is_invalid]
        objects = [node.ready[s.name] for node in nodes for s in specs if s.name in node.ready]
        now = self._clock()
        unchecked = [stored for stored in objects if now - stored.checked_at > _RECHECK_SECONDS]
        for stored in unchecked:
            stored.checked_at = now
        for runner in runners:
            if runner.problem or len(runner.tasks) >= _MAX_TASKS or not objects:
                continue
            if written := [stored for stored in unchecked if stored.tier_bits & runner.bit]:
                self._write_again_if_lost(runner, written, specs, hello)
            lacking = [stored for stored in objects if not stored.tier_bits & runner.bit]
            *earlier, last = [*batches(self._within_backlog(runner, lacking), _BATCH_BYTES)] or [[]]
            for batch in earlier:
                self._submit(runner, batch, [stored.node for stored in batch], specs, hello)
            if last or runner.capabilities.tracks_use:
                self._submit(runner, last, nodes, specs, hello)

    def stop(self) -> None:
        """From now on nothing new is written, so that the writes under way come to an end."""
        self._is_stopped = True

    def _write_again_if_lost(
        self,
        runner: TierRunner,
        objects: list[StoredObject],
        specs: Sequence[ObjectSpec],
        hello: Hello,
    ) -> None:
        """A tier may be emptied, or evict a prefix that always hits in memory."""
        names = [stored.spec.object_name(stored.node.id.key) for stored in objects]

        def end(task: Task) -> None:
            lost = []
            for stored, has in zip(objects, task.result or (), strict=False):
                if not has and stored.node.ready.get(stored.spec.name) is stored:
                    stored.tier_bits &= ~runner.bit
                    lost.append(stored.node)
            self.write(lost, specs, hello)

        # The probe goes behind the objects' own writes. That queue may be long, so it pins nothing.
        runner.submit_has(Queue.WRITE, names, end)

    def _within_backlog(
        self, runner: TierRunner, objects: list[StoredObject]
    ) -> list[StoredObject]:
        backlog = runner.backlog_bytes
        for count, stored in enumerate(objects):
            if backlog >= self._max_backlog_bytes:
                self._counts.unwritten_objects += len(objects) - count
                return objects[:count]
            backlog += stored.allocation.size
        return objects

    def _with_ancestors(self, nodes: Sequence[Node]) -> list[NodeId]:
        """These nodes and all the chunks before them, in memory or not."""
        ids: dict[NodeId, None] = {}
        for node in nodes:
            key, chunk = node.id.key, node.id.chunk
            if node.id.is_resume_point:
                ids[node.id] = None
            while key and chunk >= 0 and (node_id := NodeId(key, chunk, False)) not in ids:
                ids[node_id] = None
                chunk -= 1
                try:
                    key = self._previous_keys[key]
                except KeyError:
                    break
        return list(ids)

    def _submit(
        self,
        runner: TierRunner,
        batch: list[StoredObject],
        used_nodes: Sequence[Node],
        specs: Sequence[ObjectSpec],
        hello: Hello,
    ) -> None:
        used_ids = self._with_ancestors(used_nodes) if runner.capabilities.tracks_use else []
        items = [item_of(stored, self._memory) for stored in batch]
        size = sum(stored.allocation.size for stored in batch)
        # Markers serve an engine with another layout: one on another host, or a decode engine.
        wants_markers = runner.capabilities.is_shared or hello.role == Role.PRODUCER
        for stored in batch:
            stored.tier_bits |= runner.bit
            if wants_markers and stored.node.id.chunk == 0:
                key = stored.node.id.key
                items += (Item(marker_name(key, spec), 0, _MARKER) for spec in (stored.spec, None))

        def write() -> None:
            used = [
                Use(spec.object_name(node_id.key), depth_of(node_id))
                for node_id in used_ids
                for spec in specs
                if spec.is_resume_point == node_id.is_resume_point
            ]
            runner.tier.write(items, used)

        def end(task: Task) -> None:
            runner.backlog_bytes -= size
            for stored in batch:
                if task.succeeded:
                    runner.model_bytes[stored.node.model] += stored.allocation.size
                else:  # the object's next hit or save tries again
                    stored.tier_bits &= ~runner.bit
                    self._counts.unwritten_objects += 1
            self._memory.unpin(task.pinned)

        runner.backlog_bytes += size
        task = runner.submit(Queue.WRITE, write, end, [stored.node for stored in batch])
        self._memory.pin(task.pinned)
