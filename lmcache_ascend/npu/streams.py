"""Queues copies on the device's streams, and follows each transfer until it has ended.

Saves and loads have a `CopyQueue` each, so that neither waits for the other. A queue splits a
transfer into batches and gives them to its two `CopyStream`s in turn: one stream gathers or
scatters while the other's DMA runs. A load takes these steps, and a save takes them in reverse:

    direct   pool ----------------------------------------------------copier--> cache
    staged   pool ---------------------------DMA--> staging buffer ---copier--> cache
    bounce   pool --CPU--> bounce buffer ----DMA--> staging buffer ---copier--> cache

Direct and staged batches are all queued at once. A bounced batch waits on the host until a bounce
buffer is free, and is queued by a later `Transfer.poll`.
"""

import contextlib
import ctypes
import enum
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from lmcache_ascend.core.labels import StrEnum
from lmcache_ascend.npu import acl
from lmcache_ascend.npu.batches import Batch, Copy, Route, split_into_batches
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.npu.pool import MappedPool

Event: TypeAlias = Any  # torch.npu.Event, which exists only once torch_npu is loaded

# The size of a staging buffer, and so of a batch. It is large enough that a DMA's set-up does not
# count, and small enough that a launch keeps the vector cores from the model for about 1 ms.
STAGING_BYTES = 32 << 20

_STREAMS_PER_QUEUE = 2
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


class CopierKind(StrEnum):
    """The values of the `copier` setting, fastest first."""

    KERNEL = "kernel"
    TORCH = "torch"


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


class CopyStream:
    """A side stream with a staging buffer on the device and a pinned bounce buffer on the host.

    Only this stream uses them. It runs in order, so a batch may reuse the staging buffer without
    waiting. The host is not in that order, so the bounce buffer serves one batch at a time.
    """

    def __init__(self, device: torch.device, buffer_bytes: int, bounces: bool = True) -> None:
        self._torch_stream = torch.npu.Stream(device)
        self.staging = torch.empty(buffer_bytes, dtype=torch.uint8, device=device)
        self.staging_address: int = self.staging.data_ptr()
        bounce_bytes = buffer_bytes if bounces else 1
        self._bounce = torch.empty(bounce_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.bounce_address: int = self._bounce.data_ptr()
        self.bounce_in_use = False
        self._handle: int | None = None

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
        self._handle = None
        self._torch_stream.wait_event(event)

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


class _Waiting(NamedTuple):
    """A batch that needs a bounce buffer."""

    transfer: Transfer
    batch: Batch


@dataclass
class _InFlight:
    """Work that is queued on the device: one bounced batch, or all of a transfer's others."""

    transfer: Transfer
    streams: list[CopyStream]
    bounced: Batch | None = None
    events: list[Event] = field(default_factory=list)  # behind the work, and not reached yet
    errors: int = 0


class CopyQueue:
    """The transfers in one direction. Make it on a thread whose device is set."""

    def __init__(self, device: torch.device, direction: Direction, buffer_bytes: int) -> None:
        self.device = device
        self.direction = direction
        self._is_load = direction is Direction.LOAD
        self.streams = deque(CopyStream(device, buffer_bytes) for _ in range(_STREAMS_PER_QUEUE))
        self._buffer_bytes = buffer_bytes
        self._in_flight: deque[_InFlight] = deque()
        self._waiting: deque[_Waiting] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._in_flight and not self._waiting

    def submit(
        self,
        groups: Mapping[int, GroupPlanes],
        pool: MappedPool,
        copies: Sequence[Copy],
        after: Event,
        route: Route,
        copier: Copier,
    ) -> Transfer:
        """Starts the copies behind the event `after`. The pool stays mapped until they have ended.

        An error of the device is not raised, but becomes the transfer's `error`.
        """
        batches = split_into_batches(groups, copies, pool, route, self._buffer_bytes)
        transfer = Transfer(self, pool, copier, after, sum(batch.nbytes for batch in batches))
        pool.acquire()
        transfer.parts += 1  # keeps the transfer from ending while it is being queued
        at_once = []
        for batch in batches:
            if batch.route is Route.BOUNCE:
                self._waiting.append(_Waiting(transfer, batch))
                transfer.parts += 1
            else:
                at_once.append(batch)
        with acl.OnDevice(self.device.index):
            if at_once:
                self._enqueue_all(transfer, at_once)
            # A bounced load begins with a slow copy by the CPU, which is left to `poll`.
            if not self._is_load:
                self._enqueue_waiting()
        self._end_part(transfer)
        return transfer

    def advance(self) -> None:
        """Completes the work that the device has finished, and queues the batches that now fit."""
        with acl.OnDevice(self.device.index):
            # Oldest first, because an error shows at the first event that is checked after it.
            while self._in_flight and self._has_finished(self._in_flight[0]):
                self._complete(self._in_flight.popleft())
            self._enqueue_waiting()

    def fence(self, transfer: Transfer) -> None:
        """See `Transfer.fence`."""
        self.drop_waiting("its blocks were reused before it was queued", transfer)
        try:
            torch_stream = torch.npu.current_stream(self.device)
            for work in self._in_flight:
                if work.transfer is transfer:
                    for event in work.events:
                        torch_stream.wait_event(event)
        except Exception as error:
            transfer.fail(acl.describe(error))

    def drop_waiting(self, reason: str, only: Transfer | None = None) -> None:
        """Drops the waiting batches of one transfer, or of all, and fails their transfers."""
        everything, self._waiting = self._waiting, deque()
        for waiting in everything:
            if only in (None, waiting.transfer):
                waiting.transfer.fail(reason)
                self._end_part(waiting.transfer)
            else:
                self._waiting.append(waiting)

    def _enqueue_all(self, transfer: Transfer, batches: list[Batch]) -> None:
        """Queues direct or staged batches on the streams in turn."""
        streams = list(self.streams)[: len(batches)]
        self.streams.rotate(-len(batches))  # the next transfer carries on with the next stream
        try:
            for stream in streams:
                stream.wait_event(transfer.after)
            for index, batch in enumerate(batches):
                self._enqueue(transfer, streams[index % len(streams)], batch)
        except Exception as error:
            transfer.fail(acl.describe(error))
        self._track(_InFlight(transfer, streams))

    def _enqueue_waiting(self) -> None:
        """Queues waiting batches, oldest first, while a bounce buffer is free."""
        while self._waiting:
            transfer, batch = self._waiting[0]
            if transfer.error is None:
                stream = next((s for s in self.streams if not s.bounce_in_use), None)
                if stream is None:
                    return
                stream.bounce_in_use = True
                try:
                    stream.wait_event(transfer.after)
                    self._enqueue(transfer, stream, batch)
                except Exception as error:
                    transfer.fail(acl.describe(error))
                self._track(_InFlight(transfer, [stream], bounced=batch))
            self._waiting.popleft()
            self._end_part(transfer)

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

    def _track(self, work: _InFlight) -> None:
        """Records an event behind the work on each of its streams, for `advance` to query."""
        for stream in work.streams:
            try:
                work.events.append(stream.record_event())
            except Exception as error:
                work.transfer.fail(acl.describe(error))
                with contextlib.suppress(Exception):
                    stream.synchronize()  # without an event, only waiting shows that it is done
        work.transfer.parts += 1
        self._in_flight.append(work)

    def _has_finished(self, work: _InFlight) -> bool:
        while work.events:
            try:
                if not work.events[-1].query():
                    return False
                work.events[-1].synchronize()  # returns at once, and reports what `query` does not
            except Exception as error:
                for other in self._in_flight:  # the runtime does not say whose work was at fault
                    other.transfer.fail(acl.describe(error))
                work.errors += 1
                if work.errors < _MAX_EVENT_ERRORS:
                    return False
            work.events.pop()
        return True

    def _complete(self, work: _InFlight) -> None:
        transfer = work.transfer
        if work.bounced:
            (stream,) = work.streams
            if not self._is_load and transfer.error is None:
                self._copy_on_host(transfer.pool, stream, work.bounced)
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
