"""Runs a connector on the rig (vLLM's engine loop with no model) and meters its host costs."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch
from vllm import SamplingParams
from vllm.distributed.parallel_state import get_world_group

from lmcache_ascend.bench import clocks, device
from lmcache_ascend.bench.results import Invalid
from lmcache_ascend.bench.shapes import BLOCK_TOKENS, ModelCaches, Shape
from lmcache_ascend.bench.store import BenchStore, wait_until
from lmcache_ascend.config import Settings
from lmcache_ascend.integration.vllm.worker import ConnectorWorker
from lmcache_ascend.testing import is_simulated
from lmcache_ascend.testing.rig import OURS, Request, Rig, prompt
from lmcache_ascend.testing.rig.compat import since
from lmcache_ascend.testing.rig.engine import add_request, has_work
from lmcache_ascend.testing.rig.hooks import Call
from lmcache_ascend.testing.rig.requests import Text
from lmcache_ascend.testing.rig.runners import RunnerV2

CHUNK_TOKENS = Settings().chunk_size
IDLE_STEP_SECONDS = 0.001  # vLLM's sleep after a step that ran no model
_TIMEOUT_SECONDS = 120.0
# OffloadingConnector's default, ours, and a longer one, which costs OffloadingConnector least.
_OFFLOADING_CHUNK_TOKENS = 128, 256, 1024

TransferConfig: TypeAlias = dict[str, Any]  # the JSON of vLLM's --kv-transfer-config


class Cost(NamedTuple):
    """What some work cost the host, in seconds, without the fake NPU's own time."""

    hooks: float  # wall time in the connector's hooks, so that waiting counts
    engine_cpu: float  # of the thread that runs the scheduler and the workers, hooks included
    other_cpu: float  # of every other thread, and of the store's process

    @property
    def total_cpu(self) -> float:
        return self.engine_cpu + self.other_cpu


class HitTime(NamedTuple):
    """The time from a request's arrival until the model may run it."""

    seconds: float
    steps: int


def our_config(store: BenchStore, **settings: object) -> TransferConfig:
    return OURS | {"kv_connector_extra_config": store.settings | settings | {"strict": True}}


def offloading_config(pool_bytes: int, **settings: object) -> TransferConfig:
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": pool_bytes, **settings},
    }


def offloading_configs(pool_bytes: int, **settings: object) -> dict[str, TransferConfig]:
    """OffloadingConnector with each of several chunk lengths, by the name of the baseline."""
    return {
        f"OffloadingConnector, {tokens}-token chunks": offloading_config(
            pool_bytes, block_size=tokens, **settings
        )
        for tokens in _OFFLOADING_CHUNK_TOKENS
    }


class _Runner(RunnerV2):
    def start(self) -> None:
        # OffloadingConnector's ranks wait at this barrier, but in one process they start in turn.
        get_world_group().barrier = lambda: None
        super().start()


class MeteredEngine:
    """One rig and its connector. `store` is None unless the connector is ours."""

    def __init__(self, rig: Rig, shape: Shape, store: BenchStore | None) -> None:
        self.rig, self.shape = rig, shape
        self._store = store
        rig.hooks.clock = clocks.wall
        for worker in rig.workers if rig.connector else ():
            # These are empty in both connectors, and timing them would cost more than they do.
            del worker.connector.wait_for_layer_load, worker.connector.save_kv_layer
        self.model_steps = self._count = self._offloaded_bytes = 0
        self._engine_cpu = self._device_seconds = 0.0

    @property
    def saved_bytes(self) -> int:
        """The bytes saved so far, by the connector's own statistics."""
        if self._store is not None:
            objects = self._store.status().counts.get("saved_objects", 0)
            return objects * self.shape.bytes_of(CHUNK_TOKENS)
        while self.rig.stats:
            counters = self.rig.stats.popleft()["data"]
            self._offloaded_bytes += sum(counters.get("vllm:kv_offload_store_bytes", {}).values())
        return self._offloaded_bytes

    def request(self, tokens: list[int], max_tokens: int = 1) -> Request:
        """Makes a request for `add`. This is slow, so call it outside what is measured."""
        self._count += 1
        text = Text(tokens, len(tokens) + max_tokens + 2, 0, [])
        return Request(f"r{self._count}", tokens, max_tokens, text)

    def add(self, request: Request) -> Request:
        """Submits a request. vLLM's hashing counts, since it makes OffloadingConnector's keys."""
        self.rig.requests[request.id] = request
        params = SamplingParams(max_tokens=request.max_tokens, ignore_eos=True, temperature=0)
        start = clocks.thread_cpu()
        add_request(
            self.rig.core, request, [], sampling_params=params, lora_request=None, cache_salt=None
        )
        self._engine_cpu += clocks.thread_cpu() - start
        return request

    def step(self, model_seconds: float = IDLE_STEP_SECONDS) -> None:
        """A turn of the engine's loop, then a pause in place of the model, then the copies."""
        start = clocks.thread_cpu()
        model_ran = self.rig.step()
        self._engine_cpu += clocks.thread_cpu() - start
        self.model_steps += model_ran
        time.sleep(model_seconds if model_ran else IDLE_STEP_SECONDS)
        self._run_device()
        # A real device goes on with a load as the transfer thread queues more, whatever the steps.
        while is_simulated() and (loading := [side for side in self._sides() if side.loads]):
            start = clocks.thread_cpu()
            for side in loading:
                side.advance()
            self._engine_cpu += clocks.thread_cpu() - start
            self._run_device()

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.step()

    def run(self, until: Callable[[], object], model_seconds: float = IDLE_STEP_SECONDS) -> int:
        """Steps until the condition holds, and returns the number of steps."""
        deadline, steps = time.monotonic() + _TIMEOUT_SECONDS, 0
        while not until():
            if time.monotonic() > deadline:
                raise Invalid(f"the engine is stuck with {[*self.rig.requests.values()][:3]}")
            self.step(model_seconds)
            steps += 1
        return steps

    def settle(self, model_seconds: float = IDLE_STEP_SECONDS) -> None:
        """Steps until every request and every copy has ended."""
        self.run(self._is_idle, model_seconds)

    def serve(self, tokens: list[int], max_tokens: int = 1) -> Request:
        request = self.add(self.request(tokens, max_tokens))
        self.settle()
        return request

    def forget(self) -> None:
        """Empties the device's prefix cache, so that only the connector can hit."""
        self.settle()
        self.rig.forget()

    def measure(self, work: Callable[[], object]) -> Cost:
        """Includes what our threads and the store do afterwards, to finish the work's saves."""
        before = self._meters()
        work()
        if self._store is not None:
            wait_until(self._finish_saves, "the saves to end")
            self._store.wait_until_asleep()
        return Cost(*(end - start for start, end in zip(before, self._meters(), strict=True)))

    def time_hit(self, tokens: list[int]) -> HitTime:
        """Times a hit on a saved prompt, which must be whole chunks and one more token."""
        request = self.request(tokens)
        ends: list[tuple[float, float]] = []

        def note(call: Call) -> None:
            if request.computed and call.hook == "finish_forward":
                ends.append((clocks.wall(), self._device_seconds))

        self.rig.hooks.listeners.append(note)
        start, self._device_seconds = clocks.wall(), 0.0
        self.add(request)
        steps = self.run(lambda: ends)
        self.rig.hooks.listeners.remove(note)
        self.forget()
        if request.restored != len(tokens) - 1:
            raise Invalid(f"a hit was expected, but got {request}")
        end, device_seconds = ends[0]
        return HitTime(end - start - device_seconds, steps)

    def fill(self, tokens: list[int]) -> list[torch.Tensor]:
        """Serves a new prompt whose blocks hold random bytes, and returns them, plane by plane."""
        blocks = self._blocks_once_scheduled(tokens, lambda: self._scramble(len(tokens)))
        written = [plane[blocks].cpu() for plane in self._planes()]
        self.forget()
        return written

    def check_restores(self, tokens: list[int], written: list[torch.Tensor]) -> None:
        """Raises Invalid unless a hit on the prompt restores what `fill` returned for it."""
        blocks = self._blocks_once_scheduled(tokens, lambda: self._scramble(len(tokens)))
        for plane, expected in zip(self._planes(), written, strict=True):
            if not torch.equal(plane[blocks].cpu(), expected):
                raise Invalid("the bytes restored are not those that were saved")
        self.forget()

    def check_round_trip(self) -> None:
        tokens = prompt(1024 + 1, seed=2**32)
        self.check_restores(tokens, self.fill(tokens))

    def _blocks_once_scheduled(self, tokens: list[int], prepare: Callable[[], None]) -> list[int]:
        self.forget()
        prepare()
        request = self.add(self.request(tokens, max_tokens=4))
        self.run(lambda: request.computed)
        (table,) = self.rig.scheduler.kv_cache_manager.get_block_ids(request.id)
        return list(table[: len(tokens) // BLOCK_TOKENS])

    def _scramble(self, tokens: int) -> None:
        """Fills only the blocks that vLLM will hand out next, so that the rest take no memory."""
        queue = self.rig.scheduler.kv_cache_manager.block_pool.free_block_queue
        blocks = [block.block_id for block in queue.get_all_free_blocks()]
        blocks = blocks[: tokens // BLOCK_TOKENS]
        # Every rank gets the same bytes, since a connector may save one rank's for another.
        for planes in zip(*map(self._planes, range(len(self.rig.workers))), strict=True):
            noise = torch.randint(-(2**62), 2**62, (len(blocks), *planes[0].shape[1:]))
            for plane in planes:
                plane[blocks] = noise.to(plane.device)
        for worker in self.rig.workers:
            worker.synchronize()

    def _planes(self, rank: int = 0) -> Iterator[torch.Tensor]:
        for planes in self.rig.workers[rank].caches.tensors.values():
            yield from (plane.view(torch.int64) for plane in planes)

    def _finish_saves(self) -> bool:
        device.run(len(self.rig.workers))
        return not self._is_saving()

    def _is_idle(self) -> bool:
        return not (has_work(self.rig.core) or self._is_saving())

    def _is_saving(self) -> bool:
        return any(side.saves for side in self._sides())

    def _sides(self) -> list[ConnectorWorker]:
        sides = [worker.connector.worker for worker in self.rig.workers] if self._store else []
        return [side for side in sides if side]

    def _run_device(self) -> None:
        start = clocks.wall()
        device.run(len(self.rig.workers))
        self._device_seconds += clocks.wall() - start

    def _meters(self) -> Cost:
        other_cpu = clocks.process_cpu() - clocks.thread_cpu()
        if self._store is not None:
            other_cpu += self._store.cpu_seconds()
        return Cost(sum(self.rig.hooks.seconds.values()), self._engine_cpu, other_cpu)


@contextmanager
def metered_engine(
    connector: TransferConfig | None,
    shape: Shape,
    device_tokens: int,
    store: BenchStore | None = None,
    **launch: Any,
) -> Iterator[MeteredEngine]:
    """Starts a rig whose device cache holds `device_tokens`. `launch` goes to `Rig`.

    Give `store` if the connector is ours: its pool is then registered before this yields.
    """
    defaults = {"max_model_len": min(device_tokens, 2**16), "max_num_batched_tokens": 8192}
    defaults["tensor_parallel_size"] = shape.ranks
    options: dict[str, Any] = defaults | {"caches": ModelCaches.of(shape, device_tokens)} | launch
    options = {"store_seconds": 0} | options | {"check_kv": False}
    runner = _Runner if connector and since("0.35") else None
    with Rig(connector, model=shape.model, runner=runner, **options) as rig:
        for worker in rig.workers if store else ():
            if worker.connector.worker is None:
                raise Invalid(f"caching is off: {worker.connector.guard.problem}")
            worker.connector.worker.pools.live.wait_for_registration(_TIMEOUT_SECONDS)
        yield MeteredEngine(rig, shape, store)


@contextmanager
def side_by_side(
    store: BenchStore,
    settings: Mapping[str, object],
    others: Mapping[str, TransferConfig],
    shape: Shape,
    device_tokens: int,
    ends_when_polled: bool = False,
    **launch: Any,
) -> Iterator[dict[str, MeteredEngine]]:
    """Starts an engine named "ours" with these settings, and one for each of the other configs.

    Each must first restore a prompt exactly. After that check the fake NPU moves no bytes.
    """
    launch["caches"] = ModelCaches.of(shape, device_tokens)
    with ExitStack() as running:
        mine = metered_engine(our_config(store, **settings), shape, device_tokens, store, **launch)
        engines = {"ours": running.enter_context(mine)}
        with device.UntouchedZeros():
            for name, connector in others.items():
                other = metered_engine(connector, shape, device_tokens, **launch)
                engines[name] = running.enter_context(other)
        for engine in engines.values():
            engine.check_round_trip()
        with device.moving_no_bytes(ends_when_polled):
            yield engines
