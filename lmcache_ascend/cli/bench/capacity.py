"""How far host memory goes."""

import itertools
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from lmcache_ascend.cli.bench.contestants import Contestant, contestant, ours, rival
from lmcache_ascend.cli.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.cli.bench.shapes import DEEPSEEK_V3, TINY
from lmcache_ascend.cli.bench.store import Store, running_store
from lmcache_ascend.testing.rig import Request, prompt

_SHARED_TOKENS, _ENGINES, _RANKS = 512, 2, 4

_CHATS, _IN_FLIGHT, _TURNS = 32, 4, 10
_ANSWER_TOKENS = 16, 48
_MESSAGE_TOKENS = 200, 800
# A chat's mean length over its life, for each that is open.
_WORKING_TOKENS = _CHATS * (_TURNS + 1) // 2 * (sum(_ANSWER_TOKENS) + sum(_MESSAGE_TOKENS)) // 2


def sharing(quick: bool) -> Iterator[Result]:
    """Two engines of four ranks serve one prompt. Each of the rival's has a pool of its own."""
    one_copy = DEEPSEEK_V3.bytes_of(_SHARED_TOKENS)
    with running_store(2 * _ENGINES * _RANKS * one_copy) as store:
        for _ in range(_ENGINES):
            _serve_shared(ours(store), store)
        mine = [store.status().tiers[0].used_bytes or 0]
    name = "Host copies of a DeepSeek-V3 prompt at DP2 x TP4"
    copies = [nbytes / one_copy for nbytes in mine]
    yield compare(name, "", copies, {"one copy": [1]}, at_most=1.05)
    for spec in "CPUOffloadingSpec", "TieringOffloadingSpec":
        connector = rival(2 * _RANKS * one_copy, spec_name=spec)
        theirs = sum(_serve_shared(connector, None) for _ in range(_ENGINES)) / one_copy
        yield compare(f"{name}, beside {spec}", "", copies, {f"rival, {spec}": [theirs]})


def _serve_shared(connector: Mapping[str, Any], store: Store | None) -> int:
    """One engine's turn. Returns the bytes that the rival's ranks wrote to its pool."""
    tokens = prompt(_SHARED_TOKENS + 1)
    with contestant(connector, DEEPSEEK_V3, 1024, store, tensor_parallel_size=_RANKS) as each:
        each.serve(tokens)
        each.forget()
        each.time_hit(tokens)
        return each.saved_bytes


def chat(quick: bool) -> Iterator[Result]:
    """Beside the rival's best chunk length, eviction policy and choice of what to save."""
    pool_bytes, device_tokens = TINY.bytes_of(_WORKING_TOKENS // 2), _WORKING_TOKENS // 4
    others = {
        f"rival, {tokens}-token chunks, {policy}{', prompts only' * only}": rival(
            pool_bytes, block_size=tokens, eviction_policy=policy, offload_prompt_only=only
        )
        for tokens, policy, only in itertools.product((128, 256), ("lru", "arc"), (True, False))
        if (policy == "lru" and not (quick and only)) or (tokens == 128 and not (quick or only))
    }
    with running_store(pool_bytes) as store, ExitStack() as running:
        field = {"ours": running.enter_context(contestant(ours(store), TINY, device_tokens, store))}
        for name, connector in others.items():
            field[name] = running.enter_context(contestant(connector, TINY, device_tokens))
        turns, seeds = (120, 2) if quick else (320, 6)
        trials = {n: partial(_recomputed, each, turns) for n, each in field.items()}
        counts = interleave(trials, seeds, warm_up=0)
    # Summed, since luck in one run's order of users is worth 2% either way.
    tokens = {name: [sum(taken)] for name, taken in counts.items()}
    yield compare("Chat, tokens recomputed", "tokens", tokens.pop("ours"), tokens, at_most=1.0)


def _recomputed(each: Contestant, turns: int, seed: int) -> int:
    """Tokens that the model ran a second time. Users answer in random order, and come and go."""
    dice = random.Random(seed)

    def message() -> list[int]:
        return prompt(dice.randint(*_MESSAGE_TOKENS), dice.getrandbits(32))

    # They start at every stage of their lives, so that the working set is steady.
    ages = [index % _TURNS for index in range(_CHATS)]
    histories = [[token for _ in range(age) for token in message()] for age in ages]
    seen = [0] * _CHATS
    recomputed = 0
    for _ in range(turns // _IN_FLIGHT):
        batch: dict[int, Request] = {}
        for index in dice.sample(range(_CHATS), _IN_FLIGHT):
            tokens = histories[index] + message()
            batch[index] = each.add(each.request(tokens, dice.randint(*_ANSWER_TOKENS)))
        each.settle(model_seconds=0)
        for index, request in batch.items():
            if not request.answered:
                raise Invalid(f"{request} was not answered")
            history = request.prompt + request.output
            recomputed += request.computed - (len(history) - 1 - seen[index])
            ages[index] = (ages[index] + 1) % _TURNS
            histories[index], seen[index] = (history, len(history) - 1) if ages[index] else ([], 0)
    return recomputed
