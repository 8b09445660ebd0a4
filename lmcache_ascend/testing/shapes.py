"""Allocates one rank's caches as vllm-ascend does for real models, without vLLM or weights."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lmcache_ascend.core.groups import Group, Retention
from lmcache_ascend.npu.planes import GroupPlanes, Plane

Row = tuple[torch.dtype, tuple[int, ...]]


class RealCaches(NamedTuple):
    groups: list[Group]
    planes: dict[int, GroupPlanes]


def real_caches(model: str, num_blocks: int, device: torch.device | str = "npu") -> RealCaches:
    """`model` is one of MODELS. The memory is not initialised."""
    if model not in _MODELS:
        raise ValueError(f"there are no caches for {model!r}; choose from {MODELS}")

    def pages(count: int, page_bytes: int) -> list[torch.Tensor]:
        shape = num_blocks, page_bytes
        return [torch.empty(shape, dtype=torch.int8, device=device) for _ in range(count)]

    groups, planes = zip(*_MODELS[model](pages), strict=True)
    return RealCaches(list(groups), {n: GroupPlanes(tuple(p)) for n, p in enumerate(planes)})


Pages = Callable[[int, int], list[torch.Tensor]]
Layout = list[tuple[Group, list[Plane]]]


def _side_by_side(buffers: Sequence[torch.Tensor], *rows: Row) -> list[Plane]:
    planes = []
    for buffer in buffers:
        start = 0
        for dtype, shape in rows:
            end = start + math.prod(shape) * dtype.itemsize
            planes.append(Plane(buffer[:, start:end].view(dtype).unflatten(1, shape)))
            start = end
    return planes


def _deepseek_v3(pages: Pages) -> Layout:
    nope = _side_by_side(pages(61, 131072), (torch.bfloat16, (128, 1, 512)))
    rope = _side_by_side(pages(61, 16384), (torch.bfloat16, (128, 1, 64)))
    return [(Group(128), [plane for layer in zip(nope, rope, strict=True) for plane in layer])]


def _qwen3_32b_tp4(pages: Pages) -> Layout:
    heads = torch.bfloat16, (128, 2, 128)
    return [(Group(128), _side_by_side(pages(64, 131072), heads, heads))]


def _deepseek_v4(pages: Pages) -> Layout:
    """DeepSeek-V4-Flash, at a block size of 32. All groups overlay the same pages."""
    large, small = pages(22, 32768), pages(21, 4160)
    latent = torch.bfloat16, (32, 1, 512)
    index = _side_by_side(small, (torch.int8, (32, 1, 128)), (torch.float16, (32, 1, 1)))
    states = _side_by_side(large[:21], (torch.float32, (2, 1, 2048)))
    states += _side_by_side(small, (torch.float32, (2, 1, 512)))
    coarse_states = _side_by_side(large[:20], (torch.float32, (8, 1, 1024)))
    return [
        (Group(128), _side_by_side(large[:21], latent) + index),
        (Group(4096), _side_by_side(large[:20], latent)),
        (Group(32, Retention.WINDOW, 128), _side_by_side(large, latent)),
        (Group(32, Retention.WINDOW, 128), _side_by_side(large[:21], latent)),
        (Group(2, Retention.WINDOW, 8), states),
        (Group(8, Retention.WINDOW, 128), coarse_states),
    ]


_MODELS = {
    "deepseek-v3": _deepseek_v3,
    "qwen3-32b-tp4": _qwen3_32b_tp4,
    "deepseek-v4": _deepseek_v4,
}
MODELS = tuple(_MODELS)
