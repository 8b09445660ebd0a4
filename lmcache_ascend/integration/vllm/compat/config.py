"""Facts about an engine that releases keep in different places of its configuration.

A function here raises MissingField if vLLM has renamed what it reads, unless it says otherwise.
"""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

from lmcache_ascend.integration.vllm.compat.fields import Field
from lmcache_ascend.integration.vllm.compat.types import (
    LoadConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
)

# Ranks.

_DATA_PARALLEL_INDEX = Field("data_parallel_index", since=18)
_HOSTS_PER_ENGINE = Field("nnodes_within_dp", since=18, default=1)
_PIPELINE_STAGES = Field("pipeline_parallel_size", default=1)
_TENSOR_RANKS = Field("tensor_parallel_size", default=1)
_PREFILL_CONTEXT_RANKS = Field("prefill_context_parallel_size", since=18, default=1)
_DECODE_CONTEXT_RANKS = Field("decode_context_parallel_size", since=11, default=1)
_INTERLEAVE = Field("cp_kv_cache_interleave_size", since=18, default=1)
_DECODE_INTERLEAVE = Field("dcp_kv_cache_interleave_size", since=18, default=1)


class Parallelism(NamedTuple):
    pipeline_stages: int
    tensor_ranks: int
    prefill_ranks: int  # prefill context parallelism
    decode_ranks: int  # decode context parallelism, which reuses the tensor ranks


def data_parallel_index(config: VllmConfig) -> int:
    """Which replica this engine is. Never raises.

    From 0.18, `data_parallel_rank` is 0 on every replica of a dense model.
    """
    index = _DATA_PARALLEL_INDEX.or_default(config.parallel_config)
    return config.parallel_config.data_parallel_rank if index is None else int(index)


def hosts_per_engine(config: VllmConfig) -> int:
    """Over how many hosts --nnodes spreads this engine's ranks. Never raises."""
    return int(_HOSTS_PER_ENGINE.or_default(config.parallel_config))


def world_size(config: VllmConfig) -> int:
    """The workers of this engine, which is one data-parallel rank.

    Never raises MissingField, since a rank needs its number to report that caching is off.
    `parallelism` raises for the same attributes before any key is made.
    """
    sizes = _PIPELINE_STAGES, _TENSOR_RANKS, _PREFILL_CONTEXT_RANKS
    return math.prod(size.or_default(config.parallel_config) for size in sizes)


def parallelism(parallel: ParallelConfig) -> Parallelism:
    sizes = _PIPELINE_STAGES, _TENSOR_RANKS, _PREFILL_CONTEXT_RANKS, _DECODE_CONTEXT_RANKS
    return Parallelism(*(size.of(parallel) for size in sizes))


def interleave_sizes(parallel: ParallelConfig) -> list[int]:
    """The two options that say how many tokens in a row each context rank takes."""
    return [_INTERLEAVE.of(parallel), _DECODE_INTERLEAVE.of(parallel)]


def ranks_per_block(parallel: ParallelConfig) -> int:
    """Over how many ranks the tokens of one attention block are spread."""
    sizes = parallelism(parallel)
    if sizes.prefill_ranks > 1 and _prefill_splits_blocks():
        return sizes.decode_ranks * sizes.prefill_ranks
    return sizes.decode_ranks


def _prefill_splits_blocks() -> bool:
    """Asks vLLM whether two prefill context ranks need one page or two for two blocks of tokens."""
    import torch
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    spec = FullAttentionSpec(block_size=1, num_kv_heads=1, head_size=1, dtype=torch.int8)
    parallel = SimpleNamespace(decode_context_parallel_size=1, prefill_context_parallel_size=2)
    config = SimpleNamespace(
        parallel_config=parallel, model_config=SimpleNamespace(max_model_len=2)
    )
    return bool(spec.max_memory_usage_bytes(config) == spec.page_size_bytes)


# The model.

_ATTENTION = Field("attention_config", since=18)
_NON_CAUSAL = Field("use_non_causal", since=22, default=False)
_DIFFUSION = Field("diffusion_config", since=30)
_CALCULATES_SCALES = Field("calculate_kv_scales", until=23, default=False)
_ARCHITECTURE = Field("model_arch_config", since=18)
_LAYER_OVERRIDES = Field("per_layer_overrides", since=30)
_MODEL_WEIGHTS = Field("model_weights", since=18)  # earlier releases set it only for S3 models
_MODELSLIM = Field("quant_description", since=22, only_on="AscendModelSlimConfig")
_LANGUAGE_MODEL_ONLY = Field("language_model_only", since=18, default=False)


def attention_config(config: VllmConfig) -> Any:
    """None before 0.18."""
    return _ATTENTION.of(config)


def forces_non_causal_attention(config: VllmConfig) -> bool:
    return bool(_NON_CAUSAL.of(attention_config(config)))


def is_diffusion_model(config: VllmConfig) -> bool:
    return bool(_DIFFUSION.of(config))


def calculates_kv_scales(config: VllmConfig) -> bool:
    return bool(_CALCULATES_SCALES.of(config.cache_config))


def has_per_layer_overrides(model: ModelConfig) -> bool:
    """Whether some layers have other dimensions than the model's configuration gives."""
    return bool(_LAYER_OVERRIDES.of(_ARCHITECTURE.of(model)))


def weights_name(model: ModelConfig) -> str:
    """The path, hub id or URL from which vLLM loads the weights."""
    return _MODEL_WEIGHTS.of(model) or model.model


def quant_description(config: VllmConfig) -> dict[str, Any]:
    """How each tensor is quantised. Empty until vllm-ascend has read that from the checkpoint."""
    return dict(_MODELSLIM.of(config.quant_config) or {})


def is_language_model_only(model: ModelConfig) -> bool:
    return bool(_LANGUAGE_MODEL_ONLY.of(model.multimodal_config))


# The draft model.

_HASH_LOOKAHEAD = Field("num_hash_lookahead_tokens", since=35)
_PREFILL_LOOKAHEAD = Field("num_prefill_lookahead_tokens", since=35, default=1)
_DRAFT_MODEL = Field("draft_model_config")
_DRAFT_LOAD = Field("draft_load_config", since=18)
_DRAFT_SUBFOLDER = Field("subfolder", since=35)


def lookahead_tokens(config: VllmConfig) -> int:
    """How many following tokens a draft model's KV depends on."""
    if (tokens := _HASH_LOOKAHEAD.of(config)) is not None:
        return int(tokens)
    drafter = config.speculative_config
    if drafter is None or not drafter.use_eagle():
        return 0
    return int(_PREFILL_LOOKAHEAD.of(config))


def draft_model(config: VllmConfig) -> ModelConfig | None:
    """Methods with no model of their own, such as n-gram, give the target model here."""
    return _DRAFT_MODEL.of(config.speculative_config)


def draft_load_config(config: VllmConfig) -> LoadConfig:
    return _DRAFT_LOAD.of(config.speculative_config) or config.load_config


def draft_subfolder(config: VllmConfig) -> str | None:
    """The folder inside the draft's checkpoint that holds its weights, if one is named."""
    return _DRAFT_SUBFOLDER.of(config.speculative_config)


# Scheduling.

_ASYNC_SCHEDULING = Field("async_scheduling", since=11, default=False)
_V2_RUNNER = Field("use_v2_model_runner", since=22, until=30, default=False)
_EXPLICIT_BLOCK_SIZE = Field("user_specified_block_size", since=18, default=False)


def schedules_async(config: VllmConfig) -> bool:
    return bool(_ASYNC_SCHEDULING.of(config.scheduler_config))


def selects_v2_runner(config: VllmConfig) -> bool:
    """Only 0.22 to 0.30 keep this choice in the configuration. False on any other release."""
    return bool(_V2_RUNNER.of(config))


def has_explicit_block_size(config: VllmConfig) -> bool:
    """Whether the launch line gives --block-size. Never raises."""
    return bool(_EXPLICIT_BLOCK_SIZE.or_default(config.cache_config))
