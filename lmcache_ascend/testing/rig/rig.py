"""Puts the parts together. See the package for an example."""

import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vllm import SamplingParams

from lmcache_ascend.integration.vllm import plugin
from lmcache_ascend.testing.rig import engine
from lmcache_ascend.testing.rig.caches import CacheFactory, Caches
from lmcache_ascend.testing.rig.config import DENSE, OURS, make_config, write_model
from lmcache_ascend.testing.rig.executor import Executor
from lmcache_ascend.testing.rig.hooks import Call, Hooks
from lmcache_ascend.testing.rig.model import POISON
from lmcache_ascend.testing.rig.requests import Image, Request, Text, digest
from lmcache_ascend.testing.rig.runners import Runner, runner_for
from lmcache_ascend.testing.rig.worker import Worker, environment, shut_down

_SPARE_TOKENS = 64  # drafts and steps planned ahead run past a request's last token


def ours_in(connector: Any) -> list[Any]:
    """The instances of our connector in one that may be a MultiConnector, another, or None."""
    children = getattr(connector, "_connectors", [connector])
    return [c for c in children if any(cls.__name__ == plugin.NAME for cls in type(c).__mro__)]


class Rig:
    """One engine, which is one data-parallel rank. Several can be open at once.

    `connector` is a transfer config as on the launch line, or None, and further keywords are
    vLLM's `EngineArgs`. `environ` applies to the scheduler and all ranks, and `rank_environ` on
    top of it to single ranks. Engines with equal `model` and `weights` write equal KV. With
    `check_kv` off the model neither writes nor reads, which leaves only the connector's costs.
    `quant_description` is ModelSlim's, for what upstream makes of it: nothing is quantised.
    Request ids are `id_prefix` and a count: rigs that share an `lmcache server` need their own.

    A real model's step outlasts the store's answer to a save, which is dropped if the next step
    needs its blocks first. So a step here waits for that answer, up to `store_seconds`.
    """

    def __init__(
        self,
        connector: Mapping[str, Any] | None = OURS,
        *,
        caches: CacheFactory | None = None,
        model: Mapping[str, Any] = DENSE,
        weights: int = 0,
        quant_description: Mapping[str, Any] | None = None,
        drafts: int = 0,
        environ: Mapping[str, str] | None = None,
        rank_environ: Mapping[int, Mapping[str, str]] | None = None,
        runner: type[Runner] | None = None,
        check_kv: bool = True,
        store_seconds: float = 0.5,
        id_prefix: str = "r",
        **launch: Any,
    ) -> None:
        self.hooks = Hooks()
        self.requests: dict[str, Request] = {}  # those that the scheduler still has
        self.stats: deque[Any] = deque(maxlen=1024)  # what the API server would get of late
        self._environ = dict(environ or {})
        self._weights = weights
        self._store_seconds = store_seconds
        self._id_prefix, self._count = id_prefix, 0
        self._is_dead = False
        with ExitStack() as self._cleanup, environment(self._environ):
            folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rig-")))
            write_model(folder, model, weights, quant_description)
            self.vllm_config = config = make_config(folder, connector, drafts, launch)
            self.workers = [
                Worker(config, rank, self._environ | dict((rank_environ or {}).get(rank, {})))
                for rank in range(config.parallel_config.world_size)
            ]
            for worker in self.workers:
                worker.allocate(caches or Caches(), check_kv)
            self._start(runner or runner_for(config))
            self._cleanup = self._cleanup.pop_all()

    def _start(self, runner: type[Runner]) -> None:
        kv_cache_config = engine.settle_cache_configs(self.vllm_config, self.workers)
        for worker in self.workers:
            self._cleanup.callback(worker.synchronize)
            self._cleanup.callback(worker.shut_down)
            worker.start(runner, self.hooks)
        for worker in self.workers:
            worker.call("on_kv_cache_ready")
        executor = Executor(self.vllm_config, self.workers, self.requests)
        self.core = engine.start_engine(self.vllm_config, executor, kv_cache_config)
        self.scheduler, self.connector = self.core.scheduler, self.core.scheduler.connector
        self._cleanup.callback(shut_down, self.connector)
        self._cleanup.callback(self.scheduler.kv_event_publisher.shutdown)
        self.hooks.watch(self.connector, None)
        self.hooks.listeners.append(self._count_restored)

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def add(
        self,
        prompt: list[int],
        max_tokens: int = 1,
        *,
        images: Sequence[Image] = (),
        lora: Any = None,
        cache_salt: str | None = None,
        kv_transfer_params: Mapping[str, Any] | None = None,
        kv_hints: Any = None,
        **sampling: Any,
    ) -> Request:
        """The adapter and the salt change the model's KV, so a hit across them is caught."""
        self._count += 1
        root = digest(self._weights, lora and (lora.lora_name, lora.lora_path), cache_salt)
        text = Text(prompt, len(prompt) + max_tokens + _SPARE_TOKENS, root, list(images))
        request = Request(f"{self._id_prefix}{self._count}", prompt, max_tokens, text)
        self.requests[request.id] = request
        if kv_transfer_params is not None:
            sampling["extra_args"] = {"kv_transfer_params": dict(kv_transfer_params)}
        if images:
            engine.allow_images(self.scheduler)
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0, **sampling)
        with environment(self._environ):
            engine.add_request(
                self.core,
                request,
                list(images),
                sampling_params=params,
                lora_request=lora,
                cache_salt=cache_salt,
                kv_hints=kv_hints,
            )
        return request

    def abort(self, request: Request) -> None:
        self.core.abort_requests([request.id])
        request.finish_reason = request.finish_reason or "abort"

    def step(self) -> bool:
        """One turn of the engine's loop. Returns whether it gave the model any tokens."""
        if not engine.has_work(self.core):
            return False
        assert not self._is_dead, "an earlier step has stopped this engine"
        self._is_dead = True
        with environment(self._environ):
            replies, model_ran = engine.step(self.core)
        self._is_dead = False
        if model_ran and self._store_seconds:
            self._await_reservations()
        for reply in replies:
            if stats := getattr(reply.scheduler_stats, "kv_connector_stats", None):
                self.stats.append(stats)
            for output in reply.outputs:
                if output.stop_reason == "recomputed" and output.request_id not in self.requests:
                    continue  # a step that was in flight finished it; vLLM's front end ignores this
                request = self.requests[output.request_id]
                request.output += output.new_token_ids
                if output.finish_reason is not None:
                    request.finish_reason = str(output.finish_reason)
                    engine.drop_if_sent_away(self.scheduler, request.id)
        for request_id in self.requests.keys() - self.scheduler.requests.keys():
            request = self.requests[request_id]
            # A scheduler that runs ahead lets go of a request before it says why.
            if request.finish_reason or not engine.has_work(self.core):
                request.finish_reason = request.finish_reason or "dropped"
                del self.requests[request_id]
        return model_ran

    def run(self, until: Callable[[], object] | None = None, timeout: float = 60) -> None:
        """Steps until the engine is idle, or until the condition holds."""
        done = until or (lambda: not engine.has_work(self.core))
        deadline = time.monotonic() + timeout
        while not done():
            if time.monotonic() > deadline:
                raise TimeoutError(f"still waiting after {timeout} s: {[*self.requests.values()]}")
            if not self.step():
                time.sleep(0.001)  # as vLLM does, so that background threads get their turn

    def generate(self, prompt: list[int], max_tokens: int = 1, **options: Any) -> Request:
        """Adds a request, runs until the engine is idle, and checks the answer."""
        request = self.add(prompt, max_tokens, **options)
        self.run()
        assert request.answered, request
        return request

    def dummy_batch(self) -> None:
        """What this rank runs while it is idle and another data-parallel rank is not."""
        for worker in self.workers:
            with worker.process():
                worker.runner.dummy_batch()

    def settle(self) -> None:
        """Runs until the engine is idle, and our connector's ranks have ended their saves."""
        self.run()
        for worker in self.workers:
            for connector in ours_in(worker.connector):
                if connector.worker is not None:
                    with worker.process():
                        connector.worker.drain()

    def forget(self) -> None:
        """Settles, then empties and overwrites the device's cache: only a connector can now hit."""
        self.settle()
        assert self.scheduler.kv_cache_manager.reset_prefix_cache(), "blocks are still held"
        for worker in self.workers:
            worker.synchronize()
            if worker.model is not None:
                assert worker.model.block_0_is_untouched(), "something wrote to the placeholder"
                worker.model.fill(POISON)

    def _await_reservations(self) -> None:
        sides = [c.worker for worker in self.workers for c in ours_in(worker.connector) if c.worker]
        deadline = time.monotonic() + self._store_seconds
        for side in sides:
            while any(save.copies is None for save in side.saves.reading(None)):
                if time.monotonic() > deadline:
                    return
                time.sleep(0.0005)

    def _count_restored(self, call: Call) -> None:
        if call.hook == "update_state_after_alloc":
            request, _, num_external_tokens = call.arguments
            if request.request_id in self.requests:
                self.requests[request.request_id].restored += num_external_tokens
