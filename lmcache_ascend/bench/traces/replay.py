"""Runs a trace through vLLM's real scheduler, a real connector and, for ours, a store's process.

A block of the trace becomes one of vLLM's blocks, and one chunk. Tokens are therefore fewer here by
a fixed factor, and so is a step's budget. All counts that leave this module are the trace's.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lmcache_ascend.bench import device
from lmcache_ascend.bench.metered import (
    MeteredEngine,
    TransferConfig,
    metered_engine,
    offloading_config,
    our_config,
)
from lmcache_ascend.bench.results import Invalid
from lmcache_ascend.bench.shapes import BLOCK_TOKENS, TINY
from lmcache_ascend.bench.store import BenchStore, running_store
from lmcache_ascend.bench.traces import offloading
from lmcache_ascend.bench.traces.sizes import Sizes
from lmcache_ascend.bench.traces.sweep import STEP_BLOCKS
from lmcache_ascend.bench.traces.trace import TRACE_BLOCK_TOKENS, Trace, TraceRequest
from lmcache_ascend.testing.rig import Request
from lmcache_ascend.testing.rig.requests import VOCABULARY

_SCALE = TRACE_BLOCK_TOKENS // BLOCK_TOKENS
# A busy host must not turn a hit into a miss or drop a save, as it might with no model to wait for.
_PATIENCE_SECONDS = 60.0


class Load(NamedTuple):
    """How the requests are sent."""

    concurrency: int = 1  # a request is sent as soon as fewer than this many are unfinished
    decodes: bool = False  # generate each request's output, and not only its first token


class Outcome(NamedTuple):
    hit_tokens: int  # of the prompts, less all that was computed again after a preemption
    model_steps: int


def with_no_connector(trace: Trace, sizes: Sizes, load: Load) -> Outcome:
    with _engine(None, None, sizes, load) as engine:
        return _replay(engine, trace, sizes, load)


def with_offloading(trace: Trace, sizes: Sizes, load: Load, name: str) -> Outcome:
    """`name` is one of `offloading.SETTINGS`."""
    connector = offloading_config(_pool_bytes(sizes), **offloading.SETTINGS[name])
    with _engine(connector, None, sizes, load) as engine:
        return _replay(engine, trace, sizes, load)


def with_ours(trace: Trace, sizes: Sizes, load: Load, policy: str) -> Outcome:
    """Saves no generated tokens, as OffloadingConnector saves none: no later prompt has them."""
    with running_store(
        _pool_bytes(sizes), eviction_policy=policy, lookup_timeout=_PATIENCE_SECONDS
    ) as store:
        connector = our_config(store, chunk_size=BLOCK_TOKENS, save_decode_cache=False)
        with _engine(connector, store, sizes, load) as engine:
            return _replay(engine, trace, sizes, load)


def _pool_bytes(sizes: Sizes) -> int:
    return TINY.bytes_of(sizes.pool * BLOCK_TOKENS)


@contextmanager
def _engine(
    connector: TransferConfig | None, store: BenchStore | None, sizes: Sizes, load: Load
) -> Iterator[MeteredEngine]:
    device_tokens = sizes.device * BLOCK_TOKENS
    with (
        metered_engine(
            connector,
            TINY,
            device_tokens,
            store,
            max_model_len=min(device_tokens, 2**20),
            max_num_batched_tokens=STEP_BLOCKS * BLOCK_TOKENS,
            max_num_seqs=min(load.concurrency, STEP_BLOCKS * BLOCK_TOKENS),
            store_seconds=_PATIENCE_SECONDS,
        ) as engine,
        device.moving_no_bytes(),
    ):
        yield engine


def _replay(engine: MeteredEngine, trace: Trace, sizes: Sizes, load: Load) -> Outcome:
    unsent = deque(trace.cut_to(sizes.max_prompt_blocks).requests)
    unfinished: list[Request] = []
    hit_tokens = 0
    while unsent or unfinished:
        if not unfinished:
            engine.settle(model_seconds=0)
        while unsent and len(unfinished) < load.concurrency:
            unfinished.append(engine.add(_request(engine, unsent.popleft(), sizes, load)))
        _run_until_one_ends(engine, unfinished)
        hit_tokens += sum(_hit_tokens(each) for each in unfinished if each.finish_reason)
        unfinished = [each for each in unfinished if not each.finish_reason]
    engine.settle(model_seconds=0)
    return Outcome(hit_tokens, engine.model_steps)


def _run_until_one_ends(engine: MeteredEngine, requests: list[Request]) -> None:
    engine.run(lambda: any(request.finish_reason for request in requests), model_seconds=0)


def _request(engine: MeteredEngine, traced: TraceRequest, sizes: Sizes, load: Load) -> Request:
    """The prompt ends in a partial block, so that vLLM may hit all the whole ones."""
    tokens: list[int] = []
    for block in traced.blocks:
        tokens += divmod(block, VOCABULARY) * (BLOCK_TOKENS // 2)
    tokens += [0] * max(1, traced.prompt_tokens % TRACE_BLOCK_TOKENS // _SCALE)
    room = sizes.device * BLOCK_TOKENS - len(tokens)
    outputs = min(traced.output_tokens // _SCALE, room) if load.decodes else 1
    return engine.request(tokens, max(1, outputs))


def _hit_tokens(request: Request) -> int:
    if not request.answered:
        raise Invalid(f"{request} was not answered")
    return (len(request.prompt) + len(request.output) - 1 - request.computed) * _SCALE
