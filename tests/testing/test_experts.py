"""Experts, exactly. Two engines with the same mistake in them would give the same answer."""

import pytest
import torch
import torch_npu

pytestmark = pytest.mark.fake_npu  # hardware takes neither these sizes nor float32


@pytest.mark.parametrize(
    ("first", "end", "expected"),
    [(0, 4, [[1001], [2200]]), (0, 2, [[1], [0]]), (2, 4, [[1000], [2200]]), (1, 2, [[0], [0]])],
)
def test_a_rank_applies_only_its_own_experts(npu, first, end, expected):
    """Expert n multiplies by 10 ** n."""
    with torch.device(npu.device):
        x, chosen = torch.tensor([[1.0], [2.0]]), torch.tensor([[3, 0], [2, 3]])
        matrices = torch.tensor([1.0, 10.0, 100.0, 1000.0]).view(4, 1, 1)
    rows, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        chosen,
        scale=None,
        active_num=4,
        expert_num=4,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[first, end],
        quant_mode=-1,
    )
    groups = {"split_item": 2, "group_list_type": 1, "group_type": 0, "group_list": counts}
    (products,) = torch_npu.npu_grouped_matmul([rows], [matrices[first:end]], bias=None, **groups)
    is_local = (first <= chosen) & (chosen < end)
    assert (places >= 0).tolist() == is_local.flatten().tolist()
    result = torch_npu.npu_moe_token_unpermute(products, places, is_local.float())
    assert result.tolist() == expected
