"""An engine in which a pause in each step stands in for the model, as lower tiers must beat it."""

import gc
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lmcache_ascend.bench import device
from lmcache_ascend.bench.metered import MeteredEngine, metered_engine, our_config
from lmcache_ascend.bench.shapes import Shape
from lmcache_ascend.bench.store import BenchStore, running_store
from lmcache_ascend.testing.rig import prompt

PREFILL_RATE = 10_000  # tokens a second

_seeds = itertools.count()


class Answer(NamedTuple):
    restored_tokens: int
    seconds: float  # to its first token


def new_prompts(count: int, length: int) -> list[list[int]]:
    """Each has one token more, which a hit leaves to compute."""
    return [prompt(length + 1, next(_seeds)) for _ in range(count)]


def restored_tokens(answers: Sequence[Answer]) -> int:
    return sum(answer.restored_tokens for answer in answers)


@contextmanager
def new_host(
    shape: Shape, pool_bytes: int, device_tokens: int, step_tokens: int, **settings: Any
) -> Iterator[tuple[MeteredEngine, BenchStore]]:
    """A new store and a new engine, so that only a lower tier can hit."""
    gc.collect()  # frees the last engine's caches
    launch: dict[str, Any] = {"async_scheduling": False, "max_num_batched_tokens": step_tokens}
    launch["max_model_len"] = device_tokens
    with (
        running_store(pool_bytes, **settings) as store,
        metered_engine(our_config(store), shape, device_tokens, store, **launch) as engine,
        device.moving_no_bytes(),
    ):
        yield engine, store
        engine.settle()


def serve(engine: MeteredEngine, prompts: list[list[int]], max_tokens: int = 1) -> list[Answer]:
    """Sends all the prompts at once."""
    requests = [engine.request(tokens, max_tokens) for tokens in prompts]
    start, computed = time.monotonic(), 0
    waiting, seconds = {engine.add(request).id: request for request in requests}, {}

    def pause_for_the_model() -> bool:
        nonlocal computed
        before, computed = computed, sum(request.computed for request in requests)
        time.sleep((computed - before) / PREFILL_RATE)
        for request in [request for request in waiting.values() if request.output]:
            seconds[waiting.pop(request.id).id] = time.monotonic() - start
        return not waiting

    engine.run(pause_for_the_model, model_seconds=0)
    engine.settle()
    return [Answer(request.restored, seconds[request.id]) for request in requests]
