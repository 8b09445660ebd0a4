"""What vllm-ascend 0.9.2rc1 lacks for a connector, as classes to name on the launch line.

    --worker-cls lmcache_ascend.integration.vllm.ascend_0_9_2.Worker

and, if AscendScheduler is enabled, inside "ascend_scheduler_config":

    "scheduler_cls": "lmcache_ascend.integration.vllm.ascend_0_9_2.AscendScheduler"
"""

import copy
import inspect
from functools import cache
from typing import Any

from vllm.attention.layer import Attention
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.forward_context import get_forward_context, set_forward_context
from vllm_ascend.core import scheduler
from vllm_ascend.worker.worker_v1 import NPUWorker

from lmcache_ascend.integration.vllm.compat.types import KVCacheConfig, Request
from lmcache_ascend.integration.vllm.mla_0_9_2 import MLAAfterHit, causal_mask


class Worker(NPUWorker):
    """Calls the connector's worker hooks, which this release's model runner does not.

    Some images have a runner that was patched to call some of the hooks. Those calls are left out.
    """

    def load_model(self) -> None:
        super().load_model()
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            if isinstance(layer, Attention) and MLAAfterHit.can_replace(layer.impl):
                layer.impl = MLAAfterHit(layer.impl, self.model_runner)

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        super().initialize_from_config(kv_cache_config)
        if has_kv_transfer_group() and not self._runner_calls("register_kv_caches"):
            layers = self.vllm_config.compilation_config.static_forward_context
            names = [
                name for group in kv_cache_config.kv_cache_groups for name in group.layer_names
            ]
            caches = {name: layers[name].kv_cache[0] for name in names}
            get_kv_transfer_group().register_kv_caches(caches)

    def execute_model(self, scheduler_output: Any) -> Any:
        causal_mask.cache_clear()
        if not has_kv_transfer_group():
            return super().execute_model(scheduler_output)
        has_tokens = scheduler_output.total_num_scheduled_tokens > 0
        patch = "maybe_setup_kv_connector" if has_tokens else "kv_connector_no_forward"
        if self._runner_calls(patch):
            output = super().execute_model(scheduler_output)
        else:
            output = self._execute_between_hooks(scheduler_output)
        if not (has_tokens and self._runner_calls("clear_connector_metadata")):
            get_kv_transfer_group().clear_connector_metadata()
        return output

    def _execute_between_hooks(self, scheduler_output: Any) -> Any:
        connector = get_kv_transfer_group()
        connector.bind_connector_metadata(scheduler_output.kv_connector_metadata)
        with set_forward_context(None, self.vllm_config):
            connector.start_load_kv(get_forward_context())
        output = super().execute_model(scheduler_output)
        if scheduler_output.total_num_scheduled_tokens:
            connector.wait_for_save()
        sent, received = connector.get_finished(scheduler_output.finished_req_ids)
        if output is not None and (sent or received):
            output = copy.copy(output)  # vLLM returns one shared object for all empty steps
            output.finished_sending, output.finished_recving = sent, received
        return output

    def _runner_calls(self, name: str) -> bool:
        runner: type = type(self.model_runner)
        return name in _names_used_by(runner)


@cache
def _names_used_by(runner: type) -> frozenset[str]:
    """Every global and attribute name that the runner's methods use.

    Looking for the patch's methods would not do, since the common patch defines one that it never
    calls.
    """
    methods = inspect.getmembers(runner, inspect.isfunction)
    return frozenset(
        name for _, method in methods for name in inspect.unwrap(method).__code__.co_names
    )


class AscendScheduler(scheduler.AscendScheduler):
    """Keeps a connector's hit.

    For each waiting request the base class looks in the local cache, asks the connector, and then
    overwrites the sum with a second local lookup. Here the second lookup includes the hit.
    """

    connector: Any
    kv_cache_manager: Any

    def schedule(self) -> Any:
        connector, manager = self.connector, self.kv_cache_manager
        self._hit_tokens = 0
        if connector is None or self.scheduler_config.chunked_prefill_enabled:
            return super().schedule()
        second_lookup_is_next = False

        def ask_connector(request: Request, num_local_tokens: int) -> tuple[int, bool]:
            nonlocal second_lookup_is_next
            hit, is_async = connector.get_num_new_matched_tokens(request, num_local_tokens)
            self._hit_tokens, second_lookup_is_next = hit, not is_async
            return hit, is_async

        def look_locally(request: Request) -> tuple[Any, int]:
            nonlocal second_lookup_is_next
            blocks, num_local_tokens = manager.get_computed_blocks(request)
            if not second_lookup_is_next:
                self._hit_tokens = 0
            second_lookup_is_next = False
            return blocks, num_local_tokens + self._hit_tokens

        self.connector = _Proxy(connector, get_num_new_matched_tokens=ask_connector)
        self.kv_cache_manager = _Proxy(manager, get_computed_blocks=look_locally)
        try:
            return super().schedule()
        finally:
            self.connector, self.kv_cache_manager = connector, manager

    def _check_watermark_for_prefill(
        self, request: Request, num_new_tokens: int, *rest: Any
    ) -> Any:
        needing_blocks = num_new_tokens + self._hit_tokens
        return super()._check_watermark_for_prefill(request, needing_blocks, *rest)


class _Proxy:
    """Forwards every attribute to the original object, except the given methods."""

    def __init__(self, original: object, **methods: object) -> None:
        self._original = original
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
