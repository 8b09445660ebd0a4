"""A worker's loads. Each ends exactly once, and as a success only if every byte has arrived."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lmcache_ascend.core.groups import by_engine_group
from lmcache_ascend.core.transfers import Load
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu import acl
from lmcache_ascend.npu.connector import Copy, Event, MappedPool, NpuConnector, Transfer
from lmcache_ascend.protocol.messages import Channel, ReleaseLease, Shard
from lmcache_ascend.transfer.mapped_pools import MappedPools
from lmcache_ascend.transfer.stats import Metric, StatsCollector

logger = get_logger(__name__)

ATTEMPTS = 3  # all but the first use neither the kernel nor registered memory
RETRY_SECONDS = 1.0  # between further attempts, where the engine cannot be told of a failure


class LoadResult(NamedTuple):
    load: Load
    succeeded: bool


@dataclass(eq=False)
class _PendingLoad:
    load: Load
    after: Event | None  # the blocks may be written behind this event; None if recording it failed
    started_at: float
    may_fail: bool
    pool: MappedPool | None = None
    transfer: Transfer | None = None
    failed_attempts: int = 0
    retry_at: float = 0.0


class Loads:
    """The caller holds the worker's lock."""

    def __init__(
        self,
        npu: NpuConnector,
        pools: MappedPools,
        channel: Channel,
        shard: Shard,
        stats: StatsCollector,
        clock: Callable[[], float],
        on_error: Callable[[], None],
    ) -> None:
        """`on_error` is called while an exception is being handled."""
        self._npu = npu
        self._pools = pools
        self._channel = channel
        self._fingerprint = shard.fingerprint
        self._block_bytes = {shape.group: shape.block_bytes for shape in shard.groups}
        self._stored_as = by_engine_group(self._block_bytes)
        self._stats = stats
        self._clock = clock
        self._on_error = on_error
        self._pending: list[_PendingLoad] = []
        self._results: list[LoadResult] = []
        self.is_stranded = False  # a load that must not fail has met a fault, and is given up

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def all_reported(self) -> bool:
        """Needs no lock. The results are read last, since a load joins them before it leaves."""
        return not (self._pending or self._results)

    @property
    def pools_in_use(self) -> list[MappedPool | None]:
        return [pending.pool for pending in self._pending]

    def start(self, load: Load, after: Event | None, may_fail: bool) -> None:
        """Queues the copy. Unless it `may_fail`, it is retried until it succeeds or is stranded."""
        pending = _PendingLoad(load, after, self._clock(), may_fail)
        self._pending.append(pending)
        self._advance(pending)

    def allow_failure(self, request_ids: Collection[str]) -> None:
        """Ends the retries for requests that have left, since nobody will read their blocks."""
        for pending in self._pending:
            if pending.load.request_id in request_ids:
                pending.may_fail = True

    def pump(self) -> None:
        """Polls or retries each copy, and releases the lease of each load that ends."""
        for pending in list(self._pending):
            self._advance(pending)

    def take_results(self) -> list[LoadResult]:
        results, self._results = self._results, []
        return results

    def _advance(self, pending: _PendingLoad) -> None:
        if pending.transfer is None and self._clock() < pending.retry_at and not pending.may_fail:
            return
        try:
            error = self._attempt(pending)
        except Exception as exception:
            self._on_error()
            if pending.transfer is not None and not pending.transfer.poll():
                return  # the copy still writes, and a failure would give its blocks a new owner
            error = repr(exception)
        if error is None:
            return
        is_fault = pending.transfer.is_fault if pending.transfer else acl.is_fault(error)
        pending.transfer = None
        pending.failed_attempts += 1
        self._stats.record(Metric.LOAD_ERRORS)
        if is_fault:
            logger.error("Loading KV failed, and the NPU needs a restart of the engine: %s", error)
        elif pending.failed_attempts <= ATTEMPTS:
            logger.error("Attempt %d at loading KV failed: %s", pending.failed_attempts, error)
        if is_fault or pending.failed_attempts >= ATTEMPTS:
            pending.retry_at = self._clock() + RETRY_SECONDS
            if pending.may_fail:
                self._end(pending, succeeded=False)
            elif is_fault:
                self.is_stranded = True
                self._release(pending)  # with no result, which vLLM would take for a success

    def _attempt(self, pending: _PendingLoad) -> str | None:
        """Starts or polls the copy, and returns its error if it has failed."""
        load, transfer = pending.load, pending.transfer
        if transfer is None:
            if pending.after is None:
                return "it could not be ordered behind the model's work"
            found = self._pools.find(load.offsets)
            if found is None:
                return "this rank has not mapped the pool that holds it"
            generation, pending.pool = found
            copies = self._copies(load, load.offsets[generation].get(self._fingerprint, {}))
            if not copies:
                self._end(pending, succeeded=True)
                return None
            is_retry = pending.failed_attempts > 0
            pending.transfer = self._npu.load(pending.pool, copies, pending.after, is_retry)
        elif transfer.poll():
            if transfer.error is not None:
                return transfer.error
            self._stats.record_copy("load", transfer.nbytes, self._clock() - pending.started_at)
            self._end(pending, succeeded=True)
        return None

    def _copies(self, load: Load, offsets: Mapping[int, Sequence[int]]) -> list[Copy]:
        sizes = self._block_bytes
        return [
            Copy(
                group,
                each.block_ids,
                offsets[group][each.object_index] + each.skipped_blocks * sizes[group],
            )
            for each in load.objects
            for group in self._stored_as.get(each.group, ())  # a pipeline stage may lack some
        ]

    def _end(self, pending: _PendingLoad, succeeded: bool) -> None:
        self._results.append(LoadResult(pending.load, succeeded))
        self._release(pending)

    def _release(self, pending: _PendingLoad) -> None:
        self._pending.remove(pending)
        if pending.load.lease is not None:
            self._channel.send(ReleaseLease(pending.load.lease))
