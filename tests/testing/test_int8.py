"""The int8 operators, exactly. A full engine's answer is too noisy to show a small mistake."""

import pytest
import torch
import torch_npu

pytestmark = pytest.mark.fake_npu  # hardware takes neither these sizes nor float32


@pytest.fixture
def on_npu(npu):
    return lambda values, dtype=None: torch.tensor(values, dtype=dtype, device=npu.device)


def test_quantising_rounds_and_saturates(on_npu):
    x, scales, offsets = on_npu([[1.3, -100.0]]), on_npu([2.0, 2.0]), on_npu([3.0, 3.0])
    assert torch_npu.npu_quantize(x, scales, offsets, torch.qint8, -1, False).tolist() == [
        [6, -128]
    ]
    assert torch_npu.npu_quantize(x, scales, None, torch.qint8).tolist() == [[1, -50]]
    rows, scales = torch_npu.npu_dynamic_quant(on_npu([[-254.0, 6.2], [0.0, 0.0]]))
    assert (rows.tolist(), scales.tolist()) == ([[-127, 3], [0, 0]], [2, 0])


@pytest.mark.parametrize(("bias_type", "expected"), [(torch.int32, 42), (torch.float32, 32)])
def test_only_an_integer_bias_is_scaled(on_npu, bias_type, expected):
    x, weight = on_npu([[1, 2]], torch.int8), on_npu([[3], [4]], torch.int8)
    options = {"pertoken_scale": on_npu([4.0]), "bias": on_npu([10], bias_type)}
    product = torch_npu.npu_quant_matmul(
        x, weight, on_npu([0.5]), output_dtype=torch.bfloat16, **options
    )
    assert product.item() == expected


def test_what_is_not_implemented_is_refused(on_npu):
    with pytest.raises(RuntimeError, match="smooth_scales"):
        torch_npu.npu_dynamic_quant(on_npu([[1.0]]), smooth_scales=on_npu([1.0]))
    with pytest.raises(AssertionError, match="float8"):
        torch_npu.npu_dynamic_quant(on_npu([[1.0]]), dst_type=torch.float8_e4m3fn)


def test_decoding_from_an_int8_cache_in_nz_order(npu, on_npu):
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randint(-128, 128, (2, 6, 2, 64), dtype=torch.int8, generator=generator)
    scale, query = 0.01 * torch.rand(2, 2, 1, 64, generator=generator)
    key_cache, value_cache = torch.zeros(2, 3, 2, 2, 4, 32, dtype=torch.int8, device=npu.device)
    slots = on_npu([8, 9, 10, 11, 0, 1])
    torch_npu.npu_scatter_pa_kv_cache(
        keys.to(npu.device), values.to(npu.device), key_cache, value_cache, slots
    )
    assert key_cache[0, 1, 1, 1].tolist() == keys[5, 1, 32:].tolist()

    out, _ = torch_npu.npu_fused_infer_attention_score(
        *(query[None].to(npu.device), key_cache, value_cache),
        key_antiquant_scale=scale.to(npu.device),
        value_antiquant_scale=2 * scale.to(npu.device),
        block_table=on_npu([[2, 0]]),
        block_size=4,
        actual_seq_lengths_kv=[6],
        num_heads=2,
        num_key_value_heads=2,
        input_layout="BNSD",
        scale=50.0,
    )
    k, v = keys.transpose(0, 1) * scale, values.transpose(0, 1) * scale * 2
    torch.testing.assert_close(out[0].cpu(), (50 * query @ k.mT).softmax(-1) @ v)
