"""What the store has counted since it started, for `status`."""

from collections import Counter
from dataclasses import asdict, dataclass

from lmcache_ascend.protocol.messages import Report
from lmcache_ascend.store.engines import printable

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

    def nonzero(self) -> dict[str, int]:
        return {name: count for name, count in asdict(self).items() if count}


class StoreStats:
    def __init__(self) -> None:
        self.counts = Counts()
        self.missed_lookups: Counter[str] = Counter()  # by reason
        # The sums of the engines' reports. Their labels are text, since an engine may be newer.
        self.asked_tokens = 0
        self.hit_tokens: Counter[str] = Counter()
        self.missed_tokens: Counter[str] = Counter()

    def add_lookup(self, miss_reason: str | None) -> None:
        self.counts.lookups += 1
        if miss_reason:
            self.missed_lookups[str(miss_reason)] += 1

    def add_report(self, report: Report) -> None:
        self.asked_tokens = _add(self.asked_tokens, report.asked_tokens)
        _add_by_label(self.hit_tokens, report.hit_tokens)
        _add_by_label(self.missed_tokens, report.missed_tokens)


def _add_by_label(totals: Counter[str], counts: dict[str, int]) -> None:
    for label, count in counts.items():
        if label in totals or len(totals) < _MAX_LABELS:
            totals[printable(label)] = _add(totals[printable(label)], count)


def _add(total: int, count: int) -> int:
    return min(total + max(count, 0), _MAX_COUNT)
