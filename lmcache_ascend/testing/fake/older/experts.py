"""The older releases' routing of tokens to experts, without expert parallelism."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor


def operators(newer: Any) -> dict[str, Callable[..., Any]]:
    return {
        "npu_moe_init_routing": npu_moe_init_routing,
        "npu_moe_compute_expert_tokens": npu_moe_compute_expert_tokens,
        "npu_moe_finalize_routing": npu_moe_finalize_routing,
        # Later releases take these two from vllm-ascend's own extension.
        "npu_dequant_swiglu_quant": torch.ops._C_ascend.npu_dequant_swiglu_quant,
        "npu_grouped_matmul_swiglu_quant": (
            torch.ops._C_ascend.grouped_matmul_swiglu_quant_weight_nz
        ),
        # Later releases spell out these defaults.
        "npu_grouped_matmul": partial(newer.npu_grouped_matmul, bias=None),
        "npu_moe_gating_top_k": partial(newer.npu_moe_gating_top_k, out_flag=False),
        "npu_moe_init_routing_v2": partial(newer.npu_moe_init_routing_v2, scale=None),
    }


def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens repeated and sorted by expert, their new places, and their experts.

    `row_idx` numbers every token's first choice, then every second one. The places follow it.
    """
    assert active_num >= len(x), "no token is dropped here"
    experts, order = expert_idx.flatten().sort(stable=True)
    rows = row_idx.flatten()[order].long()
    return x[rows % len(x)], rows.argsort().int(), experts


def npu_moe_compute_expert_tokens(sorted_experts: Tensor, num_expert: int) -> Tensor:
    """Where each expert's rows end."""
    return sorted_experts.bincount(minlength=num_expert).cumsum(0).int()


def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: None,
    skip2: None,
    bias: None,
    scales: Tensor,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor,
) -> Tensor:
    assert skip1 is None and skip2 is None and bias is None
    places_by_token = expanded_src_to_dst_row.view(-1, len(scales)).T.flatten()
    return torch_npu.npu_moe_token_unpermute(expanded_permuted_rows, places_by_token, scales)
