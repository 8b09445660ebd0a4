"""Reads vLLM's cache groups: how many tokens a block spans, and which blocks a hit needs."""

from collections.abc import Collection

from lmcache_ascend.config import is_true
from lmcache_ascend.core.groups import Group, Retention
from lmcache_ascend.integration.vllm.compat import config, kv_cache
from lmcache_ascend.integration.vllm.compat.fields import is_a
from lmcache_ascend.integration.vllm.compat.types import (
    KVCacheConfig,
    KVCacheGroup,
    KVCacheSpec,
    ParallelConfig,
    VllmConfig,
)
from lmcache_ascend.npu.planes import UnsupportedLayout

# By the name of a group's manager class or, where it has no manager, of its spec's class.
# Chunked local attention frees the blocks before its current chunk, but never one that a step is
# about to complete, so every block can be saved. A load leaves out those that are no longer held.
_RETENTIONS = {
    "FullAttentionManager": Retention.ALL,
    "FullAttentionSpec": Retention.ALL,
    "TQFullAttentionSpec": Retention.ALL,
    "MLAAttentionSpec": Retention.ALL,
    "HiddenStateCacheSpec": Retention.ALL,
    "SinkFullAttentionManager": Retention.ALL,
    "SinkFullAttentionSpec": Retention.ALL,
    "ChunkedLocalAttentionManager": Retention.ALL,
    "ChunkedLocalAttentionSpec": Retention.ALL,
    "SlidingWindowManager": Retention.WINDOW,
    "DFlashSlidingWindowManager": Retention.WINDOW,
    "SlidingWindowSpec": Retention.WINDOW,
    "SlidingWindowMLASpec": Retention.WINDOW,
    "MambaManager": Retention.SNAPSHOT,
    "MambaSpec": Retention.SNAPSHOT,
}
_NOT_A_PREFIX = {
    "CrossAttention": "it attends to an encoder's output",
    "EncoderOnly": "it attends in both directions",
    "RSWA": "what a generated token attends to depends on where the prompt ended",
}
_NO_SNAPSHOTS = (
    "recurrent state can be resumed only from snapshots, which vLLM keeps with "
    "--enable-prefix-caching"
)


def read_groups(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig | None) -> list[Group]:
    """vLLM's cache groups by index, the same in the scheduler and on every rank.

    Raises UnsupportedLayout or MissingField if this engine cannot cache.
    """
    _check_engine(vllm_config)
    parallel = vllm_config.parallel_config
    if kv_cache_config is None:
        model = vllm_config.model_config
        if model.is_hybrid or model.is_attention_free:
            raise UnsupportedLayout(
                "this release of vLLM keeps no snapshots of recurrent state for a connector"
            )
        return [Group(vllm_config.cache_config.block_size * config.ranks_per_block(parallel))]
    groups = []
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        try:
            groups.append(_read_group(group, parallel))
        except UnsupportedLayout as error:
            where = f"layer {group.layer_names[0]}" if group.layer_names else f"group {index}"
            raise UnsupportedLayout(f"{where}: {error}") from None
    if all(group.retention is Retention.NONE for group in groups):
        raise UnsupportedLayout("the model has no cache that a prefix could be resumed from")
    return groups


def nearest_class(cls: type, known: Collection[str]) -> str:
    """The name of the first class among `cls` and its bases that is in `known` or is vLLM's own.

    A platform's subclass keeps the meaning of its base. A subclass that vLLM adds is a new kind.
    """
    names = (c.__name__ for c in cls.__mro__ if c.__name__ in known or c.__module__[:5] == "vllm.")
    return next(names, cls.__name__)


def _check_engine(vllm_config: VllmConfig) -> None:
    """Refuses the options under which restoring a prefix's blocks would not restore the prefix."""
    extra = vllm_config.additional_config or {}
    model = vllm_config.model_config
    several_ranks = config.world_size(vllm_config) > 1
    if is_true(extra.get("enable_kvpp")) and several_ranks:
        raise UnsupportedLayout(
            "enable_kvpp in --additional-config keeps each layer's cache on one rank only"
        )
    if is_true((extra.get("hamming_sparse") or {}).get("enabled")):
        raise UnsupportedLayout(
            "hamming_sparse in --additional-config gives each layer a hash cache that no connector "
            "is handed"
        )
    if model.is_encoder_decoder:
        raise UnsupportedLayout("the model's decoder attends to an encoder's output")
    if (
        getattr(model.hf_text_config, "prefix_lm", False)
        or "PrefixLM" in str(vllm_config.scheduler_config.scheduler_cls)
        or config.is_diffusion_model(vllm_config)
    ):
        raise UnsupportedLayout(
            "the model attends in both directions, so a prefix does not fix its KV"
        )
    launcher = vllm_config.parallel_config.distributed_executor_backend
    if launcher == "external_launcher" and several_ranks:
        raise UnsupportedLayout(
            "--distributed-executor-backend external_launcher runs a scheduler on every rank, and "
            "they could disagree about a hit"
        )


def _read_group(group: KVCacheGroup, parallel: ParallelConfig) -> Group:
    specs = kv_cache.specs_on_all_stages(group)
    if kv_cache.is_in_host_memory(group):
        raise UnsupportedLayout("its cache is in host memory (sparse KV offload or HiSparse)")
    if any(map(kv_cache.is_non_causal, specs)):
        raise UnsupportedLayout("it attends in both directions, so a prefix does not fix its KV")
    if manager := kv_cache.manager(group):
        readings = {_read_manager(manager, parallel)}
    else:
        readings = {_read_spec(spec, parallel) for spec in specs}
    if len(readings) > 1:
        raise UnsupportedLayout("the layers of its group differ in the blocks that they keep")
    reading = readings.pop()
    if reading.retention is not Retention.NONE and not kv_cache.is_open_to_connectors(group):
        raise UnsupportedLayout("a hit needs its cache, which vLLM keeps from connectors")
    return reading


def _read_manager(manager: kv_cache.Manager, parallel: ParallelConfig) -> Group:
    decode_ranks = config.parallelism(parallel).decode_ranks
    span = manager.block_size * (decode_ranks if manager.is_dcp_sharded else 1)
    if not manager.is_prefix_cacheable:
        return Group(span, Retention.NONE)
    retention = _retention_of(manager.cls)
    if retention is Retention.SNAPSHOT and not manager.params.enable_prefix_caching:
        raise UnsupportedLayout(_NO_SNAPSHOTS)
    if retention is Retention.WINDOW:
        return Group(span, retention, kv_cache.retained_tokens(manager.params))
    return Group(span, retention)


def _read_spec(spec: KVCacheSpec, parallel: ParallelConfig) -> Group:
    if not kv_cache.is_prefix_cacheable(spec):
        return Group(spec.block_size, Retention.NONE)
    retention = _retention_of(type(spec))
    if retention is Retention.SNAPSHOT:
        if not kv_cache.keeps_aligned_states(spec):
            raise UnsupportedLayout(f"{_NO_SNAPSHOTS} and --mamba-cache-mode align")
        return Group(spec.block_size, retention)
    if is_a(spec, "ChunkedLocalAttentionSpec") and not kv_cache.shows_live_block_tables():
        raise UnsupportedLayout(
            "this release of vLLM frees the blocks of chunked local attention without telling "
            "connectors; with --disable-hybrid-kv-cache-manager it keeps them"
        )
    span = spec.block_size * config.ranks_per_block(parallel)
    if not kv_cache.block_size_counts_tokens(spec):
        span *= kv_cache.tokens_per_slot(spec) if retention is Retention.ALL else 1
    elif span != spec.block_size and not is_a(spec, "FullAttentionSpec"):
        raise UnsupportedLayout(
            "in this release, vLLM and vllm-ascend disagree on whether "
            "--decode-context-parallel-size lengthens the blocks of local attention"
        )
    if retention is Retention.WINDOW:
        return Group(span, retention, kv_cache.retained_tokens(spec))
    return Group(span, retention)


def _retention_of(cls: type) -> Retention:
    kind = nearest_class(cls, _RETENTIONS)
    if kind in _RETENTIONS:
        return _RETENTIONS[kind]
    for prefix, reason in _NOT_A_PREFIX.items():
        if kind.startswith(prefix):
            raise UnsupportedLayout(f"{reason}, so a prefix does not fix its KV")
    raise UnsupportedLayout(f"its kind of cache, {kind}, is unknown to lmcache-ascend")
