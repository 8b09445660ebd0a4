"""Deletes KV that is older than `max_age` from memory and disk, whether or not requests come.

Lookups do not depend on this, since each checks the age of what it finds.
"""

from collections.abc import Callable
from functools import partial

from lmcache_ascend.log import get_logger
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.slices import Slices, Steps
from lmcache_ascend.store.stats import Counts
from lmcache_ascend.store.tiers.lower import LowerTiers
from lmcache_ascend.store.tiers.runner import Queue, Task, TierRunner

logger = get_logger(__name__)

# Expired KV is gone within this share of `max_age`, or within these seconds if that is longer.
_GRACE_SHARE, _MIN_GRACE_SECONDS = 0.1, 5.0
_SWEEPS_PER_GRACE = 2  # which leaves half of that time for a sweep itself


class Expiry:
    def __init__(
        self,
        memory: MemoryTier,
        lower: LowerTiers,
        slices: Slices,
        counts: Counts,
        clock: Callable[[], float],
    ) -> None:
        self._memory, self._slices, self._counts, self._clock = memory, slices, counts, clock
        self._cutoffs = memory.cutoffs
        self._runners = [runner for runner in lower.runners if runner.capabilities.can_expire]
        self._next_sweep = clock()
        self._is_sweeping_memory = False

    def deadlines(self) -> list[float]:
        return [] if self._cutoffs.max_age is None else [self._next_sweep]

    def tick(self) -> None:
        max_age = self._cutoffs.max_age
        if max_age is None or self._clock() < self._next_sweep:
            return
        grace_seconds = max(_GRACE_SHARE * max_age, _MIN_GRACE_SECONDS)
        self._next_sweep = self._clock() + grace_seconds / _SWEEPS_PER_GRACE
        if not self._is_sweeping_memory:
            self._slices.run(self._sweep_memory())
        for runner in self._runners:
            if not runner.tasks[Queue.EXPIRE]:
                work = partial(runner.tier.expire, self._cutoffs.expired_before)
                runner.submit(Queue.EXPIRE, work, partial(self._end_sweep, runner))

    def _sweep_memory(self) -> Steps[None]:
        self._is_sweeping_memory = True
        for nodes in self._memory.index.batches():
            expired = [node for node in nodes if node.computed_at < self._cutoffs.expired_before]
            work = sum(len(node.ready) for node in expired)
            self._memory.expire(expired)
            yield len(nodes) // 8 + 4 * work + 1
        yield from self._memory.events.expire()
        self._is_sweeping_memory = False

    def _end_sweep(self, runner: TierRunner, task: Task) -> None:
        self._counts.expired_objects += task.result or 0
        if task.failure:
            logger.warning("expired KV stays in %s: %s", runner.place, task.failure)
