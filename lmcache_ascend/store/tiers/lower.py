"""A store's lower tiers together."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TypeVar

from lmcache_ascend.core.labels import Medium
from lmcache_ascend.protocol.messages import TierStatus
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.stats import Counts
from lmcache_ascend.store.tiers.base import Tier
from lmcache_ascend.store.tiers.prefetch import PrefetchQueue
from lmcache_ascend.store.tiers.reader import TierReader
from lmcache_ascend.store.tiers.runner import Queue, RunnerContext, Task, TierRunner
from lmcache_ascend.store.tiers.writer import TierWriter

# A call is hung after this many times `tier_timeout`, or this long if that is longer.
_HUNG_TIMEOUTS, _MIN_HUNG_SECONDS = 5, 10.0

T = TypeVar("T")


class LowerTiers:
    def __init__(
        self,
        memory: MemoryTier,
        tiers: Sequence[Tier],
        counts: Counts,
        timeout: float,
        clock: Callable[[], float],
        wake: Callable[[], None],
        threads: Callable[[int, str], Executor],
    ) -> None:
        self.memory, self.clock = memory, clock
        hung_seconds = max(_HUNG_TIMEOUTS * timeout, _MIN_HUNG_SECONDS)
        context = RunnerContext(clock, wake, threads, hung_seconds, memory.invalidate)
        self.runners = [
            TierRunner(name, 1 << index, tiers[index], context)
            for index, name in enumerate(_names(tiers))
        ]
        self.readable = [runner for runner in self.runners if runner.capabilities.can_read]
        writable = [runner for runner in self.runners if runner.capabilities.can_write]
        self.reader = TierReader(memory, counts, clock)
        self.writer = TierWriter(memory, writable, counts, clock)
        self.prefetch = PrefetchQueue(memory.allocator.size)

    @property
    def num_tasks(self) -> int:
        return sum(runner.num_tasks for runner in self.runners)

    @property
    def is_writing(self) -> bool:
        return any(
            backlog.nbytes and not backlog.runner.problem for backlog in self.writer.backlogs
        )

    def pinned(self) -> Iterator[Node]:
        yield from self.reader.lost
        for runner in self.runners:
            for task in runner.all_tasks():
                yield from task.pinned
        for backlog in self.writer.backlogs:
            yield from backlog.pinned()

    def deadlines(self) -> list[float]:
        return [time for runner in self.runners if (time := runner.next_deadline()) is not None]

    def tick(self) -> None:
        for runner in self.runners:
            runner.tick()
        for backlog in self.writer.backlogs:
            backlog.pump()

    def status(self) -> list[TierStatus]:
        return [runner.status() for runner in self.runners]

    def clear(self, then: Callable[[], None]) -> None:
        """Empties each tier that allows it and does not hang, and calls `then` after the last."""
        pending = [runner for runner in self.runners if runner.capabilities.can_clear]

        def end(runner: TierRunner) -> None:
            pending.remove(runner)
            if not pending:
                self.writer.num_clears -= 1
                then()

        if not pending:
            return then()
        self.writer.num_clears += 1
        for backlog in self.writer.backlogs:
            if backlog.runner in pending:
                backlog.drop()
        for runner in list(pending):
            runner.clear(partial(end, runner))

    def ask_each(
        self,
        work: Callable[[TierRunner], T],
        failed: Callable[[TierRunner, str], T],
        then: Callable[[dict[TierRunner, T]], None],
    ) -> None:
        """Runs `work` on each tier's thread for purges, behind the writes that are under way.

        `then` gets all the results. That of a tier which hangs is made by `failed`.
        """
        results: dict[TierRunner, T] = {}

        def add(runner: TierRunner, result: T) -> None:
            results[runner] = result
            if len(results) == len(self.runners):
                then({runner: results[runner] for runner in self.runners})

        def end(runner: TierRunner, task: Task) -> None:
            add(runner, task.result if task.succeeded else failed(runner, str(task.failure)))

        def start(runner: TierRunner) -> None:
            if runner.is_hung:
                add(runner, failed(runner, "it does not answer"))
            else:
                runner.submit(Queue.PURGE, partial(work, runner), partial(end, runner))

        if not self.runners:
            then({})
        for runner in self.runners:
            runner.after_writes(partial(start, runner))

    def close(self) -> None:
        for runner in self.runners:
            runner.close()


def _names(tiers: Sequence[Tier]) -> Iterator[str]:
    """Each tier's medium, numbered from the second on: disk, remote, remote2."""
    seen = Counter([Medium.MEMORY])  # the pool
    for tier in tiers:
        medium = tier.capabilities.medium
        seen[medium] += 1
        yield f"{medium.value}{seen[medium] if seen[medium] > 1 else ''}"
