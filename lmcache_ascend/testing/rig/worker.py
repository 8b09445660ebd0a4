"""One rank: its connector, caches and model, and the globals that its process would have."""

import copy
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from vllm import forward_context
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state

from lmcache_ascend.testing.rig.batch import Work
from lmcache_ascend.testing.rig.caches import CacheFactory
from lmcache_ascend.testing.rig.compat import build
from lmcache_ascend.testing.rig.hooks import Hooks
from lmcache_ascend.testing.rig.model import POISON, Model
from lmcache_ascend.testing.rig.runners import Runner, Step


class _Global(NamedTuple):
    """A variable of vLLM's that has a different value in each rank's process."""

    module: ModuleType
    name: str
    value: object


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets these environment variables for the `with` block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def shut_down(connector: Any) -> None:
    """Calls `shutdown`, on each child in the case of the oldest MultiConnector, which lacks it."""
    has_hook = hasattr(connector, "shutdown")
    for each in [connector] if has_hook else getattr(connector, "_connectors", []):
        getattr(each, "shutdown", lambda: None)()


class Worker:
    def __init__(self, vllm_config: Any, rank: int, environ: Mapping[str, str]) -> None:
        self.rank = rank
        self.vllm_config = copy.copy(vllm_config)
        for part in ("parallel_config", "cache_config", "compilation_config"):
            setattr(self.vllm_config, part, copy.copy(getattr(vllm_config, part)))
        self.vllm_config.parallel_config.rank = rank
        self.connector: Any = None
        self.model: Model | None = None
        self._environ = environ
        self._device = rank % torch.npu.device_count()
        self._stream = torch.npu.default_stream(self._device)
        self._globals = _process_globals(self.vllm_config)

    @contextmanager
    def process(self) -> Iterator[None]:
        """Makes this process look like the rank's own. Call its connector only in here."""
        values = [*self._globals, _Global(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector)]
        before = [(module, name, getattr(module, name, None)) for module, name, _ in values]
        device = torch.npu.current_device()
        try:
            for module, name, value in values:
                setattr(module, name, value)
            torch.npu.set_device(self._device)
            with environment(self._environ):
                yield
        finally:
            torch.npu.set_device(device)
            for module, name, value in before:
                setattr(module, name, value)

    def allocate(self, factory: CacheFactory, with_model: bool) -> None:
        with self.process():
            self.caches = factory(self.vllm_config)
            self._stream.synchronize()
        if with_model:
            self.model = Model(self.caches)
            self.model.fill(POISON)

    def start(self, runner: type[Runner], hooks: Hooks) -> None:
        with self.process(), set_current_vllm_config(self.vllm_config):
            build(
                kv_transfer_state.ensure_kv_transfer_initialized,
                vllm_config=self.vllm_config,
                kv_cache_config=self.caches.config,
            )
            self.connector = kv_transfer_state._KV_CONNECTOR_AGENT
            hooks.watch(self.connector, self.rank)
            self.runner = runner(self.vllm_config, self.caches)

    def call(self, hook: str, *arguments: Any) -> Any:
        """Calls a hook of the connector, if this release has it."""
        with self.process():
            return getattr(self.connector, hook, lambda *_: None)(*arguments)

    def execute(self, message: bytes, batch: list[Work], output: Any) -> Callable[[], Any]:
        """Queues a step. The function returned waits for the device, and gives the rank's reply."""
        scheduled = pickle.loads(message)
        step = Step(
            scheduled,
            prepare=self._queueing(Model.prepare, scheduled, batch),
            forward=self._queueing(Model.forward, batch),
            draft=self._queueing(Model.draft, batch),
            output=output,
        )
        with self.process(), torch.inference_mode():
            reply = self.runner.execute(step)
            sampled = self._stream.record_event() if step.has_tokens else None

        def wait() -> Any:
            with self.process():
                if sampled is not None:
                    sampled.synchronize()
                return pickle.loads(pickle.dumps(reply()))

        return wait

    def shut_down(self) -> None:
        with self.process():
            shut_down(self.connector)

    def synchronize(self) -> None:
        """Runs the work of every stream of the rank's device."""
        torch.npu.synchronize(self._device)

    def _queueing(self, phase: Callable[..., None], *arguments: Any) -> Callable[[], None]:
        if self.model is None:
            return lambda: None
        return lambda: self._stream.enqueue(lambda: phase(self.model, *arguments))


def _process_globals(vllm_config: Any) -> list[_Global]:
    parallel = vllm_config.parallel_config
    stage, tensor_rank = divmod(parallel.rank, parallel.tensor_parallel_size)
    context = build(
        forward_context.ForwardContext,
        no_compile_layers={},
        attn_metadata=None,
        virtual_engine=0,
        slot_mapping={},
    )
    engine_id = getattr(vllm_config.kv_transfer_config, "engine_id", None)

    def group(rank: int, size: int) -> Any:
        """A process group with only what the engine uses, so a connector's collective fails."""
        return SimpleNamespace(
            rank=parallel.rank,
            local_rank=parallel.rank,
            rank_in_group=rank,
            world_size=size,
            is_first_rank=rank == 0,
            is_last_rank=rank == size - 1,
            broadcast_object=lambda value, src: _only(engine_id, value),
            send_tensor_dict=lambda *_, **__: None,
            recv_tensor_dict=lambda *_, **__: {},
        )

    return [
        _Global(forward_context, "_forward_context", context),
        _Global(parallel_state, "_WORLD", group(parallel.rank, parallel.world_size)),
        _Global(parallel_state, "_TP", group(tensor_rank, parallel.tensor_parallel_size)),
        _Global(parallel_state, "_PP", group(stage, parallel.pipeline_parallel_size)),
    ]


def _only(engine_id: str | None, value: object) -> object:
    assert value == engine_id, "a connector issued a collective, which an idle rank would miss"
    return value
