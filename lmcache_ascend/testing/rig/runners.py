"""Calls the worker's hooks in the order in which each release's model runner does.

Where that order lives in a class of vLLM's that needs no model, the class itself is used.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.distributed.parallel_state import get_pp_group
from vllm.forward_context import get_forward_context
from vllm.v1 import outputs

from lmcache_ascend.testing.rig.caches import RankCaches
from lmcache_ascend.testing.rig.compat import since


@dataclass(frozen=True)
class Step:
    """A step on one rank. Each phase queues the model's work on the compute stream."""

    scheduled: Any  # the scheduler's output
    prepare: Callable[[], None]
    forward: Callable[[], None]
    draft: Callable[[], None]
    output: Any  # a ModelRunnerOutput, still without the connector's part

    @property
    def has_tokens(self) -> bool:
        return bool(self.scheduled.total_num_scheduled_tokens)


class Runner:
    """The runner for an engine with no connector, and the base of the others."""

    def __init__(self, vllm_config: Any, caches: RankCaches) -> None:
        self.vllm_config, self.caches = vllm_config, caches
        self.has_drafter = vllm_config.speculative_config is not None
        self.start()

    def start(self) -> None:
        pass

    def execute(self, step: Step) -> Callable[[], Any]:
        """Queues the step. Call the result for the output, once the device has finished it."""
        step.prepare()
        step.forward()
        step.draft()
        return lambda: step.output

    def layer_hooks(self) -> None:
        if has_kv_transfer_group():
            connector = get_kv_transfer_group()
            for name, cache in self.caches.tensors.items():
                connector.wait_for_layer_load(name)
                connector.save_kv_layer(name, cache, SimpleNamespace())

    def dummy_batch(self) -> None:
        """An idle data-parallel rank's step: no metadata is bound, but the layer hooks run."""
        self.layer_hooks()


class ModelRunner092:
    """Stands in for the model runner of 0.9.2rc1, which calls no hook."""

    step: Step

    def initialize_kv_cache(self, kv_cache_config: Any) -> None:
        pass

    def execute_model(self, scheduler_output: Any, intermediate_tensors: Any = None) -> Any:
        self.step.prepare()
        if not self.step.has_tokens:
            return outputs.EMPTY_MODEL_RUNNER_OUTPUT
        self.forward(scheduler_output)
        self.step.draft()
        if get_pp_group().is_last_rank:
            return self.step.output
        from vllm.sequence import IntermediateTensors

        return IntermediateTensors({})

    def forward(self, scheduler_output: Any) -> None:
        self.step.forward()


class PatchedModelRunner092(ModelRunner092):
    """0.9.2rc1 as many images patch it: no hook in a step without tokens, and no registration."""

    def forward(self, scheduler_output: Any) -> None:
        self.maybe_setup_kv_connector(scheduler_output)
        self.step.forward()
        connector, output = get_kv_transfer_group(), self.step.output
        connector.wait_for_save()
        finished = connector.get_finished(scheduler_output.finished_req_ids)
        output.finished_sending, output.finished_recving = finished

    @staticmethod
    def maybe_setup_kv_connector(scheduler_output: Any) -> None:
        get_kv_transfer_group().bind_connector_metadata(scheduler_output.kv_connector_metadata)
        get_kv_transfer_group().start_load_kv(get_forward_context())

    def kv_connector_no_forward(self, scheduler_output: Any) -> None:
        raise AssertionError("the patch defines this, but never calls it")


class Runner092(Runner):
    """0.9.2rc1. It runs the worker class that the launch line names."""

    model_runner_class = ModelRunner092

    def start(self) -> None:
        from vllm.utils import resolve_obj_by_qualname

        parallel = self.vllm_config.parallel_config
        self.worker = object.__new__(resolve_obj_by_qualname(parallel.worker_cls))
        self.worker.vllm_config = self.vllm_config
        self.worker.is_driver_worker = parallel.rank % parallel.tensor_parallel_size == 0
        self.worker.model_runner = self.model_runner_class()
        self.vllm_config.compilation_config.static_forward_context = {
            name: SimpleNamespace(kv_cache=[cache]) for name, cache in self.caches.tensors.items()
        }
        self.worker.initialize_from_config(self.caches.config)

    def execute(self, step: Step) -> Callable[[], Any]:
        self.worker.model_runner.step = step
        output = self.worker.execute_model(step.scheduled)
        return lambda: output


class PatchedRunner092(Runner092):
    model_runner_class = PatchedModelRunner092


class Runner011(Runner):
    """0.11. It saves before the drafter runs, and clears metadata only after a sampled step."""

    def start(self) -> None:
        get_kv_transfer_group().register_kv_caches(self.caches.tensors)

    def execute(self, step: Step) -> Callable[[], Any]:
        connector = get_kv_transfer_group()
        step.prepare()
        connector.bind_connector_metadata(step.scheduled.kv_connector_metadata)
        connector.start_load_kv(get_forward_context())
        if step.has_tokens:
            step.forward()
            self.layer_hooks()
            connector.wait_for_save()
        sent, received = connector.get_finished(step.scheduled.finished_req_ids)
        step.output.kv_connector_output = outputs.KVConnectorOutput(sent, received)
        if step.has_tokens and get_pp_group().is_last_rank:
            step.draft()
            connector.clear_connector_metadata()
        return lambda: step.output


class RunnerV1(Runner):
    """vLLM's first model runner, in 0.18 to 0.30."""

    def start(self) -> None:
        get_kv_transfer_group().register_kv_caches(self.caches.tensors)

    def execute(self, step: Step) -> Callable[[], Any]:
        from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin

        hooks = KVConnectorModelRunnerMixin
        is_last = get_pp_group().is_last_rank
        if since("0.23"):
            get_kv_transfer_group().handle_preemptions(step.scheduled.kv_connector_metadata)
        step.prepare()
        if not step.has_tokens:
            with hooks._get_kv_connector_output(step.scheduled, wait_for_save=False) as results:
                pass
        else:
            # Before 0.23, early stages defer the save too, and then never make it.
            defer = self.has_drafter and (is_last or not since("0.23"))
            with hooks.maybe_get_kv_connector_output(step.scheduled, defer) as results:
                step.forward()
                self.layer_hooks()
            if defer and is_last:
                step.draft()
                hooks.finalize_kv_connector()
        step.output.kv_connector_output = results
        return lambda: step.output


class RunnerV2(Runner):
    """vLLM's second model runner, in 0.35, and in 0.30 if it is asked for."""

    def start(self) -> None:
        from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

        self.hooks = ActiveKVConnector(self.vllm_config, self.caches.tensors)

    def execute(self, step: Step) -> Callable[[], Any]:
        hooks, scheduled = self.hooks, step.scheduled
        if since("0.35") and hooks.next_poll_time() is not None:
            hooks.poll()
        get_kv_transfer_group().handle_preemptions(scheduled.kv_connector_metadata)
        step.prepare()
        if not step.has_tokens:
            output = copy.copy(hooks.no_forward(scheduled))
            return lambda: output
        hooks.pre_forward(scheduled)
        step.forward()
        self.layer_hooks()
        hooks.finish_forward()
        if not since("0.35"):
            step.draft()
            step.output.kv_connector_output = hooks.post_forward(scheduled.finished_req_ids)
            return lambda: step.output
        take_polled_results = hooks.transfer_results_taker() or (lambda output: None)
        defer = self.has_drafter and get_pp_group().is_last_rank
        step.output.kv_connector_output = hooks.post_forward(scheduled.finished_req_ids, defer)
        if defer:
            step.draft()
            hooks.finalize_step()
        return lambda: take_polled_results(step.output) or step.output

    def dummy_batch(self) -> None:
        self.hooks.set_disabled(True)
        self.layer_hooks()
        self.hooks.set_disabled(False)


def runner_for(vllm_config: Any) -> type[Runner]:
    if vllm_config.kv_transfer_config is None and since("0.11"):
        return Runner
    if since("0.35"):
        return RunnerV2
    if since("0.18"):
        return RunnerV1
    return Runner011 if since("0.11") else Runner092
