"""A connector on the rig, with meters on all that it costs the host."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from vllm import SamplingParams
from vllm.distributed.parallel_state import get_world_group

from lmcache_ascend.cli.bench import device
from lmcache_ascend.cli.bench.results import Invalid
from lmcache_ascend.cli.bench.shapes import BLOCK_TOKENS, RealCaches, Shape
from lmcache_ascend.cli.bench.store import Store
from lmcache_ascend.config import Settings
from lmcache_ascend.testing.rig import OURS, Request, Rig, engine, prompt
from lmcache_ascend.testing.rig.requests import Text
from lmcache_ascend.testing.rig.runners import RunnerV2

CHUNK_TOKENS = Settings().chunk_size
IDLE_STEP_SECONDS = 0.001  # vLLM's sleep after a step that ran no model
_PATIENCE_SECONDS = 120.0


class Cost(NamedTuple):
    """In seconds."""

    hooks: float  # by the clock, so that waiting counts
    engine_cpu: float  # of the thread that is the scheduler's and the model's, hooks included
    other_cpu: float  # of every other thread, and of the store's process

    @property
    def total_cpu(self) -> float:
        return self.engine_cpu + self.other_cpu


class Hit(NamedTuple):
    """From a request's arrival until the model may run it."""

    seconds: float
    steps: int
    device_seconds: float  # that the fake NPU took between the steps, and `seconds` leaves out


def ours(store: Store, **settings: Any) -> dict[str, Any]:
    return OURS | {"kv_connector_extra_config": store.settings | settings | {"strict": True}}


def rival(pool_bytes: int, **settings: Any) -> dict[str, Any]:
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": pool_bytes, **settings},
    }


def rivals(pool_bytes: int, **settings: Any) -> dict[str, dict[str, Any]]:
    """With its default chunk, with ours, and with a longer one, which costs it least to track."""
    return {
        f"rival, {tokens}-token chunks": rival(pool_bytes, block_size=tokens, **settings)
        for tokens in (128, 256, 1024)
    }


class _Runner(RunnerV2):
    def start(self) -> None:
        # The rival's ranks wait for each other here. In one process they start in turn.
        get_world_group().barrier = lambda: None
        super().start()


class Contestant:
    def __init__(self, rig: Rig, shape: Shape, store: Store | None) -> None:
        self.rig, self.shape = rig, shape
        self._store = store
        self._count = self._rivals_bytes = 0
        self._engine_cpu = self._device_seconds = 0.0

    @property
    def saved_bytes(self) -> int:
        """So far, by the connector's own statistics."""
        if self._store is not None:
            objects = self._store.status().counts.get("saved_objects", 0)
            return objects * self.shape.bytes_of(CHUNK_TOKENS)
        while self.rig.stats:
            counters = self.rig.stats.popleft()["data"]
            self._rivals_bytes += sum(counters.get("vllm:kv_offload_store_bytes", {}).values())
        return self._rivals_bytes

    def request(self, tokens: list[int], max_tokens: int = 1) -> Request:
        """Kept apart from `add`, since working out the stand-in model's answer takes time."""
        self._count += 1
        text = Text(tokens, len(tokens) + max_tokens + 2, 0, [])
        return Request(f"r{self._count}", tokens, max_tokens, text)

    def add(self, request: Request) -> Request:
        """Includes vLLM's hashing of the prompt, which gives the rival its keys."""
        self.rig.requests[request.id] = request
        params = SamplingParams(max_tokens=request.max_tokens, ignore_eos=True, temperature=0)
        start = time.thread_time()
        engine.add_request(
            self.rig.core, request, [], sampling_params=params, lora_request=None, cache_salt=None
        )
        self._engine_cpu += time.thread_time() - start
        return request

    def step(self, model_seconds: float = IDLE_STEP_SECONDS) -> None:
        """A turn of the engine's loop, then a pause in place of the model, then the copies."""
        start = time.thread_time()
        model_ran = self.rig.step()
        self._engine_cpu += time.thread_time() - start
        time.sleep(model_seconds if model_ran else IDLE_STEP_SECONDS)
        start = time.perf_counter()
        device.run()
        self._device_seconds += time.perf_counter() - start

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.step()

    def run(self, until: Callable[[], object], model_seconds: float = IDLE_STEP_SECONDS) -> int:
        """Returns the number of steps."""
        deadline, steps = time.monotonic() + _PATIENCE_SECONDS, 0
        while not until():
            if time.monotonic() > deadline:
                raise Invalid(f"the engine is stuck with {[*self.rig.requests.values()][:3]}")
            self.step(model_seconds)
            steps += 1
        return steps

    def settle(self, model_seconds: float = IDLE_STEP_SECONDS) -> None:
        """Until every request and every copy has ended."""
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
        before = self._meters()
        work()
        return Cost(*(end - start for start, end in zip(before, self._meters(), strict=True)))

    def time_hit(self, tokens: list[int]) -> Hit:
        """For a prompt of whole chunks and one more token."""
        request = self.request(tokens)
        ends: list[tuple[float, float]] = []

        def note(call: Any) -> None:
            if request.computed and call.hook == "finish_forward":
                ends.append((time.perf_counter(), self._device_seconds))

        self.rig.hooks.listeners.append(note)
        start, self._device_seconds = time.perf_counter(), 0.0
        self.add(request)
        steps = self.run(lambda: ends)
        self.rig.hooks.listeners.remove(note)
        self.forget()
        if request.restored != len(tokens) - 1:
            raise Invalid(f"a hit was expected, but got {request}")
        end, device_seconds = ends[0]
        return Hit(end - start - device_seconds, steps, device_seconds)

    def fill(self, tokens: list[int]) -> list[torch.Tensor]:
        """Serves a new prompt whose blocks hold random bytes, and returns them, plane by plane."""
        blocks = self._blocks_once_scheduled(tokens, lambda: self._scramble(len(tokens)))
        written = [plane[blocks].cpu() for plane in self._planes()]
        self.forget()
        return written

    def check_restores(self, tokens: list[int], written: list[torch.Tensor]) -> None:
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
        """Writes only the blocks that vLLM will hand out next: the rest take no memory."""
        queue = self.rig.scheduler.kv_cache_manager.block_pool.free_block_queue
        blocks = [block.block_id for block in queue.get_all_free_blocks()]
        blocks = blocks[: tokens // BLOCK_TOKENS]
        for plane in self._planes():
            noise = torch.randint(-(2**62), 2**62, (len(blocks), *plane.shape[1:]))
            plane[blocks] = noise.to(plane.device)
        torch.npu.synchronize()

    def _planes(self) -> Iterator[torch.Tensor]:
        for planes in self.rig.workers[0].caches.tensors.values():
            yield from (plane.view(torch.int64) for plane in planes)

    def _is_idle(self) -> bool:
        sides = [getattr(worker.connector, "worker", None) for worker in self.rig.workers]
        return not engine.has_work(self.rig.core) and not any(s and s.saves for s in sides)

    def _meters(self) -> Cost:
        other_cpu = time.process_time() - time.thread_time()
        if self._store is not None:
            other_cpu += self._store.cpu_seconds()
        return Cost(sum(self.rig.hooks.seconds.values()), self._engine_cpu, other_cpu)


@contextmanager
def contestant(
    connector: Mapping[str, Any],
    shape: Shape,
    device_tokens: int,
    store: Store | None = None,
    **launch: Any,
) -> Iterator[Contestant]:
    """`store` is the one that the connector uses, if it is ours."""
    defaults = {"max_model_len": min(device_tokens, 2**16), "max_num_batched_tokens": 8192}
    options: dict[str, Any] = defaults | {"caches": RealCaches.of(shape, device_tokens)} | launch
    options |= {"check_kv": False, "store_seconds": 0}
    with Rig(connector, model=shape.model, runner=_Runner, **options) as rig:
        for worker in rig.workers if store else ():
            if worker.connector.worker is None:
                raise Invalid(f"caching is off: {worker.connector.guard.problem}")
            worker.connector.worker.pools.live.wait_for_registration(_PATIENCE_SECONDS)
        yield Contestant(rig, shape, store)


@contextmanager
def line_up(
    store: Store,
    settings: Mapping[str, Any],
    others: Mapping[str, Mapping[str, Any]],
    shape: Shape,
    device_tokens: int,
    **launch: Any,
) -> Iterator[dict[str, Contestant]]:
    """Ours and the others, by name. Each restores a prompt's bytes; then the device moves none."""
    launch["caches"] = RealCaches.of(shape, device_tokens)
    with ExitStack() as running:
        mine = contestant(ours(store, **settings), shape, device_tokens, store, **launch)
        field = {"ours": running.enter_context(mine)}
        with device.UntouchedZeros():
            for name, connector in others.items():
                other = contestant(connector, shape, device_tokens, **launch)
                field[name] = running.enter_context(other)
        for each in field.values():
            each.check_round_trip()
        with device.moving_no_bytes():
            yield field
