"""Decides which ranks hold identical bytes, and names each distinct slice of the cache.

Two ranks that are wrongly taken for one give a wrong answer, and two that are wrongly kept apart
only cost memory. So every doubt keeps them apart.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping

from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.integration.vllm.compat import config, kv_cache
from lmcache_ascend.integration.vllm.compat.ascend import platform_release
from lmcache_ascend.integration.vllm.compat.types import KVCacheSpec, ModelConfig, VllmConfig
from lmcache_ascend.integration.vllm.layout.groups import nearest_class
from lmcache_ascend.npu.planes import Plane
from lmcache_ascend.protocol.messages import GroupShape, Shard

_LATENT_SPECS = ("MLAAttentionSpec", "SlidingWindowMLASpec")
_DENSE_SPECS = ("AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec")
_KV_HEADS_KEY = re.compile(r"(kv|key_value)_?heads?|head_kv|(attention|query)_group")


def make_shard(
    vllm_config: VllmConfig,
    rank: int,
    chunking: Chunking,
    planes: Mapping[int, Mapping[str, list[Plane]]],
    specs: Mapping[str, KVCacheSpec] | None,
) -> Shard:
    """Names this rank's part of the cache. Ranks with equal fingerprints share stored objects.

    `planes` are by group, then by layer. `specs` are by layer, where the release has any.
    """
    return name_shard(vllm_config, _slice_of(vllm_config, rank, specs), chunking, planes, specs)


def name_shard(
    vllm_config: VllmConfig,
    part: str,
    chunking: Chunking,
    planes: Mapping[int, Mapping[str, list[Plane]]],
    specs: Mapping[str, KVCacheSpec] | None,
) -> Shard:
    """All that is hashed here is part of the stored format, down to the wording of `part`."""
    flags = byte_order_flags(vllm_config)
    shapes, groups = [], []
    for index, layers in planes.items():
        group, extent = chunking.groups[index], chunking.extents[index]
        size = sum(p.row_bytes * p.rows_per_block for layer in layers.values() for p in layer)
        shapes.append(GroupShape(index, extent, size))
        rows = [
            [
                name,
                kv_cache.quantisation(specs[name]) if specs else {},
                [_row(plane) for plane in layer],
            ]
            for name, layer in layers.items()
        ]
        groups.append([index, group.span, group.retention.value, extent.tail_blocks, rows])
    described = json.dumps([chunking.tokens, part, flags, groups], sort_keys=True)
    fingerprint = hashlib.sha256(described.encode()).digest()[:16]
    return Shard(fingerprint, tuple(shapes), _in_words(chunking, planes, part, flags))


def count_shards(
    vllm_config: VllmConfig, ranks: range, specs: Mapping[str, KVCacheSpec] | None
) -> int:
    """How many distinct shards these ranks hold."""
    stages = config.parallelism(vllm_config.parallel_config)[0]
    per_stage = config.world_size(vllm_config) // stages
    return len({(rank // per_stage, _slice_of(vllm_config, rank, specs)) for rank in ranks})


def models_of(vllm_config: VllmConfig) -> list[ModelConfig]:
    """The target, and the draft if there is one."""
    draft = config.draft_model(vllm_config)
    return [vllm_config.model_config, *([draft] if draft else [])]


def is_dense(spec: KVCacheSpec) -> bool:
    """Whether the layer caches plain K and V, which tensor ranks divide by head."""
    return nearest_class(type(spec), _LATENT_SPECS + _DENSE_SPECS) in _DENSE_SPECS


def kv_head_counts(model_config: ModelConfig) -> set[int]:
    """Every number of KV heads that some layer may have, or just 0 if that is unknown.

    One number is not enough, since some models give their window layers more heads.
    """
    if config.has_per_layer_overrides(model_config):
        return {0}
    others = _head_counts(model_config.hf_text_config.to_dict())
    return {model_config.get_total_num_kv_heads(), *others}


def _row(plane: Plane) -> list[str | int]:
    return [_dtype(plane), plane.rows_per_block, *plane.tensor.shape[1:]]


def _dtype(plane: Plane) -> str:
    return str(plane.tensor.dtype).removeprefix("torch.")


def byte_order_flags(vllm_config: VllmConfig) -> dict[str, str]:
    """What changes the bytes of a block, and may leave its shape and dtype as they are.

    vllm-ascend's release counts, since the same int8 tensors are plain in one and tiled in another.
    """
    extra = vllm_config.additional_config or {}
    torchair = extra.get("torchair_graph_config") or {}
    flags = {
        "vllm-ascend": platform_release(),
        "nz": extra.get("enable_kv_nz") or torchair.get("enable_kv_nz"),
        "torchair": torchair.get("enabled"),
        "cache dtype": extra.get("kv_cache_dtype") or vllm_config.cache_config.cache_dtype,
        "quantisation": vllm_config.model_config.quantization,
    }
    return {name: str(value) for name, value in flags.items() if value and value != "auto"}


def _slice_of(vllm_config: VllmConfig, rank: int, specs: Mapping[str, KVCacheSpec] | None) -> str:
    """Which part of its layers a rank holds. Pipeline stages differ in their layers' names."""
    parallel = vllm_config.parallel_config
    _, tensor_ranks, prefill_ranks, decode_ranks = config.parallelism(parallel)
    if prefill_ranks * decode_ranks > 1:
        interleave = config.interleave_sizes(parallel)
        return (
            f"rank {rank % (tensor_ranks * prefill_ranks)} of TP {tensor_ranks}, "
            f"PCP {prefill_ranks}, DCP {decode_ranks}, interleaved by {interleave}"
        )
    slices = _tensor_slices(vllm_config, specs)
    if not slices or tensor_ranks % slices:
        slices = tensor_ranks
    # vLLM gives the copies of one head to neighbouring ranks.
    return f"slice {rank % tensor_ranks // (tensor_ranks // slices) + 1} of {slices}"


def _tensor_slices(vllm_config: VllmConfig, specs: Mapping[str, KVCacheSpec] | None) -> int:
    """Into how many parts any number of tensor ranks can split the cache, or 0 if unknown."""
    if (vllm_config.additional_config or {}).get("enable_dsa_cp"):
        return 0
    models = models_of(vllm_config)
    if specs is None:
        return math.lcm(*(1 if model.use_mla else _kv_heads(model) for model in models))
    heads: dict[int, int] = {}
    for model in models:
        if not model.use_mla:
            size = model.get_head_size()
            heads[size] = math.lcm(heads.get(size, 1), _kv_heads(model))
    return math.lcm(*(_layer_slices(spec, heads) for spec in specs.values()))


def _layer_slices(spec: KVCacheSpec, heads_by_head_size: Mapping[int, int]) -> int:
    if kv_cache.kv_heads_on_rank(spec) != 1 or kv_cache.is_split_indexer(spec):
        return 0
    if declared := kv_cache.max_tp_shards(spec):
        return int(declared)
    if nearest_class(type(spec), _LATENT_SPECS + _DENSE_SPECS) in _LATENT_SPECS:
        return 1
    # The spec gives only this rank's one head. The total comes from the configuration of the model,
    # target or draft, whose heads have this size.
    return heads_by_head_size.get(kv_cache.head_size(spec), 0) if is_dense(spec) else 0


def _kv_heads(model_config: ModelConfig) -> int:
    """A common multiple of all layers' numbers of KV heads, or 0 if unknown."""
    return math.lcm(*kv_head_counts(model_config))


def _head_counts(value: object, key: str = "") -> Iterator[int]:
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from _head_counts(member, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _head_counts(member, key)
    elif isinstance(value, int) and value > 0 and _KV_HEADS_KEY.search(key):
        yield value


def _in_words(
    chunking: Chunking,
    planes: Mapping[int, Mapping[str, list[Plane]]],
    part: str,
    flags: Mapping[str, str],
) -> str:
    groups = []
    for index, layers in planes.items():
        group = chunking.groups[index]
        rows = dict.fromkeys(
            f"{_dtype(plane)}[{'x'.join(map(str, plane.tensor.shape[1:]))}]"
            for layer in layers.values()
            for plane in layer
        )
        groups.append(
            f"{len(layers)} layers of {' + '.join(rows)}, {group.span} tokens a block, "
            f"keeping {group.retention.value}"
        )
    switches = [f"{name} {value}" for name, value in flags.items()]
    return "; ".join([part, *groups, *switches])
