"""Queues copies on the device's streams, and follows each transfer until it has ended.

Saves and loads have a `CopyQueue` each, so that neither waits for the other. A queue splits a
transfer into batches and gives them to its two `CopyStream`s in turn: one stream gathers or
scatters while the other's DMA runs. A load takes these steps, and a save takes them in reverse:

    direct   pool ----------------------------------------------------copier--> cache
    staged   pool ---------------------------DMA--> staging buffer ---copier--> cache
    bounce   pool --CPU--> bounce buffer ----DMA--> staging buffer ---copier--> cache

A save's direct and staged batches are all queued at once, so that the model can wait for them on
the device. Other batches wait on the host, and are queued by a later `Transfer.poll`: a load's
until few enough are on the device, and a bounced one until a bounce buffer is free.
"""

import contextlib
import ctypes
import enum
import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import torch

from lmcache_ascend.npu import acl
from lmcache_ascend.npu.batches import Batch, Copy, split_into_batches
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.npu.pool import MappedPool
from lmcache_ascend.npu.routes import CopierKind, Route

Event: TypeAlias = Any  # torch.npu.Event, which exists only once torch_npu is loaded

# The size of a staging buffer, and so of a batch. It is large enough that a DMA's set-up does not
# count, and small enough that a launch holds its vector cores for about 1 ms.
STAGING_BYTES = 32 << 20

_STREAMS_PER_QUEUE = 2
# Loads are queued in parts of this many batches, two parts at a time. So whatever waits for the
# whole device waits for 256 MiB at most, and one part runs while a poll queues the next.
_BATCHES_PER_PART, _PARTS_ON_DEVICE = 4, 2
# torch_npu hands out its streams in rotation, so the model or HCCL could get one of ours. Streams
# of this priority come from another pool, except on old releases of torch_npu, which ignore it.
_STREAM_PRIORITY = -1
# After one error the rest of a stream's work may still run, so its event is queried again. An event
# that keeps failing is on a stream that has stopped, and will never be reached.
_MAX_EVENT_ERRORS = 16
_CLOSE_SECONDS = 5.0
_CLOSE_POLL_SECONDS = 0.001

# Queues that were closed while the device hung. The device may still write to their buffers.
_abandoned: list["CopyQueue"] = []


class Direction(enum.Enum):
    SAVE = enum.auto()  # from the cache to the pool
    LOAD = enum.auto()  # from the pool to the cache


class Work(Protocol):
    """What a copier must know of the transfer that a batch belongs to."""

    direction: Direction

    @property
    def ended(self) -> bool:
        """Whether the device has run all of its batches."""


class Copier(Protocol):
    """Gathers scattered blocks into packed bytes for a save, and scatters them for a load."""

    kind: CopierKind

    def enqueue(self, stream: "CopyStream", batch: Batch, transfer: Work) -> None:
        """Queues the gather or scatter of one of the transfer's batches, and does not wait."""


class Transfer:
    """A load or a save that has been started."""

    def __init__(
        self, queue: "CopyQueue", pool: MappedPool, copier: Copier, after: Event, nbytes: int
    ) -> None:
        self.direction = queue.direction
        self.nbytes = nbytes
        self.error: str | None = None  # the first failure, which may come before the end
        self.is_fault = False  # the device's context has ended, so no retry can succeed
        self.ended = False
        self.pool = pool
        self.copier = copier
        self.after = after
        self.parts = 0  # its entries in the queue, waiting or in flight; it ends with the last
        self._queue = queue

    def poll(self) -> bool:
        """Advances the whole queue, and returns whether this transfer has ended.

        Once it has, the device no longer touches its blocks or its part of the pool, and every
        byte has arrived unless `error` is set. Never waits for the device, and never raises.
        """
        if not self.ended:
            self._queue.advance()
        return self.ended

    def fence(self) -> None:
        """Makes later work on the calling thread's stream wait for the batches already queued.

        The transfer fails if it has batches that are not queued yet, since those are dropped.
        The host does not wait, and the caller must still poll.
        """
        if not self.ended:
            self._queue.fence(self)

    def fail(self, reason: str) -> None:
        self.error = self.error or reason
        self.is_fault |= acl.is_fault(reason)


class CopyStream:
    """A side stream with a staging buffer on the device and a pinned bounce buffer on the host.

    Only this stream uses them. It runs in order, so a batch may reuse the staging buffer without
    waiting. The host is not in that order, so the bounce buffer serves one batch at a time.
    """

    def __init__(self, device: torch.device, buffer_bytes: int, bounces: bool = True) -> None:
        self._torch_stream = torch.npu.Stream(device, priority=_STREAM_PRIORITY)
        self.staging = torch.empty(buffer_bytes, dtype=torch.uint8, device=device)
        self.staging_address: int = self.staging.data_ptr()
        bounce_bytes = buffer_bytes if bounces else 1
        self._bounce = torch.empty(bounce_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.bounce_address: int = self._bounce.data_ptr()
        self.bounce_in_use = False
        self._handle: int | None = None
        self._waited_for: Event | None = None

    @property
    def handle(self) -> int:
        """The stream's handle, for raw ACL calls.

        torch_npu submits its work later, from a task queue, which a raw call would overtake.
        Reading `npu_stream` waits for that queue to empty, so it is read after each use of torch.
        """
        if self._handle is None:
            self._handle = self._torch_stream.npu_stream
        return self._handle

    def wait_event(self, event: Event) -> None:
        """Does nothing for the event that it waited for last, which spares a read of `handle`."""
        if event is not self._waited_for:
            self._handle = None
            self._torch_stream.wait_event(event)
            self._waited_for = event

    def record_event(self) -> Event:
        return self._torch_stream.record_event()

    def synchronize(self) -> None:
        self._torch_stream.synchronize()

    @contextlib.contextmanager
    def torch_operators(self) -> Iterator[None]:
        """Runs the torch operators of the `with` block on this stream."""
        self._handle = None
        with torch.inference_mode(), torch.npu.stream(self._torch_stream):
            yield
        # Empties the task queue now, so that an error in submitting is charged to this transfer.
        self._handle = self._torch_stream.npu_stream


class _Part:
    """Batches of a transfer that are queued together: one that is bounced, or several others."""

    def __init__(self, transfer: Transfer, batches: list[Batch]) -> None:
        self.transfer = transfer
        self.batches = batches
        self.is_bounced = batches[0].route is Route.BOUNCE
        self.nbytes = sum(batch.nbytes for batch in batches)
        self.streams: list[CopyStream] = []  # those that it was queued on
        self.events: list[Event] = []  # behind it on those streams, and not reached yet
        self.errors = 0
        transfer.parts += 1


class CopyQueue:
    """The transfers in one direction. Make it on a thread whose device is set."""

    def __init__(self, device: torch.device, direction: Direction, buffer_bytes: int) -> None:
        self.device = device
        self.direction = direction
        self._is_load = direction is Direction.LOAD
        self.streams = [CopyStream(device, buffer_bytes) for _ in range(_STREAMS_PER_QUEUE)]
        self._turns = itertools.cycle(range(_STREAMS_PER_QUEUE))
        self._buffer_bytes = buffer_bytes
        self._in_flight: deque[_Part] = deque()
        self._waiting: deque[_Part] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._in_flight and not self._waiting

    def submit(
        self,
        groups: Mapping[int, GroupPlanes],
        pool: MappedPool,
        copies: Sequence[Copy],
        after: Event,
        copier: Copier,
        bounces: bool = False,
    ) -> Transfer:
        """Starts the copies behind the event `after`. The pool stays mapped until they have ended.

        `bounces` ignores the pool's registration. An error of the device is not raised, but
        becomes the transfer's `error`.
        """
        batches = split_into_batches(groups, copies, pool, self._buffer_bytes, bounces)
        transfer = Transfer(self, pool, copier, after, sum(batch.nbytes for batch in batches))
        pool.acquire()
        transfer.parts += 1  # keeps the transfer from ending while it is being queued
        others = [batch for batch in batches if batch.route is not Route.BOUNCE]
        with acl.OnDevice(self.device.index):
            if self._is_load:
                for first in range(0, len(others), _BATCHES_PER_PART):
                    self._waiting.append(_Part(transfer, others[first : first + _BATCHES_PER_PART]))
            elif others:
                self._enqueue_part(_Part(transfer, others))
            self._waiting.extend(_Part(transfer, [b]) for b in batches if b.route is Route.BOUNCE)
            # A bounced load begins with a slow copy by the CPU, which is left to `poll`.
            self._enqueue_waiting(may_bounce=not self._is_load)
        self._end_part(transfer)
        return transfer

    def advance(self) -> None:
        """Completes the parts that the device has finished, and queues those that now fit."""
        with acl.OnDevice(self.device.index):
            # Oldest first, because an error shows at the first event that is checked after it.
            while self._in_flight and self._has_finished(self._in_flight[0]):
                self._complete(self._in_flight.popleft())
            self._enqueue_waiting(may_bounce=True)

    def fence(self, transfer: Transfer) -> None:
        """See `Transfer.fence`."""
        self.drop_waiting("its blocks were reused before it was queued", transfer)
        try:
            torch_stream = torch.npu.current_stream(self.device)
            for part in self._in_flight:
                if part.transfer is transfer:
                    for event in part.events:
                        torch_stream.wait_event(event)
        except Exception as error:
            transfer.fail(acl.describe(error))

    def drop_waiting(self, reason: str, only: Transfer | None = None) -> None:
        """Drops the waiting batches of one transfer, or of all, and fails their transfers."""
        everything, self._waiting = self._waiting, deque()
        for part in everything:
            if only in (None, part.transfer):
                part.transfer.fail(reason)
                self._end_part(part.transfer)
            else:
                self._waiting.append(part)

    def _enqueue_waiting(self, may_bounce: bool) -> None:
        """Queues waiting parts, oldest first, while there is room for them."""
        while self._waiting:
            part = self._waiting[0]
            if part.transfer.error is not None:
                self._end_part(part.transfer)
            elif self._has_room(part, may_bounce):
                self._enqueue_part(part)
            else:
                return
            self._waiting.popleft()

    def _has_room(self, part: _Part, may_bounce: bool) -> bool:
        if part.is_bounced:
            return may_bounce and not all(stream.bounce_in_use for stream in self.streams)
        on_device = sum(other.nbytes for other in self._in_flight)
        return on_device + part.nbytes <= _PARTS_ON_DEVICE * _BATCHES_PER_PART * self._buffer_bytes

    def _enqueue_part(self, part: _Part) -> None:
        streams = [self._take_stream(batch) for batch in part.batches]
        part.streams = list(dict.fromkeys(streams))
        try:
            for stream in part.streams:
                stream.wait_event(part.transfer.after)
            for stream, batch in zip(streams, part.batches, strict=True):
                self._enqueue(part.transfer, stream, batch)
        except Exception as error:
            part.transfer.fail(acl.describe(error))
        self._track(part)

    def _take_stream(self, batch: Batch) -> CopyStream:
        if batch.is_direct:
            # It has no DMA to overlap with, and a second stream would double the cores in use.
            return self.streams[0]
        if batch.route is Route.STAGED:
            return self.streams[next(self._turns)]
        stream = next(stream for stream in self.streams if not stream.bounce_in_use)
        stream.bounce_in_use = True
        return stream

    def _enqueue(self, transfer: Transfer, stream: CopyStream, batch: Batch) -> None:
        """Queues one batch's steps, as drawn at the top of this module."""
        if not self._is_load:
            transfer.copier.enqueue(stream, batch, transfer)
        if batch.route is Route.STAGED:
            for span in batch.spans:
                host = transfer.pool.address + span.pool_offset
                self._dma(stream, stream.staging_address + span.buffer_offset, host, span.nbytes)
        elif batch.route is Route.BOUNCE:
            if self._is_load:
                self._copy_on_host(transfer.pool, stream, batch)
            self._dma(stream, stream.staging_address, stream.bounce_address, batch.nbytes)
        if self._is_load:
            transfer.copier.enqueue(stream, batch, transfer)

    def _dma(self, stream: CopyStream, on_device: int, on_host: int, nbytes: int) -> None:
        if self._is_load:
            acl.copy_async(on_device, on_host, nbytes, acl.HOST_TO_DEVICE, stream.handle)
        else:
            acl.copy_async(on_host, on_device, nbytes, acl.DEVICE_TO_HOST, stream.handle)

    def _copy_on_host(self, pool: MappedPool, stream: CopyStream, batch: Batch) -> None:
        for span in batch.spans:
            in_pool = pool.address + span.pool_offset
            in_bounce = stream.bounce_address + span.buffer_offset
            if self._is_load:
                ctypes.memmove(in_bounce, in_pool, span.nbytes)
            else:
                ctypes.memmove(in_pool, in_bounce, span.nbytes)

    def _track(self, part: _Part) -> None:
        """Records an event behind the part on each of its streams, for `advance` to query."""
        for stream in part.streams:
            try:
                part.events.append(stream.record_event())
            except Exception as error:
                part.transfer.fail(acl.describe(error))
                with contextlib.suppress(Exception):
                    stream.synchronize()  # without an event, only waiting shows that it is done
        self._in_flight.append(part)

    def _has_finished(self, part: _Part) -> bool:
        while part.events:
            try:
                if not part.events[-1].query():
                    return False
                part.events[-1].synchronize()  # returns at once, and reports what `query` does not
            except Exception as error:
                for other in self._in_flight:  # the runtime does not say whose work was at fault
                    other.transfer.fail(acl.describe(error))
                part.errors += 1
                if part.errors < _MAX_EVENT_ERRORS:
                    return False
            part.events.pop()
        return True

    def _complete(self, part: _Part) -> None:
        transfer = part.transfer
        if part.is_bounced:
            (stream,), (batch,) = part.streams, part.batches
            if not self._is_load and transfer.error is None:
                self._copy_on_host(transfer.pool, stream, batch)
            stream.bounce_in_use = False
        self._end_part(transfer)

    def _end_part(self, transfer: Transfer) -> None:
        transfer.parts -= 1
        if not transfer.parts:
            transfer.ended = True
            transfer.pool.release()


def close_queues(*queues: CopyQueue) -> None:
    """Drops the waiting batches, gives the queued ones a few seconds, and frees the buffers."""
    deadline = time.monotonic() + _CLOSE_SECONDS
    for queue in queues:
        queue.drop_waiting("the connector was closed")
        while not queue.is_idle and time.monotonic() < deadline:
            queue.advance()
            time.sleep(_CLOSE_POLL_SECONDS)
    if all(queue.is_idle for queue in queues):
        for queue in queues:
            queue.streams.clear()  # ended transfers still refer to the queue itself
    else:
        _abandoned.extend(queues)
