"""A worker's saves: reserved while the step runs, queued behind it, published once whole.

vLLM never holds a block for a save. Instead, whatever would overwrite one asks here first.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lmcache_ascend.core.transfers import Save
from lmcache_ascend.integration.vllm.metrics import Tally
from lmcache_ascend.integration.vllm.pools import Pools
from lmcache_ascend.integration.vllm.setup import CachingOff
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu.connector import Copy, NpuConnector, Pool, Transfer
from lmcache_ascend.store import protocol
from lmcache_ascend.store.protocol import Channel, Commit, Shard

logger = get_logger(__name__)

MAX_JOBS = 1024


@dataclass(eq=False)
class _Job:
    ticket: int
    objects: Save
    after: Any = None  # the device event behind the step that writes the blocks
    pool: Pool | None = None  # with `copies`, set once the store has made room
    copies: list[Copy] | None = None
    transfer: Transfer | None = None
    queued_at: float = 0.0
    fenced: bool = False
    spoilt_by: str | None = None

    @cached_property
    def sources(self) -> frozenset[int]:
        return frozenset(itertools.chain.from_iterable(item[-1] for item in self.objects))


class Saves:
    """The caller holds the worker's lock, except where a method says that it need not."""

    def __init__(
        self,
        npu: NpuConnector,
        pools: Pools,
        channel: Channel,
        shard: Shard,
        tally: Tally,
        clock: Callable[[], float],
    ) -> None:
        self._npu = npu
        self._pools = pools
        self._channel = channel
        self._cuts = {shape.group: shape.cut for shape in shard.groups}
        self._tally = tally
        self._clock = clock
        self._tickets = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._copy_has_failed = False
        self.unwritten: list[_Job] = []  # their step is still being queued on the device
        self.turn = protocol.Turn(0, 1)

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def pools_in_use(self) -> list[Pool | None]:
        return [job.pool for job in list(self._jobs.values())]

    @property
    def progress(self) -> list[int]:
        """Needs no lock. Changes whenever a save that is on the device gets further."""
        return [job.transfer.parts for job in list(self._jobs.values()) if job.transfer]

    def reserve(self, save: Save) -> None:
        """Needs no lock. Ranks with the same shard each take their share of the chunks."""
        turn, groups = self.turn, self._cuts
        mine = [o for o in save if o[2] in groups and o[0][0] % turn.count == turn.index]
        if not mine:
            return
        if self._pools.live is None or len(self._jobs) >= MAX_JOBS:
            reason = "store_down" if self._pools.live is None else "queue_full"
            self._tally.add("dropped_objects", reason, len(mine))
            return
        job = _Job(next(self._tickets), mine)
        self._jobs[job.ticket] = job
        self.unwritten.append(job)
        self._channel.send(protocol.Reserve(job.ticket, [protocol.Wanted(*o[:4]) for o in mine]))

    def step_is_queued(self) -> bool:
        """Needs no lock. Call it on the model's stream. True if a save now needs only a `pump`."""
        after, jobs, self.unwritten = self._npu.mark(), self.unwritten, []
        for job in jobs:
            job.after = after
        return any(job.copies for job in jobs)  # the others start when the store answers

    def reading(self, block_ids: Collection[int] | None) -> list[_Job]:
        """Needs no lock. The saves that have one of these as a source; for None, all."""
        jobs = list(self._jobs.values())
        return [job for job in jobs if block_ids is None or not job.sources.isdisjoint(block_ids)]

    def fence(self, jobs: list[_Job]) -> None:
        """Makes the model's stream wait for those that are queued, and drops the others."""
        for job in self._unfinished(jobs):
            if job.transfer is None:
                self._end(job, "blocks_reused")
            elif not job.fenced:
                job.fenced = True
                job.transfer.fence()

    def spoil(self, jobs: list[_Job], reason: str) -> None:
        """Sees to it that none is published, unless it has been copied already."""
        for job in self._unfinished(jobs):
            job.spoilt_by = reason
            if job.transfer is None:
                self._end(job, reason)

    def spoil_all(self, reason: str) -> None:
        """As `spoil`, but touches neither the device nor the store, so needs no lock."""
        for job in list(self._jobs.values()):
            job.spoilt_by = reason

    def on_reserved(self, reserved: protocol.Reserved) -> None:
        job = self._jobs.get(reserved.ticket)
        if job is None:
            self._channel.send(Commit(reserved.ticket, False))
            return
        for _, chunk, group, _, block_ids in job.objects:
            # The store made room for this rank's idea of a chunk. More would overwrite a neighbour.
            if len(block_ids) != (expected := len(self._cuts[group].positions(chunk))):
                raise CachingOff(
                    f"a chunk has {len(block_ids)} blocks in the scheduler and {expected} in this "
                    "worker. Give LMCACHE_CHUNK_SIZE the same value on every host."
                )
        if refused := reserved.offsets.count(protocol.NO_ROOM):
            self._tally.add("dropped_objects", "pool_full", refused)
        job.pool = self._pools.live
        job.copies = [
            Copy(item[2], item[-1], offset)
            for item, offset in zip(job.objects, reserved.offsets, strict=True)
            if offset >= 0
        ]
        if not job.copies:
            self._end(job, "nothing_new")

    def pump(self) -> None:
        for job in list(self._jobs.values()):
            self._advance(job)

    def _unfinished(self, jobs: list[_Job]) -> list[_Job]:
        for job in jobs:
            if job.ticket in self._jobs:
                self._advance(job)
        return [job for job in jobs if job.ticket in self._jobs]

    def _advance(self, job: _Job) -> None:
        transfer = job.transfer
        if transfer is None:
            if job.spoilt_by:
                self._end(job, job.spoilt_by)
            elif job.pool and job.copies and job.after is not None:
                job.queued_at = self._clock()
                job.transfer = self._npu.save(job.pool, job.copies, job.after)
        elif transfer.poll():
            if transfer.error is None:
                self._tally.moved("save", transfer.nbytes, self._clock() - job.queued_at)
                self._end(job, job.spoilt_by)
            elif job.fenced:
                self._end(job, "blocks_reused")
            else:
                if not self._copy_has_failed:
                    logger.error("Saving KV failed; later failures are counted: %s", transfer.error)
                self._copy_has_failed = True
                self._end(job, "copy_failed")

    def _end(self, job: _Job, dropped_for: str | None) -> None:
        del self._jobs[job.ticket]
        self._channel.send(Commit(job.ticket, dropped_for is None))
        if dropped_for and (count := len(job.objects if job.copies is None else job.copies)):
            self._tally.add("dropped_objects", dropped_for, count)
