"""One lower tier as the store sees it: jobs on threads, a watchdog and a circuit breaker."""

import enum
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lmcache_ascend.log import get_logger
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.protocol import TierStatus

logger = get_logger(__name__)

_WATCH_SECONDS = 0.25
_MIN_PROBE_SECONDS = 1.0
_TRANSFER_PROBES = 5  # a read or a write may take this many times as long as a probe
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 8.0


class Item(NamedTuple):
    name: bytes
    depth: int  # in its prefix; of two objects that were used together, the deeper goes first
    data: memoryview


class Outcome(enum.Enum):
    READ = enum.auto()
    MISSING = enum.auto()
    DAMAGED = enum.auto()


class Backend(Protocol):
    """Blocking access to a tier. A call raises if the tier is in trouble.

    `has` and `read` come from several threads, and all others from one.
    """

    kind: str  # disk or remote
    place: str  # in words, with no secret
    read_batch_bytes: int
    used_bytes: int | None

    @property
    def limit_bytes(self) -> int | None: ...

    def open(self) -> None:
        """Connects, or connects anew, and proves that writing works."""

    def has(self, names: Sequence[bytes]) -> list[bool]: ...

    def read(self, items: Sequence[Item]) -> list[Outcome]: ...

    def write(self, items: Sequence[Item], used: Sequence[tuple[bytes, int]]) -> None:
        """Also marks as used the objects of these names and depths."""

    def discard(self, names: Sequence[bytes]) -> None: ...

    def clear(self) -> None: ...

    def explain(self, error: BaseException) -> str:
        """In words, with no secret, and with the cure if there is one."""

    def close(self) -> None: ...


class Lane(enum.Enum):
    """Each has its own threads, so that a lookup never queues behind a transfer."""

    PROBE = "look-up"
    READ = "read"
    WRITE = "write"


_THREADS = {Lane.PROBE: 4, Lane.READ: 8, Lane.WRITE: 1}  # one writer keeps heads before tails


@dataclass(eq=False)
class Job:
    lane: Lane
    on_end: Callable[["Job"], None]  # called on the store's thread, however the job ends
    pinned: list[Node] = field(default_factory=list)
    future: Future = field(default_factory=Future)
    waiters: int = 0
    has_ended: bool = False
    succeeded: bool = False
    result: Any = None


class Tier:
    def __init__(
        self,
        name: str,
        bit: int,
        backend: Backend,
        timeout: float,
        clock: Callable[[], float],
        wake: Callable[[], None],
        on_stuck_read: Callable[[list[Node]], None],
    ) -> None:
        self.name, self.bit, self.backend = name, bit, backend
        self.problem: str | None = None  # while there is one, nothing is written
        self.is_readable = True
        self.jobs: set[Job] = set()
        self.backlog_bytes = 0
        self.model_bytes: Counter[str] = Counter()
        self._probe_seconds = max(timeout, _MIN_PROBE_SECONDS)
        self._clock, self._wake, self._on_stuck_read = clock, wake, on_stuck_read
        self._lanes = {
            lane: ThreadPoolExecutor(count, f"{name}-{lane.value}")
            for lane, count in _THREADS.items()
        }
        self._running: dict[Job, float] = {}  # with its start; written by the lanes' threads
        self._ended: deque[Job] = deque()
        self._watch_time = self._retry_time = clock()
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.submit(Lane.WRITE, backend.open, self._after_open)

    def submit(
        self,
        lane: Lane,
        work: Callable[[], Any],
        on_end: Callable[[Job], None] = lambda job: None,
        pinned: Sequence[Node] = (),
    ) -> Job:
        job = Job(lane, on_end, list(pinned))

        def run() -> Any:
            self._running[job] = self._clock()
            try:
                return work()
            finally:
                del self._running[job]

        def report(future: Future) -> None:
            self._ended.append(job)
            self._wake()

        self.jobs.add(job)
        job.future = self._lanes[lane].submit(run)
        job.future.add_done_callback(report)
        return job

    def is_lagging(self, seconds: float) -> bool:
        """Whether some look-up has been unanswered for that long."""
        since = self._clock() - seconds
        running = self._running.copy().items()
        return any(job.lane is Lane.PROBE and start < since for job, start in running)

    def cancel_queued(self, *lanes: Lane) -> None:
        for job in self.jobs:
            if job.lane in lanes:
                job.future.cancel()

    def tick(self) -> None:
        while self._ended:
            self._end(self._ended.popleft())
        now = self._clock()
        self._watch_time = now + _WATCH_SECONDS
        for job, start in self._running.copy().items():
            limit = self._probe_seconds * (1 if job.lane is Lane.PROBE else _TRANSFER_PROBES)
            if now - start > limit:
                self._trip(job.lane, f"no answer within {limit:g} s")
                if job.lane is Lane.READ:
                    self._on_stuck_read(job.pinned)
        if self.problem and not self.jobs and now >= self._retry_time:
            self.submit(Lane.WRITE, self.backend.open, self._after_open)

    def next_deadline(self) -> float | None:
        if self.jobs:
            return self._watch_time
        return self._retry_time if self.problem else None

    def status(self) -> TierStatus:
        backend = self.backend
        sizes = backend.used_bytes, backend.limit_bytes
        return TierStatus(self.name, backend.place, *sizes, dict(self.model_bytes), self.problem)

    def close(self) -> None:
        for executor in self._lanes.values():
            executor.shutdown(wait=False, cancel_futures=True)
        self.backend.close()

    def _end(self, job: Job) -> None:
        self.jobs.remove(job)
        job.has_ended = True
        if job.future.cancelled():
            pass
        elif error := job.future.exception():
            self._trip(job.lane, self.backend.explain(error))
        else:
            job.succeeded, job.result = True, job.future.result()
        job.on_end(job)

    def _trip(self, lane: Lane, cause: str) -> None:
        if self.problem is None:
            self.problem = f"{self.backend.place}: {cause}"
            logger.warning("serving without the %s tier, %s", self.name, self.problem)
        self._retry_time = self._clock() + self._retry_seconds
        # A disk that is full or read-only still has its hits.
        if lane is not Lane.WRITE or self.backend.kind != "disk":
            self.is_readable = False
            self.cancel_queued(Lane.PROBE, Lane.READ)
        self.cancel_queued(Lane.WRITE)

    def _after_open(self, job: Job) -> None:
        if not job.succeeded:
            self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
        elif self.problem:
            logger.info("the %s tier works again", self.name)
            self.problem, self.is_readable = None, True
            self._retry_seconds = _FIRST_RETRY_SECONDS
