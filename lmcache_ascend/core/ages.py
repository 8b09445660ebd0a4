"""Remembers when the KV in the device's own cache was computed, which vLLM does not.

A device hit is saved again if the store lacks it. The store needs its true time, or KV that has
been cleared or has expired would come back as new.
"""

from collections.abc import Callable, Sequence

_MIN_CHUNKS = 4096


class Ages:
    """The times of one request's chunks, in nanoseconds since the epoch."""

    __slots__ = ("_now", "_reused")

    def __init__(self, reused: Sequence[int], now: int) -> None:
        """`reused` are those of the chunks that it hit. It computes the others from `now` on."""
        self._reused, self._now = reused, now

    def of(self, chunk: int) -> int:
        return self._reused[chunk] if chunk < len(self._reused) else self._now

    def first(self, count: int) -> list[int]:
        return [*self._reused[:count], *[self._now] * (count - len(self._reused))]


class DeviceAges:
    """Keeps the chunks that were used last, at least twice as many as the device holds.

    Two dictionaries take turns, since that costs no call for each chunk.
    """

    def __init__(self, device_chunks: int, time_ns: Callable[[], int]) -> None:
        self._capacity = max(2 * device_chunks, _MIN_CHUNKS)
        self._time_ns, self._started_at = time_ns, time_ns()
        self._newer: dict[bytes, int] = {}
        self._older: dict[bytes, int] = {}

    def admit(self, keys: list[bytes], on_device: int, loaded_end: int, loaded_at: int) -> Ages:
        """For a request that has its first chunks on the device, and loads up to `loaded_end`.

        A chunk that is not remembered is taken to be as old as it can be: as the one before it.
        """
        reused, time = [], self._started_at
        for key in keys[:on_device]:
            time = self._newer.get(key, self._older.get(key, time))
            reused.append(time)
        ages = Ages(reused + [loaded_at] * (loaded_end - len(reused)), self._time_ns())
        self.note(keys, ages)
        return ages

    def knows(self, key: bytes) -> bool:
        return key in self._newer or key in self._older

    def note(self, keys: list[bytes], ages: Ages) -> None:
        """Call it again as the request gives up its blocks, with the chunks that it has added."""
        if len(self._newer) > self._capacity:
            self._newer, self._older = {}, self._newer
        self._newer.update(zip(keys, ages.first(len(keys)), strict=True))
