"""Torch versions of the Triton kernels that run for each layer, or are slow in the interpreter."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmcache_ascend.testing.fake.dispatch import operator, queued_operator
from lmcache_ascend.testing.fake.operators.layers import rms_norm, rotate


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
def _triton_split_qkv_rmsnorm_mrope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin: Tensor,
    num_q_heads: int,
    num_kv_heads: int,
    head_size: int,
    eps: float,
    mrope_section: list[int],
    is_interleaved: bool,
    rope_dim: int | None = None,
    q_bias: None = None,
    k_bias: None = None,
    has_gate: bool = False,
    positions: Tensor | None = None,
    weight_offset: float = 0.0,
) -> tuple[Tensor, ...]:
    """Each frequency takes its position from one of three axes: time, height or width."""
    assert q_bias is None and k_bias is None
    if positions is not None:
        cos_sin, weight_offset = cos_sin[positions.expand(3, -1)], weight_offset or 1.0
    rope_dim = rope_dim or head_size
    frequencies, sections = torch.arange(rope_dim // 2), torch.tensor(mrope_section)
    if is_interleaved:
        axes = torch.where(frequencies <= 3 * sections[frequencies % 3], frequencies % 3, 0)
    else:
        axes = torch.arange(3).repeat_interleave(sections)
    cos, sin = (x[axes, :, frequencies].T[:, None].float() for x in cos_sin.chunk(2, -1))

    def prepare(heads: Tensor, weight: Tensor) -> Tensor:
        heads = rms_norm(heads.float(), weight + weight_offset, eps)[0]
        heads[..., :rope_dim] = rotate(heads[..., :rope_dim], cos, sin, neox=True)
        return heads.flatten(1).to(qkv.dtype)

    kv_size = num_kv_heads * head_size
    q, k, v = qkv.split([num_q_heads * head_size * (1 + has_gate), kv_size, kv_size], -1)
    q, k = q.unflatten(1, (num_q_heads, -1)), k.unflatten(1, (num_kv_heads, -1))
    gate = q[..., head_size:].contiguous().flatten(1)
    return prepare(q[..., :head_size], q_weight), prepare(k, k_weight), v.clone(), gate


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


@operator
def fused_gdn_gating_patch(
    A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, output_raw_beta: bool = False
) -> tuple[Tensor, Tensor]:
    log_decay = -A_log.float().exp() * F.softplus(a.float() + dt_bias.float())
    return log_decay[None], (b.clone() if output_raw_beta else b.sigmoid()).contiguous()[None]


@operator
def l2norm_fwd(x: Tensor, eps: float = 1e-6) -> Tensor:
    return (
        (x * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + eps)).to(x.dtype).contiguous()
    )


@operator
def layer_norm_fwd_npu(
    x: Tensor,
    weight: Tensor,
    bias: None,
    eps: float,
    z: Tensor,
    out: Tensor | None = None,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
    activation: str = "swish",
) -> tuple[Tensor, None, Tensor]:
    assert is_rms_norm and norm_before_gate and bias is None and group_size in (None, x.shape[1])
    normed, inverse_rms = rms_norm(x.float(), weight.float(), eps)
    gate = (torch.sigmoid if activation == "sigmoid" else F.silu)(z.reshape(x.shape).float())
    out = torch.empty_like(x) if out is None else out
    return out.copy_(normed * gate), None, inverse_rms.flatten()


@operator
def gather_ssm_states(
    state: Tensor,
    indices: Tensor,
    has_initial_state: Tensor,
    *,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    rows = state.new_zeros(len(indices), *state.shape[1:])
    resumes = has_initial_state.bool()
    rows[resumes] = state[indices[resumes].long()]
    return rows.to(output_dtype or state.dtype)


@queued_operator
def scatter_ssm_states_(state: Tensor, indices: Tensor, source: Tensor) -> None:
    state[indices.long()] = source.to(state.dtype)


# Each function replaces the function of the same name in the module beside it.
REPLACEMENTS: list[tuple[str, Callable[..., Any]]] = [
    ("vllm_ascend.ops.triton.rope", rope_forward_triton),
    ("vllm_ascend.ops.triton.linearnorm.split_qkv_rmsnorm_mrope", _triton_split_qkv_rmsnorm_mrope),
    ("vllm_ascend.ops.triton.sample.categorical_sample", _categorical_sample),
    ("vllm_ascend.ops.triton.fla.fused_gdn_prepare", fused_gdn_prepare),
    ("vllm_ascend.ops.triton.fused_gdn_gating", fused_gdn_gating_patch),
    ("vllm.third_party.flash_linear_attention.ops.l2norm", l2norm_fwd),
    ("vllm_ascend.ops.triton.layernorm_gated", layer_norm_fwd_npu),
    ("vllm_ascend.ops.triton.mamba.state_index", gather_ssm_states),
    ("vllm_ascend.ops.triton.mamba.state_index", scatter_ssm_states_),
]
