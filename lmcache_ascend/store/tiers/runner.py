"""Runs one lower tier's calls on threads, behind a watchdog and a circuit breaker."""

import enum
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lmcache_ascend.log import get_logger
from lmcache_ascend.protocol.messages import TierStatus
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.tiers.base import Item, Tier

logger = get_logger(__name__)

_WATCH_SECONDS = 0.25
_MIN_PROBE_SECONDS = 1.0
_TRANSFER_PROBES = 5  # a read or a write may take this many times as long as a probe
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 8.0

T = TypeVar("T")


class Queue(enum.Enum):
    """Each has its own threads, so that a lookup's probe never waits behind a transfer."""

    PROBE = "probe"
    READ = "read"
    WRITE = "write"  # one thread, so that heads are written before tails


@dataclass(eq=False)
class Task:
    """One call of a tier."""

    queue: Queue
    on_end: Callable[["Task"], None]  # called on the store's thread, however the task ends
    pinned: list[Node]  # whoever submits the task pins these, and unpins them in `on_end`
    future: Future = field(default_factory=Future)
    waiters: int = 0  # lookups
    has_ended: bool = False
    succeeded: bool = False
    result: Any = None


class TierRunner:
    def __init__(
        self,
        name: str,
        bit: int,
        tier: Tier,
        timeout: float,
        clock: Callable[[], float],
        wake: Callable[[], None],
        on_stuck_read: Callable[[list[Node]], None],
    ) -> None:
        """Starts to open the tier. A thread calls `wake` when `tick` has a task to end."""
        self.name, self.tier, self.capabilities = name, tier, tier.capabilities
        self.place = tier.spec.place
        self.bit = bit  # in `StoredObject.tier_bits`
        self.problem: str | None = None  # while there is one, nothing is written
        self.is_down = False  # nothing is read either
        self.tasks: set[Task] = set()
        self.backlog_bytes = 0  # of writes that have not ended
        self.model_bytes: Counter[str] = Counter()  # written
        self._probe_seconds = max(timeout, _MIN_PROBE_SECONDS)
        self._clock, self._wake, self._on_stuck_read = clock, wake, on_stuck_read
        threads = {
            Queue.PROBE: self.capabilities.max_probes,
            Queue.READ: self.capabilities.max_reads,
            Queue.WRITE: 1,
        }
        self._executors = {
            queue: ThreadPoolExecutor(count, f"{name}-{queue.value}")
            for queue, count in threads.items()
        }
        self._running: dict[Task, float] = {}  # with its start; written by the tier's threads
        self._ended: deque[Task] = deque()
        self._watch_time = self._retry_time = clock()
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.submit(Queue.WRITE, tier.open, self._after_open)

    def submit(
        self,
        queue: Queue,
        work: Callable[[], object],
        on_end: Callable[[Task], None] = lambda task: None,
        pinned: Sequence[Node] = (),
    ) -> Task:
        """Runs `work` on one of the queue's threads. A later `tick` calls `on_end`."""
        task = Task(queue, on_end, list(pinned))

        def run() -> object:
            self._running[task] = self._clock()
            try:
                return work()
            finally:
                del self._running[task]

        def report(future: Future) -> None:
            self._ended.append(task)
            self._wake()

        self.tasks.add(task)
        task.future = self._executors[queue].submit(run)
        task.future.add_done_callback(report)
        return task

    def submit_has(
        self, queue: Queue, names: list[bytes], on_end: Callable[[Task], None] = lambda task: None
    ) -> Task:
        return self.submit(queue, lambda: _one_each(self.tier.has(names), names), on_end)

    def submit_read(
        self, items: list[Item], on_end: Callable[[Task], None], pinned: Sequence[Node]
    ) -> Task:
        return self.submit(
            Queue.READ, lambda: _one_each(self.tier.read(items), items), on_end, pinned
        )

    def is_lagging(self, seconds: float) -> bool:
        """Whether some probe has been unanswered for that long."""
        since = self._clock() - seconds
        running = self._running.copy().items()
        return any(task.queue is Queue.PROBE and start < since for task, start in running)

    def cancel_queued(self, *queues: Queue) -> None:
        for task in self.tasks:
            if task.queue in queues:
                task.future.cancel()

    def tick(self) -> None:
        """Ends finished tasks, notices hung ones, and reopens the tier when that is due."""
        while self._ended:
            self._end(self._ended.popleft())
        now = self._clock()
        self._watch_time = now + _WATCH_SECONDS
        for task, start in self._running.copy().items():
            limit = self._probe_seconds * (1 if task.queue is Queue.PROBE else _TRANSFER_PROBES)
            if now - start > limit:
                self._take_out_of_use(task.queue, f"no answer within {limit:g} s")
                if task.queue is Queue.READ:
                    self._on_stuck_read(task.pinned)
        if self.problem and not self.tasks and now >= self._retry_time:
            self.submit(Queue.WRITE, self.tier.open, self._after_open)

    def next_deadline(self) -> float | None:
        if self.tasks:
            return self._watch_time
        return self._retry_time if self.problem else None

    def status(self) -> TierStatus:
        return TierStatus(
            name=self.name,
            place=self.place,
            used_bytes=self.tier.used_bytes,
            limit_bytes=self.tier.limit_bytes,
            model_bytes=dict(self.model_bytes),
            problem=self.problem,
            can_clear=self.capabilities.can_clear,
        )

    def close(self) -> None:
        for executor in self._executors.values():
            executor.shutdown(wait=False, cancel_futures=True)
        self.tier.close()

    def _end(self, task: Task) -> None:
        self.tasks.remove(task)
        task.has_ended = True
        if task.future.cancelled():
            pass
        elif error := task.future.exception():
            self._take_out_of_use(task.queue, self.tier.explain(error))
        else:
            task.succeeded, task.result = True, task.future.result()
        task.on_end(task)

    def _take_out_of_use(self, failed: Queue, cause: str) -> None:
        if self.problem is None:
            self.problem = f"{self.place}: {cause}"
            logger.warning("serving without the %s tier, %s", self.name, self.problem)
        self._retry_time = self._clock() + self._retry_seconds
        if failed is not Queue.WRITE or not self.capabilities.reads_when_unwritable:
            self.is_down = True
            self.cancel_queued(Queue.PROBE, Queue.READ)
        self.cancel_queued(Queue.WRITE)

    def _after_open(self, task: Task) -> None:
        if not task.succeeded:
            self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
        elif self.problem:
            logger.info("the %s tier works again", self.name)
            self.problem, self.is_down = None, False
            self._retry_seconds = _FIRST_RETRY_SECONDS


def _one_each(answers: list[T], questions: Sequence[object]) -> list[T]:
    """Raises on the tier's thread, where a user's mistake costs only that tier."""
    if len(answers) != len(questions):
        raise ValueError(f"it gave {len(answers)} answers for {len(questions)} objects")
    return answers
