"""Caches of real models' shapes, for the rig."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lmcache_ascend.testing.rig import DEEPSEEK, DENSE, FULL, Caches, RankCaches
from lmcache_ascend.testing.rig.compat import since

BLOCK_TOKENS = FULL.span


@dataclasses.dataclass(frozen=True)
class Shape:
    name: str
    model: Mapping[str, Any]  # its Hugging Face configuration, as far as the cache depends on it
    widths: tuple[int, int]  # a token's values in each of a layer's two planes, on one rank
    ranks: int = 1
    shards: int = 1  # the ranks whose bytes differ

    @property
    def layers(self) -> int:
        return int(self.model["num_hidden_layers"])

    def bytes_of(self, tokens: int) -> int:
        """On one rank."""
        return tokens * self.layers * sum(self.widths) * torch.bfloat16.itemsize


DEEPSEEK_V3 = Shape("DeepSeek-V3", DEEPSEEK | {"num_hidden_layers": 61}, (512, 64))
# One rank of four, which has two of the eight KV heads.
QWEN3_32B = Shape(
    "Qwen3-32B", DENSE | {"num_hidden_layers": 64, "hidden_size": 1024, "head_dim": 128}, (256, 256)
)
DEEPSEEK_V3_TP8 = dataclasses.replace(DEEPSEEK_V3, name="DeepSeek-V3 at TP=8", ranks=8)
QWEN3_32B_TP8 = Shape(
    "Qwen3-32B at TP=8",
    {**QWEN3_32B.model, "hidden_size": 5120, "num_attention_heads": 64, "num_key_value_heads": 8},
    (128, 128),
    ranks=8,
    shards=8,
)
# For what depends on the number of chunks, and not on their size.
TINY = Shape("tiny", DENSE | {"num_hidden_layers": 2}, (16, 16))


@dataclasses.dataclass(frozen=True)
class ModelCaches(Caches):
    """Caches described as vLLM's planner would, since OffloadingConnector sizes its pool by that.

    Rigs that are given the same instance share its tensors: an NPU has no room for several sets.
    """

    by_rank: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, shape: Shape, tokens: int) -> "ModelCaches":
        return cls(num_blocks=tokens // BLOCK_TOKENS + 1, layers=shape.layers)

    def __call__(self, vllm_config: Any) -> RankCaches:
        caches = super().__call__(vllm_config)
        if not since("0.35"):  # the benchmark runs OffloadingConnector only from there
            return caches
        layers = caches.config.kv_cache_tensors
        total_bytes = sum(layer.size for layer in layers)
        layers[:] = [
            dataclasses.replace(layer, size=total_bytes, offset=index * layer.size)
            for index, layer in enumerate(layers)
        ]
        if vllm_config.model_config.use_mla:
            caches.config.kv_tp_replicas = vllm_config.parallel_config.tensor_parallel_size
        return caches

    def _allocate(self, vllm_config: Any, *layout: Any) -> dict[str, Any]:
        rank = vllm_config.parallel_config.rank
        if rank not in self.by_rank:
            self.by_rank[rank] = super()._allocate(vllm_config, *layout)
        return self.by_rank[rank]

    def _apart(self, vllm_config: Any, members: Sequence[tuple[int, ...]]) -> Any:
        """Splits one allocation, since a large one costs the fake NPU nothing until written."""
        sizes = [self.num_blocks * math.prod(shape) for shape in members]
        parts = torch.empty(sum(sizes), dtype=torch.bfloat16, device="npu").split(sizes)
        return tuple(part.view(-1, *shape) for part, shape in zip(parts, members, strict=True))
