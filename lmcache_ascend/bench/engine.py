"""Measures a full engine with a real model. On the fake NPU, the CPU runs the forward pass."""

import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lmcache_ascend.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.bench.store import running_store
from lmcache_ascend.testing import connector, is_simulated
from lmcache_ascend.testing.engine import DEFAULT_MODEL, Engine

_HIT_TOKENS, _QUESTION_TOKENS = 2048, 16
_MISS_TOKENS = 257  # so that each miss looks up one chunk, and saves it


def engine(quick: bool) -> Iterator[Result]:
    arguments: dict[str, Any] = {"timeout_s": 3600, "max_num_batched_tokens": 4096}
    if is_simulated():
        arguments["dtype"] = "float32"  # bfloat16 can be slow on a CPU, which would flatter a cache
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        store = running.enter_context(running_store(1 << 29))
        config = connector.KV_TRANSFER_CONFIG | {"kv_connector_extra_config": store.settings}

        def start(name: str, **more: Any) -> Engine:
            log = folder / f"{name}.log"
            return running.enter_context(Engine(DEFAULT_MODEL, log=log, **arguments, **more))

        with ThreadPoolExecutor(1) as beside:
            starting = beside.submit(start, "bare")
            mine, bare = start("ours", kv_transfer_config=config), starting.result()
        yield _first_token(mine, 9 if quick else 61)
        trials = {"ours": partial(_miss_rate, mine), "no connector": partial(_miss_rate, bare)}
        rates = interleave(trials, 3 if quick else 9)
    name, target = "Full engine, throughput on misses", None if is_simulated() else 0.99
    yield compare(name, "tokens/s", rates.pop("ours"), rates, at_least=target)


def _first_token(llm: Engine, rounds: int) -> Result:
    tokens = _prompt(_HIT_TOKENS + _QUESTION_TOKENS, seed=-1)
    answer = llm.generate(tokens, max_tokens=1).token_ids

    def milliseconds(wipe: bool, _: int) -> float:
        if wipe:
            connector.wipe_device_cache(llm)
        time.sleep(0.05)
        completion = llm.generate(tokens, max_tokens=1, logprobs=None)
        if completion.num_cached_tokens != _HIT_TOKENS or completion.token_ids != answer:
            raise Invalid(f"a hit with the answer {answer} was expected, but got {completion}")
        return completion.seconds * 1e3

    trials = {"ours": partial(milliseconds, True), "a device hit": partial(milliseconds, False)}
    times = interleave(trials, rounds)
    name = "Full engine, 2k-token hit, time to first token"
    return compare(name, "ms", times.pop("ours"), times, at_most=1.15)


def _miss_rate(llm: Engine, seed: int) -> float:
    completion = llm.generate(_prompt(_MISS_TOKENS, seed), max_tokens=1, logprobs=None)
    if completion.num_cached_tokens:
        raise Invalid("a miss was expected")
    return _MISS_TOKENS / completion.seconds


def _prompt(length: int, seed: int) -> list[int]:
    return random.Random(str(seed)).choices(range(100, 40000), k=length)
