"""Keeps a directory within its limit, together with the other stores that use it.

The size in use is what a scan found, plus what the ledger has counted since. A writer calls `claim`
before it writes and `keep` or `release` after. Two stores can claim the same room at once, so
`keep` checks the limit again: the store that writes last sees every other's count.

Scans find the other stores' files, and changes that no ledger shows. After the first, each object
that is written takes the scan one step further, so that no write waits for a whole one.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from lmcache_ascend.store.stats import EvictionAges
from lmcache_ascend.store.tiers.disk.layout import File, Layout
from lmcache_ascend.store.tiers.disk.ledger import Counts, Ledger
from lmcache_ascend.store.tiers.disk.order import ANY_TIME, Order
from lmcache_ascend.store.tiers.disk.quota import QuotaOrder

_STEP_FILES = 256
_UNKNOWN_SHARE = 1 / 16  # of the limit: how much may be of unknown tenants before a scan is due
_TRIM_BYTES = 64 << 20  # evicted at a time, so that other writers get the lock in between
_PATIENCE_SECONDS = 1.0  # for finding files to evict. A slower write could pass for a hung disk


@dataclass
class _Scan:
    """How things stood when a scan began, and what it has found."""

    began_at: int
    total: Counts
    unsettled: int
    added_by_others: int
    files: int = 0
    size: int = 0


class Space:
    def __init__(
        self,
        layout: Layout,
        limit_bytes: int,
        tenant_quota: float | None,
        on_deleted: Callable[[Sequence[bytes]], None],
    ) -> None:
        self._on_deleted = on_deleted
        self.eviction_ages = EvictionAges()
        self._layout, self._limit_bytes = layout, limit_bytes
        self._lock = threading.Lock()  # for the next four. No file is written or evicted under it
        self._ledger = Ledger(layout)
        self._order = (
            QuotaOrder(layout, int(tenant_quota * limit_bytes)) if tenant_quota else Order(layout)
        )
        self._last_scan: _Scan | None = None
        self._unrecorded = 0  # the bytes in use that the ledger does not account for
        self._scan_lock = threading.Lock()
        self._steps: Iterator[bool] | None = None  # of the scan in progress

    @property
    def used_bytes(self) -> int | None:
        """None until the first scan has ended."""
        return max(0, self._unrecorded + self._ledger.total.net) if self._last_scan else None

    def scan(self) -> None:
        """Counts every file. Writers do not wait for it."""
        with self._scan_lock:
            self._steps = None
            for _ in self._scan_in_steps():
                pass

    def claim(self, file: File) -> bool:
        """Makes room for a file by evicting older ones, or returns False and evicts nothing."""
        if (size := file.size) > self._limit_bytes:
            return False
        with self._lock:
            self._ledger.refresh()
        self._continue_scan(size)
        with self._lock:
            victims = self._choose(lambda: min(size, self._excess(size)), file.used_at, file)
            if _size(victims) < min(size, self._excess(size)):
                self._put_back(victims)
                return False
            self._ledger.record(Counts(added=size, removed=_size(victims)))
            self._order.expect(file)
            if victims and victims[0].used_at:
                self.eviction_ages.add((time.time_ns() - victims[0].used_at) / 1e9)
        try:
            self._delete(victims)
        except BaseException:
            self.release(file)
            raise
        return True

    def keep(self, file: File) -> None:
        """The file that room was claimed for is in place."""
        with self._lock:
            self._ledger.record(Counts(settled=file.size))
            self._order.add(file)
        # One file's worth at a time: other writers take the room as soon as it is counted as free.
        self._trim(file.size, file.used_at + 1, time.monotonic() + _PATIENCE_SECONDS, file)

    def release(self, file: File) -> None:
        """The file that room was claimed for was not written."""
        with self._lock:
            self._ledger.record(Counts(removed=file.size, settled=2 * file.size))
            self._order.forget(file.name)
            self._ledger.refresh()

    def trim(self) -> None:
        """Evicts until the limit holds."""
        self._trim(_TRIM_BYTES, ANY_TIME, math.inf, None)

    def free(self, at_least: int, wanted: int, used_before: int) -> bool:
        """Evicts `wanted` bytes whatever the limit, or nothing if it cannot evict `at_least`."""
        self._continue_scan(self._limit_bytes)
        return self._evict(lambda: wanted, at_least, used_before, None)

    def remove(self, files: Iterable[File]) -> tuple[int, int]:
        """Returns their number and their bytes."""
        found, count, size = iter(files), 0, 0
        while victims := list(itertools.islice(found, _STEP_FILES)):
            with self._lock:
                self._ledger.record(Counts(removed=_size(victims)))
                for victim in victims:
                    self._order.forget(victim.name)
            self._delete(victims)
            count, size = count + len(victims), size + _size(victims)
        return count, size

    def clear(self) -> None:
        self.remove(self._layout.walk())
        self.scan()

    def _excess(self, size: int) -> int:
        """By how much `size` more bytes would pass the limit."""
        return (self.used_bytes or 0) + size - self._limit_bytes

    def _trim(self, step_bytes: int, used_before: int, deadline: float, claim: File | None) -> None:
        while self._evict(lambda: min(step_bytes, self._excess(0)), 1, used_before, claim):
            if time.monotonic() > deadline:
                return

    def _evict(
        self, wanted: Callable[[], int], at_least: int, used_before: int, claim: File | None
    ) -> bool:
        with self._lock:
            self._ledger.refresh()
            victims = self._choose(wanted, used_before, claim)
            if _size(victims) < at_least:
                self._put_back(victims)
                return False
            self._ledger.record(Counts(removed=_size(victims)))
        self._delete(victims)
        return True

    def _choose(
        self, wanted: Callable[[], int], used_before: int, claim: File | None
    ) -> list[File]:
        """Takes the oldest files, up to `wanted` bytes. The caller must count or put back each."""
        victims, size, deadline = [], 0, time.monotonic() + _PATIENCE_SECONDS
        take = self._order.taker(claim, self.used_bytes or 0, used_before)
        while size < wanted() and (victim := take(deadline)):
            victims.append(victim)
            size += victim.size
        if victims:
            self._ledger.refresh()  # another store may have made the room meanwhile
        while victims and size - victims[-1].size >= wanted():
            size -= victims[-1].size
            self._order.add(victims.pop())
        return victims

    def _put_back(self, victims: Sequence[File]) -> None:
        for victim in victims:
            self._order.add(victim)

    def _delete(self, victims: Sequence[File]) -> None:
        """Deletes files that are counted as removed, and takes back the count of any it did not."""
        if not victims:
            return
        kept = size = _size(victims)
        try:
            for victim in victims:
                kept -= victim.size if self._layout.remove(victim.name) else 0
        finally:
            with self._lock:
                self._ledger.record(Counts(added=kept, settled=size + kept))
            self._on_deleted([victim.name for victim in victims])

    def _continue_scan(self, size: int) -> None:
        """Takes one step, unless another thread is scanning."""
        if not self._scan_lock.acquire(blocking=False):
            return
        try:
            with self._lock:
                if not self._steps and self._is_scan_due(size):
                    self._steps = self._scan_in_steps()
            if self._steps and not next(self._steps, False):
                self._steps = None
        finally:
            self._scan_lock.release()

    def _is_scan_due(self, size: int) -> bool:
        """A scan is due once half of what the last one found has changed, so its cost is spread."""
        last = self._last_scan
        if not last or self._ledger.has_gaps:
            return True
        if self._excess(size) > 0:
            if self._order.unknown_bytes(self.used_bytes or 0) > _UNKNOWN_SHARE * self._limit_bytes:
                return True
            oldest = self._order.oldest(time.monotonic() + _PATIENCE_SECONDS)
            has_unknown_files = self._ledger.added_by_others > last.added_by_others
            if not oldest or (has_unknown_files and oldest.used_at > last.began_at):
                return True
        added = self._ledger.total.added - last.total.added
        return added > last.size // 2 or self._order.vanished > last.files // 2

    def _scan_in_steps(self) -> Iterator[bool]:
        scan, found = self._begin_scan(), self._layout.walk()
        while True:
            step = list(itertools.islice(found, _STEP_FILES))
            scan.files, scan.size = scan.files + len(step), scan.size + _size(step)
            with self._lock:
                self._put_back(step)
            if len(step) < _STEP_FILES:
                return self._end_scan(scan)
            yield True

    def _begin_scan(self) -> _Scan:
        self._layout.remove_leftovers()
        with self._lock:
            ledger = self._ledger
            ledger.remove_leftovers()
            ledger.record(Counts())  # a store learns of gaps by the loss of its own file
            ledger.has_gaps = False
            ledger.refresh()
            self._order.begin_scan()
            return _Scan(time.time_ns(), ledger.total, ledger.unsettled, ledger.added_by_others)

    def _end_scan(self, scan: _Scan) -> None:
        """A scan may or may not have seen the changes made during it, so it gives only bounds.

        A count within the bounds stands, since the ledger is exact where a scan is not.
        """
        with self._lock:
            self._ledger.refresh()
            during = self._ledger.total.minus(scan.total)
            least = scan.size - scan.unsettled - during.removed
            most = scan.size + scan.unsettled + during.added
            used = most if self.used_bytes is None else min(max(least, self.used_bytes), most)
            self._unrecorded, self._last_scan = used - self._ledger.total.net, scan
            self._order.end_scan()


def _size(found: Sequence[File]) -> int:
    return sum(file.size for file in found)
