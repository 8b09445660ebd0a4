"""When each of upstream's effects applies. Each function mirrors a check in upstream's source."""

import os

from lmcache_ascend.core.labels import Role
from lmcache_ascend.integration.vllm.compat import ascend, config, releases
from lmcache_ascend.integration.vllm.compat.releases import SchedulerLoop
from lmcache_ascend.integration.vllm.launch.line import Launch


def has_c8(launch: Launch) -> bool:
    has_scales = launch.schemes("k_proj.kv_cache_scale")
    return launch.quantisation.get("kv_cache_type") == "C8" and bool(has_scales)


def has_w8a8_mix(launch: Launch) -> bool:
    return "W8A8_MIX" in launch.schemes(".weight")


def _is_sparse(launch: Launch) -> bool:
    return hasattr(launch.model.hf_text_config, "index_topk")


def is_plain_mla(launch: Launch) -> bool:
    return bool(launch.model.use_mla) and not _is_sparse(launch)


def has_fa_quant(launch: Launch) -> bool:
    is_asked_for = is_plain_mla(launch) and launch.cache_dtype in ("int8", "fp8")
    is_on = is_asked_for or launch.release not in ascend.FA_QUANT_NEEDS_CACHE_DTYPE
    return bool(launch.quantisation.get("fa_quant_type")) and is_on


def has_mlapo(launch: Launch) -> bool:
    is_enabled = True
    if launch.release in ascend.MLAPO_HAS_VARIABLE:
        is_enabled = os.environ.get("VLLM_ASCEND_ENABLE_MLAPO", "1") != "0"
    if launch.release in ascend.MLAPO_HAS_OPTION:
        is_enabled = launch.option("enable_mlapo", is_enabled)
    schemes = {"W8A8"}
    if launch.release in ascend.MLAPO_TAKES_DYNAMIC_W8A8:
        schemes.add("W8A8_DYNAMIC")
    return is_plain_mla(launch) and is_enabled and bool(schemes & launch.schemes("q_a_proj.weight"))


def mlapo_cannot_prefill(launch: Launch) -> bool:
    engine = launch.vllm_config
    keeps_weights = engine.scheduler_config.max_num_batched_tokens > 1024 or (
        launch.release in ascend.MLAPO_KEEPS_WEIGHTS_ON_REQUEST
        and (
            launch.option("mlapo_keep_prefill_weights")
            or config.parallelism(engine.parallel_config).decode_ranks > 1
        )
    )
    can_prefill = launch.release in ascend.MLAPO_CAN_PREFILL and keeps_weights
    return has_mlapo(launch) and not can_prefill


def has_float_sparse_prolog(launch: Launch) -> bool:
    """Whether a sparse layer has float projections, and a quantised or a shared indexer."""
    hf_config = launch.model.hf_text_config
    pattern = getattr(hf_config, "index_topk_pattern", None)
    shares_indexers = getattr(hf_config, "index_topk_freq", 1) > 1 or pattern
    return (
        _is_sparse(launch)
        and launch.schemes("q_a_proj.weight") <= {"FLOAT"}
        and bool(shares_indexers or launch.schemes("indexer.wq_b.weight") - {"FLOAT"})
    )


def has_dsa_cp(launch: Launch) -> bool:
    if launch.release not in ascend.DSA_CP_HAS_OPTION:
        return _is_sparse(launch) and os.environ.get("VLLM_ASCEND_ENABLE_FLASHCOMM1", "0") != "0"
    return _is_sparse(launch) and bool(launch.option("enable_dsa_cp"))


def could_fuse_mla_prolog(launch: Launch) -> bool:
    hf_config = launch.model.hf_text_config
    return (
        is_plain_mla(launch)
        and bool(getattr(hf_config, "q_lora_rank", None))
        and hf_config.hidden_size in (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
        and "bfloat16" in str(launch.model.dtype)
    )


def has_stages_on_v1_runner(launch: Launch) -> bool:
    has_stages = launch.vllm_config.parallel_config.pipeline_parallel_size > 1
    return has_stages and not config.selects_v2_runner(launch.vllm_config)


def loses_pipeline_tokens(launch: Launch) -> bool:
    return (
        has_stages_on_v1_runner(launch)
        and config.schedules_async(launch.vllm_config)
        and (
            launch.role == Role.PRODUCER
            or launch.release not in ascend.KV_BOTH_SENDS_PIPELINE_TOKENS
        )
    )


def caches_states(launch: Launch) -> bool:
    return launch.is_hybrid and bool(launch.vllm_config.cache_config.enable_prefix_caching)


def runs(launch: Launch, loop: SchedulerLoop) -> bool:
    return releases.scheduler_loop(launch.vllm_config) is loop


def has_torchair(launch: Launch) -> bool:
    return bool(launch.option("torchair_graph_config", {}).get("enabled"))


def drafts_by(launch: Launch) -> str | None:
    drafter = launch.vllm_config.speculative_config
    return None if drafter is None else str(drafter.method)


def drafts_like_eagle(launch: Launch) -> bool:
    drafter = launch.vllm_config.speculative_config
    return drafter is not None and drafter.use_eagle()


def accepts_client_embeddings(launch: Launch) -> bool:
    """Whether `enable_mm_embeds`, once vLLM sets it, lets a client send embeddings."""
    if launch.model.multimodal_config is None:
        return False
    can_refuse = launch.release in ascend.LANGUAGE_MODEL_ONLY_STOPS_EMBEDS
    return not (can_refuse and config.is_language_model_only(launch.model))


def mixes_layers(launch: Launch) -> bool:
    return len(set(getattr(launch.model.hf_text_config, "layer_types", None) or ())) > 1
