"""Measures what misses, decode steps and hits cost the host, while the fake NPU moves no bytes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from lmcache_ascend.bench.metered import (
    CHUNK_TOKENS,
    Cost,
    HitTime,
    MeteredEngine,
    TransferConfig,
    offloading_config,
    offloading_configs,
    side_by_side,
)
from lmcache_ascend.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.bench.shapes import (
    DEEPSEEK_V3,
    DEEPSEEK_V3_TP8,
    QWEN3_32B,
    QWEN3_32B_TP8,
    Shape,
)
from lmcache_ascend.bench.store import running_store
from lmcache_ascend.testing import is_simulated
from lmcache_ascend.testing.rig import prompt

LONG_TOKENS = 32768
_POOL_TOKENS = LONG_TOKENS + 2048
POOL_BYTES = DEEPSEEK_V3.bytes_of(_POOL_TOKENS)
DEVICE_TOKENS = 2 * LONG_TOKENS

MISS_TOKENS, MISS_PROMPTS = 8192, 8
# The pause that stands in for a prefill. It is far shorter than a real one, but long enough for
# background threads to poll meanwhile.
PREFILL_SECONDS = 0.02

_CHEAPEST = "OffloadingConnector, 1024-token chunks"
_SAVING = "OffloadingConnector, 256-token chunks, saving generated tokens"
_BLOCKING = "OffloadingConnector, loading inside the step"

RUNNING, DECODE_STEPS = 256, 16
DECODE_LAUNCH: dict[str, Any] = {"device_tokens": RUNNING * 1152, "max_num_seqs": RUNNING}


def _shapes(quick: bool) -> list[Shape]:
    """Eight ranks run only on the fake NPU, where their caches and pools take no memory."""
    count = 1 if quick else None
    eight_ranks = [DEEPSEEK_V3_TP8, QWEN3_32B_TP8] if is_simulated() else []
    return [DEEPSEEK_V3, QWEN3_32B][:count] + eight_ranks[:count]


def _baselines(shape: Shape) -> dict[str, TransferConfig]:
    """`store_threshold=2` is not among them: it saves nothing on a miss, so does other work."""
    rank_bytes = shape.bytes_of(_POOL_TOKENS)
    if shape.ranks == 1:
        return offloading_configs(rank_bytes)
    baselines = {_CHEAPEST: offloading_config(rank_bytes * shape.ranks, block_size=1024)}
    if shape.shards < shape.ranks:  # only this spec saves once what several ranks hold alike
        spec = "TieringOffloadingSpec"
        baselines[f"{_CHEAPEST}, {spec}"] = offloading_config(
            rank_bytes * shape.shards, block_size=1024, spec_name=spec
        )
    return baselines


@contextmanager
def _engines(
    shape: Shape,
    baselines: Mapping[str, TransferConfig],
    settings: Mapping[str, object] | None = None,
    device_tokens: int = DEVICE_TOKENS,
    **options: Any,
) -> Iterator[dict[str, MeteredEngine]]:
    """Ours, on a store of its own, and the baselines. Every pool holds `_POOL_TOKENS`."""
    if shape.ranks > 1:
        # The fake NPU fills an allocation of under 64 MiB at once, and a larger one only where it
        # is written. With smaller layers, eight ranks' caches would take 16 GiB of the host.
        device_tokens = max(device_tokens, 2**26 * shape.layers // shape.bytes_of(1))
    settings = settings or {}
    with (
        running_store(shape.bytes_of(_POOL_TOKENS) * shape.shards, **settings) as store,
        side_by_side(store, settings, baselines, shape, device_tokens, **options) as engines,
    ):
        yield engines


def _compare_costs(
    what: str,
    shape: Shape,
    unit: str,
    scale: float,
    costs: Mapping[str, list[Cost]],
    *,
    hooks_at_most: float | None,
    cpu_at_most: float,
) -> Iterator[Result]:
    """Hook time, then total CPU. Only one rank has the first, since real ranks run at once."""
    if shape.ranks == 1:
        times = {name: [cost.hooks * scale for cost in taken] for name, taken in costs.items()}
        name = f"{what}, hook time, {shape.name}"
        yield compare(name, unit, times.pop("ours"), times, at_most=hooks_at_most)
    yield _compare_cpu(f"{what}, total CPU, {shape.name}", unit, scale, costs, cpu_at_most)


def _compare_cpu(
    name: str,
    unit: str,
    scale: float,
    costs: Mapping[str, list[Cost]],
    at_most: float | None = None,
) -> Result:
    times = {key: [cost.total_cpu * scale for cost in taken] for key, taken in costs.items()}
    return compare(name, unit, times.pop("ours"), times, at_most=at_most)


def miss(quick: bool) -> Iterator[Result]:
    """The pool is smaller than the device's cache, so by default we save each chunk twice."""
    rounds, scale = 5 if quick else 19, 1e3 / MISS_PROMPTS
    for shape in _shapes(quick):
        costs = _miss_costs(shape, rounds)
        yield from _compare_costs(
            "8k-token miss", shape, "ms", scale, costs, hooks_at_most=0.5, cpu_at_most=0.9
        )
        if shape.shards < shape.ranks:
            name = f"8k-token miss, total CPU, {shape.name}, beside the default spec"
            yield _compare_cpu(name, "ms", scale, {key: costs[key] for key in ("ours", _CHEAPEST)})
        if shape is DEEPSEEK_V3:
            name = f"8k-token miss, total CPU, {shape.name}, without exclusive caching"
            saving_once = _miss_costs(shape, rounds, eviction_policy="learned")
            yield _compare_cpu(name, "ms", scale, saving_once)


def _miss_costs(shape: Shape, rounds: int, **settings: object) -> dict[str, list[Cost]]:
    with _engines(shape, _baselines(shape), settings) as engines:
        trials = {name: partial(_miss_cost, engine) for name, engine in engines.items()}
        return interleave(trials, rounds)


def _miss_cost(engine: MeteredEngine, number: int) -> Cost:
    seeds = range(number * MISS_PROMPTS, (number + 1) * MISS_PROMPTS)
    requests = [engine.request(prompt(MISS_TOKENS, seed)) for seed in seeds]

    def serve() -> None:
        for request in requests:
            engine.add(request)
        engine.settle(PREFILL_SECONDS)

    saved_before = engine.saved_bytes
    cost = engine.measure(serve)
    if any(request.restored or not request.answered for request in requests):
        raise Invalid(f"only misses were expected, but got {requests}")
    # A connector that dropped saves would seem cheaper than it is.
    one_copy = engine.shape.bytes_of(MISS_TOKENS * MISS_PROMPTS) * engine.shape.shards
    if engine.saved_bytes - saved_before < one_copy:
        raise Invalid("a connector did not save every prompt")
    return cost


def decode(quick: bool) -> Iterator[Result]:
    """We save generated tokens. The target is beside OffloadingConnector's default: not to."""
    rounds = 7 if quick else 17
    for shape in _shapes(quick):
        pool_bytes = shape.bytes_of(_POOL_TOKENS) * shape.ranks
        saving = offloading_config(pool_bytes, block_size=CHUNK_TOKENS, offload_prompt_only=False)
        with _engines(shape, _baselines(shape) | {_SAVING: saving}, **DECODE_LAUNCH) as engines:
            for engine in engines.values():
                start_decoding(engine, RUNNING, (rounds + 1) * DECODE_STEPS)
            trials = {name: partial(_decode_cost, engine) for name, engine in engines.items()}
            costs = interleave(trials, rounds)
        what, scale = f"Decode step of {RUNNING} requests", 1e6 / DECODE_STEPS
        alike = {"ours": costs["ours"], _SAVING: costs.pop(_SAVING)}
        yield from _compare_costs(
            what, shape, "us", scale, costs, hooks_at_most=0.5, cpu_at_most=1.0
        )
        yield _compare_cpu(f"{what}, total CPU, {shape.name}, both saving", "us", scale, alike)


def start_decoding(engine: MeteredEngine, count: int, steps: int) -> None:
    """Starts requests that outlast `steps`. Their lengths are staggered, so chunks fill evenly."""
    lengths = [512 + index * 256 // count for index in range(count)]
    requests = [
        engine.add(engine.request(prompt(length, length + count), steps + 64)) for length in lengths
    ]
    engine.run(lambda: all(request.output for request in requests))


def _decode_cost(engine: MeteredEngine, _: int) -> Cost:
    running = len(engine.rig.scheduler.running)
    cost = engine.measure(partial(engine.steps, DECODE_STEPS))
    if len(engine.rig.scheduler.running) != running or engine.rig.scheduler.waiting:
        raise Invalid("some requests stopped running")
    return cost


def hit(quick: bool) -> Iterator[Result]:
    """Compares loads in the background, and then loads that hold up the batch on both sides."""
    rounds, tokens = 7 if quick else 31, prompt(LONG_TOKENS + 1)
    for shape in _shapes(quick):
        with _engines(shape, _baselines(shape)) as engines:
            _save(engines, tokens)
            trials = {name: partial(_hit_cost, engine, tokens) for name, engine in engines.items()}
            costs = interleave(trials, rounds)
            yield from _compare_costs(
                "32k-token hit", shape, "ms", 1e3, costs, hooks_at_most=None, cpu_at_most=1.0
            )
            if shape.ranks > 1:
                continue  # the rig runs its ranks in turn, so wall time would mean nothing
            yield from _time_hits(f"32k-token hit, {{}}, {shape.name}", engines, tokens, rounds)

        nbytes = shape.bytes_of(_POOL_TOKENS)
        in_step = offloading_config(nbytes, block_size=1024, sync_load_budget_bytes=nbytes)
        with _engines(
            shape, {_BLOCKING: in_step}, {"blocking_loads": True}, ends_when_polled=True
        ) as engines:
            _save(engines, tokens)
            name = f"32k-token hit, blocking, {{}}, {shape.name}"
            yield from _time_hits(name, engines, tokens, rounds)


def _save(engines: Mapping[str, MeteredEngine], tokens: list[int]) -> None:
    for engine in engines.values():
        engine.serve(tokens)
        engine.forget()


def _hit_cost(engine: MeteredEngine, tokens: list[int], _: int) -> Cost:
    """From the request's arrival until the engine is idle again."""
    request = engine.request(tokens)

    def serve() -> None:
        engine.add(request)
        engine.settle()

    cost = engine.measure(serve)
    engine.forget()
    if request.restored != len(tokens) - 1:
        raise Invalid(f"a hit was expected, but got {request}")
    return cost


def _time_hits(
    name: str, engines: Mapping[str, MeteredEngine], tokens: list[int], rounds: int
) -> Iterator[Result]:
    def time_hit(engine: MeteredEngine, _: int) -> HitTime:
        return engine.time_hit(tokens)

    hits = interleave({key: partial(time_hit, engine) for key, engine in engines.items()}, rounds)
    times = {key: [hit.seconds * 1e3 for hit in taken] for key, taken in hits.items()}
    steps = {key: [hit.steps for hit in taken] for key, taken in hits.items()}
    yield compare(name.format("host time"), "ms", times.pop("ours"), times, at_most=1.0)
    yield compare(name.format("engine steps"), "steps", steps.pop("ours"), steps, at_most=1.0)
