"""Measures whether our cost for each token stays level when the workload is ten times larger."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial

from lmcache_ascend.bench import device
from lmcache_ascend.bench.host_costs import (
    DECODE_LAUNCH,
    DECODE_STEPS,
    DEVICE_TOKENS,
    POOL_BYTES,
    start_decoding,
)
from lmcache_ascend.bench.metered import (
    CHUNK_TOKENS,
    Cost,
    MeteredEngine,
    metered_engine,
    our_config,
)
from lmcache_ascend.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.bench.shapes import DEEPSEEK_V3, TINY, ModelCaches
from lmcache_ascend.bench.store import BenchStore, running_store
from lmcache_ascend.testing.rig import prompt

_seeds = itertools.count()


def scaling(quick: bool) -> Iterator[Result]:
    rounds = 3 if quick else 9
    with running_store(POOL_BYTES) as store:
        yield _prompt_length(store, rounds)
        yield _requests(store, rounds)
    yield _objects(rounds, 500 if quick else 2000)


def _prompt_length(store: BenchStore, rounds: int) -> Result:
    with metered_engine(our_config(store), DEEPSEEK_V3, DEVICE_TOKENS, store) as engine:
        trials = {f"{n:,} tokens": partial(_miss_and_hit, engine, n) for n in (3072, 30720)}
        return _growth("prompt length", "us/token", trials, rounds)


def _requests(store: BenchStore, rounds: int) -> Result:
    def decode(engine: MeteredEngine, count: int, _: int) -> float:
        cost = engine.measure(partial(engine.steps, DECODE_STEPS))
        return _microseconds(cost) / DECODE_STEPS / count

    caches = ModelCaches.of(DEEPSEEK_V3, DECODE_LAUNCH["device_tokens"])
    with ExitStack() as running:
        engines = {
            count: running.enter_context(
                metered_engine(
                    our_config(store), DEEPSEEK_V3, store=store, caches=caches, **DECODE_LAUNCH
                )
            )
            for count in (25, 250)
        }
        running.enter_context(device.moving_no_bytes())
        for count, engine in engines.items():
            start_decoding(engine, count, (rounds + 1) * DECODE_STEPS)
        trials = {f"{n} requests": partial(decode, engine, n) for n, engine in engines.items()}
        return _growth("running requests", "us/token", trials, rounds)


def _objects(rounds: int, fewest: int) -> Result:
    """The pools are filled first, so that every save evicts."""
    with ExitStack() as running:
        trials: dict[str, Callable[[int], float]] = {}
        for count in fewest, 10 * fewest:
            store = running.enter_context(running_store(TINY.bytes_of(count * CHUNK_TOKENS)))
            engine = running.enter_context(
                metered_engine(our_config(store), TINY, DEVICE_TOKENS, store)
            )
            with device.moving_no_bytes():
                for _ in range(count // 125):
                    engine.serve(prompt(125 * CHUNK_TOKENS, next(_seeds)))
            if store.status().objects != count:
                raise Invalid(f"the store holds {store.status().objects} objects, not {count}")
            trials[f"{count:,} objects"] = partial(_miss_and_hit, engine, 8192)
        return _growth("stored objects", "us/token", trials, rounds)


def _miss_and_hit(engine: MeteredEngine, length: int, _: int) -> float:
    tokens = prompt(length + 1, next(_seeds))

    def work() -> None:
        engine.serve(tokens)
        engine.forget()
        engine.time_hit(tokens)

    return _microseconds(engine.measure(work)) / length


def _microseconds(cost: Cost) -> float:
    """The cost of the connector alone: its hooks, its threads and the store."""
    return (cost.hooks + cost.other_cpu) * 1e6


def _growth(
    what: str, unit: str, trials: Mapping[str, Callable[[int], float]], rounds: int
) -> Result:
    with device.moving_no_bytes():
        costs = interleave(trials, rounds)
    label, large = costs.popitem()
    return compare(f"Ten times the {what}: {label}", unit, large, costs, at_most=1.5)
