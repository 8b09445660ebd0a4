"""Norms, activations, rotary embeddings, products and sampling."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lmcache_ascend.testing.fake.dispatch import operator, queued_operator

_FORMAT_ND = 2


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = x.float()
    inverse_rms = torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (wide * inverse_rms).to(x.dtype) * weight, inverse_rms


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, neox: bool) -> Tensor:
    """Rotates pairs of channels: one from each half (NeoX), or neighbours."""
    wide = x.float()
    a, b = wide.chunk(2, -1) if neox else (wide[..., ::2], wide[..., 1::2])
    pair = [a * cos - b * sin, b * cos + a * sin]
    return (torch.cat(pair, -1) if neox else torch.stack(pair, -1).flatten(-2)).to(x.dtype)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """A NeoX rotation whose `cos` and `sin` are as wide as `x`."""
    a, b = x.chunk(2, -1)
    return (x * cos + torch.cat([-b, a], -1) * sin).to(x.dtype)


@operator
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    return rms_norm(x, gamma, epsilon)


@operator
def npu_add_rms_norm(
    x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    total = x + residual
    return *rms_norm(total, gamma, epsilon), total


@operator
def npu_gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    return rms_norm(x, 1 + gamma, epsilon)


@operator
def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, up = x.chunk(2, dim)
    return F.silu(gate) * up


@operator
def npu_rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half") -> Tensor:
    assert rotary_mode == "half", rotary_mode
    return rotate_halves(x, cos, sin)


@operator
def npu_transpose_batchmatmul(
    x: Tensor, weight: Tensor, perm_x1: Sequence[int] = (0, 1, 2), perm_y: Sequence[int] = (0, 1, 2)
) -> Tensor:
    return torch.bmm(x.permute(perm_x1), weight).permute(perm_y).contiguous()


@queued_operator
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, c: Tensor) -> None:
    c += x.T.float() @ weight.float()


@operator
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    ranked, order = logits.sort(-1, descending=True)
    if k is not None:
        ranked = ranked.masked_fill(ranked < ranked.gather(1, k.long()[:, None] - 1), -torch.inf)
    if p is not None:
        shares = ranked.softmax(-1)
        ranked = ranked.masked_fill(shares.cumsum(-1) - shares >= p[:, None], -torch.inf)
    return torch.empty_like(ranked).scatter_(1, order, ranked)


def get_npu_format(tensor: Tensor) -> int:
    return getattr(tensor.untyped_storage(), "npu_format", _FORMAT_ND)


def npu_format_cast(tensor: Tensor, acl_format: int, **unused: object) -> Tensor:
    """Only the tag changes: the bytes stay in their plain order."""
    if acl_format != get_npu_format(tensor):
        tensor = tensor.detach().clone()
        tensor.untyped_storage().npu_format = int(acl_format)
    return tensor
