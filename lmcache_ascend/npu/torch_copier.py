"""The copier that needs no kernel library: torch's operators gather and scatter.

On an NPU the index operators are fast only for a contiguous tensor of a few types, and
`index_copy_` rewrites the whole of any other tensor, racing with the model. So a plane is viewed as
a contiguous int32 matrix whose rows, called units here, divide both its rows and the gaps between
them. A plane that has no such view is copied row by row.
"""

import math

import numpy as np
import torch

from lmcache_ascend.npu.batches import Batch, Run
from lmcache_ascend.npu.planes import GroupPlanes, Plane
from lmcache_ascend.npu.slot import Slot

_WORD = 4
_MOST_UNITS_PER_ROW = 64
_FEWEST_ROWS_TO_INDEX = 3  # indexing takes two operators


class _PlaneBytes:
    """A plane's memory, whatever its type."""

    def __init__(self, plane: Plane, offset: int) -> None:
        self.offset = offset  # in a packed block
        self.rows, self.width, self.stride = plane.rows_per_block, plane.row_bytes, plane.row_stride
        tensor = plane.tensor
        extent = (len(tensor) - 1) * self.stride + self.width
        self.bytes = tensor.as_strided((extent // tensor.element_size(),), (1,)).view(torch.uint8)
        if self.stride == self.width:  # adjacent rows are one long row
            self.width = self.stride = self.rows * self.width
            self.rows = 1
            self.bytes = self.bytes[: extent - extent % self.width]
        self.block_bytes = self.rows * self.width

        unit = math.gcd(self.width, self.stride)
        self.shape = (self.rows, self.width // unit, self.stride // unit)
        self.units: torch.Tensor | None = None
        aligned = not any(n % _WORD for n in (unit, offset, self.bytes.storage_offset()))
        if aligned and self.width // unit <= _MOST_UNITS_PER_ROW:
            self.units = self.bytes.view(torch.int32).view(-1, unit // _WORD)

    def unit_index(self, block_ids: list[int]) -> torch.Tensor:
        rows, width, stride = self.shape
        row_ids = np.array(block_ids, dtype=np.int64)[:, None] * rows + np.arange(rows)
        index = torch.from_numpy((row_ids[..., None] * stride + np.arange(width)).ravel())
        return index.pin_memory().to(self.bytes.device, non_blocking=True)


class TorchCopier:
    def __init__(self) -> None:
        self._planes: dict[GroupPlanes, list[_PlaneBytes]] = {}

    def queue(self, slot: Slot, batch: Batch, to_cache: bool, owner: object) -> None:
        with slot.torch_operators():
            for run in batch.runs:
                packed = slot.buffer[run.packed : run.packed + run.nbytes]
                _copy_run(self._planes_of(run.group), run, packed, to_cache)

    def _planes_of(self, group: GroupPlanes) -> list[_PlaneBytes]:
        if group not in self._planes:
            planes, offset = [], 0
            for plane in group.planes:
                if plane.row_bytes:
                    planes.append(_PlaneBytes(plane, offset))
                    offset += planes[-1].block_bytes
            self._planes[group] = planes
        return self._planes[group]


def _copy_run(planes: list[_PlaneBytes], run: Run, packed: torch.Tensor, to_cache: bool) -> None:
    block_bytes = run.group.block_bytes
    # Only the first and the last block can be cut. These are the places of the others in the run.
    whole = range(1 if run.begin else 0, (run.begin + run.nbytes) // block_bytes)
    cut = [place for place in {0, len(run.block_ids) - 1} if place not in whole]
    start = whole.start * block_bytes - run.begin
    words = None
    if whole and block_bytes % _WORD == 0 == (run.packed + start) % _WORD:
        words = packed[start : start + len(whole) * block_bytes].view(torch.int32)
        words = words.view(len(whole), -1)

    indexes: dict[tuple[int, int, int], torch.Tensor] = {}
    for plane in planes:
        by_rows = range(len(run.block_ids))
        worthwhile = len(whole) * plane.rows >= _FEWEST_ROWS_TO_INDEX
        indexed = words is not None and plane.units is not None and worthwhile
        if words is not None and indexed:
            if plane.shape not in indexes:
                indexes[plane.shape] = plane.unit_index(run.block_ids[whole.start : whole.stop])
            column = words[:, plane.offset // _WORD : (plane.offset + plane.block_bytes) // _WORD]
            _copy_units(plane.units, indexes[plane.shape], column, to_cache)
        for place in cut if indexed else by_rows:
            at = place * block_bytes + plane.offset - run.begin
            _copy_rows(plane, run.block_ids[place], packed, at, to_cache)


def _copy_units(
    units: torch.Tensor, index: torch.Tensor, column: torch.Tensor, to_cache: bool
) -> None:
    dense = torch.empty(len(index), units.shape[1], dtype=units.dtype, device=units.device)
    if to_cache:
        dense.view(column.shape).copy_(column)
        units.index_copy_(0, index, dense)
    else:
        torch.index_select(units, 0, index, out=dense)
        column.copy_(dense.view(column.shape))


def _copy_rows(
    plane: _PlaneBytes, block_id: int, packed: torch.Tensor, at: int, to_cache: bool
) -> None:
    """Copies a block's rows, which start at `packed[at]`, as far as they lie within `packed`."""
    for row in range(plane.rows):
        row_at = at + row * plane.width
        first, last = max(row_at, 0), min(row_at + plane.width, len(packed))
        if first < last:
            start = (block_id * plane.rows + row) * plane.stride + first - row_at
            in_cache, in_buffer = plane.bytes[start : start + last - first], packed[first:last]
            target, source = (in_cache, in_buffer) if to_cache else (in_buffer, in_cache)
            target.copy_(source, non_blocking=True)
