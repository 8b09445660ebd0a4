"""Describes any paged cache as planes of equally spaced rows."""

from dataclasses import dataclass
from functools import cached_property

import torch


class UnsupportedLayout(Exception):
    """Planes cannot describe this cache. The message names the layer and the reason."""


@dataclass(frozen=True, eq=False)
class Plane:
    """Block b is `rows_per_block` rows, starting at `base + b * rows_per_block * row_stride`."""

    tensor: torch.Tensor  # rows along its first axis, each of them dense
    rows_per_block: int = 1

    @property
    def base(self) -> int:
        return int(self.tensor.data_ptr())

    @property
    def row_bytes(self) -> int:
        return int(self.tensor.shape[1:].numel() * self.tensor.element_size())

    @property
    def row_stride(self) -> int:
        return int(self.tensor.stride(0) * self.tensor.element_size())


@dataclass(frozen=True, eq=False)
class GroupPlanes:
    """A group's planes. In the pool, a block is each plane's rows in turn, with no padding."""

    planes: tuple[Plane, ...]

    @cached_property
    def block_bytes(self) -> int:
        return sum(plane.row_bytes * plane.rows_per_block for plane in self.planes)
