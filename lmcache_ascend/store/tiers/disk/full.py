"""Evicts when the file system fills before the limit, for as long as that helps."""

import threading
import time

from lmcache_ascend.store.tiers.disk.layout import Layout
from lmcache_ascend.store.tiers.disk.space import Space

_MAX_IN_VAIN = 4  # one for each writer, since the other writers may take the room first
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 30, 3600
_SPARE_SHARE, _MAX_SPARE_OBJECTS = 64, 16


class FullDisk:
    """Something else may take all the room that is freed, and evicting would then empty the tier.

    So eviction stops after a few failures in a row. It is tried again after ever longer pauses,
    since whatever took the room may have stopped.
    """

    def __init__(self, layout: Layout, space: Space) -> None:
        self._layout, self._space = layout, space
        self._lock = threading.Lock()
        self._in_vain = 0  # evictions since the last successful write
        self._resume_at = 0.0

    def on_written(self) -> None:
        with self._lock:
            self._in_vain, self._resume_at = 0, 0.0

    def on_evicted_in_vain(self) -> None:
        with self._lock:
            self._in_vain += 1
            if self._in_vain >= _MAX_IN_VAIN:
                pause = _FIRST_PAUSE_SECONDS << (self._in_vain - _MAX_IN_VAIN)
                self._resume_at = time.monotonic() + min(pause, _MAX_PAUSE_SECONDS)

    def can_help(self, size: int) -> bool:
        """Whether evicting may let a file of this size be written."""
        used_bytes = self._space.used_bytes
        if used_bytes is None:
            return True
        has_lost_half = self._in_vain * size >= used_bytes
        is_paused = time.monotonic() < self._resume_at
        return self._shortfall(size) <= used_bytes and not has_lost_half and not is_paused

    def evict(self, size: int, used_before: int) -> bool:
        """Frees some room to spare too, or each later object would be written twice."""
        spare = min((self._space.used_bytes or 0) // _SPARE_SHARE // size, _MAX_SPARE_OBJECTS)
        return self._space.free(self._shortfall(size), (1 + spare) * size, used_before)

    def _shortfall(self, size: int) -> int:
        """If the file system claims to have the room, a quota or the inodes have run out."""
        free_bytes = self._layout.free_bytes()
        return size - free_bytes if free_bytes < size else size
