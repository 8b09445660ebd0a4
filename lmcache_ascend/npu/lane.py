"""Moves batches in one direction, and follows them until they have ended.

Batches take two slots in turn, so that one is gathered while the other crosses to the host. On the
direct and staged routes a whole transfer is queued at once. A bounced batch needs its slot's pinned
buffer and a copy by the host, so it waits here for its turn.
"""

import contextlib
import ctypes
from collections import deque
from dataclasses import dataclass
from typing import Protocol

import torch

from lmcache_ascend.npu import acl
from lmcache_ascend.npu.batches import BOUNCE, STAGED, Batch
from lmcache_ascend.npu.pool import Pool
from lmcache_ascend.npu.slot import Event, Slot

SLOTS_PER_LANE = 2
# After one error the rest of the work may still run. An event that gives nothing but errors is on a
# stream that has stopped, and will never be reached.
_ERRORS_OF_A_STOPPED_STREAM = 16


class Copier(Protocol):
    def queue(self, slot: Slot, batch: Batch, to_cache: bool, owner: "Transfer") -> None:
        """Queues the batch's gather from the cache, or its scatter into it."""


class Transfer:
    def __init__(self, lane: "Lane", pool: Pool, copier: Copier, after: Event, nbytes: int) -> None:
        self.nbytes = nbytes
        self.error: str | None = None
        self.ended = False
        self.pool = pool
        self.copier = copier
        self.after = after
        self.parts = 0  # its flights and waiting batches
        self._lane = lane

    def poll(self) -> bool:
        """Advances it, and says whether it has ended and nothing queued can touch its memory.

        It never waits for the device and never raises. Without an `error`, every byte has arrived.
        """
        if not self.ended:
            self._lane.advance()
        return self.ended

    def fence(self) -> None:
        """Makes the calling thread's stream wait for what is queued, and drops the rest."""
        if not self.ended:
            self._lane.fence(self)

    def fail(self, reason: str) -> None:
        self.error = self.error or reason


@dataclass
class _Flight:
    """Work that is on the device, and the events behind it."""

    transfer: Transfer
    events: list[Event]
    bounced: tuple[Slot, Batch] | None = None
    errors: int = 0


class Lane:
    def __init__(self, device: torch.device, to_cache: bool, buffer_bytes: int) -> None:
        self.slots = deque(Slot(device, buffer_bytes) for _ in range(SLOTS_PER_LANE))
        self._device = device
        self._to_cache = to_cache
        self._flights: deque[_Flight] = deque()
        self._waiting: deque[tuple[Transfer, Batch]] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._flights and not self._waiting

    def start(self, pool: Pool, batches: list[Batch], copier: Copier, after: Event) -> Transfer:
        transfer = Transfer(self, pool, copier, after, sum(batch.nbytes for batch in batches))
        pool.acquire()
        transfer.parts += 1  # so that it cannot end while it is being queued
        bounced = [(transfer, batch) for batch in batches if batch.route == BOUNCE]
        self._waiting.extend(bounced)
        transfer.parts += len(bounced)
        with acl.OnDevice(self._device.index):
            if len(bounced) < len(batches):
                self._queue_at_once(transfer, [batch for batch in batches if batch.route != BOUNCE])
            if not self._to_cache:  # a load begins with a copy by the host, which `poll` makes
                self._queue_waiting()
        self._part_ended(transfer)
        return transfer

    def advance(self) -> None:
        with acl.OnDevice(self._device.index):
            # Oldest first: an error shows at the first event that is checked after it.
            while self._flights and self._has_landed(self._flights[0]):
                self._settle(self._flights.popleft())
            self._queue_waiting()

    def fence(self, transfer: Transfer) -> None:
        self.drop_waiting("its blocks were reused before it was queued", transfer)
        try:
            stream = torch.npu.current_stream(self._device)
            for flight in self._flights:
                if flight.transfer is transfer:
                    for event in flight.events:
                        stream.wait_event(event)
        except Exception as error:
            transfer.fail(acl.describe(error))

    def drop_waiting(self, reason: str, only: Transfer | None = None) -> None:
        waiting, self._waiting = self._waiting, deque()
        for transfer, batch in waiting:
            if only in (None, transfer):
                transfer.fail(reason)
                self._part_ended(transfer)
            else:
                self._waiting.append((transfer, batch))

    def _queue_at_once(self, transfer: Transfer, batches: list[Batch]) -> None:
        slots = list(self.slots)[: len(batches)]
        self.slots.rotate(-len(batches))
        try:
            for slot in slots:
                slot.wait_for(transfer.after)
            for index, batch in enumerate(batches):
                self._queue(transfer, slots[index % len(slots)], batch)
        except Exception as error:
            transfer.fail(acl.describe(error))
        self._take_off(_Flight(transfer, []), slots)

    def _queue_waiting(self) -> None:
        while self._waiting:
            transfer, batch = self._waiting[0]
            if transfer.error is None:
                slot = next((slot for slot in self.slots if not slot.is_bouncing), None)
                if slot is None:
                    return
                slot.is_bouncing = True
                try:
                    slot.wait_for(transfer.after)
                    self._queue(transfer, slot, batch)
                except Exception as error:
                    transfer.fail(acl.describe(error))
                self._take_off(_Flight(transfer, [], (slot, batch)), [slot])
            self._waiting.popleft()
            self._part_ended(transfer)

    def _queue(self, transfer: Transfer, slot: Slot, batch: Batch) -> None:
        if not self._to_cache:
            transfer.copier.queue(slot, batch, False, transfer)
        if batch.route == STAGED:
            for span in batch.spans:
                host = transfer.pool.address + span.pool_offset
                self._dma(slot, slot.buffer_address + span.buffer_offset, host, span.nbytes)
        elif batch.route == BOUNCE:
            if self._to_cache:
                self._copy_on_host(transfer.pool, slot, batch)
            self._dma(slot, slot.buffer_address, slot.bounce_address, batch.nbytes)
        if self._to_cache:
            transfer.copier.queue(slot, batch, True, transfer)

    def _dma(self, slot: Slot, device: int, host: int, nbytes: int) -> None:
        if self._to_cache:
            acl.copy_async(device, host, nbytes, acl.HOST_TO_DEVICE, slot.handle)
        else:
            acl.copy_async(host, device, nbytes, acl.DEVICE_TO_HOST, slot.handle)

    def _copy_on_host(self, pool: Pool, slot: Slot, batch: Batch) -> None:
        for span in batch.spans:
            pooled = pool.address + span.pool_offset
            pinned = slot.bounce_address + span.buffer_offset
            target, source = (pinned, pooled) if self._to_cache else (pooled, pinned)
            ctypes.memmove(target, source, span.nbytes)

    def _take_off(self, flight: _Flight, slots: list[Slot]) -> None:
        for slot in slots:
            try:
                flight.events.append(slot.stream.record_event())
            except Exception as error:
                flight.transfer.fail(acl.describe(error))
                with contextlib.suppress(Exception):
                    slot.stream.synchronize()  # no other way is left to know that it is done
        flight.transfer.parts += 1
        self._flights.append(flight)

    def _has_landed(self, flight: _Flight) -> bool:
        while flight.events:
            try:
                if not flight.events[-1].query():
                    return False
                flight.events[-1].synchronize()  # returns at once, but only it reports faults
            except Exception as error:
                for other in self._flights:  # the runtime does not say whose work was at fault
                    other.transfer.fail(acl.describe(error))
                flight.errors += 1
                if flight.errors < _ERRORS_OF_A_STOPPED_STREAM:
                    return False
            flight.events.pop()
        return True

    def _settle(self, flight: _Flight) -> None:
        transfer = flight.transfer
        if flight.bounced:
            slot, batch = flight.bounced
            if not self._to_cache and transfer.error is None:
                self._copy_on_host(transfer.pool, slot, batch)
            slot.is_bouncing = False
        self._part_ended(transfer)

    def _part_ended(self, transfer: Transfer) -> None:
        transfer.parts -= 1
        if not transfer.parts:
            transfer.ended = True
            transfer.pool.release()
