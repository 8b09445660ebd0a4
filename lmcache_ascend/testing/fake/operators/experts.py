"""Mixtures of experts, in float or int8, and LoRA adapters."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from lmcache_ascend.testing.fake.dispatch import operator, queued_operator
from lmcache_ascend.testing.fake.operators import int8

# The values of `quant_mode`.
_UNQUANTIZED, _SCALE_FOR_EACH_TOKEN = -1, 1


@operator
def npu_moe_gating_top_k(
    logits: Tensor,
    k: int,
    *,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    assert k_group == group_count, "experts are not chosen by group here"
    sigmoid = norm_type == 1
    scores = logits.float().sigmoid() if sigmoid else logits.float().softmax(-1)
    experts = (scores if bias is None else scores + bias).topk(k).indices
    weights = scores.gather(1, experts)
    if sigmoid or renorm:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(logits.dtype), experts.int(), scores


@operator
def npu_moe_init_routing_v2(
    x: Tensor,
    experts: Tensor,
    *,
    scale: None,
    active_num: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    active_expert_range: Sequence[int],
    quant_mode: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the tokens repeated and sorted by expert, their new places, counts and scales.

    Under expert parallelism, a token for another rank's expert sorts last, and its place is -1.
    """
    assert quant_mode in (_UNQUANTIZED, _SCALE_FOR_EACH_TOKEN), quant_mode
    assert scale is None
    (first, end), chosen = active_expert_range, experts.flatten()
    is_local = (first <= chosen) & (chosen < end)
    order = chosen.where(is_local, expert_num).argsort(stable=True)
    counts = (chosen[is_local] - first).bincount(minlength=end - first)
    rows = x[order // experts.shape[1]]
    rows, scales = (rows, None) if quant_mode == _UNQUANTIZED else int8.quantize_tokens(rows)
    return rows, order.argsort().where(is_local, -1).int(), counts, scales


def _split(rows: Tensor, ends: Tensor) -> list[Tensor]:
    return [rows[start:end] for start, end in pairwise([0, *ends.tolist()])]


def _join(groups: list[Tensor], num_rows: int) -> Tensor:
    """Rows that are in no group, being for another rank's experts, come out as zeros."""
    joined = torch.cat(groups)
    return F.pad(joined, (0, 0, 0, num_rows - len(joined)))


def _multiply_int8(
    rows: Tensor, row_scales: Tensor, matrices: Tensor, scales: Tensor, ends: Tensor
) -> Tensor:
    groups = zip(_split(rows, ends), matrices, scales.float(), strict=True)
    products = [int8.multiply(group, matrix) * scale for group, matrix, scale in groups]
    return _join(products, len(rows)) * row_scales[:, None]


@operator
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: None,
    split_item: int,
    group_list_type: int,
    group_type: int,
    group_list: Tensor,
    scale: Sequence[Tensor] = (),
    per_token_scale: Sequence[Tensor] = (),
    output_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    (rows,), (matrices,) = x, weight
    ends = group_list.cumsum(0) if group_list_type == 1 else group_list
    if rows.dtype == torch.int8:
        (scales,), (row_scales,) = scale, per_token_scale
        assert output_dtype is not None and output_dtype.is_floating_point, output_dtype
        return [_multiply_int8(rows, row_scales, matrices, scales, ends).to(output_dtype)]
    assert not scale and not per_token_scale and output_dtype is None
    groups = zip(_split(rows, ends), matrices, strict=True)
    # In float32, a row would round differently according to how many others chose its expert.
    products = [group.double() @ matrix.double() for group, matrix in groups]
    return [_join(products, len(rows)).to(rows.dtype)]


@operator
def grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    group_list: Tensor,
    *,
    bias: None = None,
    swiglu_limit: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The first half of int8 experts. It returns rows, their scales, and no offsets."""
    assert bias is None and not swiglu_limit
    gate_and_up = _multiply_int8(x, x_scale, weight, weight_scale, group_list)
    return *int8.swiglu_and_quantize(gate_and_up), x_scale.new_empty(0)


@operator
def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor
) -> Tensor:
    by_token = permuted_tokens[sorted_indices.long()].unflatten(0, probs.shape)
    return (by_token.float() * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def _add_adapters(x: Tensor, weights: Tensor, adapters: Tensor, out: Tensor, scale: float) -> None:
    """`adapters` has an adapter's index for each row of `x`, or -1 for none."""
    for adapter in adapters.unique().tolist():
        if adapter >= 0:
            rows = (adapters[: len(x)] == adapter).nonzero().flatten()
            matrix = weights[adapter].flatten(0, -2).float()
            out[rows] += (x[rows].float() @ matrix.T * scale).to(out.dtype)


@queued_operator
def bgmv_shrink(x: Tensor, weights: Tensor, adapters: Tensor, y: Tensor, scale: float) -> None:
    _add_adapters(x, weights, adapters, y.zero_(), scale)


@queued_operator
def bgmv_expand(
    x: Tensor, weights: Tensor, adapters: Tensor, y: Tensor, offset: int, size: int
) -> None:
    _add_adapters(x, weights, adapters, y[:, offset : offset + size], 1)


@queued_operator
def sgmv_shrink(
    x: Tensor, weights: Tensor, adapters: Tensor, lengths: Tensor, y: Tensor, scale: float
) -> None:
    _add_adapters(x, weights, adapters.repeat_interleave(lengths), y.zero_(), scale)


@queued_operator
def sgmv_expand(
    x: Tensor, weights: Tensor, adapters: Tensor, lengths: Tensor, y: Tensor, offset: int, size: int
) -> None:
    _add_adapters(x, weights, adapters.repeat_interleave(lengths), y[:, offset : offset + size], 1)
