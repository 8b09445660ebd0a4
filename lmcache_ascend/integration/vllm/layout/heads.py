"""Stores each KV head of a dense cache as a group of its own, for `reuse_across_tp`.

Tensor ranks divide a dense layer by head, so one head's bytes have the same place at any TP size:

    heads    0 1 2 3
    TP=2     0 0 1 1     a rank has several groups
    TP=8     0 2 4 6     ranks 1, 3, 5 and 7 repeat their neighbours

A head that is taken for another gives a wrong answer. So every doubt keeps the rank's own shard.
"""

from collections.abc import Mapping

import torch
from msgspec.structs import replace

from lmcache_ascend.core.groups import Chunking, Retention, head_group
from lmcache_ascend.integration.vllm.compat import config, kv_cache
from lmcache_ascend.integration.vllm.compat.types import KVCacheSpec, VllmConfig
from lmcache_ascend.integration.vllm.layout import shards
from lmcache_ascend.npu.planes import GroupPlanes, Plane, SpacedPlane
from lmcache_ascend.protocol.messages import Shard

_UNQUANTISED = (torch.bfloat16, torch.float16, torch.float32)


class NotByHead(Exception):
    """This cache cannot be stored by head. The message gives the reason."""


def split_by_head(
    vllm_config: VllmConfig,
    rank: int,
    chunking: Chunking,
    planes: Mapping[int, Mapping[str, list[Plane]]],
    specs: Mapping[str, KVCacheSpec] | None,
) -> tuple[dict[int, GroupPlanes], Shard]:
    """This rank's planes by `head_group`, and its shard. Raises NotByHead.

    `planes` are by group, then by layer. `specs` are by layer, where the release has any.
    """
    _check_engine(vllm_config, chunking)
    total = _total_heads(vllm_config)
    heads = _heads_of_rank(vllm_config, rank, total)
    split: dict[int, dict[str, list[Plane]]] = {}  # each tensor is [rows, heads, slots, head size]
    for group, layers in planes.items():
        split[group] = {}
        for name, layer in layers.items():
            try:
                _check_layer(layer, specs[name] if specs else None, len(heads), total)
                span = chunking.groups[group].span
                split[group][name] = [_heads_first(plane, len(heads), span) for plane in layer]
            except NotByHead as error:
                raise NotByHead(f"layer {name} {error}") from None

    first = {
        group: {name: [_head(plane, 0) for plane in layer] for name, layer in layers.items()}
        for group, layers in split.items()
    }
    shard = shards.name_shard(vllm_config, f"each of {total} KV heads", chunking, first, specs)
    groups, shapes = {}, []
    for shape in shard.groups:
        tensors = [plane for layer in split[shape.group].values() for plane in layer]
        for position, head in enumerate(heads):
            stored = head_group(shape.group, head)
            pieces = (piece for plane in tensors for piece in _spaced(_head(plane, position)))
            groups[stored] = GroupPlanes(tuple(pieces))
            shapes.append(replace(shape, group=stored))
    return groups, replace(shard, groups=tuple(shapes))


def _check_engine(vllm_config: VllmConfig, chunking: Chunking) -> None:
    sizes = config.parallelism(vllm_config.parallel_config)
    if sizes.prefill_ranks * sizes.decode_ranks > 1:
        raise NotByHead("context parallelism divides the tokens between ranks")
    if (vllm_config.additional_config or {}).get("enable_dsa_cp"):
        raise NotByHead("enable_dsa_cp divides the tokens between ranks")
    if any(group.retention is Retention.SNAPSHOT for group in chunking.groups):
        raise NotByHead("recurrent state is not divided by KV head")
    if any(model.use_mla for model in shards.models_of(vllm_config)):
        raise NotByHead("MLA's cache is the same on every rank, and needs no division by head")
    if "nz" in shards.byte_order_flags(vllm_config):
        raise NotByHead("enable_kv_nz puts a block's bytes in tiles")


def _total_heads(vllm_config: VllmConfig) -> int:
    """A rank's tensors do not say how many heads the other ranks have, so the models must."""
    counts = {n for model in shards.models_of(vllm_config) for n in shards.kv_head_counts(model)}
    if len(counts) > 1 or 0 in counts:
        raise NotByHead("its layers, a draft model's included, may differ in their KV heads")
    return counts.pop()


def _heads_of_rank(vllm_config: VllmConfig, rank: int, total: int) -> range:
    """vLLM gives each rank a run of heads, or the copies of one head to neighbouring ranks."""
    ranks = config.parallelism(vllm_config.parallel_config).tensor_ranks
    if total % ranks and ranks % total:
        raise NotByHead(f"{total} KV heads do not divide evenly between {ranks} ranks")
    first = rank % ranks * total // ranks
    return range(first, first + max(1, total // ranks))


def _check_layer(layer: list[Plane], spec: KVCacheSpec | None, heads: int, total: int) -> None:
    is_plain = all(plane.tensor.dtype in _UNQUANTISED for plane in layer)
    if not is_plain or (spec is not None and kv_cache.quantisation(spec)):
        raise NotByHead("has a quantised cache, whose order and scales may depend on the rank")
    if len(layer) != 2 or (spec is not None and not shards.is_dense(spec)):
        raise NotByHead("caches something other than K and V")
    if spec is not None and (
        kv_cache.kv_heads_on_rank(spec) != heads
        or kv_cache.max_tp_shards(spec) not in (None, total)
    ):
        raise NotByHead(f"does not have {heads} of the model's {total} KV heads on each rank")


def _heads_first(plane: Plane, heads: int, span: int) -> Plane:
    """The plane with its rows viewed as [heads, slots, head size], whichever order they are in."""
    tensor, slots = plane.tensor, span // plane.rows_per_block
    if tensor.dim() == 3 and tensor.shape[2] % heads == 0:  # torchair merges the last two axes
        tensor = tensor.unflatten(2, (heads, -1))
    # With as many heads as slots, the shape cannot tell the two orders apart.
    if tensor.dim() == 4 and slots != heads and tensor.stride(3) == 1:
        if tensor.shape[1:3] == (heads, slots):
            return Plane(tensor, plane.rows_per_block)
        if tensor.shape[1:3] == (slots, heads):
            return Plane(tensor.transpose(1, 2), plane.rows_per_block)
    raise NotByHead(
        f"has blocks of shape {tuple(plane.tensor.shape[1:])}, in which {heads} head(s) of "
        f"{slots} tokens cannot be told apart"
    )


def _head(plane: Plane, position: int) -> Plane:
    """One head of `_heads_first`. Its rows need not be dense, so only `_spaced` can be copied."""
    return Plane(plane.tensor[:, position], plane.rows_per_block)


def _spaced(head: Plane) -> list[SpacedPlane]:
    """A plane for each of the attention kernel's blocks in a block. Each token is a row."""
    count, slots = head.rows_per_block, head.tensor.shape[1]
    return [SpacedPlane(head.tensor[index::count], slots) for index in range(count)]
