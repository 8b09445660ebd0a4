"""Mixtures of experts, unquantised and without expert parallelism, and LoRA adapters."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lmcache_ascend.testing.fake.dispatch import operator, queued_operator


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
) -> tuple[Tensor, Tensor, Tensor, None]:
    """Each token once for each of its experts, by expert; where each went; and the counts."""
    assert quant_mode == -1 and list(active_expert_range) == [0, expert_num]
    order = experts.flatten().argsort(stable=True)
    counts = experts.flatten().bincount(minlength=expert_num)
    return x[order // experts.shape[1]], order.argsort().int(), counts, None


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
) -> list[Tensor]:
    (rows,), (matrices,) = x, weight
    ends = group_list.cumsum(0) if group_list_type == 1 else group_list
    products = [
        rows[start:end].float() @ matrix.float()
        for (start, end), matrix in zip(pairwise([0, *ends.tolist()]), matrices, strict=True)
    ]
    return [torch.cat(products).to(rows.dtype)]


@operator
def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor
) -> Tensor:
    by_token = permuted_tokens[sorted_indices.long()].unflatten(0, probs.shape)
    return (by_token.float() * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def _add_adapters(x: Tensor, weights: Tensor, adapters: Tensor, out: Tensor, scale: float) -> None:
    """`adapters` names one for each row of `x`, or none with -1."""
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
