"""Describes any paged KV cache as planes, so that one copy path serves every model.

A plane is one part of one layer's cache, such as its keys, its values or their scales, seen as rows
of bytes at a fixed stride. A block is the same few rows of each of its group's planes.
"""

import math
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

# ACL's undefined, NCHW, NHWC, ND and NCDHW. In the others, such as FRACTAL_NZ, the device keeps
# elements in an order that a tensor's strides do not describe.
_PLAIN_STORAGE_FORMATS = (-1, 0, 1, 2, 30)


class UnsupportedLayout(Exception):
    """Planes cannot describe this cache. The message names the layer and the reason."""


@dataclass(frozen=True, eq=False)
class Plane:
    """Block b is `rows_per_block` rows, starting at `base + b * block_stride`."""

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

    @property
    def block_stride(self) -> int:
        return self.rows_per_block * self.row_stride

    @property
    def num_blocks(self) -> int:
        return len(self.tensor) // self.rows_per_block


class SpacedPlane(Plane):
    """A plane with other bytes between its blocks. Its tensor is [blocks, rows, a dense row]."""

    @property
    def row_bytes(self) -> int:
        return int(self.tensor.shape[2] * self.tensor.element_size())

    @property
    def row_stride(self) -> int:
        return int(self.tensor.stride(1) * self.tensor.element_size())

    @property
    def block_stride(self) -> int:
        return int(self.tensor.stride(0) * self.tensor.element_size())

    @property
    def num_blocks(self) -> int:
        return len(self.tensor)


@dataclass(frozen=True, eq=False)
class GroupPlanes:
    """A group's planes. In the pool, a block is each plane's rows in turn, with no padding."""

    planes: tuple[Plane, ...]

    @cached_property
    def block_bytes(self) -> int:
        return sum(plane.row_bytes * plane.rows_per_block for plane in self.planes)


@dataclass(frozen=True)
class Paging:
    """What the engine says about one layer's blocks."""

    block_size: int
    num_blocks: int | None = None  # None if the engine does not say; a block is then one row
    page_bytes: Collection[int] = ()  # a block's size by the engine's account, padded and not


def layer_planes(
    caches: Mapping[str, object], layers: Mapping[str, Paging]
) -> dict[str, list[Plane]]:
    """The planes of one group's layers, in the order of their names.

    A layer that is handed another's very tensors shares its KV, and is left out.
    """
    owners: dict[int, tuple[str, torch.Tensor]] = {}
    planes = {}
    for layer in sorted(layers):
        try:
            members = list(tensors_in(caches.get(layer, ())))
            if not members:
                raise UnsupportedLayout("the engine handed over no tensor for it")
            if own := [tensor for tensor in members if _claim(owners, layer, tensor)]:
                planes[layer] = _planes_of(own, layers[layer])
        except UnsupportedLayout as error:
            raise UnsupportedLayout(f"layer {layer}: {error}") from None
    return planes


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yields the non-empty tensors of a layer's cache, which may nest in tuples and lists."""
    if isinstance(value, tuple | list):
        for member in value:
            yield from tensors_in(member)
    elif not isinstance(value, torch.Tensor):
        raise UnsupportedLayout(f"its cache has a member that is not a tensor ({value!r:.40})")
    elif value.numel():
        yield value


def _claim(owners: dict[int, tuple[str, torch.Tensor]], layer: str, tensor: torch.Tensor) -> bool:
    """Whether `layer` is the first with this tensor's memory. Records that in `owners`."""
    owner, owned = owners.setdefault(tensor.data_ptr(), (layer, tensor))
    if owner != layer and owned is not tensor:
        raise UnsupportedLayout(
            f"it takes turns with layer {owner} in one buffer, so the device never holds all "
            "layers of a block"
        )
    return owner == layer


def _planes_of(members: list[torch.Tensor], paging: Paging) -> list[Plane]:
    for tensor in members:
        _check_storage(tensor)
    views = [view for tensor in members for view in _with_blocks_first(tensor, paging)]
    rows = _outermost([Plane(_in_memory_order(view)) for view in views])
    if paging.num_blocks is None:
        return rows
    blocks = _blocks_held(rows, paging.num_blocks, paging.page_bytes)
    return [Plane(plane.tensor, len(plane.tensor) // blocks) for plane in rows]


def _check_storage(tensor: torch.Tensor) -> None:
    if tensor.device.type == "cpu":
        raise UnsupportedLayout("part of its cache is in host memory")
    format_of = getattr(sys.modules.get("torch_npu"), "get_npu_format", None)
    if format_of and (found := int(format_of(tensor))) not in _PLAIN_STORAGE_FORMATS:
        raise UnsupportedLayout(
            f"its cache is in a tiled storage format (ACL format {found}; the 310P's FRACTAL_NZ "
            "is 29), where blocks have no known address"
        )


def _with_blocks_first(tensor: torch.Tensor, paging: Paging) -> tuple[torch.Tensor, ...]:
    """Returns views whose first axis is the blocks.

    A leading axis of length 2 is taken for K and V, unless the cache may have just two blocks.
    """
    if tensor.dim() < 2:
        raise UnsupportedLayout(f"a tensor of shape {tuple(tensor.shape)} has no rows")
    merged = len(tensor) == 2 and tensor.dim() > 3 and paging.num_blocks not in (1, 2)
    views = tensor.unbind(0) if merged else (tensor,)
    if paging.num_blocks is None and views[0].shape[1] != paging.block_size:
        raise UnsupportedLayout(
            f"a tensor of shape {tuple(tensor.shape)} is not in blocks of {paging.block_size} slots"
        )
    return views


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Orders the axes within a row by stride, so that a row that is merely transposed is dense."""
    inner = range(1, tensor.dim())
    view = tensor
    if not tensor[0].is_contiguous():
        view = tensor.permute(0, *sorted(inner, key=tensor.stride, reverse=True))
    if not view[0].is_contiguous() or view.stride(0) < view[0].numel():
        raise UnsupportedLayout(
            f"the rows of a tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} "
            "are not dense"
        )
    return view


def _outermost(planes: list[Plane]) -> list[Plane]:
    """Drops the views whose bytes another one covers."""
    kept: list[Plane] = []
    for plane in planes:
        if not any(_covers(other, plane) for other in kept):
            kept = [other for other in kept if not _covers(plane, other)] + [plane]
    return kept


def _covers(outer: Plane, inner: Plane) -> bool:
    return (
        (outer.row_stride, len(outer.tensor)) == (inner.row_stride, len(inner.tensor))
        and outer.base <= inner.base
        and inner.base + inner.row_bytes <= outer.base + outer.row_bytes
    )


def _blocks_held(planes: list[Plane], num_blocks: int, page_bytes: Collection[int]) -> int:
    """How many blocks a layer's tensors hold, which may be more than the scheduler uses.

    A tensor with twice `num_blocks` rows may hold twice the blocks, or split each block into two
    of the attention kernel's. The size of a page decides, and if it cannot, the layout is refused.
    """
    most = math.gcd(*(len(plane.tensor) for plane in planes))
    if num_blocks <= most < 2 * num_blocks:
        return most
    total = sum(len(plane.tensor) * plane.row_bytes for plane in planes)
    exact = {total // size for size in page_bytes if size > 0 and total % size == 0}
    readings = {blocks for blocks in exact if blocks >= num_blocks and most % blocks == 0}
    if num_blocks in readings:
        return num_blocks
    widest = max(total, *(len(plane.tensor) * plane.row_stride for plane in planes))
    if most % num_blocks == 0 and widest <= num_blocks * max(page_bytes, default=0):
        readings.add(num_blocks)
    if len(readings) != 1:
        shapes = ", ".join(str(tuple(plane.tensor.shape)) for plane in planes)
        raise UnsupportedLayout(f"tensors of shapes {shapes} do not make {num_blocks} whole blocks")
    return readings.pop()
