"""Both ways in which 0.9.2rc1's MLA attends after a hit, beside torch's own attention."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.older_engines.deployment import IS_0_9_2

pytestmark = pytest.mark.skipif(not IS_0_9_2, reason="0.11.0 has a fused operator for this")


class LargestTensor(TorchFunctionMode):
    nbytes = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("new", [1, 2, 37, 299, 300])
def test_both_equal_causal_attention(npu, monkeypatch, new):
    from lmcache_ascend.integration.vllm import mla_0_9_2 as mla

    monkeypatch.setattr(mla, "MAX_SCORE_BYTES", 16 * 4 * 300 * 4)  # 16 queries
    random = torch.Generator().manual_seed(new)
    whole = [torch.randn(300, 6, width, generator=random) for width in (24, 24, 16)]
    by_head = [tensor.transpose(0, 1) for tensor in whole]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, scale=0.2)
    query, key, value = (tensor.to(npu.device) for tensor in whole)
    mask = torch.ones(300, 300, device=npu.device).triu(1)
    for found in (
        mla.attend_in_tiles(query[-new:], key, value, 0.2),
        mla.attend_as_if_cold(query[-new:], key, value, 0.2, mask),
    ):
        torch.testing.assert_close(found.cpu(), expected.transpose(0, 1)[-new:])


@pytest.mark.parametrize("length", [8 << 10, 128 << 10])
def test_tiles_of_deepseek_v3_hold_no_second_copy_of_the_keys(length):
    """With 32 heads a rank, all the scores of 1,024 new tokens would take 1 GiB and 16 GiB."""
    from lmcache_ascend.integration.vllm import mla_0_9_2 as mla

    key, value = (
        torch.empty(length, 32, w, dtype=torch.bfloat16, device="meta") for w in (192, 128)
    )
    new = key[-1024:]
    with LargestTensor() as largest:
        mla.attend_in_tiles(new, key, value, 1.0)
    assert largest.nbytes <= max(mla.MAX_SCORE_BYTES, key.nbytes / 8)


def test_a_mask_is_no_longer_than_a_prompt_that_needs_it_and_fits_a_step(npu):
    from vllm_ascend.attention.attention_v1 import AscendAttentionState

    from lmcache_ascend.integration.vllm import mla_0_9_2 as mla

    asked = []

    def get_attn_mask(length, dtype, device):
        asked.append(length)
        return torch.ones(length, length, device=device).triu(1)

    builder = SimpleNamespace(get_attn_mask=get_attn_mask)
    runner = Mock(attn_mask_builder=builder, max_num_tokens=200, device=npu.device)
    loaded = SimpleNamespace(
        torchair_graph_enabled=True,
        num_heads=1,
        kv_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=4,
        v_head_dim=4,
        scale=1.0,
        kv_b_proj=lambda latent: [latent],
        o_proj=lambda output, is_prefill: [output],
    )
    # A long hit, a long prompt's last chunk, and two cold prompts.
    new, lengths = torch.tensor([2, 100, 30, 40]), torch.tensor([150, 300, 30, 40])
    table = torch.arange(12, device=npu.device).view(4, 3)
    prefill = SimpleNamespace(query_lens=new, context_lens=lengths, block_table=table)
    metadata = SimpleNamespace(attn_state=AscendAttentionState.ChunkedPrefill, prefill=prefill)
    cache = tuple(torch.ones(12, 128, 1, width, device=npu.device) for width in (8, 4))
    query = torch.ones(172, 1, 8, device=npu.device)
    output = mla.MLAAfterHit(loaded, runner)._forward_prefill(query, None, None, cache, metadata)
    torch.testing.assert_close(output.cpu(), torch.ones(172, 4))
    assert asked == [40]


@pytest.mark.parametrize("torchair", [False, True])
def test_an_nz_cache_keeps_upstreams_attention(torchair):
    from lmcache_ascend.integration.vllm import mla_0_9_2 as mla

    loaded = object.__new__(mla.AscendMLAImpl)
    loaded.torchair_graph_enabled, loaded.enable_kv_nz = torchair, True
    assert mla.MLAAfterHit.can_replace(loaded) != torchair
