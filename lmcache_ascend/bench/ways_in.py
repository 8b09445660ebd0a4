"""The host costs of the three ways in: the default connector, LMCache's engine and its server.

All three save and restore the same chunks, generated tokens included, and no pool evicts. The
figure is the CPU time of every process: the engine's, and the host store's or the server's.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lmcache_ascend.bench import clocks, device
from lmcache_ascend.bench.host_costs import DECODE_STEPS, PREFILL_SECONDS, start_decoding
from lmcache_ascend.bench.metered import CHUNK_TOKENS, MeteredEngine, metered_engine, our_config
from lmcache_ascend.bench.metered_server import MeteredServer, running_server
from lmcache_ascend.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.bench.shapes import DEEPSEEK_V3, QWEN3_32B, ModelCaches, Shape
from lmcache_ascend.bench.store import running_store, wait_until
from lmcache_ascend.integration.vllm.compat.stock_connectors import server_connector_problem
from lmcache_ascend.testing.connector import ENGINE_CONNECTOR
from lmcache_ascend.testing.rig import OURS, prompt
from lmcache_ascend.testing.rig.compat import since

_ENGINE, _SERVER = "LMCacheAscendEngineConnector", "lmcache server"
_PROMPT_TOKENS, _RUNNING = 4096, 32
_SPARE_TOKENS = 2048  # for the prompt that checks each way's bytes
_LINGER_SECONDS = 0.02  # the server ends a copy on a timer, after it has answered the worker


class _Way:
    """An engine, and the server if it has one."""

    def __init__(self, engine: MeteredEngine, server: MeteredServer | None = None) -> None:
        self.engine, self._server = engine, server

    def cpu_seconds(self, work: Callable[[], object]) -> float:
        def lingering() -> None:
            work()
            time.sleep(_LINGER_SECONDS)

        before = self._server.cpu_seconds() if self._server else 0.0
        seconds = self.engine.measure(lingering).total_cpu
        return seconds + (self._server.cpu_seconds() - before if self._server else 0.0)

    def forget(self) -> None:
        self.engine.forget()
        if self._server:
            wait_until(self._server.is_idle, "the server to finish its work")

    def check_round_trip(self) -> None:
        tokens = prompt(1024 + 1, seed=2**32)
        written = self.engine.fill(tokens)
        self.forget()
        self.engine.check_restores(tokens, written)


def ways_in(quick: bool) -> Iterator[Result | str]:
    rounds = 3 if quick else 9
    for shape in [DEEPSEEK_V3, QWEN3_32B][: 1 if quick else None]:
        if problem := _server_problem(shape):
            yield f"{_SERVER} is left out for {shape.name}, and runs on 0.23. {problem}."
        yield from _misses_and_hits(shape, rounds)
        yield from _decode_steps(shape, rounds)


def _server_problem(shape: Shape) -> str | None:
    problem = server_connector_problem(None)
    if not problem and since("0.30") and shape is not DEEPSEEK_V3:
        return "LMCache refuses a cache whose K and V alternate in one buffer"
    return problem


def _misses_and_hits(shape: Shape, rounds: int) -> Iterator[Result]:
    with _ways(shape, 2 * _PROMPT_TOKENS, (rounds + 1) * _PROMPT_TOKENS) as ways:
        trials = {name: partial(_miss_then_hit, way) for name, way in ways.items()}
        pairs = interleave(trials, rounds)
    for index, what in enumerate(["4k-token miss", "4k-token hit"]):
        times = {name: [pair[index] * 1e3 for pair in taken] for name, taken in pairs.items()}
        yield from _compare(what, shape, "ms", times)


def _miss_then_hit(way: _Way, seed: int) -> list[float]:
    """The hit also shows that the miss saved the whole prompt."""
    engine, tokens, seconds = way.engine, prompt(_PROMPT_TOKENS + 1, seed), []
    for expected in 0, _PROMPT_TOKENS:
        request = engine.request(tokens)
        seconds.append(way.cpu_seconds(partial(_serve, engine, request)))
        way.forget()
        if request.restored != expected or not request.answered:
            raise Invalid(f"{expected} restored tokens were expected, but got {request}")
    return seconds


def _serve(engine: MeteredEngine, request: Any) -> None:
    engine.add(request)
    engine.settle(PREFILL_SECONDS)


def _decode_steps(shape: Shape, rounds: int) -> Iterator[Result]:
    tokens = _RUNNING * 1152
    with _ways(shape, tokens, tokens, max_num_seqs=_RUNNING) as ways:
        for way in ways.values():
            start_decoding(way.engine, _RUNNING, (rounds + 1) * DECODE_STEPS)
        times = interleave({name: partial(_decode, way) for name, way in ways.items()}, rounds)
    yield from _compare(f"Decode step of {_RUNNING} requests", shape, "us", times)


def _decode(way: _Way, _: int) -> float:
    seconds = way.cpu_seconds(partial(way.engine.steps, DECODE_STEPS))
    if len(way.engine.rig.scheduler.running) != _RUNNING:
        raise Invalid("some requests stopped running")
    return seconds / DECODE_STEPS * 1e6


def _compare(
    what: str, shape: Shape, unit: str, times: Mapping[str, list[float]]
) -> Iterator[Result]:
    for other in _ENGINE, _SERVER:
        if other in times:
            name = f"{what}, total CPU, {shape.name}, beside {other}"
            yield compare(name, unit, times["ours"], {other: times[other]})


@contextmanager
def _ways(
    shape: Shape, device_tokens: int, pool_tokens: int, **launch: Any
) -> Iterator[dict[str, _Way]]:
    """Each way must first restore a prompt exactly. After that the fake NPU moves no bytes."""
    pool_bytes = shape.bytes_of(pool_tokens + _SPARE_TOKENS)
    start = partial(
        metered_engine,
        shape=shape,
        device_tokens=device_tokens,
        caches=ModelCaches.of(shape, device_tokens),
        **launch,
    )
    with ExitStack() as running:
        enter = running.enter_context
        store = enter(running_store(pool_bytes))
        ways = {
            "ours": _Way(enter(start(connector=our_config(store), store=store))),
            _ENGINE: _Way(enter(start(connector=_engine_config(pool_bytes)))),
        }
        server = None
        if not _server_problem(shape):
            server = enter(running_server(pool_bytes, CHUNK_TOKENS))
            config = server.transfer_config(save_decode_cache=True)
            ways[_SERVER] = _Way(enter(start(connector=config)), server)
        for way in ways.values():
            way.check_round_trip()
        if server:
            server.move_no_bytes()
        with device.moving_no_bytes(), clocks.leaving_out_copies_and_sharing():
            yield ways


def _engine_config(pool_bytes: int) -> dict[str, Any]:
    settings = {
        "lmcache.chunk_size": CHUNK_TOKENS,
        "lmcache.max_local_cpu_size": pool_bytes / 2**30,
        "lmcache.save_decode_cache": True,
        "strict": True,
    }
    return ENGINE_CONNECTOR | {"kv_role": OURS["kv_role"], "kv_connector_extra_config": settings}
