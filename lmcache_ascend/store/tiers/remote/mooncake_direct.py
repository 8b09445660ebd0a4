"""Moves batches of objects between Mooncake and the pool, with no copy on the way."""

import contextlib
import mmap
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lmcache_ascend.log import get_logger
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, ReadResult, StillInUse
from lmcache_ascend.store.tiers.items import BATCH_OBJECTS
from lmcache_ascend.store.tiers.remote.keys import mooncake_key

logger = get_logger(__name__)

TRANSFER_FAILED = -800  # also given at once for buffers that are longer than the object
PEER_IS_SILENT = (
    "a host that lends memory does not answer. Unless one has just died, check that all hosts "
    "reach each other's local_hostname, on any port"
)

_ABSENT = -703, -704  # still being written, and not found
# After 60 s Mooncake reports a transfer as failed, and leaves it running.
_GIVES_UP_SECONDS = 59.0
WAITER_NICENESS = 10


class DirectTransfers:
    """Each call takes up to `BATCH_OBJECTS` items, all of which it `reaches`."""

    def __init__(self, client: Any, protocol: str, silent_seconds: float) -> None:
        """A transfer that fails after `silent_seconds` is not tried again in another way."""
        self._client, self._protocol, self._silent_seconds = client, protocol, silent_seconds
        self._registered: dict[mmap.mmap, bool] = {}  # False if it was refused
        self._lock, self._thread = threading.Lock(), threading.local()
        # One thread receives all that comes by TCP, so a second read at once would only spin. The
        # reader whose turn has ended checks its objects meanwhile.
        self._read_turn = threading.Lock() if protocol == "tcp" else contextlib.nullcontext()
        self._in_use: list[object] = []  # by transfers that Mooncake has given up on
        # Older builds report a failed transfer while its other parts still run. Mooncake gives no
        # version, so this goes by a call that came with the cure, in 0.3.10.post2.
        self._waits_for_all_parts = hasattr(client, "upsert_parts")
        self._reads = self._read_plain, self._read_compressed  # what last worked comes first

    def reaches(self, item: Item) -> bool:
        """TCP takes any memory, RDMA what is registered, and Ascend only what ACL has allocated."""
        if self._in_use:  # or a host that always stalls would cost the whole pool in time
            return False
        if not self._waits_for_all_parts:
            return False
        if self._protocol != "rdma":
            return self._protocol == "tcp"
        pool = item.data.obj
        return isinstance(pool, mmap.mmap) and all(map(self._register, (pool, self._trailers())))

    def write(self, items: Sequence[Item], placement: Any) -> list[int]:
        """Returns Mooncake's status for each."""
        trailers = self._trailer_slots(items)
        for item, trailer in zip(items, trailers, strict=True):
            trailer[:] = format.trailer(item)
        put = self._client.batch_put_from_multi_buffers
        return self._transfer(put, items, *_in_two_parts(items, trailers), placement)

    def read(self, items: Sequence[Item]) -> list[ReadResult | None]:
        """None for an object that is there, but has an unusual length or did not arrive.

        Mooncake fills several buffers only if they add up to the object, and one buffer only if it
        is large enough. Trying one way and then the other spares asking the master for lengths.
        """
        usual, other = self._reads
        results = usual(items)
        if unread := [index for index, result in enumerate(results) if result is None]:
            for index, result in zip(unread, other([items[i] for i in unread]), strict=True):
                results[index] = result
            if results[-1] is ReadResult.INTACT and unread[-1] == len(items) - 1:
                self._reads = other, usual
        return results

    def _read_plain(self, items: Sequence[Item]) -> list[ReadResult | None]:
        trailers, get = self._trailer_slots(items), self._client.batch_get_into_multi_buffers
        with self._read_turn:
            lengths = self._transfer(get, items, *_in_two_parts(items, trailers))
        return list(map(_judge, items, lengths, trailers))

    def _read_compressed(self, items: Sequence[Item]) -> list[ReadResult | None]:
        addresses, sizes = [_address(i.data) for i in items], [len(i.data) for i in items]
        with self._read_turn:
            lengths = self._transfer(self._client.batch_get_into, items, addresses, sizes)
        return [_judge(item, length, b"") for item, length in zip(items, lengths, strict=True)]

    def _transfer(
        self, call: Callable[..., list[int]], items: Sequence[Item], *arguments: object
    ) -> list[int]:
        self._lower_priority()
        started_at = time.monotonic()
        statuses = call([mooncake_key(item.name) for item in items], *arguments)
        seconds = time.monotonic() - started_at
        if TRANSFER_FAILED in statuses and seconds > _GIVES_UP_SECONDS:
            self._in_use += items, self._trailers()
            logger.warning("Mooncake has left a transfer running, so it gets the pool no more")
            raise StillInUse(PEER_IS_SILENT)
        if TRANSFER_FAILED in statuses and seconds >= self._silent_seconds:
            raise ConnectionError(PEER_IS_SILENT)
        return statuses

    def _lower_priority(self) -> None:
        """A call spins while it waits, and would take the core of the thread that moves bytes."""
        is_main = threading.current_thread() is threading.main_thread()
        if self._protocol == "tcp" and not is_main and not hasattr(self._thread, "niceness"):
            self._thread.niceness = os.nice(WAITER_NICENESS)  # on Linux, of this thread alone

    def _trailers(self) -> mmap.mmap:
        """This thread's room for a batch's trailers. An object in the pool has none behind it."""
        if not hasattr(self._thread, "trailers"):
            self._thread.trailers = mmap.mmap(-1, BATCH_OBJECTS * format.TRAILER_2_BYTES)
        trailers: mmap.mmap = self._thread.trailers
        return trailers

    def _trailer_slots(self, items: Sequence[Item]) -> list[memoryview]:
        room, step = memoryview(self._trailers()), format.TRAILER_2_BYTES
        return [room[n * step :][: format.trailer_bytes(i.name)] for n, i in enumerate(items)]

    def _register(self, mapping: mmap.mmap) -> bool:
        with self._lock:
            if mapping not in self._registered:
                status = self._client.register_buffer(_address(memoryview(mapping)), len(mapping))
                self._registered[mapping] = not status
                if status:
                    logger.warning(
                        "Mooncake cannot register the store's memory for RDMA (error %d), so each "
                        "object is copied once more: check `ulimit -l`",
                        status,
                    )
            return self._registered[mapping]


def _in_two_parts(
    items: Sequence[Item], trailers: Sequence[memoryview]
) -> tuple[list[list[int]], list[list[int]]]:
    """The addresses and the sizes of each object's bytes and trailer."""
    parts = [(item.data, trailer) for item, trailer in zip(items, trailers, strict=True)]
    return [list(map(_address, each)) for each in parts], [list(map(len, each)) for each in parts]


def _judge(item: Item, length: int, overflow: bytes | memoryview) -> ReadResult | None:
    """A negative `length` is Mooncake's error."""
    if length < 0:
        return ReadResult.MISSING if length in _ABSENT else None
    return format.unpack_in_place(item, length, overflow)


def _address(view: memoryview) -> int:
    """Through numpy, since ctypes takes no read-only memory."""
    return int(np.frombuffer(view, np.uint8).__array_interface__["data"][0])
