"""The copier that needs no kernel library: torch's operators gather and scatter.

On an NPU the index operators are fast only for a contiguous tensor of a few types, and
`index_copy_` rewrites the whole of any other tensor, racing with the model. So a plane is viewed as
a contiguous int32 matrix whose rows, called units here, divide both its rows and the gaps between
them. A plane that has no such view is copied row by row.
"""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from lmcache_ascend.npu.batches import Batch, BlockRange
from lmcache_ascend.npu.planes import GroupPlanes, Plane
from lmcache_ascend.npu.routes import CopierKind
from lmcache_ascend.npu.streams import CopyStream, Direction, Work

_WORD = torch.int32.itemsize
_MAX_UNITS_PER_ROW = 64
_MIN_ROWS_TO_INDEX = 3  # indexing takes two operators, so fewer rows are copied one by one


class _UnitShape(NamedTuple):
    """A plane's geometry in units. Planes that are alike in this can share an index."""

    rows_per_block: int
    row_width: int
    row_stride: int
    block_stride: int


class _PlaneBytes:
    """A plane's memory as `bytes`, whatever its type, and as `units` where it has such a view."""

    def __init__(self, plane: Plane, offset: int) -> None:
        self.offset = offset  # in a packed block
        self.rows, self.width, self.stride = plane.rows_per_block, plane.row_bytes, plane.row_stride
        self.block_stride, tensor = plane.block_stride, plane.tensor
        extent = (plane.num_blocks - 1) * self.block_stride
        extent += (self.rows - 1) * self.stride + self.width
        self.bytes = tensor.as_strided((extent // tensor.element_size(),), (1,)).view(torch.uint8)
        if self.stride == self.width:  # adjacent rows are one long row
            self.width = self.stride = self.rows * self.width
            self.rows = 1
        self.block_bytes = self.rows * self.width

        lengths = self.width, self.stride, self.block_stride
        unit = math.gcd(*lengths)
        self.shape = _UnitShape(self.rows, *(length // unit for length in lengths))
        self.units: torch.Tensor | None = None
        aligned = not any(n % _WORD for n in (unit, offset, self.bytes.storage_offset()))
        if aligned and self.width // unit <= _MAX_UNITS_PER_ROW:
            self.units = self.bytes.view(torch.int32).view(-1, unit // _WORD)

    def unit_index(self, block_ids: list[int]) -> torch.Tensor:
        """The numbers of the units that make up these blocks, on the device."""
        rows, width, stride, block_stride = self.shape
        within = (np.arange(rows)[:, None] * stride + np.arange(width)).ravel()
        starts = np.array(block_ids, dtype=np.int64) * block_stride
        index = torch.from_numpy((starts[:, None] + within).ravel())
        return index.pin_memory().to(self.bytes.device, non_blocking=True)


class TorchCopier:
    """Gathers or scatters a batch plane by plane, through the staging buffer."""

    kind = CopierKind.TORCH

    def __init__(self) -> None:
        self._planes: WeakKeyDictionary[GroupPlanes, list[_PlaneBytes]] = WeakKeyDictionary()

    def enqueue(self, stream: CopyStream, batch: Batch, transfer: Work) -> None:
        with stream.torch_operators():
            for blocks in batch.ranges:
                packed = stream.staging[blocks.packed : blocks.packed + blocks.nbytes]
                _copy_range(self._planes_of(blocks.group), blocks, packed, transfer.direction)

    def _planes_of(self, group: GroupPlanes) -> list[_PlaneBytes]:
        if group not in self._planes:
            planes, offset = [], 0
            for plane in group.planes:
                if plane.row_bytes:
                    planes.append(_PlaneBytes(plane, offset))
                    offset += planes[-1].block_bytes
            self._planes[group] = planes
        return self._planes[group]


def _copy_range(
    planes: list[_PlaneBytes], blocks: BlockRange, packed: torch.Tensor, direction: Direction
) -> None:
    """Copies whole blocks at once where the plane allows it, and everything else block by block."""
    block_bytes, block_ids = blocks.group.block_bytes, blocks.block_ids
    # Positions in `block_ids`. Only the first and the last block can be partly in the range.
    whole = range(1 if blocks.begin else 0, (blocks.begin + blocks.nbytes) // block_bytes)
    partial = [position for position in {0, len(block_ids) - 1} if position not in whole]
    start = whole.start * block_bytes - blocks.begin
    words = None  # the whole blocks in the staging buffer, one in each row
    if whole and block_bytes % _WORD == 0 == (blocks.packed + start) % _WORD:
        words = packed[start : start + len(whole) * block_bytes].view(torch.int32)
        words = words.view(len(whole), -1)

    indexes: dict[_UnitShape, torch.Tensor] = {}
    for plane in planes:
        worthwhile = len(whole) * plane.rows >= _MIN_ROWS_TO_INDEX
        indexed = words is not None and plane.units is not None and worthwhile
        if words is not None and indexed:
            if plane.shape not in indexes:
                indexes[plane.shape] = plane.unit_index(block_ids[whole.start : whole.stop])
            column = words[:, plane.offset // _WORD : (plane.offset + plane.block_bytes) // _WORD]
            _copy_units(plane.units, indexes[plane.shape], column, direction)
        for position in partial if indexed else range(len(block_ids)):
            at = position * block_bytes + plane.offset - blocks.begin
            _copy_block(plane, block_ids[position], packed, at, direction)


def _copy_units(
    units: torch.Tensor, index: torch.Tensor, column: torch.Tensor, direction: Direction
) -> None:
    dense = torch.empty(len(index), units.shape[1], dtype=units.dtype, device=units.device)
    if direction is Direction.LOAD:
        dense.view(column.shape).copy_(column)
        units.index_copy_(0, index, dense)
    else:
        torch.index_select(units, 0, index, out=dense)
        column.copy_(dense.view(column.shape))


def _copy_block(
    plane: _PlaneBytes, block_id: int, packed: torch.Tensor, at: int, direction: Direction
) -> None:
    """Copies a block's rows, which start at `packed[at]`, as far as they lie within `packed`.

    One head's plane has a row for each token, which are too many to copy one by one.
    """
    is_whole = 0 <= at <= len(packed) - plane.block_bytes
    is_aligned = (packed.storage_offset() + at) % _WORD == 0
    if plane.units is not None and plane.rows >= _MIN_ROWS_TO_INDEX and is_whole and is_aligned:
        words = packed[at : at + plane.block_bytes].view(torch.int32)
        _copy_units(plane.units, plane.unit_index([block_id]), words, direction)
        return
    for row in range(plane.rows):
        row_at = at + row * plane.width
        first, last = max(row_at, 0), min(row_at + plane.width, len(packed))
        if first < last:
            start = block_id * plane.block_stride + row * plane.stride + first - row_at
            in_cache, in_staging = plane.bytes[start : start + last - first], packed[first:last]
            if direction is Direction.LOAD:
                in_cache.copy_(in_staging, non_blocking=True)
            else:
                in_staging.copy_(in_cache, non_blocking=True)
