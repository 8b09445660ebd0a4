"""Turns what vLLM says and hands over into groups, planes and a shard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmcache_ascend.core.groups import Chunking, Group, Retention
from lmcache_ascend.integration.vllm.shards import make_shard
from lmcache_ascend.integration.vllm.specs import context_ranks, layer_specs, read_group
from lmcache_ascend.npu.planes import (
    GroupPlanes,
    Paging,
    UnsupportedLayout,
    layer_planes,
    tensors_in,
)
from lmcache_ascend.store.protocol import Shard

_PAGE_SIZES = ("page_size_bytes", "real_page_size_bytes", "unpadded_page_size_bytes")


def world_size(vllm_config: Any) -> int:
    """The workers of this engine, which is one data-parallel rank."""
    parallel = vllm_config.parallel_config
    prefill_ranks = getattr(parallel, "prefill_context_parallel_size", 1)
    return int(parallel.pipeline_parallel_size * prefill_ranks * parallel.tensor_parallel_size)


def worker_rank(vllm_config: Any) -> int:
    """vLLM's rank within the engine: by pipeline stage, then prefill context, then tensor rank."""
    return int(vllm_config.parallel_config.rank % world_size(vllm_config))


def workers_on_host(vllm_config: Any) -> int:
    """The deployment's workers on this host, those of its other data-parallel engines included."""
    parallel = vllm_config.parallel_config
    per_engine = world_size(vllm_config) // getattr(parallel, "nnodes_within_dp", 1)
    workers = max(1, per_engine) * max(1, parallel.data_parallel_size_local)
    # Ray spreads an engine over hosts without saying so in its configuration.
    if parallel.distributed_executor_backend == "ray":
        workers = min(workers, len(list(Path("/dev").glob("davinci[0-9]*"))) or workers)
    return int(workers)


def read_groups(vllm_config: Any, kv_cache_config: Any) -> list[Group]:
    """vLLM's cache groups by index, the same in the scheduler and on every rank."""
    _check_engine(vllm_config)
    parallel = vllm_config.parallel_config
    if kv_cache_config is None:
        model = vllm_config.model_config
        if getattr(model, "is_hybrid", False) or getattr(model, "is_attention_free", False):
            raise UnsupportedLayout(
                "this release of vLLM keeps no snapshots of recurrent state for a connector"
            )
        return [Group(vllm_config.cache_config.block_size * context_ranks(parallel))]
    groups = []
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        try:
            groups.append(read_group(group, parallel))
        except UnsupportedLayout as error:
            where = f"layer {group.layer_names[0]}" if group.layer_names else f"group {index}"
            raise UnsupportedLayout(f"{where}: {error}") from None
    if all(group.retention is Retention.NONE for group in groups):
        raise UnsupportedLayout("the model has no cache that a prefix could be resumed from")
    return groups


def _check_engine(vllm_config: Any) -> None:
    """Refuses the options under which blocks are not all that a prefix leaves behind."""
    extra = vllm_config.additional_config or {}
    model = vllm_config.model_config
    several_ranks = world_size(vllm_config) > 1
    if _is_on(extra.get("enable_kvpp")) and several_ranks:
        raise UnsupportedLayout(
            "enable_kvpp in --additional-config keeps each layer's cache on one rank only"
        )
    if _is_on((extra.get("hamming_sparse") or {}).get("enabled")):
        raise UnsupportedLayout(
            "hamming_sparse in --additional-config gives each layer a hash cache that no connector "
            "is handed"
        )
    if getattr(model, "is_encoder_decoder", False):
        raise UnsupportedLayout("the model's decoder attends to an encoder's output")
    if (
        getattr(model.hf_text_config, "prefix_lm", False)
        or "PrefixLM" in str(vllm_config.scheduler_config.scheduler_cls)
        or getattr(vllm_config, "diffusion_config", None)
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


def _is_on(value: object) -> bool:
    return bool(value) and str(value).lower() not in ("0", "false", "no", "off")


def read_caches(
    vllm_config: Any, kv_cache_config: Any, kv_caches: Mapping[str, object], chunking: Chunking
) -> tuple[dict[int, GroupPlanes], Shard]:
    """The planes of the stored groups that have layers on this rank, and the shard they make."""
    if kv_cache_config is None:
        specs = None
        paging = Paging(vllm_config.cache_config.block_size)
        # A layer without a cache of its own keeps an empty placeholder.
        pagings = {0: {name: paging for name in kv_caches if _addresses(kv_caches, name)}}
    else:
        by_group = [layer_specs(group) for group in kv_cache_config.kv_cache_groups]
        _check_all_grouped(kv_caches, {name for layers in by_group for name in layers})
        specs = {name: spec for index in chunking.cuts for name, spec in by_group[index].items()}
        pagings = {
            index: {name: _paging(specs[name], kv_cache_config) for name in by_group[index]}
            for index in chunking.cuts
        }
    planes = {index: layer_planes(kv_caches, layers) for index, layers in pagings.items() if layers}
    if specs is None and not planes:
        raise UnsupportedLayout("the engine handed over no cache")
    groups = {
        index: GroupPlanes(tuple(plane for layer in layers.values() for plane in layer))
        for index, layers in planes.items()
    }
    return groups, make_shard(vllm_config, worker_rank(vllm_config), chunking, planes, specs)


def _paging(spec: Any, kv_cache_config: Any) -> Paging:
    sizes = {getattr(spec, name) for name in _PAGE_SIZES if hasattr(spec, name)}
    return Paging(spec.block_size, kv_cache_config.num_blocks, sizes)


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
