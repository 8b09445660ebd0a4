"""Reads a store's status for what costs hits, and for what another size would gain."""

from collections.abc import Iterator

from lmcache_ascend.cli import words
from lmcache_ascend.core.labels import Medium, MissReason
from lmcache_ascend.protocol.messages import Curve, Status

_MIN_GAIN = 0.01  # of the hit rate. A change that gains less is not advised
_ENOUGH = 0.8  # of the largest size's gain. The smallest size that has this much is advised
_SIZE_SETTINGS: dict[str, str] = {
    Medium.MEMORY: "LMCACHE_MAX_LOCAL_CPU_SIZE",
    Medium.DISK: "LMCACHE_MAX_LOCAL_DISK_SIZE",
}
_MIN_SHARE = 0.05  # a reason for fewer misses than this is not listed
# Each text completes "N% of tokens ...".
REASONS: dict[str, str] = {
    MissReason.NEVER_SEEN: "were new: no earlier prompt began the same way",
    MissReason.TOO_SHORT: "were in prompts shorter than a chunk: only whole chunks are kept",
    MissReason.PARTIAL_CHUNK: "were past a prompt's last whole chunk",
    MissReason.NOT_TAKEN: "were found, but the engine did not take them",
    MissReason.EVICTED: "had been stored, and were evicted or cleared",
    MissReason.EXPIRED: "had been stored, but were older than LMCACHE_ASCEND_MAX_AGE or a clear",
    MissReason.NO_ROOM: "found no room in the pool: it is too small for these prompts, "
    "so raise LMCACHE_MAX_LOCAL_CPU_SIZE",
    MissReason.LAYOUT_DIFFERS: "were saved by an engine whose cache layout differs: "
    "engines share only with equal block size, cache dtype and parallel sizes; "
    "MLA needs no equal TP size, nor does a dense model with reuse_across_tp on every engine",
    MissReason.NO_RESUME_POINT: "were stored without the window or recurrent state "
    "that the model needs to resume there",
    MissReason.DEADLINE: "did not arrive in time: a tier or a prefill engine is slow, "
    "so mend it or raise LMCACHE_ASCEND_TIER_TIMEOUT",
    MissReason.TIER_DOWN: "were asked for while a lower tier was down",
    MissReason.TIER_TOO_SLOW: "were not read from a lower tier, since computing them is faster",
    MissReason.DAMAGED: "were damaged in a lower tier, and have been recomputed: "
    "check that disk or server",
    MissReason.RANKS_NOT_READY: "were asked for before every rank had mapped the pool",
    MissReason.STORE_DOWN: "were asked for while the store was starting or down",
    MissReason.BYPASSED: "were in requests that cannot use the cache, "
    "such as those for prompt logprobs",
}
# Keys of `Status.counts`. Each text completes "N objects ...".
_LOSSES = {
    "refused_objects": "were not saved: the pool was full of loads, or of one long prompt",
    "unwritten_objects": "did not reach a lower tier, which was behind or in trouble",
    "damaged_objects": "in lower tiers were damaged, and have been deleted",
    "stale_objects": "were not saved from an NPU's own cache, being older than a clear or "
    "LMCACHE_ASCEND_MAX_AGE. If new prompts are refused too, a clock has been set back",
}


def findings(status: Status) -> Iterator[str]:
    """What costs hits: first what is broken, then the reasons for misses, the largest first."""
    if not status.engines:
        yield "No engine is attached."
    for engine in status.engines:
        if engine.problem:
            name = f"{engine.model} (process {engine.pid})" if engine.pid else engine.engine
            yield f"Engine {name} does not cache: {engine.problem}"
    for tier in status.tiers:
        if tier.problem and tier.is_readable:
            yield f"The {tier.name} tier is out of use for writes, but still read: {tier.problem}"
        elif tier.problem:
            yield f"The {tier.name} tier is out of use: {tier.problem}"
        if tier.is_too_slow:
            speed = words.speed(tier.read_bytes_per_second)
            yield (
                f"The {tier.name} tier does not pay: reading from it{speed} is slower than "
                "computing. Use a faster one, or set LMCACHE_ASCEND_TIER_TIMEOUT to wait for it."
            )
    # Engines report tokens at intervals. Until the first report, the store's lookups are used.
    unit, total, missed = "tokens", status.asked_tokens, status.missed_tokens
    if not total:
        unit, total, missed = "lookups", status.counts.get("lookups", 0), status.missed_lookups
    total = max(total, sum(missed.values()), 1)
    for reason, count in sorted(missed.items(), key=lambda item: -item[1]):
        if count / total >= _MIN_SHARE:
            why = REASONS.get(reason, f"missed for this reason: {reason.replace('_', ' ')}")
            cure = f": {_cure_for_evictions(status)}" if reason == MissReason.EVICTED else ""
            yield f"{count / total:.0%} of {unit} {why}{cure}."
    near_misses = sum(traffic.near_miss_tokens for traffic in status.models.values()) / total
    if near_misses >= _MIN_GAIN:
        yield (
            f"{near_misses:.0%} of tokens repeated an earlier prompt past its last whole chunk. "
            "To hit on those, lower LMCACHE_CHUNK_SIZE, as far as one block."
        )
    if status.pins and status.pins.cut_short:
        yield (
            f"{status.pins.cut_short} pins did not fit whole: release some, or raise "
            f"LMCACHE_ASCEND_MAX_PINNED{' or the quota' if status.tenant_quota else ''}. "
            "No pin fits with LMCACHE_LOCAL_CPU off."
        )
    for name, what in _LOSSES.items():
        if name in status.counts:
            yield f"{status.counts[name]} objects {what}."


def advice(status: Status) -> Iterator[str]:
    """What the curves say of each size."""
    for curve in status.curves:
        if larger := _larger(curve, status):
            yield f"{larger[0].upper()}{larger[1:]}."
            continue
        rates = {point.factor: point.hit_rate for point in curve.points}
        half = ", and half would lose under a point" if rates[1] - rates[0.5] < _MIN_GAIN else ""
        yield f"More {curve.medium} would gain under a point{half}."


def _larger(curve: Curve, status: Status) -> str | None:
    """Why and how far to raise this size, or None if that would gain little."""
    present = next(point.hit_rate for point in curve.points if point.factor == 1)
    if (most := curve.points[-1].hit_rate - present) < _MIN_GAIN:
        return None
    point = next(point for point in curve.points if point.hit_rate - present >= _ENOUGH * most)
    is_memory = curve.medium == Medium.MEMORY
    return (
        f"the {'pool' if is_memory else curve.medium} is too small. {point.factor:g} times its "
        f"size, {words.size(point.size_bytes)}, would have hit {point.hit_rate:.1%} and not "
        f"{present:.1%}, so raise {_SIZE_SETTINGS.get(curve.medium, 'its limit')}"
        f"{' or add a disk' if is_memory and not _has_disk(status) else ''}"
    )


def _cure_for_evictions(status: Status) -> str:
    if status.curves:
        cures = (_larger(curve, status) for curve in reversed(status.curves))  # disk is cheaper
        return next(filter(None, cures), "a larger cache would gain little")
    if _has_disk(status):
        return f"the pool is too small, and so is the disk. Raise {_SIZE_SETTINGS[Medium.DISK]}"
    return f"the pool is too small, so raise {_SIZE_SETTINGS[Medium.MEMORY]} or add a disk"


def _has_disk(status: Status) -> bool:
    return any(tier.name == Medium.DISK for tier in status.tiers)
