"""Turns the tensors that vLLM registers on a worker into planes, group by group."""

from collections.abc import Mapping
from typing import NamedTuple

from lmcache_ascend.core.groups import Chunking, by_engine_group
from lmcache_ascend.integration.vllm.compat import kv_cache
from lmcache_ascend.integration.vllm.compat.config import parallelism, world_size
from lmcache_ascend.integration.vllm.compat.types import KVCacheConfig, KVCacheSpec, VllmConfig
from lmcache_ascend.integration.vllm.layout.heads import NotByHead, split_by_head
from lmcache_ascend.integration.vllm.layout.ranks import ranks_on_host, worker_rank, workers_on_host
from lmcache_ascend.integration.vllm.layout.shards import count_shards, make_shard
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu.planes import (
    GroupPlanes,
    Paging,
    Plane,
    UnsupportedLayout,
    layer_planes,
    tensors_in,
)
from lmcache_ascend.protocol.messages import Shard

logger = get_logger(__name__)


class RankCaches(NamedTuple):
    planes: dict[int, GroupPlanes]  # for the groups of `shard`, which have layers on this rank
    shard: Shard


def read_caches(
    vllm_config: VllmConfig,
    kv_cache_config: KVCacheConfig | None,
    kv_caches: Mapping[str, object],
    chunking: Chunking,
    reuse_across_tp: bool = False,
) -> RankCaches:
    """Takes what `register_kv_caches` was given. Raises UnsupportedLayout or MissingField."""
    planes, shard = read_layers(vllm_config, kv_cache_config, kv_caches, chunking)
    if reuse_across_tp and (by_head := _by_head(vllm_config, kv_cache_config, planes, chunking)):
        return by_head
    groups = {
        index: GroupPlanes(tuple(plane for layer in layers.values() for plane in layer))
        for index, layers in planes.items()
    }
    return RankCaches(groups, shard)


def read_layers(
    vllm_config: VllmConfig,
    kv_cache_config: KVCacheConfig | None,
    kv_caches: Mapping[str, object],
    chunking: Chunking,
) -> tuple[dict[int, dict[str, list[Plane]]], Shard]:
    """As `read_caches`, with each group's planes by layer."""
    if kv_cache_config is None:
        specs = None
        paging = Paging(vllm_config.cache_config.block_size)
        # A layer without a cache of its own keeps an empty placeholder.
        pagings = {0: {name: paging for name in kv_caches if _addresses(kv_caches, name)}}
    else:
        by_group = [kv_cache.layer_specs(group) for group in kv_cache_config.kv_cache_groups]
        _check_all_grouped(kv_caches, {name for layers in by_group for name in layers})
        specs = _stored_specs(kv_cache_config, chunking)
        pagings = {
            index: {name: _paging(specs[name], kv_cache_config) for name in by_group[index]}
            for index in chunking.extents
        }
    planes = {index: layer_planes(kv_caches, layers) for index, layers in pagings.items() if layers}
    if specs is None and not planes:
        raise UnsupportedLayout("the engine handed over no cache")
    return planes, make_shard(vllm_config, worker_rank(vllm_config), chunking, planes, specs)


def has_one_shard(
    vllm_config: VllmConfig, kv_cache_config: KVCacheConfig | None, chunking: Chunking
) -> bool:
    """Whether all of the engine's ranks hold the same bytes."""
    specs = None if kv_cache_config is None else _stored_specs(kv_cache_config, chunking)
    return count_shards(vllm_config, range(world_size(vllm_config)), specs) == 1


def device_bytes(
    vllm_config: VllmConfig,
    kv_cache_config: KVCacheConfig | None,
    planes: Mapping[int, GroupPlanes],
    chunking: Chunking,
) -> int:
    """About how much KV the deployment's devices on this host hold, judged by this rank's.

    A shard that several ranks of an engine hold counts once, as it does in the pool.
    """
    if not planes:
        return 0
    block_bytes = max(  # vLLM's groups share the blocks
        sum(planes[group].block_bytes for group in stored_as)
        for stored_as in by_engine_group(planes).values()
    )
    if kv_cache_config is None:
        specs, blocks = None, next(iter(planes.values())).planes[0].num_blocks
    else:
        specs, blocks = _stored_specs(kv_cache_config, chunking), kv_cache_config.num_blocks
    ranks = ranks_on_host(vllm_config)
    shards = count_shards(vllm_config, range(ranks), specs)
    return blocks * block_bytes * shards * (workers_on_host(vllm_config) // ranks)


def _by_head(
    vllm_config: VllmConfig,
    kv_cache_config: KVCacheConfig | None,
    planes: Mapping[int, Mapping[str, list[Plane]]],
    chunking: Chunking,
) -> RankCaches | None:
    """None if the rank must keep its own shard. The first rank of each stage logs which."""
    rank = worker_rank(vllm_config)
    is_first = rank % parallelism(vllm_config.parallel_config).tensor_ranks == 0
    specs = None if kv_cache_config is None else _stored_specs(kv_cache_config, chunking)
    try:
        caches = RankCaches(*split_by_head(vllm_config, rank, chunking, planes, specs))
    except NotByHead as error:
        if is_first:
            logger.warning(
                "reuse_across_tp has no effect, and KV is stored as it is without it: %s.", error
            )
        return None
    if is_first:
        logger.info("KV is stored by head, for engines with reuse_across_tp at any TP size.")
    return caches


def _stored_specs(kv_cache_config: KVCacheConfig, chunking: Chunking) -> dict[str, KVCacheSpec]:
    stored = (kv_cache_config.kv_cache_groups[index] for index in chunking.extents)
    return {name: spec for group in stored for name, spec in kv_cache.layer_specs(group).items()}


def _paging(spec: KVCacheSpec, kv_cache_config: KVCacheConfig) -> Paging:
    return Paging(spec.block_size, kv_cache_config.num_blocks, kv_cache.page_sizes(spec))


def _addresses(kv_caches: Mapping[str, object], layer: str) -> set[int]:
    try:
        return {tensor.data_ptr() for tensor in tensors_in(kv_caches[layer])}
    except UnsupportedLayout as error:
        raise UnsupportedLayout(f"layer {layer}: {error}") from None


def _check_all_grouped(kv_caches: Mapping[str, object], grouped: set[str]) -> None:
    """A layer outside the groups must share another's KV, or a hit would leave it unfilled."""
    known = set().union(*(_addresses(kv_caches, name) for name in kv_caches if name in grouped))
    for name in kv_caches:
        if name not in grouped and not _addresses(kv_caches, name) <= known:
            raise UnsupportedLayout(f"layer {name}: its cache belongs to no group of blocks")
