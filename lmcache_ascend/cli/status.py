"""`lmcache-ascend status`: the live store, why hits are low, and how large it should be."""

import argparse
import datetime
import json
import sys
from collections.abc import Iterator, Sequence

import msgspec

from lmcache_ascend.cli import target, words
from lmcache_ascend.cli.findings import advice, findings
from lmcache_ascend.client import admin
from lmcache_ascend.config import SettingsError
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.protocol.messages import Status, TierStatus, Traffic


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="lmcache-ascend status", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    target.add_option(parser)
    options = parser.parse_args(argv)
    try:
        settings = target.settings_for(options.store)
        status = admin.read_status(settings)
        if status is None:
            raise OSError(target.no_store(settings))
    except (SettingsError, OSError) as error:
        if options.json:
            print(json.dumps({"running": False, "problem": str(error)}))
        else:
            print(f"lmcache-ascend status: {error}", file=sys.stderr)
        return 1
    print(json.dumps(as_record(status), indent=2) if options.json else "\n".join(describe(status)))
    return 0


def as_record(status: Status) -> dict[str, object]:
    """What `--json` prints."""
    return {
        "running": True,
        **{name: _plain(value) for name, value in msgspec.structs.asdict(status).items()},
        "hit_rate": hit_rate(status),
        "findings": list(findings(status)),
        "advice": list(advice(status)),
    }


def hit_rate(counts: Status | Traffic) -> float | None:
    return sum(counts.hit_tokens.values()) / counts.asked_tokens if counts.asked_tokens else None


def describe(status: Status) -> Iterator[str]:
    """The lines that the command prints without `--json`."""
    yield from _describe_store(status)
    yield "\nEngines" if status.engines else "\nEngines: none"
    for engine in status.engines:
        name = engine.engine if engine.pid is None else f"process {engine.pid}"
        yield f"  {engine.model}, {name}: {engine.role}, ranks here {engine.ranks}"
        yield from (f"    {layout}" for layout in engine.layouts)
    yield "\nTiers"
    for tier in status.tiers:
        yield from _describe_tier(tier)
    yield from _describe_hits(status)
    if status.curves:
        yield "\nHit rate with other sizes, as estimated from this traffic"
        for curve in status.curves:
            yield f"  {curve.medium}"
            for point in curve.points:
                size = words.size(point.size_bytes)
                yield f"    {point.factor:>4g} x {size:>12} {point.hit_rate:>7.1%}"
        yield from map(words.bullet, advice(status))
    if lines := list(findings(status)):
        yield "\nWhat costs hits"
        yield from map(words.bullet, lines)


def _describe_store(status: Status) -> Iterator[str]:
    uptime = datetime.timedelta(seconds=round(status.uptime_seconds))
    starter = "in the foreground" if status.foreground else "started by an engine"
    yield f"Store: process {status.pid}, {starter}, up {uptime}"
    yield f"  {status.objects} objects, {status.leases} leases, {status.reservations} reservations"
    if pins := status.pins:
        used, limit = words.size(pins.used_bytes), words.size(pins.limit_bytes)
        yield f"  {pins.count} pins, for {used} of at most {limit}"
    if status.max_age:
        yield f"  KV expires after {words.duration(status.max_age)}"
    if status.tenant_quota:
        yield f"  A tenant's quota is {100 * status.tenant_quota:g}% of memory and of each disk"
    yield from map(words.bullet, status.notes)


def _describe_tier(tier: TierStatus) -> Iterator[str]:
    use = ""
    if tier.used_bytes is not None and tier.limit_bytes is not None:
        use = f", {words.size(tier.used_bytes)} of {words.size(tier.limit_bytes)}"
    state = "" if not tier.problem else ", NOT WRITTEN" if tier.is_readable else ", OUT OF USE"
    yield f"  {tier.name}: {tier.place}{use}{state}"
    if tier.read_bytes_per_second:
        yield f"    last read{words.speed(tier.read_bytes_per_second)}"
    if tier.eviction_age_seconds is not None:
        yield f"    evicts objects {words.duration(tier.eviction_age_seconds)} after their last use"
    verb = "held" if tier.name == Medium.MEMORY else "sent by this store"
    for model, size in tier.model_bytes.items():
        yield f"    {model}: {words.size(size)} {verb}"


def _describe_hits(status: Status) -> Iterator[str]:
    if (rate := hit_rate(status)) is None:
        yield "\nHit rate: no engine has reported a request yet"
        return
    yield f"\nHit rate: {rate:.1%} of {status.asked_tokens:,} tokens that the devices lacked"
    yield from (f"  {count:,} from {tier}" for tier, count in status.hit_tokens.items())
    lately = words.duration(status.recent_seconds)
    for model, traffic in status.models.items():
        yield f"  {model}"
        yield f"    since the start: {_rates(traffic)}"
        yield f"    last {lately}: {_rates(status.recent.get(model))}"
        if traffic.resumed_tokens:
            yield f"    {traffic.resumed_tokens:,} more tokens were loaded for preempted requests"


def _rates(traffic: Traffic | None) -> str:
    if traffic is None or not traffic.asked_tokens:
        return "no request"
    total = traffic.device_tokens + traffic.asked_tokens
    return (
        f"the device hit {traffic.device_tokens / total:.1%} of {total:,} tokens, "
        f"and this cache {hit_rate(traffic):.1%} of the rest"
    )


def _plain(value: object) -> object:
    """Records are lists on the wire, and must be objects in JSON."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
