"""The older releases' rotary embedding, and their change of a weight's format in place."""

from collections.abc import Callable
from typing import Any

import torch_npu
from torch import Tensor

from lmcache_ascend.testing.fake.operators.layers import rotate


def operators(newer: Any) -> dict[str, Callable[..., Any]]:
    return {"_npu_rotary_embedding": _npu_rotary_embedding, "npu_format_cast_": npu_format_cast_}


def _npu_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    assert cos_sin_cache.shape[-1] == head_size, "only whole heads are rotated"
    cos, sin = cos_sin_cache[positions][:, None].chunk(2, -1)
    for tensor in query, key:
        heads = tensor.view(len(tensor), -1, head_size)
        heads.copy_(rotate(heads, cos, sin, neox=is_neox_style))


def npu_format_cast_(tensor: Tensor, acl_format: int) -> Tensor:
    tensor.data = torch_npu.npu_format_cast(tensor.data, acl_format)
    return tensor
