"""Reads objects from lower tiers into the pool, in the background."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lmcache_ascend.log import get_logger
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import Node, StoredObject, aligned
from lmcache_ascend.store.stats import Counts
from lmcache_ascend.store.tiers.base import Item, ReadResult, StillInUse, Tier
from lmcache_ascend.store.tiers.items import item_of, take_batch
from lmcache_ascend.store.tiers.runner import Queue, Task, TierRunner, one_each

logger = get_logger(__name__)

# A fetch is read in at least this many rounds if it has the objects for that. Its head then
# arrives early, and shows the tier's speed.
_MIN_ROUNDS = 16


class Source(NamedTuple):
    """Where a prefix may be: in this tier, under names that begin with this owner."""

    runner: TierRunner
    owner: bytes  # empty for format 1


def batch_bytes(runner: TierRunner, fetch_bytes: int) -> int:
    can = runner.capabilities
    usual = min(can.batch_bytes, fetch_bytes // (can.max_reads * _MIN_ROUNDS))
    by_speed = int((runner.speed.latest or 0) * can.read_seconds)
    return max(usual, min(by_speed, fetch_bytes // can.max_reads))


class TierReader:
    def __init__(self, memory: MemoryTier, counts: Counts, clock: Callable[[], float]) -> None:
        self._memory, self._counts, self._clock = memory, counts, clock
        self._runners: dict[StoredObject, TierRunner] = {}  # of the objects that are being read
        self.lost: list[Node] = []  # pinned for good, since a failed read may yet write to them

    def read(self, source: Source, objects: Sequence[StoredObject], fetch_bytes: int) -> None:
        """Fills these reserved objects, then publishes the intact ones and frees the others.

        They are part of a fetch that takes `fetch_bytes` from this tier.
        """
        unread, max_bytes = deque(objects), batch_bytes(source.runner, fetch_bytes)
        while unread:
            self._read_batch(source, take_batch(unread, max_bytes), fetch_bytes)

    def is_reading(self, stored: StoredObject) -> bool:
        return stored in self._runners

    def runner_filling(self, node: Node) -> TierRunner | None:
        """A tier from which some object of this node is being read, for whichever lookup."""
        return next(filter(None, map(self._runners.get, node.arriving.values())), None)

    def _read_batch(self, source: Source, batch: list[StoredObject], fetch_bytes: int) -> None:
        runner, reads = source.runner, source.runner.tasks[Queue.READ]
        items = [item_of(stored, source.owner, self._memory) for stored in batch]

        def end(task: Task) -> None:
            if not task.future.cancelled() and isinstance(task.future.exception(), StillInUse):
                return self._give_up(batch)
            results = task.result if task.succeeded else [ReadResult.MISSING] * len(batch)
            nbytes = self._publish(source, batch, items, results)
            runner.speed.add(nbytes, fetch_bytes, self._clock(), is_idle=not reads)
            self._memory.unpin(task.pinned)

        if not reads:
            runner.speed.start(self._clock())
        nodes = [stored.node for stored in batch]
        self._memory.pin(nodes)
        runner.submit(Queue.READ, lambda: _read(runner.tier, items), end, nodes)
        self._runners.update(dict.fromkeys(batch, runner))

    def _give_up(self, batch: list[StoredObject]) -> None:
        """Leaves these objects reserved and their nodes pinned, outside the index."""
        for stored in batch:
            del self._runners[stored]
        nodes = [stored.node for stored in batch]
        self._memory.invalidate(nodes)
        self.lost += nodes
        size_mib = sum(stored.allocation.size for stored in batch) / 2**20
        logger.warning(
            "a read cannot be stopped, so its %.3g MiB of the pool stay unused", size_mib
        )

    def _publish(
        self,
        source: Source,
        batch: list[StoredObject],
        items: list[Item],
        results: list[ReadResult],
    ) -> int:
        """Returns the pool's bytes that the intact objects take, which is how plans count."""
        intact: list[StoredObject] = []
        failed: list[StoredObject] = []
        bit, now = source.runner.bit, self._clock()
        oldest = self._oldest_served(source, batch[0].node)
        for stored, item, result in zip(batch, items, results, strict=True):
            del self._runners[stored]
            stored.tier_bits, stored.ownerless_bits = bit, 0 if source.owner else bit
            stored.checked_at, stored.computed_at = now, item.computed_at
            is_expired = result is ReadResult.INTACT and item.computed_at < oldest
            (intact if result is ReadResult.INTACT and not is_expired else failed).append(stored)
            if is_expired:
                self._memory.misses.note_expired(stored.node, [stored.spec.name])
            if result is ReadResult.DAMAGED:
                self._counts.damaged_objects += 1
                self._memory.misses.note_damaged(stored.node, stored.spec)
        self._memory.abandon(failed)
        self._memory.publish(intact)
        self._counts.fetched_objects += len(intact)
        return sum(aligned(stored.allocation.size) for stored in intact)

    def _oldest_served(self, source: Source, node: Node) -> int:
        """A disk may have been down during a clear, or another store may have written to it since.

        A tier that a clear leaves alone still gives hits, and so does format 1, which has no time.
        """
        if source.owner and source.runner.capabilities.can_clear:
            return self._memory.cutoffs.oldest_kept(source.owner, node.model)
        return self._memory.cutoffs.expired_before


def _read(tier: Tier, items: list[Item]) -> list[ReadResult]:
    """Deletes damaged objects before it returns, so that their next save is not taken for one."""
    results = one_each(tier.read(items), items)
    pairs = zip(items, results, strict=True)
    damaged = [item.name for item, result in pairs if result is ReadResult.DAMAGED]
    if damaged and tier.capabilities.can_delete:
        with contextlib.suppress(Exception):  # a read-only tier still gives its other objects
            tier.delete(damaged)
    return results
