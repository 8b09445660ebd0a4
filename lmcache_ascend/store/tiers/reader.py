"""Reads objects from lower tiers into the pool, in the background."""

from collections.abc import Callable, Sequence

from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import StoredObject
from lmcache_ascend.store.stats import Counts
from lmcache_ascend.store.tiers.base import ReadResult
from lmcache_ascend.store.tiers.items import batches, item_of
from lmcache_ascend.store.tiers.runner import Queue, Task, TierRunner


class TierReader:
    def __init__(self, memory: MemoryTier, counts: Counts, clock: Callable[[], float]) -> None:
        self._memory, self._counts, self._clock = memory, counts, clock
        self._tasks: dict[StoredObject, Task] = {}

    def read(self, runner: TierRunner, objects: Sequence[StoredObject]) -> None:
        """Fills these reserved objects, then publishes the intact ones and frees the others."""
        for batch in batches(objects, runner.capabilities.read_batch_bytes):
            self._read_batch(runner, batch)

    def task_of(self, stored: StoredObject) -> Task | None:
        """The read that is filling this object, for whichever lookup."""
        return self._tasks.get(stored)

    def _read_batch(self, runner: TierRunner, batch: list[StoredObject]) -> None:
        memory = self._memory
        items = [item_of(stored, memory) for stored in batch]

        def end(task: Task) -> None:
            results = task.result if task.succeeded else [ReadResult.MISSING] * len(batch)
            intact: list[StoredObject] = []
            failed: list[StoredObject] = []
            damaged = []
            for stored, item, result in zip(batch, items, results, strict=True):
                del self._tasks[stored]
                stored.tier_bits, stored.checked_at = runner.bit, self._clock()
                (intact if result is ReadResult.INTACT else failed).append(stored)
                if result is ReadResult.DAMAGED:
                    damaged.append(item.name)
                    memory.misses.note_damaged(stored.node, stored.spec)
            memory.abandon(failed)
            memory.publish(intact)
            memory.unpin(task.pinned)
            self._counts.fetched_objects += len(intact)
            self._counts.damaged_objects += len(damaged)
            if damaged and runner.capabilities.can_delete and not runner.problem:
                runner.submit(Queue.WRITE, lambda: runner.tier.delete(damaged))

        task = runner.submit_read(items, end, [stored.node for stored in batch])
        memory.pin(task.pinned)
        self._tasks.update(dict.fromkeys(batch, task))
