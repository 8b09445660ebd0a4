"""Arranges the tensors that vLLM registers as the layers of LMCache's objects."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lmcache_ascend.npu.planes import Plane, UnsupportedLayout


class Layers(NamedTuple):
    """The arguments of `PagedNpuConnector`."""

    kv_caches: list[list[torch.Tensor]]
    use_mla: bool


def arrange(layers: Sequence[Sequence[Plane]], block_size: int, use_mla: bool) -> Layers:
    """Raises UnsupportedLayout.

    LMCache's objects have an order for K and V of one width, and one for a layer's planes side by
    side. Any other planes take the second, and layers that differ are joined into one.
    """
    tensors = [[_by_token(plane, block_size) for plane in layer] for layer in layers]
    widths = {tuple(tensor[0, 0].nbytes for tensor in layer) for layer in tensors}
    if len(set(map(sum, widths))) > 1:
        return Layers([[tensor for layer in tensors for tensor in layer]], use_mla=True)
    are_pairs = all(len(layer) == 2 and layer[0] == layer[1] for layer in widths)
    return Layers(tensors, use_mla or not are_pairs)


def _by_token(plane: Plane, block_size: int) -> torch.Tensor:
    """A view of shape [blocks, block size, ...].

    Some layouts do not keep a token's bytes together. Equal parts of a block then stand in for its
    tokens, which is right because only whole blocks are copied.
    """
    tensor, rows = plane.tensor, plane.rows_per_block
    if rows == 1 and tensor.shape[1] == block_size:
        return tensor
    if (rows > 1 and plane.row_stride != plane.row_bytes) or rows * plane.row_bytes % block_size:
        raise UnsupportedLayout(
            f"a tensor of shape {tuple(tensor.shape)} does not divide into tokens"
        )
    num_blocks = len(tensor) // rows
    blocks = tensor[: num_blocks * rows].view(num_blocks, -1).view(torch.uint8)
    return blocks.view(num_blocks, block_size, -1)
