"""Both ways in which 0.9.2rc1's MLA attends after a hit, beside torch's own attention."""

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
    whole = [torch.randn(300, 4, width, generator=random) for width in (24, 24, 16)]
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
def test_tiles_of_deepseek_v3_hold_nothing_larger_than_the_keys(length):
    """With 32 heads a rank, all the scores of 1,024 new tokens would take 1 GiB and 16 GiB."""
    from lmcache_ascend.integration.vllm import mla_0_9_2 as mla

    key, value = (
        torch.empty(length, 32, w, dtype=torch.bfloat16, device="meta") for w in (192, 128)
    )
    with LargestTensor() as largest:
        mla.attend_in_tiles(key[-1024:], key, value, 1.0)
    assert largest.nbytes <= max(mla.MAX_SCORE_BYTES, key.nbytes)
