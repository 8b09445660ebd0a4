"""A worker's saves: reserved while the step runs, copied behind it, and committed once whole.

The engine never holds a block for a save. Before a block is written for a new owner, the worker
calls `fence` or `drop` on the saves that read it.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from lmcache_ascend.core.errors import CachingOff
from lmcache_ascend.core.groups import by_engine_group
from lmcache_ascend.core.labels import DropReason
from lmcache_ascend.core.transfers import ObjectToSave, Origin
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu.connector import Copy, Event, MappedPool, NpuConnector, Transfer
from lmcache_ascend.protocol.messages import (
    Channel,
    Commit,
    NewObject,
    NoOffset,
    Reserve,
    Reserved,
    Shard,
    Share,
)
from lmcache_ascend.transfer.mapped_pools import MappedPools
from lmcache_ascend.transfer.stats import Metric, StatsCollector

logger = get_logger(__name__)

MAX_PENDING_SAVES = 1024


@dataclass(eq=False)
class PendingSave:
    ticket: int  # names its reservation in the store
    objects: list[ObjectToSave]
    is_second: bool  # the store has evicted these objects, counting on this save
    after: Event | None = None  # behind the step that writes the blocks, once that is queued
    pool: MappedPool | None = None  # set with `copies`, once the store has made room
    copies: list[Copy] | None = None
    transfer: Transfer | None = None  # set once the copies are queued
    queued_at: float = 0.0
    is_fenced: bool = False
    drop_reason: DropReason | None = None

    @cached_property
    def block_ids(self) -> frozenset[int]:
        return frozenset(itertools.chain.from_iterable(each.block_ids for each in self.objects))


class Saves:
    """The caller holds the worker's lock, except where a method says that it needs none."""

    def __init__(
        self,
        npu: NpuConnector,
        pools: MappedPools,
        channel: Channel,
        shard: Shard,
        stats: StatsCollector,
        clock: Callable[[], float],
    ) -> None:
        self._npu = npu
        self._pools = pools
        self._channel = channel
        self._extents = {shape.group: shape.extent for shape in shard.groups}
        self._stored_as = by_engine_group(self._extents)
        self._stats = stats
        self._clock = clock
        self._tickets = itertools.count()
        self._pending: dict[int, PendingSave] = {}
        self._has_logged_failure = False
        self.awaiting_step: list[PendingSave] = []  # their step is not yet queued on the device
        self.share = Share(0, 1)

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def pools_in_use(self) -> list[MappedPool | None]:
        return [save.pool for save in list(self._pending.values())]

    @property
    def progress(self) -> list[int]:
        """Needs no lock. Changes whenever a save that is on the device gets further."""
        return [save.transfer.parts for save in list(self._pending.values()) if save.transfer]

    def reserve(
        self, objects: list[ObjectToSave], origin: Origin | None = None, is_second: bool = False
    ) -> None:
        """Needs no lock. Asks the store for room for this rank's share of the objects.

        The copy starts once `on_reserved` and `step_is_queued` have both been called.
        """
        share, stored_as = self.share, self._stored_as
        mine = [
            each if group == each.group else replace(each, group=group)
            for each in objects
            if share.owns(each.key)
            for group in stored_as.get(each.group, ())
        ]
        if not mine:
            return
        if self._pools.live is None:
            self._stats.record(Metric.DROPPED_OBJECTS, len(mine), DropReason.STORE_DOWN)
        elif len(self._pending) >= MAX_PENDING_SAVES:
            self._stats.record(Metric.DROPPED_OBJECTS, len(mine), DropReason.QUEUE_FULL)
        else:
            pending = PendingSave(next(self._tickets), mine, is_second)
            self._pending[pending.ticket] = pending
            self.awaiting_step.append(pending)
            new = [
                NewObject(each.key, each.chunk, each.group, each.previous_key, each.computed_at)
                for each in mine
            ]
            self._channel.send(Reserve(pending.ticket, new, origin))

    def step_is_queued(self) -> bool:
        """Needs no lock. Call it on the model's stream. True if a save now needs only a `pump`."""
        after, saves, self.awaiting_step = self._npu.record_event(), self.awaiting_step, []
        for save in saves:
            save.after = after
        return any(save.copies for save in saves)  # the others start when the store answers

    def on_reserved(self, reserved: Reserved) -> None:
        """Notes where each new object goes. The next `pump` may start the copy."""
        save = self._pending.get(reserved.ticket)
        if save is None:
            self._channel.send(Commit(reserved.ticket, False))
            return
        self._check_sizes(save)
        if refused := reserved.offsets.count(NoOffset.NO_ROOM):
            self._stats.record(Metric.DROPPED_OBJECTS, refused, DropReason.POOL_FULL)
        save.pool = self._pools.live
        save.copies = [
            Copy(each.group, each.block_ids, offset)
            for each, offset in zip(save.objects, reserved.offsets, strict=True)
            if offset >= 0
        ]
        if not save.copies:
            self._commit(save, written=False)

    def reading(self, block_ids: Collection[int] | None) -> list[PendingSave]:
        """Needs no lock. The saves that read one of these blocks; for None, all saves."""
        saves = list(self._pending.values())
        if block_ids is None:
            return saves
        return [save for save in saves if not save.block_ids.isdisjoint(block_ids)]

    def await_room(self, saves: list[PendingSave]) -> bool:
        """Needs no lock. Whether the store has yet to answer a second save among these."""
        return any(
            save.is_second and save.copies is None and not save.drop_reason for save in saves
        )

    def fence(self, saves: list[PendingSave]) -> None:
        """Makes the model's stream wait for the saves that are queued, and drops the others."""
        for save in self._unfinished(saves):
            if save.transfer is None:
                self._end(save, DropReason.BLOCKS_REUSED)
            elif not save.is_fenced:
                save.is_fenced = True
                save.transfer.fence()

    def drop(self, saves: list[PendingSave], reason: DropReason) -> None:
        """None of these is published, unless its copy has ended already."""
        for save in self._unfinished(saves):
            save.drop_reason = reason
            if save.transfer is None:
                self._end(save, reason)

    def drop_all(self, reason: DropReason) -> None:
        """Needs no lock. Marks every save, for a later `pump` to end without publishing it."""
        for save in list(self._pending.values()):
            save.drop_reason = reason

    def pump(self) -> None:
        """Starts each copy that is ready, and commits each that has ended."""
        for save in list(self._pending.values()):
            self._advance(save)

    def _check_sizes(self, save: PendingSave) -> None:
        """The store sizes objects by this rank's chunk length. A longer one would overflow."""
        for each in save.objects:
            expected = len(self._extents[each.group].positions(each.chunk))
            if len(each.block_ids) != expected:
                raise CachingOff(
                    f"a chunk has {len(each.block_ids)} blocks in the scheduler and {expected} in "
                    "this worker. Give LMCACHE_CHUNK_SIZE the same value on every host."
                )

    def _unfinished(self, saves: list[PendingSave]) -> list[PendingSave]:
        for save in saves:
            if save.ticket in self._pending:
                self._advance(save)
        return [save for save in saves if save.ticket in self._pending]

    def _advance(self, save: PendingSave) -> None:
        transfer = save.transfer
        if transfer is None:
            if save.drop_reason:
                self._end(save, save.drop_reason)
            elif save.pool and save.copies and save.after is not None:
                save.queued_at = self._clock()
                save.transfer = self._npu.save(save.pool, save.copies, save.after)
        elif transfer.poll():
            if transfer.error is None:
                self._stats.record_copy("save", transfer.nbytes, self._clock() - save.queued_at)
                self._end(save, save.drop_reason)
            elif save.is_fenced:
                self._end(save, DropReason.BLOCKS_REUSED)
            else:
                if not self._has_logged_failure:
                    logger.error("Saving KV failed; later failures are counted: %s", transfer.error)
                self._has_logged_failure = True
                self._end(save, DropReason.COPY_FAILED)

    def _end(self, save: PendingSave, drop_reason: DropReason | None) -> None:
        self._commit(save, written=drop_reason is None)
        if drop_reason:
            count = len(save.objects if save.copies is None else save.copies)
            self._stats.record(Metric.DROPPED_OBJECTS, count, drop_reason)

    def _commit(self, save: PendingSave, written: bool) -> None:
        del self._pending[save.ticket]
        self._channel.send(Commit(save.ticket, written))
