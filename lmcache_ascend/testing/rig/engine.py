"""Starts the release's own EngineCore, and so its scheduler, on the rig's ranks."""

import copy
import time
from typing import Any
from unittest import mock

import numpy as np
import torch
from vllm import envs
from vllm.multimodal import inputs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine import core as engine_core

from lmcache_ascend.core.groups import Retention
from lmcache_ascend.testing.rig.compat import build, since
from lmcache_ascend.testing.rig.executor import Executor
from lmcache_ascend.testing.rig.requests import Image, Request
from lmcache_ascend.testing.rig.worker import Worker

_LAYOUT = "LBNHC"  # layer, block, slot, head, content


def settle_cache_configs(vllm_config: Any, workers: list[Worker]) -> Any:
    """Updates every config from the ranks' caches, as an engine does at start-up.

    Returns the scheduler's KVCacheConfig.
    """
    configs, groups = [worker.caches.config for worker in workers], workers[0].caches.groups
    for_scheduler = copy.deepcopy(configs[0])
    if hasattr(kv_cache_utils, "generate_scheduler_kv_cache_config"):
        for_scheduler = kv_cache_utils.generate_scheduler_kv_cache_config(configs)
    block_sizes = [
        getattr(group, "kv_cache_spec", group).block_size
        for group, known in zip(for_scheduler.kv_cache_groups, groups, strict=True)
        if known.retention is not Retention.NONE
    ]
    state_spans = [group.span for group in groups if group.retention is Retention.SNAPSHOT]
    for config in (vllm_config, *(worker.vllm_config for worker in workers)):
        cache = config.cache_config
        cache.num_gpu_blocks, cache.block_size = for_scheduler.num_blocks, min(block_sizes)
        if getattr(cache, "kv_cache_layout", "") is None:
            cache.kv_cache_layout = _LAYOUT
        if state_spans:
            cache.mamba_block_size = state_spans[0]
            cache.mamba_cache_mode = "align" if cache.enable_prefix_caching else "none"
    if hasattr(for_scheduler, "hash_block_size"):
        sizes = engine_core.resolve_kv_cache_block_sizes(for_scheduler, vllm_config)
        alignment = engine_core.resolve_cache_hit_alignment_tokens(
            for_scheduler, vllm_config, *sizes
        )
        stages = engine_core.get_pipeline_stages(vllm_config, configs)
        for config in (*configs, for_scheduler):
            config.hash_block_size, config.cache_hit_alignment_tokens = sizes[1], alignment
            config.pipeline_stages, config.kv_cache_layout = stages, _LAYOUT
    return for_scheduler


def start_engine(vllm_config: Any, executor: Executor, kv_cache_config: Any) -> Any:
    class Core(engine_core.EngineCore):
        def _initialize_kv_caches(self, vllm_config: Any) -> Any:
            return (
                kv_cache_config
                if since("0.18")
                else (kv_cache_config.num_blocks, 0, kv_cache_config)
            )

    # Tests share the process, so EngineCore must neither freeze the heap nor cache the environment.
    try:
        with mock.patch.object(engine_core, "freeze_gc_heap", create=True):
            return Core(vllm_config, lambda _: executor, True)
    finally:
        if hasattr(envs, "disable_envs_cache"):
            envs.disable_envs_cache()


def allow_images(scheduler: Any) -> None:
    """Gives the scheduler an encoder budget, which vLLM would take from a model's processor."""
    if not scheduler.max_num_encoder_input_tokens:
        scheduler.max_num_encoder_input_tokens = scheduler.max_num_scheduled_tokens
        scheduler.encoder_cache_manager = EncoderCacheManager(scheduler.max_num_scheduled_tokens)


class _Pixels(dict[str, Any]):
    @classmethod
    def of(cls, image: Image) -> "_Pixels":
        return cls(pixels=torch.tensor(list(image.identifier.encode())))


def add_request(core: Any, request: Request, images: list[Image], **fields: Any) -> None:
    ranges = [inputs.PlaceholderRange(image.offset, image.length) for image in images]
    if since("0.11"):
        fields["mm_features"] = [
            inputs.MultiModalFeatureSpec(_Pixels.of(image), "image", image.identifier, where)
            for image, where in zip(images, ranges, strict=True)
        ]
    elif images:
        fields["mm_inputs"] = [inputs.MultiModalKwargs(_Pixels.of(image)) for image in images]
        fields["mm_hashes"] = [image.identifier for image in images]
        fields["mm_placeholders"] = ranges
    tokens = np.array(request.prompt, dtype=np.int32) if since("0.35") else list(request.prompt)
    absent = ("mm_inputs", "mm_hashes", "mm_placeholders", "pooling_params", "eos_token_id")
    message = build(
        EngineCoreRequest,
        **(dict.fromkeys(absent) | fields),
        request_id=request.id,
        prompt_token_ids=tokens,
        arrival_time=time.time(),
        data_parallel_rank=None,
    )
    core.add_request(*(core.preprocess_add_request(message) if since("0.11") else [message]))


def step(core: Any) -> tuple[list[Any], bool]:
    """One turn of the busy loop: the outputs for the front end, and whether the model ran."""
    outputs, model_ran = core.step() if core.batch_queue is None else core.step_with_batch_queue()
    if hasattr(core, "post_step"):
        core.post_step(model_ran)
    return list((outputs or {}).values()), model_ran


def drop_if_sent_away(scheduler: Any, request_id: str) -> None:
    """Removes a request that a RecomputeScheduler has preempted and sent back to the client.

    Older releases keep its entry for good, and so may never fall idle.
    """
    request = scheduler.requests.get(request_id)
    if request is not None and not request.is_finished():
        del scheduler.requests[request_id]


def has_work(core: Any) -> bool:
    queued = core.batch_queue
    return bool(core.scheduler.has_requests() or getattr(queued, "queue", queued))
