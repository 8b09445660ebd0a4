"""`lmcache-ascend status`: the live store, and in plain words why hits are low."""

import argparse
import datetime
import json
import sys
import textwrap
from collections.abc import Iterator, Sequence

import msgspec

from lmcache_ascend.client import admin
from lmcache_ascend.client.address import Address
from lmcache_ascend.config import Settings, SettingsError, load_settings
from lmcache_ascend.core.labels import Medium, MissReason
from lmcache_ascend.protocol.messages import Status, TierStatus

_MIN_SHARE = 0.05  # a reason for fewer misses than this is not listed
# Each text completes "N% of tokens ...".
_REASONS: dict[str, str] = {
    MissReason.NEVER_SEEN: "were new: no earlier prompt began the same way",
    MissReason.TOO_SHORT: "were in prompts shorter than a chunk: only whole chunks are kept, "
    "so lower LMCACHE_CHUNK_SIZE",
    MissReason.PARTIAL_CHUNK: "were past a prompt's last whole chunk: "
    "lower LMCACHE_CHUNK_SIZE for fewer",
    MissReason.NOT_TAKEN: "were found, but the engine did not take them",
    MissReason.EVICTED: "had been stored, and were evicted or cleared: the pool is too small, "
    "so raise LMCACHE_MAX_LOCAL_CPU_SIZE or add a disk",
    MissReason.NO_ROOM: "found no room in the pool: it is too small for these prompts, "
    "so raise LMCACHE_MAX_LOCAL_CPU_SIZE",
    MissReason.LAYOUT_DIFFERS: "were saved by an engine whose cache layout differs: "
    "engines share only with equal block size, cache dtype and (except for MLA) parallel sizes",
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
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="lmcache-ascend status", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    as_json = parser.parse_args(argv).json
    try:
        settings = load_settings()
        status = admin.read_status(settings)
        if status is None:
            raise OSError(no_store(settings))
    except (SettingsError, OSError) as error:
        if as_json:
            print(json.dumps({"running": False, "problem": str(error)}))
        else:
            print(f"lmcache-ascend status: {error}", file=sys.stderr)
        return 1
    print(json.dumps(as_record(status), indent=2) if as_json else "\n".join(describe(status)))
    return 0


def no_store(settings: Settings) -> str:
    """The message for when no store answers at the settings' address."""
    address = Address.of(settings)
    if address.other_versions():
        return f"the store in {address.directory} is another release's: ask with that release"
    return (
        f"no store runs in {address.directory}. If an engine runs, its log says why it has none; "
        "or it has another user, LMCACHE_ASCEND_STORE or LMCACHE_ASCEND_STORE_DIR"
    )


def as_record(status: Status) -> dict[str, object]:
    """What `--json` prints."""
    return {
        "running": True,
        **msgspec.structs.asdict(status),
        "engines": [msgspec.structs.asdict(engine) for engine in status.engines],
        "tiers": [msgspec.structs.asdict(tier) for tier in status.tiers],
        "hit_rate": hit_rate(status),
        "findings": list(findings(status)),
    }


def hit_rate(status: Status) -> float | None:
    return sum(status.hit_tokens.values()) / status.asked_tokens if status.asked_tokens else None


def findings(status: Status) -> Iterator[str]:
    """What costs hits: first what is broken, then the reasons for misses, the largest first."""
    if not status.engines:
        yield "No engine is attached."
    for engine in status.engines:
        if engine.problem:
            yield f"Engine {engine.engine} does not cache: {engine.problem}"
    for tier in status.tiers:
        if tier.problem and tier.is_readable:
            yield f"The {tier.name} tier is out of use for writes, but still read: {tier.problem}"
        elif tier.problem:
            yield f"The {tier.name} tier is out of use: {tier.problem}"
        if tier.is_too_slow:
            yield (
                f"The {tier.name} tier does not pay: reading from it{_speed(tier)} is slower than "
                "computing. Use a faster one, or set LMCACHE_ASCEND_TIER_TIMEOUT to wait for it."
            )
    # Engines report tokens at intervals. Until the first report, the store's lookups are used.
    unit, total, missed = "tokens", status.asked_tokens, status.missed_tokens
    if not total:
        unit, total, missed = "lookups", status.counts.get("lookups", 0), status.missed_lookups
    total = max(total, sum(missed.values()), 1)
    for reason, count in sorted(missed.items(), key=lambda item: -item[1]):
        if count / total >= _MIN_SHARE:
            why = _REASONS.get(reason, f"missed for this reason: {reason.replace('_', ' ')}")
            yield f"{count / total:.0%} of {unit} {why}."
    for name, what in _LOSSES.items():
        if name in status.counts:
            yield f"{status.counts[name]} objects {what}."


def describe(status: Status) -> Iterator[str]:
    """The lines that the command prints without `--json`."""
    uptime = datetime.timedelta(seconds=round(status.uptime_seconds))
    starter = "in the foreground" if status.foreground else "started by an engine"
    yield f"Store: process {status.pid}, {starter}, up {uptime}"
    yield f"  {status.objects} objects, {status.leases} leases, {status.reservations} reservations"
    yield from map(_bullet, status.notes)
    yield "\nEngines" if status.engines else "\nEngines: none"
    for engine in status.engines:
        yield f"  {engine.engine}: {engine.model}, {engine.role}, ranks here {engine.ranks}"
        yield from (f"    {layout}" for layout in engine.layouts)
    yield "\nTiers"
    for tier in status.tiers:
        yield from _describe_tier(tier)
    if (rate := hit_rate(status)) is None:
        yield "\nHit rate: no engine has reported a request yet"
    else:
        yield f"\nHit rate: {rate:.1%} of {status.asked_tokens:,} tokens"
        yield from (f"  {count:,} from {tier}" for tier, count in status.hit_tokens.items())
    if lines := list(findings(status)):
        yield "\nWhat costs hits"
        yield from map(_bullet, lines)


def _describe_tier(tier: TierStatus) -> Iterator[str]:
    use = ""
    if tier.used_bytes is not None and tier.limit_bytes is not None:
        use = f", {_size(tier.used_bytes)} of {_size(tier.limit_bytes)}"
    state = "" if not tier.problem else ", NOT WRITTEN" if tier.is_readable else ", OUT OF USE"
    yield f"  {tier.name}: {tier.place}{use}{state}"
    if tier.read_bytes_per_second:
        yield f"    last read{_speed(tier)}"
    verb = "held" if tier.name == Medium.MEMORY else "sent by this store"
    yield from (f"    {model}: {_size(size)} {verb}" for model, size in tier.model_bytes.items())


def _speed(tier: TierStatus) -> str:
    return f" at {tier.read_bytes_per_second / 1e9:.3g} GB/s" if tier.read_bytes_per_second else ""


def _bullet(text: str) -> str:
    return textwrap.fill(
        text,
        width=100,
        initial_indent="  - ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.2f} GiB" if size_bytes >> 30 else f"{size_bytes / 2**20:.1f} MiB"
