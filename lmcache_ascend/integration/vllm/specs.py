"""Reads vLLM's cache groups, whose description has had three forms.

The oldest releases give a connector none, and have one group. Later ones give each group a spec,
whose class is its kind. The newest give it a manager with parameters, and a spec for each layer.
"""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from lmcache_ascend.core.groups import Group, Retention
from lmcache_ascend.npu.planes import UnsupportedLayout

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
NO_SNAPSHOTS = (
    "recurrent state can be resumed only from snapshots, which vLLM keeps with "
    "--enable-prefix-caching"
)


def layer_specs(group: Any) -> dict[str, Any]:
    """The spec of each of a group's layers on this pipeline stage."""
    specs = getattr(group, "kv_cache_specs", None)
    if specs is None:
        specs = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: specs.get(name) or group.kv_cache_spec for name in group.layer_names}


def nearest_class(cls: type, known: Collection[str]) -> str:
    """The name of the class in `known`, or else in vLLM itself, that `cls` is closest to.

    A platform's subclasses keep the meaning of their base. vLLM's own are new kinds.
    """
    names = (c.__name__ for c in cls.__mro__ if c.__name__ in known or c.__module__[:5] == "vllm.")
    return next(names, cls.__name__)


def read_group(group: Any, parallel_config: Any) -> Group:
    specs = _whole_group_specs(group)
    if getattr(group, "host_resident", False) or _any(specs, "store_on_host"):
        raise UnsupportedLayout("its cache is in host memory (sparse KV offload or HiSparse)")
    if _any(specs, "non_causal"):
        raise UnsupportedLayout("it attends in both directions, so a prefix does not fix its KV")
    if hasattr(group, "manager_config"):
        readings = {_read_manager(group, parallel_config)}
    else:
        readings = {_read_spec(spec, parallel_config) for spec in specs}
    if len(readings) > 1:
        raise UnsupportedLayout("the layers of its group differ in the blocks that they keep")
    reading = readings.pop()
    if reading.retention is not Retention.NONE and not getattr(group, "enable_kv_transfer", True):
        raise UnsupportedLayout("a hit needs its cache, which vLLM keeps from connectors")
    return reading


def _whole_group_specs(group: Any) -> list[Any]:
    if hasattr(group, "distinct_specs"):
        return list(group.distinct_specs)
    members = getattr(group.kv_cache_spec, "kv_cache_specs", None)
    return list(members.values()) if members else [group.kv_cache_spec]


def _any(specs: list[Any], flag: str) -> bool:
    return any(getattr(spec, flag, False) for spec in specs)


def _read_manager(group: Any, parallel_config: Any) -> Group:
    span = group.block_size
    if group.dcp_sharded:
        span *= parallel_config.decode_context_parallel_size
    if not group.prefix_cacheable:
        return Group(span, Retention.NONE)
    retention = _retention_of(group.manager_config.manager_cls)
    params = group.manager_config.params
    if retention is Retention.SNAPSHOT and not params.enable_prefix_caching:
        raise UnsupportedLayout(NO_SNAPSHOTS)
    return Group(span, retention, _window(retention, params))


def _read_spec(spec: Any, parallel_config: Any) -> Group:
    if not getattr(spec, "prefix_cacheable", True):
        return Group(spec.block_size, Retention.NONE)
    retention = _retention_of(type(spec))
    if retention is Retention.SNAPSHOT:
        if getattr(spec, "mamba_cache_mode", "none") != "align":
            raise UnsupportedLayout(f"{NO_SNAPSHOTS} and --mamba-cache-mode align")
        return Group(spec.block_size, retention)
    if _is_a(spec, "ChunkedLocalAttentionSpec") and not _shows_live_tables():
        raise UnsupportedLayout(
            "this release of vLLM frees the blocks of chunked local attention without telling "
            "connectors; with --disable-hybrid-kv-cache-manager it keeps them"
        )
    span = spec.block_size * context_ranks(parallel_config)
    # Where `tokens_per_state` exists, `block_size` counts tokens. Before, it counted stored slots.
    if not hasattr(spec, "tokens_per_state"):
        span *= max(1, getattr(spec, "compress_ratio", 1)) if retention is Retention.ALL else 1
    elif span != spec.block_size and not _is_a(spec, "FullAttentionSpec"):
        raise UnsupportedLayout(
            "in this release, vLLM and vllm-ascend disagree on whether "
            "--decode-context-parallel-size lengthens the blocks of local attention"
        )
    return Group(span, retention, _window(retention, spec))


def _is_a(spec: Any, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(spec).__mro__)


def _shows_live_tables() -> bool:
    from vllm.v1.core.sched.output import SchedulerOutput

    return "kv_connector_block_state" in SchedulerOutput.__dataclass_fields__


def _retention_of(cls: type) -> Retention:
    kind = nearest_class(cls, _RETENTIONS)
    if kind in _RETENTIONS:
        return _RETENTIONS[kind]
    for prefix, reason in _NOT_A_PREFIX.items():
        if kind.startswith(prefix):
            raise UnsupportedLayout(f"{reason}, so a prefix does not fix its KV")
    raise UnsupportedLayout(f"its kind of cache, {kind}, is unknown to lmcache-ascend")


def _window(retention: Retention, policy: Any) -> int:
    """The extra tokens count, because a drafter may compute the last ones of a hit again."""
    if retention is not Retention.WINDOW:
        return 0
    return int(policy.sliding_window + getattr(policy, "extra_retained_tokens", 0))


def context_ranks(parallel_config: Any) -> int:
    """Over how many ranks an attention block's tokens are spread."""
    ranks = getattr(parallel_config, "decode_context_parallel_size", 1)
    prefill_ranks = getattr(parallel_config, "prefill_context_parallel_size", 1)
    return int(ranks * prefill_ranks if prefill_ranks > 1 and _prefill_splits_blocks() else ranks)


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
