"""The objects that one lower tier has yet to write. They stay pinned until it has."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

from lmcache_ascend.log import get_logger
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import Node, StoredObject
from lmcache_ascend.store.stats import Counts
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, NoRoom, Tier
from lmcache_ascend.store.tiers.items import item_of, marker_name, take_batch
from lmcache_ascend.store.tiers.runner import Queue, Task, TierRunner

logger = get_logger(__name__)

_MARKER = memoryview(b"\0")


class Backlog:
    """Hands the tier a few batches at a time, oldest first, so that heads go before tails."""

    def __init__(self, runner: TierRunner, memory: MemoryTier, counts: Counts) -> None:
        self.runner = runner
        self.nbytes = 0
        self.added_bytes = 0  # since the store started
        self.last_used_at = 0  # of the newest prefix among those
        self._memory, self._counts = memory, counts
        self._waiting: deque[StoredObject] = deque()
        self._unwritten: set[StoredObject] = set()  # waiting, or being written
        self._marked: set[StoredObject] = set()  # those of them that take markers along
        self._replacing: set[StoredObject] = set()  # those whose stored copies must go first
        if runner.tier.spec.wants_compression and not runner.capabilities.can_compress:
            logger.warning("the %s tier cannot compress, so it gets plain objects", runner.name)

    def __contains__(self, stored: StoredObject) -> bool:
        return stored in self._unwritten

    def add(self, objects: Sequence[StoredObject], with_markers: bool, replaces: bool) -> None:
        size = sum(stored.allocation.size for stored in objects)
        self.nbytes += size
        self.added_bytes += size
        for stored in objects:
            stored.tier_bits |= self.runner.bit
            if with_markers and stored.node.id.chunk == 0:
                self._marked.add(stored)
        self._memory.pin([stored.node for stored in objects])
        self._unwritten.update(objects)
        if replaces and self.runner.capabilities.can_delete:
            self._replacing.update(objects)
        self._waiting += objects
        self.pump()

    def pump(self) -> None:
        """Starts writes if the tier has threads for them. Drops all if it has a problem."""
        runner, can = self.runner, self.runner.capabilities
        if runner.problem:
            self.drop()
        # One more than the threads, so that none waits for the store between two batches.
        while self._waiting and runner.takes_writes:
            if len(runner.tasks[Queue.WRITE]) > can.max_writes:
                return
            batch = take_batch(self._waiting, can.batch_bytes)
            valid = [stored for stored in batch if not stored.node.is_invalid]
            if len(valid) < len(batch):  # they were cleared or expired while they waited
                self._release([stored for stored in batch if stored.node.is_invalid])
            if valid:
                self._submit(valid)

    def drop(self) -> None:
        """Gives up the objects whose writes have not begun."""
        if waiting := list(self._waiting):
            self._waiting.clear()
            self._finish(waiting, written=0)

    def count_unwritten(self, count: int) -> None:
        self._counts.unwritten_objects += count
        self.runner.unwritten_objects += count

    def pinned(self) -> Iterator[Node]:
        """Those that are being written are their tasks' to name."""
        return (stored.node for stored in self._waiting)

    def _submit(self, batch: list[StoredObject]) -> None:
        items = [item_of(stored, stored.node.owner, self._memory) for stored in batch]
        for stored in (each for each in batch if each in self._marked):
            for spec in stored.spec, None:
                name = marker_name(stored.node.id.key, spec, stored.node.owner)
                items.append(Item(name, _MARKER, stored.used_at, stored.computed_at))
        replaced = [
            item.name for item, each in zip(items, batch, strict=False) if each in self._replacing
        ]

        def end(task: Task) -> None:
            self._finish(batch, min(task.result or 0, len(batch)))

        nodes = [stored.node for stored in batch]
        self.runner.submit(
            Queue.WRITE, lambda: _write(self.runner.tier, items, replaced), end, nodes
        )

    def _finish(self, objects: list[StoredObject], written: int) -> None:
        for stored in objects[:written]:
            self.runner.model_bytes[stored.node.model] += stored.allocation.size
        for stored in objects[written:]:  # its next hit or save tries again
            stored.tier_bits &= ~self.runner.bit
        self.count_unwritten(len(objects) - written)
        self._release(objects)

    def _release(self, objects: list[StoredObject]) -> None:
        self.nbytes -= sum(stored.allocation.size for stored in objects)
        self._unwritten.difference_update(objects)
        self._marked.difference_update(objects)
        self._replacing.difference_update(objects)
        nodes = [stored.node for stored in objects]
        if self._memory.events.has_subscribers:
            ended = [node for node in nodes if self._unwritten.isdisjoint(node.ready.values())]
            self._memory.events.note_written(ended, self.runner.bit)
        self._memory.unpin(nodes)


def _write(tier: Tier, items: list[Item], replaced: list[bytes]) -> int:
    """Runs on the tier's thread. Returns how many of the items were written."""
    if tier.spec.wants_compression and tier.capabilities.can_compress:
        items = [format.compressed(item) for item in items]
    if replaced:
        with contextlib.suppress(Exception):  # without the right to delete, new objects still go
            tier.delete(replaced)
    try:
        tier.write(items)
    except NoRoom as error:
        return error.written
    return len(items)
