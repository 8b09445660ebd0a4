"""Runs every cache on a trace: through engines, and in the sweep.

Call `replay` before `sweep`. LMCache synchronizes the process's device for some seconds after the
sweep has closed a store, which would disturb an engine.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from lmcache_ascend.bench.traces import belady, offloading
from lmcache_ascend.bench.traces import replay as engines
from lmcache_ascend.bench.traces.curve import predictions
from lmcache_ascend.bench.traces.replay import Load, Outcome
from lmcache_ascend.bench.traces.report import (
    BELADY,
    NO_CONNECTOR,
    Check,
    CurveCheck,
    Point,
    Replay,
    Score,
    Summary,
    Sweep,
)
from lmcache_ascend.bench.traces.sizes import Size, Sizes, sizes_for
from lmcache_ascend.bench.traces.sweep import hit_tokens
from lmcache_ascend.bench.traces.trace import Trace

T = TypeVar("T")


class _Cache(NamedTuple):
    name: str
    replay: Callable[..., Outcome]  # takes the trace, the sizes and the load
    sweep: Callable[..., int]  # takes the trace and the sizes, and perhaps `engines` and `seed`


def replay(trace: Trace, pool: Size, device: Size, policies: Sequence[str], load: Load) -> Replay:
    """Also checks the sweep against the engines. Under a load that it does not model, ours run
    again for that, one request at a time.
    """
    sizes, ours = sizes_for(trace, pool, device), _ours(policies)
    caches = [*_baselines(), *ours]
    outcomes = {cache.name: _noted(cache.replay(trace, sizes, load)) for cache in caches}
    scores = [Score.of(name, trace, *outcome) for name, outcome in outcomes.items()]
    best = max(offloading.SETTINGS, key=lambda name: outcomes[name].hit_tokens)
    if load != Load():
        outcomes = {cache.name: _noted(cache.replay(trace, sizes, Load())) for cache in ours}
    checks = [
        Check.of(cache.name, trace, outcomes[cache.name].hit_tokens, cache.sweep(trace, sizes))
        for cache in caches
        if cache.name in outcomes
    ]
    point = Point.of(pool.text, trace, sizes, scores)
    return Replay(Summary.of(trace), load.concurrency, load.decodes, point, best, checks)


def sweep(
    trace: Trace,
    pools: Sequence[Size],
    device: Size,
    policies: Sequence[str],
    num_engines: int,
    seed: int,
) -> Sweep:
    points = []
    for pool in pools:
        sizes = sizes_for(trace, pool, device)
        hits = {
            cache.name: _noted(cache.sweep(trace, sizes, engines=num_engines, seed=seed))
            for cache in (*_baselines(), *_ours(policies))
        }
        hits[BELADY] = belady.best_hit_tokens(
            trace.cut_to(sizes.max_prompt_blocks), sizes.pool + num_engines * sizes.device
        )
        scores = [Score.of(name, trace, tokens) for name, tokens in hits.items()]
        points.append(Point.of(pool.text, trace, sizes, scores))
    return Sweep(Summary.of(trace), num_engines, points)


def curve(
    trace: Trace, sizes: Sizes, policies: Sequence[str], num_engines: int, seed: int
) -> CurveCheck:
    found = [
        _noted(prediction)
        for policy in dict.fromkeys(policies)
        for prediction in predictions(trace, sizes, policy, num_engines, seed)
    ]
    return CurveCheck.of(trace, num_engines, sizes, found)


def _baselines() -> list[_Cache]:
    return [_Cache(NO_CONNECTOR, engines.with_no_connector, partial(hit_tokens, policy=None))] + [
        _Cache(
            name,
            partial(engines.with_offloading, name=name),
            partial(offloading.hit_tokens, name=name),
        )
        for name in offloading.SETTINGS
    ]


def _ours(policies: Sequence[str]) -> list[_Cache]:
    return [
        _Cache(
            f"lmcache-ascend, {policy}",
            partial(engines.with_ours, policy=policy),
            partial(hit_tokens, policy=policy),
        )
        for policy in dict.fromkeys(policies)
    ]


def _noted(result: T) -> T:
    print(".", end="", file=sys.stderr, flush=True)
    return result
