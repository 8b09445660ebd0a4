"""Measures what a lower tier delivers under load, with default settings, first of all a disk."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

from lmcache_ascend.bench.metered import CHUNK_TOKENS, MeteredEngine, metered_engine
from lmcache_ascend.bench.paced_engine import (
    PREFILL_RATE,
    new_host,
    new_prompts,
    restored_tokens,
    serve,
)
from lmcache_ascend.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.bench.shapes import DEEPSEEK_V3, QWEN3_32B, Shape
from lmcache_ascend.bench.store import BenchStore

_DEVICE_TOKENS = 40_000
# Four of Qwen3-32B's 64 layers at TP=4. A steady overload needs saves of many times the pool.
_FOUR_SHARDS = dataclasses.replace(
    QWEN3_32B,
    model={**QWEN3_32B.model, "num_hidden_layers": 4, "num_attention_heads": 8}
    | {"num_key_value_heads": 8},
    ranks=4,
    shards=4,
)


class Paced(Protocol):
    """Limits a tier to these bytes a second, and returns the settings of a store that uses it."""

    def __call__(
        self, read_rate: float | None = None, write_rate: float | None = None
    ) -> dict[str, Any]: ...


class TierUnderLoad(NamedTuple):
    name: str  # in the rows
    shape: Shape  # of the hits
    empty: Callable[[], AbstractContextManager[Paced]]


def tiers(quick: bool) -> Iterator[Result]:
    """The files, up to 9 GiB at a time, go in the temporary directory."""
    yield from under_load(TierUnderLoad("disk", DEEPSEEK_V3, _empty_disk), quick)


def under_load(tier: TierUnderLoad, quick: bool) -> Iterator[Result]:
    for share in (0.5,) if quick else (0.9, 0.5, 0.1):
        yield _overload(tier, share, count=30 if quick else 100)
    yield _burst(tier, count=48 if quick else 200)
    yield _long_hits(tier, length=16384 if quick else 32768)
    yield from _slow_tier(tier, rounds=2 if quick else 8)
    yield _prompt_length(tier, rounds=3 if quick else 7)


def _overload(tier: TierUnderLoad, share: float, count: int) -> Result:
    shape, length = _FOUR_SHARDS, 4096
    prompt_bytes = shape.shards * shape.bytes_of(length)
    prompts, rate = new_prompts(count, length), share * prompt_bytes / length * PREFILL_RATE
    with tier.empty() as paced:
        with _host(shape, 6 * prompt_bytes, paced(write_rate=rate), 1024) as (engine, store):
            serve(engine, prompts, max_tokens=2)
            store.wait_until_idle()
            counts = store.status().counts
        with _host(shape, 6 * prompt_bytes, paced()) as (engine, _):
            hit = restored_tokens(serve(engine, prompts)) / (count * length)
    # The backlog is still written after the last save, so the tier takes more than its share.
    written = counts["saved_objects"] - counts.get("unwritten_objects", 0)
    taken = max(share, written / (count * shape.shards * length // CHUNK_TOKENS))
    name = f"Tokens hit from a {tier.name} with {share:.0%} of the save rate, 4 shards"
    return compare(name, "%", [100 * hit], {"objects written": [100 * taken]}, at_least=0.9)


def _burst(tier: TierUnderLoad, count: int) -> Result:
    length = 2 * CHUNK_TOKENS
    prompts, pool_bytes = new_prompts(count, length), tier.shape.bytes_of(count * length) // 6
    with _stored(tier, prompts) as paced, _host(tier.shape, pool_bytes, paced()) as (engine, _):
        serve(engine, new_prompts(1, 4096))
        restored = restored_tokens(serve(engine, prompts, max_tokens=8))
    name = f"Restored of {count} stored prompts at once, with a pool for a sixth"
    name += "" if tier.name == "disk" else f", from a {tier.name}"  # the disk's row is older
    return compare(name, "tokens", [restored], {"all": [count * length]}, at_least=0.95)


def _long_hits(tier: TierUnderLoad, length: int) -> Result:
    prompts, pool_bytes = new_prompts(4, length), tier.shape.bytes_of(length) * 5 // 2
    rate = 1.5 * tier.shape.bytes_of(PREFILL_RATE)
    with (
        _stored(tier, prompts) as paced,
        _host(tier.shape, pool_bytes, paced(read_rate=rate)) as (engine, _),
    ):
        serve(engine, new_prompts(1, 4096))
        restored = restored_tokens(serve(engine, prompts))
    name = f"Restored of four {length // 1024}k-token hits at once"
    name += f", from a {tier.name} at 1.5 x prefill"
    return compare(name, "tokens", [restored], {"all": [4 * length]}, at_least=1.0)


def _slow_tier(tier: TierUnderLoad, rounds: int) -> Iterator[Result]:
    length, rate = 16384, 0.25 * tier.shape.bytes_of(PREFILL_RATE)
    prompts, pool_bytes = new_prompts(rounds, length), 3 * tier.shape.bytes_of(length)
    with (
        _stored(tier, prompts) as paced,
        _host(tier.shape, pool_bytes, paced(read_rate=rate)) as (engine, store),
        metered_engine(None, tier.shape, _DEVICE_TOKENS, async_scheduling=False) as bare,
    ):

        def first_token(each: MeteredEngine, number: int) -> float:
            return 1e3 * serve(each, [prompts[number]])[0].seconds

        for each in engine, bare:
            serve(each, new_prompts(1, 4096))
        trials = {"ours": partial(first_token, engine), "no connector": partial(first_token, bare)}
        times = interleave(trials, rounds, warm_up=0)
        if not store.status().tiers[1].is_too_slow:
            raise Invalid("the store does not say that the tier is too slow")
    mine = times.pop("ours")
    name = f"first token of a 16k-token prompt on a {tier.name} at 0.25 x prefill"
    yield compare(f"Median {name}", "ms", mine, times, at_most=1.1)
    yield compare(f"Worst {name}", "ms", [max(mine)], times, at_most=1.1)


def _prompt_length(tier: TierUnderLoad, rounds: int) -> Result:
    """One layer, so that the bytes' own cost does not hide a cost that grows with the prompt."""
    shape = dataclasses.replace(_FOUR_SHARDS, model={**_FOUR_SHARDS.model, "num_hidden_layers": 1})
    with (
        tier.empty() as paced,
        _host(shape, 1 << 30, paced(), 1024) as (engine, store),
    ):

        def save_and_hit(length: int, _: int) -> float:
            (tokens,), start = new_prompts(1, length), store.cpu_seconds()
            engine.serve(tokens)
            engine.forget()
            engine.time_hit(tokens)
            store.wait_until_idle()
            return (store.cpu_seconds() - start) / length * 1e6

        trials = {f"{n:,} tokens": partial(save_and_hit, n) for n in (3072, 30720)}
        costs = interleave(trials, rounds)
    label, large = costs.popitem()
    name = f"Ten times the prompt length, the store with a {tier.name}: {label}"
    return compare(name, "us/token", large, costs, at_most=1.5)


@contextmanager
def _host(
    shape: Shape, pool_bytes: int, settings: dict[str, Any], step_tokens: int = 8192
) -> Iterator[tuple[MeteredEngine, BenchStore]]:
    with new_host(shape, pool_bytes, _DEVICE_TOKENS, step_tokens, **settings) as (engine, store):
        store.wait_until_idle()  # for the tier to open, as it would while a model loads
        yield engine, store


@contextmanager
def _empty_disk() -> Iterator[Paced]:
    with tempfile.TemporaryDirectory(prefix="bench-tiers-") as folder:
        disk = {"type": "lmcache_ascend.bench.paced_disk.PacedDisk", "path": folder}
        yield lambda read_rate=None, write_rate=None: {
            "tiers": (disk | {"read_rate": read_rate, "write_rate": write_rate},)
        }


@contextmanager
def _stored(tier: TierUnderLoad, prompts: list[list[int]]) -> Iterator[Paced]:
    """A tier that holds these prompts."""
    pool_bytes = 2 * tier.shape.bytes_of(len(prompts[0]))
    with tier.empty() as paced:
        with _host(tier.shape, pool_bytes, paced()) as (engine, store):
            for tokens in prompts:
                engine.serve(tokens)
                store.wait_until_idle()
            if lost := {"unwritten_objects", "refused_objects"} & store.status().counts.keys():
                raise Invalid(f"the {tier.name} did not get every prompt: {lost}")
        yield paced
