"""Measures how far host memory goes: sharing between ranks and engines, and eviction in a chat."""

import random
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from lmcache_ascend.bench.metered import (
    MeteredEngine,
    TransferConfig,
    metered_engine,
    offloading_config,
    our_config,
)
from lmcache_ascend.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.bench.shapes import DEEPSEEK_V3, TINY
from lmcache_ascend.bench.store import BenchStore, running_store
from lmcache_ascend.testing.rig import Request, prompt

_SHARED_TOKENS, _ENGINES, _RANKS = 512, 2, 4

_CHATS, _IN_FLIGHT, _TURNS = 32, 4, 10
_ANSWER_TOKENS = 16, 48
_MESSAGE_TOKENS = 200, 800
# The working set: the number of open chats, times a chat's mean length over its life.
_WORKING_TOKENS = _CHATS * (_TURNS + 1) // 2 * (sum(_ANSWER_TOKENS) + sum(_MESSAGE_TOKENS)) // 2


class _Offloading(NamedTuple):
    """OffloadingConnector's settings, by its own names."""

    block_size: int
    eviction_policy: str = "lru"
    store_threshold: int = 0
    offload_prompt_only: bool = False

    @property
    def name(self) -> str:
        parts = ["OffloadingConnector", f"{self.block_size}-token chunks", self.eviction_policy]
        if self.store_threshold:
            parts.append(f"store_threshold={self.store_threshold}")
        if self.offload_prompt_only:
            parts.append("prompts only")
        return ", ".join(parts)


_CHAT_BASELINES = (
    _Offloading(128),
    _Offloading(256),
    _Offloading(128, store_threshold=2),
    _Offloading(256, store_threshold=2),
    _Offloading(128, "arc"),
    _Offloading(128, "arc", store_threshold=2),
    _Offloading(128, offload_prompt_only=True),
    _Offloading(256, offload_prompt_only=True),
)
_QUICK_BASELINES = 3


def sharing(quick: bool) -> Iterator[Result]:
    """Two engines of four ranks serve one prompt. OffloadingConnector has one pool an engine."""
    one_copy = DEEPSEEK_V3.bytes_of(_SHARED_TOKENS)
    with running_store(2 * _ENGINES * _RANKS * one_copy) as store:
        for _ in range(_ENGINES):
            _serve_shared(our_config(store), store)
        mine = [store.status().tiers[0].used_bytes or 0]
    name = "Host copies of a DeepSeek-V3 prompt at DP2 x TP4"
    copies = [nbytes / one_copy for nbytes in mine]
    yield compare(name, "", copies, {"one copy": [1]}, at_most=1.05)
    for spec in "CPUOffloadingSpec", "TieringOffloadingSpec":
        connector = offloading_config(2 * _RANKS * one_copy, spec_name=spec)
        theirs = sum(_serve_shared(connector, None) for _ in range(_ENGINES)) / one_copy
        yield compare(
            f"{name}, beside {spec}", "", copies, {f"OffloadingConnector, {spec}": [theirs]}
        )


def _serve_shared(connector: TransferConfig, store: BenchStore | None) -> int:
    """Starts an engine, serves the prompt twice, and returns the bytes that were saved."""
    tokens = prompt(_SHARED_TOKENS + 1)
    with metered_engine(connector, DEEPSEEK_V3, 1024, store, tensor_parallel_size=_RANKS) as engine:
        engine.serve(tokens)
        engine.forget()
        engine.time_hit(tokens)
        return engine.saved_bytes


def chat(quick: bool) -> Iterator[Result]:
    """Beside OffloadingConnector at its best chunk length, policy, and choice of what to save."""
    pool_bytes, device_tokens = TINY.bytes_of(_WORKING_TOKENS // 2), _WORKING_TOKENS // 4
    others = {
        each.name: offloading_config(pool_bytes, **each._asdict())
        for each in _CHAT_BASELINES[: _QUICK_BASELINES if quick else None]
    }
    with running_store(pool_bytes) as store, ExitStack() as running:
        engines = {
            "ours": running.enter_context(
                metered_engine(our_config(store), TINY, device_tokens, store)
            )
        }
        for name, connector in others.items():
            engines[name] = running.enter_context(metered_engine(connector, TINY, device_tokens))
        turns, seeds = (120, 2) if quick else (320, 6)
        trials = {n: partial(_recomputed, engine, turns) for n, engine in engines.items()}
        counts = interleave(trials, seeds, warm_up=0)
    # The runs are summed, because the order of users moves a single run by 2% either way.
    tokens = {name: [sum(taken)] for name, taken in counts.items()}
    yield compare("Chat, tokens recomputed", "tokens", tokens.pop("ours"), tokens, at_most=0.85)


def _recomputed(engine: MeteredEngine, turns: int, seed: int) -> int:
    """Counts the tokens that are computed again, as users answer in random order, come and go."""
    rng = random.Random(seed)

    def message() -> list[int]:
        return prompt(rng.randint(*_MESSAGE_TOKENS), rng.getrandbits(32))

    # Chats start at every stage of their lives, so that the working set is steady.
    ages = [index % _TURNS for index in range(_CHATS)]
    histories = [[token for _ in range(age) for token in message()] for age in ages]
    seen = [0] * _CHATS
    recomputed = 0
    for _ in range(turns // _IN_FLIGHT):
        batch: dict[int, Request] = {}
        for index in rng.sample(range(_CHATS), _IN_FLIGHT):
            tokens = histories[index] + message()
            batch[index] = engine.add(engine.request(tokens, rng.randint(*_ANSWER_TOKENS)))
        engine.settle(model_seconds=0)
        for index, request in batch.items():
            if not request.answered:
                raise Invalid(f"{request} was not answered")
            history = request.prompt + request.output
            recomputed += request.computed - (len(history) - 1 - seen[index])
            ages[index] = (ages[index] + 1) % _TURNS
            histories[index], seen[index] = (history, len(history) - 1) if ages[index] else ([], 0)
    return recomputed
