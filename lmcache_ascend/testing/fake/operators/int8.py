"""Quantisation to int8, and products of int8 matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lmcache_ascend.testing.fake.dispatch import operator


def _saturate(x: Tensor) -> Tensor:
    return x.round().clamp(-128, 127).to(torch.int8)


def quantize_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in int8, and the float32 scale that brings its largest value to 127."""
    scale = x.float().abs().amax(-1) / 127
    return _saturate((x.float() / scale[..., None]).nan_to_num()), scale


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """The exact product in int32. A CPU multiplies doubles far more quickly than integers."""
    assert x.dtype == weight.dtype == torch.int8, (x.dtype, weight.dtype)
    return (x.double() @ weight.double()).int()


def swiglu_and_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = x.chunk(2, -1)
    return quantize_tokens(F.silu(gate) * up)


@operator
def npu_quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: torch.dtype,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    assert dtype in (torch.qint8, torch.int8), dtype
    assert axis in (-1, input.dim() - 1), axis
    scaled = input.float() / scales if div_mode else input.float() * scales
    return _saturate(scaled if zero_points is None else scaled + zero_points)


@operator
def npu_dynamic_quant(x: Tensor, *, dst_type: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    assert dst_type == torch.int8, dst_type
    return quantize_tokens(x)


@operator
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype,
) -> Tensor:
    """An int32 bias is added before the scales, and a float one after. Int32 output is unscaled."""
    assert scale.is_floating_point(), "scales packed into int64 are not supported"
    product = multiply(x1, x2)
    if bias is not None and bias.dtype == torch.int32:
        product, bias = product + bias, None
    if output_dtype == torch.int32:
        assert pertoken_scale is None and bias is None
        return product
    assert output_dtype.is_floating_point, output_dtype
    out = product * scale.float()
    if pertoken_scale is not None:
        out *= pertoken_scale[:, None]
    return (out if bias is None else out + bias).to(output_dtype)


@operator
def dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor,
    activation_scale: Tensor,
    bias: None = None,
    quant_scale: None = None,
    quant_offset: None = None,
    group_index: None = None,
    activate_left: bool = True,
    quant_mode: int = 0,
    swiglu_mode: int = 0,
    clamp_limit: float = 0.0,
    glu_alpha: float = 1.0,
    glu_bias: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """A shared expert's activation. With no clamp, alpha or bias, both modes are plain SwiGLU."""
    assert all(unused is None for unused in (bias, quant_scale, quant_offset, group_index))
    assert activate_left and quant_mode == 1, "only a scale for each token is supported"
    assert (clamp_limit, glu_alpha, glu_bias) == (0, 1, 0)
    return swiglu_and_quantize(x * weight_scale * activation_scale[:, None])
