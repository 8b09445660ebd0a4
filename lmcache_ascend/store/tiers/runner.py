"""Runs one lower tier's calls on threads, behind a watchdog and a circuit breaker."""

import enum
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from lmcache_ascend.log import get_logger
from lmcache_ascend.protocol.messages import TierStatus
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.tiers.base import Tier
from lmcache_ascend.store.tiers.speed import ReadSpeed

logger = get_logger(__name__)

_WATCH_SECONDS = 0.25
_BULK_CALLS = 60  # a bulk call may take as long as this many others
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 8.0

T = TypeVar("T")


class Queue(enum.Enum):
    """Each has its own threads, so that a lookup's probe never waits behind a transfer."""

    PROBE = "probe"  # `open` and `has`
    READ = "read"
    WRITE = "write"
    TOUCH = "touch"
    BULK = "bulk"  # `open_for_writes` and `clear`, which may go through every object
    PURGE = "purge"
    EXPIRE = "expire"


# These may take any time, and their failure says nothing of the tier's other calls.
_SWEEPS = Queue.PURGE, Queue.EXPIRE
_WATCHED = [queue for queue in Queue if queue not in _SWEEPS]


class RunnerContext(NamedTuple):
    """What the runners of one store have in common."""

    clock: Callable[[], float]
    wake: Callable[[], None]  # a thread calls it when `tick` has a task to end
    threads: Callable[[int, str], Executor]
    hung_seconds: float
    on_stuck_read: Callable[[list[Node]], None]


@dataclass(eq=False)
class Task:
    """One call of a tier."""

    queue: Queue
    on_end: Callable[["Task"], None]  # called on the store's thread, however the task ends
    pinned: list[Node]  # whoever submits the task pins these, and unpins them in `on_end`
    future: Future
    running_since: float | None = None  # as the watchdog first saw it
    has_ended: bool = False
    succeeded: bool = False
    result: Any = None
    failure: str | None = None


class TierRunner:
    def __init__(self, name: str, bit: int, tier: Tier, context: RunnerContext) -> None:
        """Starts to open the tier."""
        self.name, self.tier, self.capabilities = name, tier, tier.capabilities
        self.place = tier.spec.place
        self.bit = bit  # in `StoredObject.tier_bits`
        self.problem: str | None = None  # while there is one, nothing is written
        self.is_down = False  # nothing is read either
        self.tasks: dict[Queue, dict[Task, None]] = {queue: {} for queue in Queue}
        self.speed = ReadSpeed(self.capabilities.max_reads)
        # These two are for `status`.
        self.model_bytes: Counter[str] = Counter()  # written
        self.unwritten_objects = 0
        self._context, self._clock = context, context.clock
        counts = {
            Queue.PROBE: self.capabilities.max_probes,
            Queue.READ: self.capabilities.max_reads,
            Queue.WRITE: self.capabilities.max_writes,
        }
        self._executors = {
            queue: context.threads(counts.get(queue, 1), f"{name}-{queue.value}") for queue in Queue
        }
        self._ended: deque[Task] = deque()
        self._clear_waiters: list[Callable[[], None]] = []
        self._write_waiters: list[tuple[list[Task], Callable[[], None]]] = []
        self._watch_time = self._retry_time = self._probed_at = self._clock()
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._open()

    @property
    def num_tasks(self) -> int:
        return sum(map(len, self.tasks.values()))

    @property
    def takes_writes(self) -> bool:
        return not (
            self.problem or self._is_opening or self._clear_waiters or self.tasks[Queue.BULK]
        )

    @property
    def is_hung(self) -> bool:
        tasks = (task for queue in _WATCHED for task in self.tasks[queue])
        return bool(self.problem) and any(task.running_since for task in tasks)

    @property
    def silent_since(self) -> float:
        """Since when probes have waited with none of them answered."""
        return self._probed_at if self.tasks[Queue.PROBE] else self._clock()

    def submit(
        self,
        queue: Queue,
        work: Callable[[], object],
        on_end: Callable[[Task], None] = lambda task: None,
        pinned: Sequence[Node] = (),
    ) -> Task:
        """Runs `work` on one of the queue's threads. A later `tick` calls `on_end`."""
        if queue is Queue.PROBE:
            self._probed_at = self.silent_since
        task = Task(queue, on_end, list(pinned), self._executors[queue].submit(work))
        self.tasks[queue][task] = None
        task.future.add_done_callback(partial(self._report, task))
        return task

    def clear(self, then: Callable[[], None]) -> None:
        """Empties the tier once its writes have ended, unless it hangs, and calls `then`."""
        self._clear_waiters.append(then)
        self._start_clear()

    def after_writes(self, then: Callable[[], None]) -> None:
        """Calls `then` once the writes under way now have ended, or the tier hangs."""
        self._write_waiters.append((list(self.tasks[Queue.WRITE]), then))
        self._call_write_waiters()

    def tick(self) -> None:
        """Ends finished tasks, notices hung ones, and reopens the tier when that is due."""
        while self._ended:
            self._end(self._ended.popleft())
        now = self._clock()
        if now >= self._watch_time:
            self._watch(now)
        self._start_clear()
        self._call_write_waiters()
        if self._may_reopen and now >= self._retry_time:
            self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
            self._open()

    def next_deadline(self) -> float | None:
        if self.num_tasks:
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
            unwritten_objects=self.unwritten_objects,
            read_bytes_per_second=self.speed.latest,
            is_too_slow=self.speed.is_too_slow,
            is_readable=self.capabilities.can_read and not self.is_down,
            eviction_age_seconds=self.tier.eviction_age_seconds,
        )

    def close(self) -> None:
        for executor in self._executors.values():
            executor.shutdown(wait=False, cancel_futures=True)
        self.tier.close()

    @property
    def _may_reopen(self) -> bool:
        """Not while a call that failed or hung may still be running."""
        if not self.problem or self._is_opening:
            return False
        queues = _WATCHED if self.is_down else (Queue.WRITE, Queue.TOUCH, Queue.BULK)
        return not any(self.tasks[queue] for queue in queues)

    def _report(self, task: Task, future: Future) -> None:
        self._ended.append(task)
        self._context.wake()

    def _end(self, task: Task) -> None:
        del self.tasks[task.queue][task]
        task.has_ended = True
        if not task.future.cancelled():
            if task.queue is Queue.PROBE:
                self._probed_at = self._clock()
            if error := task.future.exception():
                task.failure = self.tier.explain(error)
                if task.queue not in _SWEEPS:
                    self._take_out_of_use(task.queue, task.failure)
            else:
                task.succeeded, task.result = True, task.future.result()
        task.on_end(task)

    def _watch(self, now: float) -> None:
        self._watch_time = now + _WATCH_SECONDS
        for queue in _WATCHED:
            limit = self._context.hung_seconds * (_BULK_CALLS if queue is Queue.BULK else 1)
            for task in self.tasks[queue]:
                if task.running_since is None:
                    task.running_since = now if task.future.running() else None
                elif now - task.running_since > limit:
                    self._take_out_of_use(queue, f"no answer within {limit:g} s")
                    if queue is Queue.READ:
                        self._context.on_stuck_read(task.pinned)

    def _take_out_of_use(self, failed: Queue, cause: str) -> None:
        now, stops_reads = self._clock(), failed in (Queue.PROBE, Queue.READ)
        if self.problem is None or (stops_reads and not self.is_down):
            what = "serving without" if stops_reads else "not writing to"
            logger.warning("%s the %s tier, %s: %s", what, self.name, self.place, cause)
        if stops_reads or not self.is_down:
            self.problem = f"{self.place}: {cause}"
        self.is_down |= stops_reads
        if now > self._retry_time + 2 * _LAST_RETRY_SECONDS:  # it had worked for a while
            self._retry_seconds = _FIRST_RETRY_SECONDS
        self._retry_time = now + self._retry_seconds
        for queue in (Queue.WRITE, Queue.TOUCH, *((Queue.PROBE, Queue.READ) * stops_reads)):
            for task in self.tasks[queue]:
                task.future.cancel()

    def _open(self) -> None:
        def after_open(task: Task) -> None:
            if task.succeeded:
                self.is_down = False
            if task.succeeded and self.capabilities.can_write:
                self.submit(Queue.BULK, self.tier.open_for_writes, finish)
            else:
                finish(task)

        def finish(task: Task) -> None:
            self._is_opening = False
            if task.succeeded and self.problem and not self.is_down:
                logger.info("the %s tier works again", self.name)
                self.problem = None

        self._is_opening = True
        self.submit(Queue.PROBE, self.tier.open, after_open)

    def _start_clear(self) -> None:
        waiters, is_writing = self._clear_waiters, bool(self.tasks[Queue.WRITE])
        if not waiters or (is_writing and not self.problem):
            return

        def end(task: Task | None = None) -> None:
            for then in waiters:
                then()

        self._clear_waiters = []
        if self.is_hung:
            end()
        else:
            self.submit(Queue.BULK, self.tier.clear, end)

    def _call_write_waiters(self) -> None:
        waiters, self._write_waiters = self._write_waiters, []
        for writes, then in waiters:
            if self.is_hung or all(task.has_ended for task in writes):
                then()
            else:
                self._write_waiters.append((writes, then))

    def all_tasks(self) -> list[Task]:
        return [task for tasks in self.tasks.values() for task in tasks]


def one_each(answers: list[T], questions: Sequence[object]) -> list[T]:
    """Raises on the tier's thread, where a user's mistake costs only that tier."""
    if len(answers) != len(questions):
        raise ValueError(f"it gave {len(answers)} answers for {len(questions)} objects")
    return answers
