"""The connector's counts, and their way onto vLLM's /metrics and its periodic log line."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lmcache_ascend.log import get_logger
from lmcache_ascend.store.protocol import Usage

try:
    from vllm.distributed.kv_transfer.kv_connector.v1 import metrics as vllm_metrics
except ImportError:  # a release that collects no statistics
    vllm_metrics = None

logger = get_logger(__name__)

_StatsBase: Any = getattr(vllm_metrics, "KVConnectorStats", object)
_PrometheusBase: Any = getattr(vllm_metrics, "KVConnectorPromMetrics", object)

# With vLLM's prefix, so that it unregisters ours along with its own.
PREFIX = "vllm:lmcache_ascend_"


class Metric(NamedTuple):
    is_gauge: bool
    label: str | None
    help: str


METRICS = {
    "asked_tokens": Metric(False, None, "Tokens that the device's own prefix cache lacked."),
    "hit_tokens": Metric(False, "tier", "Tokens loaded, by the tier that held them."),
    "missed_tokens": Metric(False, "reason", "Tokens asked for and not loaded."),
    "dropped_objects": Metric(False, "reason", "Objects that were not saved."),
    "moved_bytes": Metric(False, "direction", "Bytes copied between NPUs and the pool."),
    "moved_seconds": Metric(False, "direction", "Time from queueing copies to their end."),
    "load_errors": Metric(False, None, "Attempts at a load that failed on an NPU."),
    "bugs": Metric(False, None, "Errors in the connector that switched caching off."),
    "store_up": Metric(True, None, "1 while every store of the engine answers."),
    "used_bytes": Metric(True, "tier", "Bytes that the store holds."),
    "limit_bytes": Metric(True, "tier", "Bytes that the store may hold."),
    "leases": Metric(True, None, "Leases that the store holds."),
    "tier_up": Metric(True, "tier", "1 while a lower tier is healthy."),
    "damaged_objects": Metric(True, None, "Objects that the store has found damaged."),
}

Values = dict[str, dict[str, float]]  # by metric, then by its label's value


def _merge(values: Values, name: str, label: str, amount: float) -> None:
    by_label = values.setdefault(name, {})
    by_label[label] = amount if METRICS[name].is_gauge else by_label.get(label, 0) + amount


class Tally:
    """What has happened in this process since vLLM last asked. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: Values = {}
        self._tier_problems: Mapping[str, str | None] = {}

    def add(self, name: str, label: str = "", amount: float = 1) -> None:
        """Adds to a counter, or sets a gauge."""
        with self._lock:
            _merge(self._values, name, label, amount)

    def moved(self, direction: str, nbytes: int, seconds: float) -> None:
        self.add("moved_bytes", direction, nbytes)
        self.add("moved_seconds", direction, seconds)

    def observe_store(self, usage: Usage) -> None:
        for name, by_tier in ("used_bytes", usage.used_bytes), ("limit_bytes", usage.limit_bytes):
            for tier, nbytes in by_tier.items():
                self.add(name, tier, nbytes)
        self.add("leases", "", usage.leases)
        self.add("damaged_objects", "", usage.damaged_objects)
        for tier, problem in usage.tier_problems.items():
            self.add("tier_up", tier, int(problem is None))
            if problem and not self._tier_problems.get(tier):
                logger.warning("The KV store is serving without its %s tier: %s", tier, problem)
            elif self._tier_problems.get(tier) and not problem:
                logger.info("The KV store's %s tier is back.", tier)
        self._tier_problems = usage.tier_problems

    def take(self) -> "Stats | None":
        if not self._values:
            return None
        with self._lock:
            values, self._values = self._values, {}
        return Stats(values)


@dataclass
class Stats(_StatsBase):
    data: Values = field(default_factory=dict)

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        # Into a new record: vLLM gives the same data to the log and to Prometheus.
        merged: Values = {}
        for values in self.data, other.data:
            for name, by_label in values.items():
                for label, amount in by_label.items():
                    _merge(merged, name, label, amount)
        return Stats(merged)

    def reduce(self) -> dict[str, float]:
        line = {}
        for name in "asked_tokens", "hit_tokens", "missed_tokens", "dropped_objects", "moved_bytes":
            for label, amount in self.data.get(name, {}).items():
                line[f"{name}[{label}]" if label else name] = amount
        return line


class Prometheus(_PrometheusBase):
    def __init__(
        self,
        vllm_config: Any,
        metric_types: Mapping[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._engine_labels = per_engine_labelvalues
        self._families = {}
        for name, metric in METRICS.items():
            labels = [*labelnames, metric.label] if metric.label else labelnames
            options = {"multiprocess_mode": "mostrecent"} if metric.is_gauge else {}
            make = self._gauge_cls if metric.is_gauge else self._counter_cls
            family = make(PREFIX + name, metric.help, labelnames=labels, **options)
            self._families[name] = family
            if metric.label is None:
                for engine_labels in per_engine_labelvalues.values():
                    family.labels(*engine_labels)

    def observe(self, transfer_stats_data: Values, engine_idx: int = 0) -> None:
        engine_labels = self._engine_labels[engine_idx]
        for name, by_label in transfer_stats_data.items():
            for label, amount in by_label.items():
                series = self._families[name].labels(*engine_labels, *filter(None, [label]))
                (series.set if METRICS[name].is_gauge else series.inc)(amount)
