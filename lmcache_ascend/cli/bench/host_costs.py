"""What misses, decode steps and hits cost the host, while the fake NPU moves no bytes."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

from lmcache_ascend.cli.bench import device
from lmcache_ascend.cli.bench.contestants import Contestant, Cost, Hit, line_up, rival, rivals
from lmcache_ascend.cli.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.cli.bench.shapes import DEEPSEEK_V3, QWEN3_32B, Shape
from lmcache_ascend.cli.bench.store import running_store
from lmcache_ascend.testing.rig import Request, prompt

LONG_TOKENS = 32768
POOL_BYTES = DEEPSEEK_V3.bytes_of(LONG_TOKENS + 2048)
DEVICE_TOKENS = 2 * LONG_TOKENS

MISS_TOKENS, MISS_PROMPTS = 8192, 8
# Far less than a real model takes, but long enough for background threads to poll meanwhile.
PREFILL_SECONDS = 0.02

_BLOCKING = "rival, loading inside the step"

RUNNING, DECODE_STEPS = 256, 32
DECODE_LAUNCH: dict[str, Any] = {"device_tokens": RUNNING * 1152, "max_num_seqs": RUNNING}


def _shapes(quick: bool) -> list[Shape]:
    return [DEEPSEEK_V3] if quick else [DEEPSEEK_V3, QWEN3_32B]


def miss(quick: bool) -> Iterator[Result]:
    with running_store(POOL_BYTES) as store:
        for shape in _shapes(quick):
            with line_up(store, {}, rivals(POOL_BYTES), shape, DEVICE_TOKENS) as field:
                trials = {name: partial(miss_cost, each) for name, each in field.items()}
                costs = interleave(trials, 5 if quick else 19)
            for what, part, target in ("hook time", "hooks", 0.5), ("total CPU", "total_cpu", 1.0):
                times = {
                    name: [getattr(cost, part) * 1e3 / MISS_PROMPTS for cost in samples]
                    for name, samples in costs.items()
                }
                name = f"8k-token miss, {what}, {shape.name}"
                yield compare(name, "ms", times.pop("ours"), times, at_most=target)


def miss_cost(each: Contestant, number: int) -> Cost:
    seeds = range(number * MISS_PROMPTS, (number + 1) * MISS_PROMPTS)
    requests = [each.request(prompt(MISS_TOKENS, seed)) for seed in seeds]

    def serve() -> None:
        for request in requests:
            each.add(request)
        each.settle(PREFILL_SECONDS)

    saved_before = each.saved_bytes
    cost = each.measure(serve)
    if any(request.restored or not request.answered for request in requests):
        raise Invalid(f"only misses were expected, but got {requests}")
    # Dropping saves would be a cheap way to win.
    if each.saved_bytes - saved_before < each.shape.bytes_of(MISS_TOKENS * MISS_PROMPTS):
        raise Invalid("a contestant did not save every prompt")
    return cost


def decode(quick: bool) -> Iterator[Result]:
    """Each as it comes: we save generated tokens too, and the rival does not."""
    rounds = 3 if quick else 7
    with running_store(POOL_BYTES) as store:
        for shape in _shapes(quick):
            with line_up(store, {}, rivals(POOL_BYTES), shape, **DECODE_LAUNCH) as field:
                for each in field.values():
                    start_decoding(each, RUNNING, (rounds + 1) * DECODE_STEPS)
                trials = {name: partial(decode_step_us, each) for name, each in field.items()}
                times = interleave(trials, rounds)
            name = f"Decode step of {RUNNING} requests, hook time, {shape.name}"
            yield compare(name, "us", times.pop("ours"), times, at_most=0.5)


def start_decoding(each: Contestant, count: int, steps: int) -> list[Request]:
    """Prompts of staggered lengths, so that chunks fill at an even rate."""
    lengths = [512 + index * 256 // count for index in range(count)]
    requests = [
        each.add(each.request(prompt(length, length + count), steps + 64)) for length in lengths
    ]
    each.run(lambda: all(request.output for request in requests))
    return requests


def decode_step_us(each: Contestant, _: int) -> float:
    running = len(each.rig.scheduler.running)
    cost = each.measure(partial(each.steps, DECODE_STEPS))
    if len(each.rig.scheduler.running) != running or each.rig.scheduler.waiting:
        raise Invalid("some requests stopped running")
    return cost.hooks * 1e6 / DECODE_STEPS


def hit(quick: bool) -> Iterator[Result]:
    """Like with like: both load in the background, or both hold the batch up until it is done."""
    rounds = 7 if quick else 31
    in_step = rival(POOL_BYTES, block_size=1024, sync_load_budget_bytes=POOL_BYTES)
    with running_store(POOL_BYTES) as store:
        for shape in _shapes(quick):
            with line_up(store, {}, rivals(POOL_BYTES), shape, DEVICE_TOKENS) as field:
                hits = _time_hits(field, rounds, seed=0)
            yield from _compare_hits(f"32k-token hit, {{}}, {shape.name}", hits)

            settings, others = {"blocking_loads": True}, {_BLOCKING: in_step}
            with (
                line_up(store, settings, others, shape, DEVICE_TOKENS) as field,
                device.moving_no_bytes(ends_when_polled=True),
            ):
                blocked = _time_hits(field, rounds, seed=1)
            # The fake NPU now works inside a hook, for as long as it did between the steps.
            for name, alike in ("ours", "ours"), (_BLOCKING, "rival, 1024-token chunks"):
                fakes = statistics.median(hit.device_seconds for hit in hits[alike])
                blocked[name] = [hit._replace(seconds=hit.seconds - fakes) for hit in blocked[name]]
            yield from _compare_hits(f"32k-token hit, blocking, {{}}, {shape.name}", blocked)


def _time_hits(field: dict[str, Contestant], rounds: int, seed: int) -> dict[str, list[Hit]]:
    tokens = prompt(LONG_TOKENS + 1, seed)

    def time_hit(each: Contestant, _: int) -> Hit:
        return each.time_hit(tokens)

    for each in field.values():
        each.serve(tokens)
        each.forget()
    return interleave({name: partial(time_hit, each) for name, each in field.items()}, rounds)


def _compare_hits(name: str, hits: dict[str, list[Hit]]) -> Iterator[Result]:
    times = {key: [hit.seconds * 1e3 for hit in taken] for key, taken in hits.items()}
    steps = {key: [hit.steps for hit in taken] for key, taken in hits.items()}
    yield compare(name.format("host time"), "ms", times.pop("ours"), times, at_most=1.0)
    yield compare(name.format("engine steps"), "steps", steps.pop("ours"), steps, at_most=1.0)
