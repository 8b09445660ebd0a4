"""A store's `Status` as Prometheus metrics. docs/metrics.md explains each."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lmcache_ascend.core.labels import Medium
from lmcache_ascend.protocol.messages import PinStatus, Status, Traffic

PREFIX = "lmcache_ascend_store_"

# By their names in `Status.counts`, which leaves out those that are still zero.
_COUNTS = {
    "lookups": "Lookups answered.",
    "saved_objects": "Objects saved to memory.",
    "refused_objects": "Objects that found no room in the pool.",
    "evicted_objects": "Objects evicted from memory.",
    "fetched_objects": "Objects read intact from a lower tier.",
    "damaged_objects": "Objects that a lower tier returned damaged.",
    "expired_objects": "Objects deleted from memory or a disk for their age.",
    "stale_objects": "Objects not saved, being older than a clear or the age limit.",
}

# By the values of the labels. None is a value that the store does not know, and makes no series.
_Series = Mapping[tuple[str, ...], float | None]


def families(status: Status | None) -> Iterator[Metric]:
    """With no status, only the gauge which says that the store does not answer."""
    yield _family("healthy", "1 while the store's main loop answers.", {(): status is not None})
    if status is not None:
        yield from _of_store(status)
        yield from _of_tiers(status)
        yield from _of_traffic(status.models)
        yield from _of_pins(status.pins) if status.pins else ()


def _of_store(status: Status) -> Iterator[Metric]:
    yield _family("uptime_seconds", "Time since the store started.", {(): status.uptime_seconds})
    engines: _Series = Counter((e.model, "off" if e.problem else "on") for e in status.engines)
    yield _family("engines", "Engines attached.", engines, "model_name", "caching")
    yield _family("objects", "Objects in memory.", {(): status.objects})
    yield _family("open_leases", "Leases held, and lookups that wait.", {(): status.leases})
    yield _family("open_reservations", "Saves under way.", {(): status.reservations})
    yield _family("tier_jobs", "Unfinished calls to lower tiers.", {(): status.tier_jobs})
    for name, help_text in _COUNTS.items():
        yield _family(f"{name}_total", help_text, {(): status.counts.get(name, 0)})


def _of_tiers(status: Status) -> Iterator[Metric]:
    tiers = {(tier.name,): tier for tier in status.tiers}
    for name, help_text, read in (
        ("used_bytes", "Bytes that the tier holds.", lambda tier: tier.used_bytes),
        ("limit_bytes", "Bytes that the tier may hold.", lambda tier: tier.limit_bytes),
        ("healthy", "1 while the tier can be read and written.", lambda tier: not tier.problem),
        ("too_slow", "1 if computing is faster than reading.", lambda tier: tier.is_too_slow),
        (
            "read_bytes_per_second",
            "The tier's speed, as last measured.",
            lambda tier: tier.read_bytes_per_second,
        ),
        (
            "eviction_age_seconds",
            "How long the tier's latest victims had gone unused.",
            lambda tier: tier.eviction_age_seconds,
        ),
        (
            "unwritten_objects_total",
            "Objects that did not reach the tier.",
            lambda tier: tier.unwritten_objects,
        ),
    ):
        series: _Series = {labels: read(tier) for labels, tier in tiers.items()}
        yield _family(f"tier_{name}", help_text, series, "tier")
    held: _Series = {(model,): size for model, size in tiers[(Medium.MEMORY,)].model_bytes.items()}
    yield _family("model_bytes", "Bytes of one model's KV in memory.", held, "model_name")
    rates: _Series = {
        (curve.medium, f"{point.factor:g}"): point.hit_rate
        for curve in status.curves
        for point in curve.points
    }
    help_text = "The hit rate that the traffic would have had with this multiple of a tier's size."
    yield _family("estimated_hit_ratio", help_text, rates, "tier", "factor")


def _of_traffic(models: Mapping[str, Traffic]) -> Iterator[Metric]:
    """Each name says `reported`, since the engines' own metrics count the same tokens."""
    for name, help_text in (
        ("device_tokens", "Tokens that the devices' own prefix caches held."),
        ("asked_tokens", "Tokens that the devices' own prefix caches lacked."),
        ("resumed_tokens", "Tokens loaded for preempted requests."),
    ):
        series: _Series = {(model,): getattr(traffic, name) for model, traffic in models.items()}
        yield _family(f"reported_{name}_total", help_text, series, "model_name")
    # Memory starts at zero, so that a model with no hit has a hit rate of 0 and not a gap.
    hit: dict[tuple[str, ...], float] = {(model, Medium.MEMORY.value): 0 for model in models}
    missed: dict[tuple[str, ...], float] = {}
    for model, traffic in models.items():
        hit |= {(model, tier): count for tier, count in traffic.hit_tokens.items()}
        missed |= {(model, reason): count for reason, count in traffic.missed_tokens.items()}
    yield _family("reported_hit_tokens_total", "Tokens loaded.", hit, "model_name", "tier")
    help_text = "Tokens asked for and not loaded."
    yield _family("reported_missed_tokens_total", help_text, missed, "model_name", "reason")


def _of_pins(pins: PinStatus) -> Iterator[Metric]:
    yield _family("pins", "Pins that have not ended.", {(): pins.count})
    yield _family("pinned_bytes", "Bytes that pins keep in memory.", {(): pins.used_bytes})
    yield _family("pinned_limit_bytes", "Bytes that pins may keep.", {(): pins.limit_bytes})
    yield _family("pins_cut_short_total", "Pins that did not fit whole.", {(): pins.cut_short})


def _family(name: str, help_text: str, series: _Series, *labels: str) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(PREFIX + name, help_text, labels=labels)
    for label_values, value in series.items():
        if value is not None:
            family.add_metric(label_values, value)
    return family
