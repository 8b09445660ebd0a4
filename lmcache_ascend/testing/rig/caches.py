"""The KV cache of the stand-in model, described and laid out as the installed release would."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from lmcache_ascend.core.groups import Group, Retention
from lmcache_ascend.testing.rig.compat import build, since

_DTYPE = torch.bfloat16
_Shapes = Sequence[tuple[int, ...]]  # of one block, in each of a layer's tensors
_STATE_SHAPES = ((3, 16), (2, 8, 8))

FULL = Group(128)
WINDOW = Group(128, Retention.WINDOW, window=200)
STATE = Group(128, Retention.SNAPSHOT)


@dataclass(frozen=True)
class RankCaches:
    """What one rank's runner would hand to its connector, and what the model needs to use it."""

    config: Any  # vLLM's KVCacheConfig
    tensors: dict[str, Any]  # by layer; a block is a whole number of each tensor's rows
    groups: Sequence[Group]
    # By group: ranks with equal values write identical bytes. A range names KV heads, which lie
    # side by side in each token, and a head's bytes are then the same at any TP size.
    slices: Sequence[object]
    draft_layers: frozenset[str] = frozenset()


# Called once for each rank, with that rank's VllmConfig and on its device.
CacheFactory = Callable[[Any], RankCaches]


@dataclass(frozen=True)
class Caches:
    """A `CacheFactory` for the given groups. A drafter adds a layer to the first one."""

    groups: Sequence[Group] = (FULL,)
    num_blocks: int = 128
    layers: int = 2  # in each group

    def __call__(self, vllm_config: Any) -> RankCaches:
        parallel, model = vllm_config.parallel_config, vllm_config.model_config
        ranks = parallel.tensor_parallel_size
        stage, rank = divmod(parallel.rank, ranks)
        stages = parallel.pipeline_parallel_size
        mine = [depth for depth in range(self.layers) if depth * stages // self.layers == stage]
        names = [
            [f"model.layers.{depth * len(self.groups) + index}.self_attn.attn" for depth in mine]
            for index in range(len(self.groups))
        ]
        drafts = []
        if vllm_config.speculative_config is not None and stage == stages - 1:
            drafts = [f"model.layers.{self.layers * len(self.groups)}.self_attn.attn"]
            names[0] += drafts
        heads = range(1) if model.use_mla else _heads(vllm_config, rank)
        slices = [
            (rank, ranks) if g.retention is Retention.SNAPSHOT else heads for g in self.groups
        ]
        shapes = [_block_shapes(group, vllm_config) for group in self.groups]
        page_bytes = max(sum(map(math.prod, members)) for members in shapes) * _DTYPE.itemsize
        config = self._describe(vllm_config, names, drafts, page_bytes)
        tensors = self._allocate(vllm_config, names, shapes, page_bytes)
        return RankCaches(config, tensors, self.groups, slices, frozenset(drafts))

    def _describe(
        self, vllm_config: Any, names: list[list[str]], drafts: list[str], page_bytes: int
    ) -> Any:
        groups = [
            _describe_group(group, layers, drafts, vllm_config, page_bytes)
            for group, layers in zip(self.groups, names, strict=True)
        ]
        size = page_bytes * self.num_blocks
        buffers = [
            build(
                specs.KVCacheTensor,
                size=size,
                shared_by=[name],
                layers=[name],
                layer_stride=size,
                block_stride=page_bytes,
            )
            for layers in names
            for name in layers
        ]
        interval = getattr(vllm_config.cache_config, "prefix_cache_retention_interval", None)
        return build(
            specs.KVCacheConfig,
            num_blocks=self.num_blocks,
            kv_cache_tensors=buffers,
            kv_cache_groups=groups,
            prefix_cache_retention_interval=interval,
        )

    def _allocate(
        self, vllm_config: Any, names: list[list[str]], shapes: list[_Shapes], page_bytes: int
    ) -> dict[str, Any]:
        if len(self.groups) == 1 and not (since("0.30") and not vllm_config.model_config.use_mla):
            return {name: self._apart(vllm_config, shapes[0]) for name in names[0]}
        # A layer's tensors lie side by side in a page, and all groups overlay the same pages.
        page = page_bytes // _DTYPE.itemsize
        buffers = [_empty(self.num_blocks, page) for _ in names[0]]
        tensors = {}
        for layers, members in zip(names, shapes, strict=True):
            for name, buffer in zip(layers, buffers, strict=False):
                sizes = [math.prod(shape) for shape in members]
                parts = buffer[:, : sum(sizes)].split(sizes, dim=1)
                tensors[name] = tuple(
                    part.unflatten(1, shape) for part, shape in zip(parts, members, strict=True)
                )
        return tensors

    def _apart(self, vllm_config: Any, members: _Shapes) -> Any:
        """One layer's cache, in memory that it shares with no other layer."""
        torchair = (vllm_config.additional_config or {}).get("torchair_graph_config", {})
        is_latent = vllm_config.model_config.use_mla
        slots, heads, width = members[0]
        if torchair.get("enabled") and not is_latent:
            members = [(slots, heads * width)] * 2
        if torchair.get("enabled") or since("0.11"):
            return tuple(_empty(self.num_blocks, *shape) for shape in members)
        if is_latent:
            return _empty(self.num_blocks, slots, 1, width + members[1][-1])
        return _empty(2, self.num_blocks, slots, heads, width)


def _heads(vllm_config: Any, tensor_rank: int) -> range:
    """As vLLM's QKVParallelLinear picks its part of the weights."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    count = model.get_num_kv_heads(parallel)
    replicas = max(1, parallel.tensor_parallel_size // model.get_total_num_kv_heads())
    return range(tensor_rank // replicas * count, (tensor_rank // replicas + 1) * count)


def _empty(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=_DTYPE, device=f"npu:{torch.npu.current_device()}")


def _block_shapes(group: Group, vllm_config: Any) -> _Shapes:
    model = vllm_config.model_config
    if group.retention is Retention.SNAPSHOT:
        return _STATE_SHAPES
    if model.use_mla:
        text = model.hf_text_config
        return [(group.span, 1, text.kv_lora_rank), (group.span, 1, text.qk_rope_head_dim)]
    heads = model.get_num_kv_heads(vllm_config.parallel_config)
    return [(group.span, heads, model.get_head_size())] * 2


def _describe_group(
    group: Group, layers: list[str], drafts: list[str], vllm_config: Any, page_bytes: int
) -> Any:
    model, drafter = vllm_config.model_config, vllm_config.speculative_config
    fields = {
        "block_size": group.span,
        "num_kv_heads": model.get_num_kv_heads(vllm_config.parallel_config),
        "head_size": model.get_head_size(),
        "dtype": _DTYPE,
        "use_mla": model.use_mla,
        "sliding_window": group.window,
        "shapes": _STATE_SHAPES,
        "dtypes": (_DTYPE,) * len(_STATE_SHAPES),
        "mamba_cache_mode": "align",
        "enable_prefix_caching": vllm_config.cache_config.enable_prefix_caching,
        "num_speculative_blocks": drafter.num_speculative_tokens if drafter else 0,
    }
    kind = {Retention.WINDOW: "SlidingWindow", Retention.SNAPSHOT: "Mamba"}.get(
        group.retention, "FullAttention"
    )
    if kind == "Mamba":
        fields["page_size_padded"] = page_bytes
    spec_class = getattr(specs, f"{kind}Spec", specs.AttentionSpec)
    if model.use_mla and kind == "FullAttention":
        spec_class = getattr(specs, "MLAAttentionSpec", spec_class)
    spec = build(spec_class, **fields)
    if not hasattr(specs, "ManagerConfig"):
        return specs.KVCacheGroupSpec(layers, spec)
    if spec.page_size_bytes < page_bytes:  # all groups overlay the same pages
        spec = replace(spec, page_size_padded=page_bytes)
    manager = getattr(managers, f"{kind}Manager")
    policy = specs.ManagerConfig(manager, build(manager.Params, **fields))
    return specs.KVCacheGroup.from_layers(
        {name: specs.KVCacheLayerConfig(policy, spec, is_draft=name in drafts) for name in layers}
    )
