"""Puts the connector's stats on vLLM's /metrics and in its periodic log line."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lmcache_ascend.integration.vllm import store_probe
from lmcache_ascend.integration.vllm.compat.connector_api import PrometheusBase, StatsBase
from lmcache_ascend.integration.vllm.compat.types import VllmConfig
from lmcache_ascend.transfer.stats import METRICS, Metric, Values, record

# vLLM unregisters every metric with its own prefix when it starts again in the same process.
PREFIX = "vllm:lmcache_ascend_"

_LOGGED = (
    Metric.ASKED_TOKENS,
    Metric.HIT_TOKENS,
    Metric.MISSED_TOKENS,
    Metric.DROPPED_OBJECTS,
    Metric.MOVED_BYTES,
)


@dataclass
class Stats(StatsBase):
    """vLLM collects one from each process in every step, and merges them."""

    data: Values = field(default_factory=dict)

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        """Changes neither record, since vLLM gives the same data to the log and to Prometheus."""
        merged: Values = {}
        for values in self.data, other.data:
            for key, by_label in values.items():
                for label, amount in by_label.items():
                    record(merged, METRICS[key], label, amount)
        return Stats(merged)

    def reduce(self) -> dict[str, float]:
        """The figures for the log line."""
        return {
            f"{metric.key}[{label}]" if label else metric.key: amount
            for metric in _LOGGED
            for label, amount in self.data.get(metric.key, {}).items()
        }


class Prometheus(PrometheusBase):
    """Lives in the API server, and gets every engine's merged stats."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: Mapping[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._engine_labels = per_engine_labelvalues
        self._families = {}
        for metric in Metric:
            labels = [*labelnames, metric.label] if metric.label else labelnames
            options = {"multiprocess_mode": "mostrecent"} if metric.is_gauge else {}
            make = self._gauge_cls if metric.is_gauge else self._counter_cls
            family = make(PREFIX + metric.key, metric.help, labelnames=labels, **options)
            self._families[metric.key] = family
            if metric.label is None and metric is not Metric.STORE_UP:
                for engine_labels in per_engine_labelvalues.values():
                    family.labels(*engine_labels)
        # vLLM brings no stats before an engine's first step, so the store is asked from here. An
        # engine on another host has no series until then, since a 0 would say that it is down.
        is_up = store_probe.is_store_up(vllm_config)
        for engine in per_engine_labelvalues.keys() & store_probe.local_engines(vllm_config):
            self.observe({Metric.STORE_UP.key: {"": int(is_up)}}, engine)

    def observe(self, transfer_stats_data: Values, engine_idx: int = 0) -> None:
        engine_labels = self._engine_labels[engine_idx]
        for key, by_label in transfer_stats_data.items():
            for label, amount in by_label.items():
                series = self._families[key].labels(*engine_labels, *filter(None, [label]))
                (series.set if METRICS[key].is_gauge else series.inc)(amount)
