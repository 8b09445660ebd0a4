"""The files that a store knows of, least recently used first."""

import heapq
import time
from collections.abc import Callable
from functools import partial

from lmcache_ascend.store.tiers.disk.layout import File, Layout

ANY_TIME = 2**63

_STAMP_BYTES = 8
_FREED_AT_ONCE = 4096

Take = Callable[[float], File | None]  # gives up the next victim, if it finds one by this deadline


class Order:
    """For one thread at a time.

    It keeps heaps, because sorting a million files would hold the GIL for a second. An entry is a
    stamp and a name in one `bytes`, which is small and which the garbage collector does not track.
    Any store may use or delete a file, so an entry is checked when it comes to the top.
    """

    def __init__(self, layout: Layout, on_gone: Callable[[bytes], object] | None = None) -> None:
        self.vanished = 0  # entries whose files had gone, since the last `begin_scan`
        self._layout, self._on_gone = layout, on_gone
        self._heaps: list[list[bytes]] = [[]]  # the older ones serve until a scan fills the last

    def add(self, file: File) -> None:
        self._push(file)

    def expect(self, file: File) -> None:
        """The file is about to be written. Only quotas need to know, as of the next two calls."""

    def forget(self, name: bytes) -> bool:
        """The file has gone, or was not written. Returns whether it had been counted."""
        return False

    def unknown_bytes(self, used_bytes: int) -> int:
        """How much of what is in use should be found by a scan."""
        return 0

    def taker(self, claim: File | None, used_bytes: int, used_before: int) -> Take:
        """Gives the files that may be evicted, for this one if any."""
        return partial(self.take, used_before)

    def oldest(self, deadline: float) -> File | None:
        """None if there is no file, or if outdated entries have taken until the deadline."""
        while entry := min((heap[0] for heap in self._heaps if heap), default=None):
            file = self._layout.find(entry[_STAMP_BYTES:])
            if file and _entry(file) == entry:
                return file
            self._pop(entry)
            if file:
                self._push(file)
            else:
                self.vanished += 1
                if self._on_gone:
                    self._on_gone(entry[_STAMP_BYTES:])
            if time.monotonic() > deadline:
                break
        return None

    def take(self, used_before: int, deadline: float) -> File | None:
        """Returns and forgets the oldest file, if it is old enough."""
        file = self.oldest(deadline)
        if not file or file.used_at >= used_before:
            return None
        self._pop(_entry(file))
        return file

    def begin_scan(self) -> None:
        self._heaps.append([])
        self.vanished = 0

    def end_scan(self) -> None:
        """Forgets what was known before the scan, in slices, since freeing holds the GIL."""
        while len(self._heaps) > 1:
            heap = self._heaps.pop(0)
            while heap:
                del heap[-_FREED_AT_ONCE:]

    def _push(self, file: File) -> None:
        heapq.heappush(self._heaps[-1], _entry(file))

    def _pop(self, entry: bytes) -> None:
        for heap in self._heaps:
            while heap and heap[0] == entry:
                heapq.heappop(heap)


def _entry(file: File) -> bytes:
    return file.used_at.to_bytes(_STAMP_BYTES, "big") + file.name
