"""What the connector counts, for the engine's metrics and for the store's `status`."""

import enum
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from lmcache_ascend.core.actions import TokenCounts
from lmcache_ascend.log import get_logger
from lmcache_ascend.protocol.messages import Report, Usage

logger = get_logger(__name__)

REPORT_SECONDS = 1.0


class Metric(enum.Enum):
    """Each with its type, its label if it has one, and its help text."""

    ASKED_TOKENS = "counter", None, "Tokens that the device's own prefix cache lacked."
    HIT_TOKENS = "counter", "tier", "Tokens loaded, by the tier that held them."
    MISSED_TOKENS = "counter", "reason", "Tokens asked for and not loaded."
    RESUMED_TOKENS = "counter", None, "Tokens loaded for preempted requests."
    DROPPED_OBJECTS = "counter", "reason", "Objects that were not saved."
    MOVED_BYTES = "counter", "direction", "Bytes copied between NPUs and the pool."
    MOVED_SECONDS = "counter", "direction", "Time from queueing copies to their end."
    LOAD_ERRORS = "counter", None, "Attempts at a load that failed on an NPU."
    BUGS = "counter", None, "Errors in the connector that switched caching off."
    STORE_UP = "gauge", None, "1 while caching is on and every store of the engine answers."
    USED_BYTES = "gauge", "tier", "Bytes that the store holds."
    LIMIT_BYTES = "gauge", "tier", "Bytes that the store may hold."
    LEASES = "gauge", None, "Leases that the store holds."
    TIER_UP = "gauge", "tier", "1 while a lower tier is healthy."
    DAMAGED_OBJECTS = "gauge", None, "Objects that the store has found damaged."
    UNWRITTEN_OBJECTS = "gauge", "tier", "Objects that the store did not write to a lower tier."

    def __init__(self, metric_type: str, label: str | None, help_text: str) -> None:
        self.key = self.name.lower()
        self.is_gauge = metric_type == "gauge"
        self.label = label
        self.help = help_text


METRICS = {metric.key: metric for metric in Metric}

# By a metric's key, then by its label's value. Plain strings, since these cross processes.
Values = dict[str, dict[str, float]]


def record(values: Values, metric: Metric, label: str, amount: float) -> None:
    """Adds to a counter in `values`, or sets a gauge."""
    by_label = values.setdefault(metric.key, {})
    by_label[label] = amount if metric.is_gauge else by_label.get(label, 0) + amount


class StatsCollector:
    """What has happened in this process since the last `take`. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: Values = {}

    def record(self, metric: Metric, amount: float = 1, label: str = "") -> None:
        with self._lock:
            record(self._values, metric, str(label), amount)

    def record_each(self, metric: Metric, by_label: Mapping[str, float]) -> None:
        for label, amount in by_label.items():
            self.record(metric, amount, label)

    def record_copy(self, direction: Literal["load", "save"], nbytes: int, seconds: float) -> None:
        self.record(Metric.MOVED_BYTES, nbytes, direction)
        self.record(Metric.MOVED_SECONDS, seconds, direction)

    def take(self) -> Values | None:
        if not self._values:
            return None
        with self._lock:
            values, self._values = self._values, {}
        return values


class Reporter:
    """The scheduler's stats: its token counts go to the store, whose usage comes back."""

    def __init__(self, stats: StatsCollector) -> None:
        self._stats = stats
        self._unreported: list[TokenCounts] = []
        self._due_at = 0.0
        self._tier_problems: Mapping[str, str | None] = {}

    def count(self, counts: TokenCounts) -> None:
        self._stats.record(Metric.ASKED_TOKENS, counts.asked)
        self._stats.record_each(Metric.HIT_TOKENS, counts.hit)
        self._stats.record_each(Metric.MISSED_TOKENS, counts.missed)
        if counts.resumed:
            self._stats.record(Metric.RESUMED_TOKENS, counts.resumed)
        self._unreported.append(counts)

    def is_due(self, now: float) -> bool:
        return now >= self._due_at

    def take_report(self, now: float, stores_are_up: bool) -> Report | None:
        """Sets the `store_up` gauge, and returns the counts since the last report, if any."""
        self._due_at = now + REPORT_SECONDS
        self._stats.record(Metric.STORE_UP, int(stores_are_up))
        if not self._unreported:
            return None
        unreported, self._unreported = self._unreported, []
        hit, missed = Counter[str](), Counter[str]()
        for counts in unreported:
            hit.update(counts.hit)
            missed.update(counts.missed)
        return Report(
            sum(counts.asked for counts in unreported),
            dict(hit),
            dict(missed),
            device_tokens=sum(counts.device for counts in unreported),
            resumed_tokens=sum(counts.resumed for counts in unreported),
            near_miss_tokens=sum(counts.near_misses for counts in unreported),
        )

    def observe(self, usage: Usage) -> None:
        """Sets the store's gauges, and logs each tier that has gone down or come back."""
        self._stats.record_each(Metric.USED_BYTES, usage.used_bytes)
        self._stats.record_each(Metric.LIMIT_BYTES, usage.limit_bytes)
        self._stats.record(Metric.LEASES, usage.leases)
        self._stats.record(Metric.DAMAGED_OBJECTS, usage.damaged_objects)
        self._stats.record_each(Metric.UNWRITTEN_OBJECTS, usage.unwritten_objects)
        for tier, problem in usage.tier_problems.items():
            self._stats.record(Metric.TIER_UP, int(problem is None), tier)
            if problem and not self._tier_problems.get(tier):
                logger.warning("The KV store has a problem with its %s tier: %s", tier, problem)
            elif self._tier_problems.get(tier) and not problem:
                logger.info("The KV store's %s tier is back.", tier)
        self._tier_problems = usage.tier_problems
