"""What the store has counted since it started, for `status`."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass

from lmcache_ascend.protocol.messages import Report, Traffic
from lmcache_ascend.store.engines import printable

RECENT_SECONDS = 300.0

_PERIODS = 20  # of which the recent time is made
_AGE_SAMPLES = 256
_TOTALS = "asked_tokens", "device_tokens", "resumed_tokens", "near_miss_tokens"
_MAX_LABELS = 64
_MAX_COUNT = 2**63 - 1  # what msgpack can carry, whatever a client reports


@dataclass
class Counts:
    """The store's own counts. `status --json` shows them under these names."""

    lookups: int = 0
    saved_objects: int = 0
    refused_objects: int = 0  # got no room in the pool
    evicted_objects: int = 0
    fetched_objects: int = 0  # read intact from a lower tier
    damaged_objects: int = 0
    unwritten_objects: int = 0  # did not reach a lower tier
    expired_objects: int = 0  # deleted from memory or a disk for their age
    stale_objects: int = 0  # not saved from an NPU's cache, being older than a clear or `max_age`

    def nonzero(self) -> dict[str, int]:
        return {name: count for name, count in asdict(self).items() if count}


class _Tally:
    """A sum of the engines' reports. Their labels are text, since an engine may be newer."""

    def __init__(self, parts: Iterable["_Tally"] = ()) -> None:
        self._totals: Counter[str] = Counter()
        self._hit: Counter[str] = Counter()
        self._missed: Counter[str] = Counter()
        for part in parts:
            self.add(part.traffic())

    def add(self, counts: Report | Traffic) -> None:
        _add_by_label(self._totals, {name: getattr(counts, name) for name in _TOTALS})
        _add_by_label(self._hit, counts.hit_tokens)
        _add_by_label(self._missed, counts.missed_tokens)

    def traffic(self) -> Traffic:
        totals = {name: self._totals[name] for name in _TOTALS}
        return Traffic(hit_tokens=dict(self._hit), missed_tokens=dict(self._missed), **totals)


class StoreStats:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.counts = Counts()
        self.missed_lookups: Counter[str] = Counter()  # by reason
        self._clock = clock
        self._models: dict[str, _Tally] = {}  # by served name
        self._periods: dict[int, dict[str, _Tally]] = {}  # the same for the latest, oldest first

    def add_lookup(self, miss_reason: str | None) -> None:
        self.counts.lookups += 1
        if miss_reason:
            self.missed_lookups[str(miss_reason)] += 1

    def add_report(self, report: Report, model: str) -> None:
        if not (report.asked_tokens or report.resumed_tokens or report.hit_tokens):
            return
        if model not in self._models and len(self._models) >= _MAX_LABELS:
            model = "others"
        period = self._periods.setdefault(self._drop_old_periods(), {})
        for tallies in self._models, period:
            tallies.setdefault(model, _Tally()).add(report)

    def total(self) -> Traffic:
        return _Tally(self._models.values()).traffic()

    def by_model(self) -> dict[str, Traffic]:
        return {model: tally.traffic() for model, tally in self._models.items()}

    def recent(self) -> dict[str, Traffic]:
        """By model, for the last `RECENT_SECONDS`."""
        self._drop_old_periods()
        parts = defaultdict(list)
        for period in self._periods.values():
            for model, tally in period.items():
                parts[model].append(tally)
        return {model: _Tally(tallies).traffic() for model, tallies in parts.items()}

    def _drop_old_periods(self) -> int:
        """Returns the present one."""
        now = int(self._clock() * _PERIODS / RECENT_SECONDS)
        for period in [period for period in self._periods if period <= now - _PERIODS]:
            del self._periods[period]
        return now


class EvictionAges:
    """How long a tier's latest victims had gone unused."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_AGE_SAMPLES)

    def add(self, seconds: float) -> None:
        self._seconds.append(max(0.0, seconds))

    def median(self) -> float | None:
        samples = self._seconds.copy()  # a tier's thread may be adding one
        return statistics.median(samples) if samples else None


def _add_by_label(totals: Counter[str], counts: dict[str, int]) -> None:
    for label, count in counts.items():
        if label in totals or len(totals) < _MAX_LABELS:
            totals[printable(label)] = _add(totals[printable(label)], count)


def _add(total: int, count: int) -> int:
    return min(total + max(count, 0), _MAX_COUNT)
