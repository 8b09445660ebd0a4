"""A store's lower tiers together."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from lmcache_ascend.core.labels import Medium
from lmcache_ascend.protocol.messages import TierStatus
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.stats import Counts
from lmcache_ascend.store.tiers.base import Tier
from lmcache_ascend.store.tiers.reader import TierReader
from lmcache_ascend.store.tiers.runner import Queue, Task, TierRunner
from lmcache_ascend.store.tiers.writer import TierWriter


class LowerTiers:
    def __init__(
        self,
        memory: MemoryTier,
        tiers: Sequence[Tier],
        counts: Counts,
        timeout: float,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        self.memory, self.clock = memory, clock
        self.runners = [
            TierRunner(name, 1 << index, tiers[index], timeout, clock, wake, memory.invalidate)
            for index, name in enumerate(_names(tiers))
        ]
        self.readable = [runner for runner in self.runners if runner.capabilities.can_read]
        writable = [runner for runner in self.runners if runner.capabilities.can_write]
        self.reader = TierReader(memory, counts, clock)
        self.writer = TierWriter(memory, writable, counts, clock)

    @property
    def num_tasks(self) -> int:
        return sum(len(runner.tasks) for runner in self.runners)

    @property
    def is_writing(self) -> bool:
        healthy = (runner for runner in self.runners if not runner.problem)
        return any(task.queue is Queue.WRITE for runner in healthy for task in runner.tasks)

    def pinned(self) -> Iterator[Node]:
        return (node for runner in self.runners for task in runner.tasks for node in task.pinned)

    def deadlines(self) -> list[float]:
        return [time for runner in self.runners if (time := runner.next_deadline()) is not None]

    def tick(self) -> None:
        for runner in self.runners:
            runner.tick()

    def status(self) -> list[TierStatus]:
        return [runner.status() for runner in self.runners]

    def clear(self, then: Callable[[], None]) -> None:
        """Empties each tier that allows it and does not hang, and calls `then` after the last."""
        pending: set[Task] = set()

        def end(task: Task) -> None:
            pending.remove(task)
            if not pending:
                then()

        for runner in self.runners:
            if runner.capabilities.can_clear and not (runner.problem and runner.tasks):
                runner.cancel_queued(Queue.READ)
                pending.add(runner.submit(Queue.WRITE, runner.tier.clear, end))
        if not pending:
            then()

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
