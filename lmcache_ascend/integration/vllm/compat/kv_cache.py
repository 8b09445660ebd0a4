"""Reads vLLM's description of its KV cache, which has had three forms.

Up to 0.11 a connector is given no description, and there is one group. From 0.18 each group has a
spec, whose class says what kind of attention it is. From 0.35 a manager class and its parameters
say that, and each layer has a spec that gives only its format.

A function here raises MissingField if vLLM has renamed what it reads, unless it says otherwise.
"""

from typing import Any, NamedTuple

from lmcache_ascend.integration.vllm.compat.fields import Field, MissingField
from lmcache_ascend.integration.vllm.compat.types import KVCacheConfig, KVCacheGroup, KVCacheSpec

_HAS_STATE = Field("has_mamba_layers", since=18, default=False)


def has_recurrent_layers(kv_cache_config: KVCacheConfig) -> bool:
    return bool(_HAS_STATE.of(kv_cache_config))


def shows_live_block_tables() -> bool:
    """Whether a connector can see which blocks vLLM has freed from a running request. From 0.30."""
    from vllm.v1.core.sched.output import SchedulerOutput

    return "kv_connector_block_state" in SchedulerOutput.__dataclass_fields__


# Groups.

_GROUP_SPEC = Field("kv_cache_spec", until=30)
_MEMBER_SPECS = Field("kv_cache_specs", until=30, only_on="UniformTypeKVCacheSpecs")
_LAYER_SPECS = Field("kv_cache_specs", since=35)
_DISTINCT_SPECS = Field("distinct_specs", since=35)
_MANAGER = Field("manager_config", since=35)
_GROUP_BLOCK_SIZE = Field("block_size", since=35)
_DCP_SHARDED = Field("dcp_sharded", since=35)
_GROUP_CACHEABLE = Field("prefix_cacheable", since=35)
_HOST_RESIDENT = Field("host_resident", since=30, default=False)
_STORED_ON_HOST = Field("store_on_host", since=35, default=False, only_on="AscendMLAAttentionSpec")
_TRANSFERABLE = Field("enable_kv_transfer", since=30, default=True)


class Manager(NamedTuple):
    """How vLLM manages a group's blocks, from 0.35."""

    cls: type
    params: Any  # its members depend on `cls`
    block_size: int
    is_dcp_sharded: bool  # each decode context rank holds a part of every block
    is_prefix_cacheable: bool


def manager(group: KVCacheGroup) -> Manager | None:
    """None before 0.35."""
    if (config := _MANAGER.of(group)) is None:
        return None
    return Manager(
        config.manager_cls,
        config.params,
        _GROUP_BLOCK_SIZE.of(group),
        _DCP_SHARDED.of(group),
        _GROUP_CACHEABLE.of(group),
    )


def layer_specs(group: KVCacheGroup) -> dict[str, KVCacheSpec]:
    """The spec of each of the group's layers on this pipeline stage."""
    if (specs := _LAYER_SPECS.of(group)) is not None:
        return {name: specs[name] for name in group.layer_names}
    shared = _GROUP_SPEC.of(group)
    members = _MEMBER_SPECS.of(shared) or {}
    return {name: members.get(name) or shared for name in group.layer_names}


def specs_on_all_stages(group: KVCacheGroup) -> list[KVCacheSpec]:
    """The specs of the group's layers, with those that other pipeline stages hold."""
    if (specs := _DISTINCT_SPECS.of(group)) is not None:
        return list(specs)
    shared = _GROUP_SPEC.of(group)
    members = _MEMBER_SPECS.of(shared)
    return list(members.values()) if members else [shared]


def is_in_host_memory(group: KVCacheGroup) -> bool:
    return bool(_HOST_RESIDENT.of(group)) or any(
        map(_STORED_ON_HOST.of, specs_on_all_stages(group))
    )


def is_open_to_connectors(group: KVCacheGroup) -> bool:
    return bool(_TRANSFERABLE.of(group))


# What a spec says of the blocks that a request keeps. From 0.35 the manager says this.

_NON_CAUSAL = Field("non_causal", since=30, until=30, default=False, only_on="FullAttentionSpec")
_SPEC_CACHEABLE = Field("prefix_cacheable", since=30, until=30, default=True)
_STATE_MODE = Field("mamba_cache_mode", since=18, until=30, default="none")
_TOKENS_PER_STATE = Field("tokens_per_state", since=30)
_COMPRESS_RATIO = Field("compress_ratio", since=22, until=23, default=1, only_on="MLAAttentionSpec")
_WINDOW = Field("sliding_window")
_EXTRA_WINDOW = Field("extra_retained_tokens", since=30, default=0)


def is_non_causal(spec: KVCacheSpec) -> bool:
    return bool(_NON_CAUSAL.of(spec))


def is_prefix_cacheable(spec: KVCacheSpec) -> bool:
    return bool(_SPEC_CACHEABLE.of(spec))


def keeps_aligned_states(spec: KVCacheSpec) -> bool:
    """For a recurrent layer: whether vLLM keeps its state at block boundaries."""
    return bool(_STATE_MODE.of(spec) == "align")


def block_size_counts_tokens(spec: KVCacheSpec) -> bool:
    """True from 0.30. Before, `block_size` counts stored slots; see `tokens_per_slot`."""
    return _TOKENS_PER_STATE.of(spec) is not None


def tokens_per_slot(spec: KVCacheSpec) -> int:
    """More than one in a compressed cache on 0.22 and 0.23."""
    return max(1, _COMPRESS_RATIO.of(spec))


def retained_tokens(window: object) -> int:
    """How many tokens a sliding window keeps. Takes its spec, or its `Manager.params`.

    From 0.30 that can be more than the window, since a drafter may compute the last tokens of a
    hit again.
    """
    return int(_WINDOW.of(window) + _EXTRA_WINDOW.of(window))


# What a spec says of a layer's bytes.

_KV_HEADS = Field("num_kv_heads", default=0, only_on="AttentionSpec")
_HEAD_SIZE = Field("head_size", only_on="AttentionSpec")
_MAX_TP_SHARDS = Field("max_tp_shards", since=35, only_on="AttentionSpec")
_INDEXER_RANKS = Field("indexer_cp_size", since=35, default=1, only_on="AscendSFAIndexerCacheSpec")
_PAGE_SIZES = ("page_size_bytes", "real_page_size_bytes", "unpadded_page_size_bytes")
_QUANTISATION = (
    Field("kv_quant_mode", since=22, only_on="AttentionSpec"),
    Field("cache_dtype_str", since=11, only_on="MLAAttentionSpec"),
    Field("cache_dtype_str", since=22, only_on="AscendSlidingWindowMLASpec"),
    Field("cache_sparse_sfa_c8", since=30, only_on="AscendMLAAttentionSpec"),
    Field("cache_sparse_sfa_turboquant", since=35, only_on="AscendMLAAttentionSpec"),
    Field("cache_sparse_sfa_hif8", since=35, only_on="AscendMLAAttentionSpec"),
    Field("cache_sparse_li_c8", since=35, only_on="AscendSFAIndexerCacheSpec"),
    Field("cache_sparse_li_c4", since=35, only_on="AscendSFAIndexerCacheSpec"),
)


def kv_heads_on_rank(spec: KVCacheSpec) -> int:
    """0 for a layer that is not attention."""
    return int(_KV_HEADS.of(spec))


def head_size(spec: KVCacheSpec) -> int:
    """For an attention layer."""
    return int(_HEAD_SIZE.of(spec))


def max_tp_shards(spec: KVCacheSpec) -> int | None:
    """Into how many distinct parts tensor ranks can split the layer, if its spec says so."""
    return _MAX_TP_SHARDS.of(spec)


def is_split_indexer(spec: KVCacheSpec) -> bool:
    """Whether it is a sparse model's indexer whose tokens are spread over several ranks."""
    return bool(_INDEXER_RANKS.of(spec) != 1)


def page_sizes(spec: KVCacheSpec) -> set[int]:
    """The bytes in a page, with padding and, from 0.18, without. Never raises."""
    return {getattr(spec, name) for name in _PAGE_SIZES if hasattr(spec, name)}


def quantisation(spec: KVCacheSpec) -> dict[str, str]:
    """The layer's packing switches that are on. Several packings share one dtype and one width.

    Switches are found by the start of their names, so one that a later release adds counts too.
    """
    attributes = vars(spec)
    for field in _QUANTISATION:
        if field.name not in attributes and field.is_expected_on(spec):
            raise MissingField(spec, field.name)
    return {
        name: str(getattr(value, "name", value))
        for name, value in attributes.items()
        if value and (name == "kv_quant_mode" or name.startswith(("cache_dtype", "cache_sparse")))
    }
