"""Torch versions of the few Triton kernels that are far too slow in the interpreter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lmcache_ascend.testing.fake.dispatch import operator
from lmcache_ascend.testing.fake.operators.layers import rotate


@operator
def rope_forward_triton(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    rope_dim: int,
    is_neox_style: bool,
    out_dtype: None = None,
) -> tuple[Tensor, Tensor]:
    cos, sin = cos_sin_cache[positions][:, None].float().chunk(2, -1)
    for x in (q, k):
        x[..., :rope_dim] = rotate(x[..., :rope_dim], cos, sin, neox=is_neox_style)
    return q, k


@operator
def _categorical_sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *unused: object,
    **also_unused: object,
) -> Tensor:
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if request >= 0 and (temperature := float(temperatures[request])):
            seed = hash((int(seeds[request]), int(positions[row]))) % 2**63
            noise = torch.empty(logits.shape[1], dtype=torch.float32)
            noise.exponential_(generator=torch.Generator().manual_seed(seed))
            scores = logits[row].float() / (temperature if apply_temperature else 1)
            tokens[row] = (scores - noise.log()).argmax()
    return tokens


@operator
def fused_gdn_prepare(
    qkvz: Tensor, ba: Tensor, qkv_width: int, num_heads: int, head_size: int
) -> tuple[Tensor, ...]:
    z = qkvz[:, qkv_width:].reshape(len(qkvz), num_heads, head_size)
    parts = qkvz[:, :qkv_width], z, ba[:, :num_heads], ba[:, num_heads:]
    return *(part.contiguous() for part in parts), qkvz.new_zeros(z.shape)


# The module whose function of the same name each one replaces.
REPLACEMENTS: list[tuple[str, Callable[..., Any]]] = [
    ("vllm_ascend.ops.triton.rope", rope_forward_triton),
    ("vllm_ascend.ops.triton.sample.categorical_sample", _categorical_sample),
    ("vllm_ascend.ops.triton.fla.fused_gdn_prepare", fused_gdn_prepare),
]
