"""A worker's loads. Each ends exactly once, and as a success only if every byte has arrived."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from lmcache_ascend.core.transfers import Load
from lmcache_ascend.integration.vllm.metrics import Tally
from lmcache_ascend.integration.vllm.pools import Pools
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu.connector import Copy, NpuConnector, Pool, Transfer
from lmcache_ascend.store.protocol import Channel, Release, Shard

logger = get_logger(__name__)

ATTEMPTS = 3  # all but the first by the plainest route
RETRY_SECONDS = 1.0  # between further ones, where vLLM cannot be told of a failure


@dataclass(eq=False)
class _Job:
    load: Load
    after: Any  # the device event behind which the blocks may be written
    started_at: float
    pool: Pool | None = None
    transfer: Transfer | None = None
    attempts: int = 0
    retry_at: float = 0.0
    may_fail: bool = True


class Loads:
    """The caller holds the worker's lock."""

    def __init__(
        self,
        npu: NpuConnector,
        pools: Pools,
        channel: Channel,
        shard: Shard,
        tally: Tally,
        clock: Callable[[], float],
        on_bug: Callable[[], None],
    ) -> None:
        self._npu = npu
        self._pools = pools
        self._channel = channel
        self._fingerprint = shard.fingerprint
        self._block_bytes = {shape.group: shape.block_bytes for shape in shard.groups}
        self._tally = tally
        self._clock = clock
        self._on_bug = on_bug
        self._jobs: list[_Job] = []
        self.ended: list[tuple[Load, bool]] = []  # with whether it succeeded

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def pools_in_use(self) -> list[Pool | None]:
        return [job.pool for job in self._jobs]

    def start(self, load: Load, after: Any, may_fail: bool) -> None:
        """Unless it may fail, a load is retried until it succeeds or its request has gone."""
        job = _Job(load, after, self._clock(), may_fail=may_fail)
        self._jobs.append(job)
        self._advance(job)

    def requests_gone(self, request_ids: Collection[str]) -> None:
        for job in self._jobs:
            if job.load.request_id in request_ids:
                job.may_fail = True

    def pump(self) -> None:
        for job in list(self._jobs):
            self._advance(job)

    def _advance(self, job: _Job) -> None:
        if job.transfer is None and self._clock() < job.retry_at and not job.may_fail:
            return
        try:
            error = self._attempt(job)
        except Exception as bug:
            self._on_bug()
            if job.transfer is not None and not job.transfer.poll():
                return  # it may still write to blocks that a failure would hand to another request
            error = repr(bug)
        if error is None:
            return
        job.transfer = None
        job.attempts += 1
        self._tally.add("load_errors")
        if job.attempts <= ATTEMPTS:
            logger.error("Attempt %d at loading KV failed: %s", job.attempts, error)
        if job.attempts >= ATTEMPTS:
            job.retry_at = self._clock() + RETRY_SECONDS
            if job.may_fail:
                self._end(job, False)

    def _attempt(self, job: _Job) -> str | None:
        """Starts or polls the copy, and returns its error if it has failed."""
        if job.transfer is None:
            if job.after is None:
                return "it could not be ordered behind the model's work"
            found = self._pools.find(job.load.places)
            if found is None:
                return "this rank has not mapped the pool that holds it"
            generation, job.pool = found
            copies = self._copies(job.load, job.load.places[generation].get(self._fingerprint, {}))
            if not copies:
                self._end(job, True)
                return None
            job.transfer = self._npu.load(job.pool, copies, job.after, plainly=job.attempts > 0)
        elif job.transfer.poll():
            if job.transfer.error is not None:
                return job.transfer.error
            self._tally.moved("load", job.transfer.nbytes, self._clock() - job.started_at)
            self._end(job, True)
        return None

    def _copies(self, load: Load, offsets: Mapping[int, Any]) -> list[Copy]:
        sizes = self._block_bytes  # a pipeline stage may lack some groups
        return [
            Copy(group, block_ids, offsets[group][index] + skipped_blocks * sizes[group])
            for group, index, skipped_blocks, block_ids in load.parts
            if group in sizes
        ]

    def _end(self, job: _Job, succeeded: bool) -> None:
        self._jobs.remove(job)
        self.ended.append((job.load, succeeded))
        self._channel.send(Release(job.load.lease))
