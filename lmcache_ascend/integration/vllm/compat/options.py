"""vLLM's options that change the bytes of KV, each with the releases that have it.

The names and values that these functions return go into every key. An option is left out while it
is unset or "auto", so adding one to a list keeps the keys of every engine that does not use it.
Each function raises MissingField if vLLM has renamed an option.
"""

from collections.abc import Mapping
from typing import Any

from lmcache_ascend.integration.vllm.compat.config import attention_config
from lmcache_ascend.integration.vllm.compat.fields import Field
from lmcache_ascend.integration.vllm.compat.types import ModelConfig, VllmConfig

_MODEL = (
    Field("dtype"),
    Field("quantization"),
    Field("quantization_config", since=22),
    Field("disable_sliding_window"),
    Field("override_attention_dtype", until=23),
    Field("model_impl"),
    Field("model_class_overrides", since=30),
    Field("code_revision"),
)
_MULTIMODAL_CONFIG = Field("multimodal_config")
_MULTIMODAL = (
    Field("mm_processor_kwargs"),
    Field("media_io_kwargs"),
    Field("mm_encoder_attn_dtype", since=22),
    Field("mm_encoder_fp8_scale_path", since=22),
    Field("video_pruning_rate", since=11),
)
_VIDEO_PRUNING = (Field("video_pruning_method", since=30),)
_CACHE = (
    Field("cache_dtype"),
    Field("kv_cache_dtype_skip_layers", since=22),
    Field("mamba_cache_dtype", since=11),
    Field("mamba_ssm_cache_dtype", since=11),
    Field("kv_sharing_fast_prefill", since=11),
    Field("use_replayssm", since=30),
)
_ATTENTION = (Field("indexer_kv_dtype", since=30),)
_DRAFT = (Field("method"), Field("kv_cache_dtype", since=30), Field("parallel_drafting", since=18))
_LORA_DTYPE = Field("lora_dtype")
_LORA = (
    Field("target_modules", since=22),
    Field("enable_tower_connector_lora", since=18),
    Field("enable_mixed_moe_lora_format", since=22),
    Field("enable_moe_shared_loras", since=30),
)
# Keys of --additional-config, over all releases. They are the operator's own JSON, in which a
# renamed option cannot be told from one that is not set.
_ASCEND = (
    "enable_kv_nz",
    "enable_sparse_c8",
    "enable_sparse_sfa_c8",
    "enable_sparse_li_c8",
    "c8_enable_reshape_optim",
    "fp8_mode",
    "hamming_sparse",
)


def of_model(model: ModelConfig) -> dict[str, Any]:
    multimodal = _MULTIMODAL_CONFIG.of(model)
    options = _read(model, _MODEL) | _read(multimodal, _MULTIMODAL)
    if "video_pruning_rate" in options:
        options |= _read(multimodal, _VIDEO_PRUNING)
    return options


def of_cache(config: VllmConfig) -> dict[str, Any]:
    """vLLM's and vllm-ascend's options for the format of the cache."""
    ascend = config.additional_config or {}
    torchair = ascend.get("torchair_graph_config") or {}  # up to 0.11
    return {
        **_read(config.cache_config, _CACHE),
        **_read(attention_config(config), _ATTENTION),
        **_chosen({name: ascend.get(name) for name in _ASCEND}),
        **_chosen({"enable_kv_nz": torchair.get("enable_kv_nz")}),
    }


def of_drafting(config: VllmConfig) -> dict[str, Any]:
    return _read(config.speculative_config, _DRAFT)


def of_lora(config: VllmConfig) -> dict[str, Any]:
    return _read(config.lora_config, _LORA)


def lora_dtype(config: VllmConfig) -> str:
    return str(_LORA_DTYPE.of(config.lora_config))


def _read(owner: object, fields: tuple[Field, ...]) -> dict[str, Any]:
    return _chosen({field.name: field.of(owner) for field in fields})


def _chosen(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value and value != "auto"}
