"""The copier that launches the AscendC kernel, kernels/copy_planes.cpp."""

import ctypes
import os
from array import array
from collections import deque
from collections.abc import Collection
from ctypes import c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, Protocol

import torch

from lmcache_ascend.npu import acl, build
from lmcache_ascend.npu.batches import DIRECT, MAX_BLOCK_IDS, MAX_RUNS, Batch
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.npu.slot import Slot

LIBRARY_VARIABLE = "LMCACHE_ASCEND_KERNEL_LIBRARY"

_ABI = 1  # as in kernels/launcher.cpp
_RUN_WORDS, _PLANE_WORDS, _WORD_BYTES = 6, 5, 8
_FEWEST_VECTOR_CORES = 40
_CURE = "Build it where CANN is installed, with `python -m lmcache_ascend.npu.build`."


class KernelUnavailable(Exception):
    """The kernel library cannot be used. The message gives the reason and the cure."""


class Owner(Protocol):
    ended: bool


def find_library() -> Path:
    """Does not load it: the library registers its kernel as it loads, which needs a device."""
    if given := os.environ.get(LIBRARY_VARIABLE):
        if not Path(given).is_file():
            raise KernelUnavailable(f"{LIBRARY_VARIABLE} names {given}, which is not a file.")
        return Path(given).resolve()
    if (built := build.LIBRARY_DIR / build.LAUNCHER).is_file():
        return built
    note = build.LIBRARY_DIR / build.FAILURE_NOTE
    reason = f" ({note.read_text(errors='replace').strip()})" if note.is_file() else ""
    raise KernelUnavailable(f"The kernel library has not been built{reason}. {_CURE}")


def _load_launcher() -> Any:
    path = find_library()
    try:
        library = ctypes.CDLL(str(path))
        abi = library.lmcache_ascend_abi()
    except (OSError, AttributeError) as error:
        raise KernelUnavailable(f"The kernel library does not load ({error}). {_CURE}") from None
    if abi != _ABI:
        raise KernelUnavailable(f"{path} was built by another release. {_CURE}")
    launch = library.lmcache_ascend_copy
    launch.argtypes = (c_void_p, c_uint32, c_void_p, c_void_p, c_uint64, c_uint64, c_uint32)
    return launch


class KernelCopier:
    """Make it on a thread whose device is set."""

    def __init__(self, device: torch.device, slots: Collection[Slot], most_planes: int) -> None:
        self._launch = _load_launcher()
        properties = torch.npu.get_device_properties(device)
        self._cores = getattr(properties, "vector_core_num", None) or _FEWEST_VECTOR_CORES
        words = MAX_RUNS * (_RUN_WORDS + most_planes * _PLANE_WORDS) + MAX_BLOCK_IDS
        self._device_tables = torch.empty(len(slots), words, dtype=torch.int64, device=device)
        self._table_of = {
            slot.buffer_address: self._device_tables.data_ptr() + index * words * _WORD_BYTES
            for index, slot in enumerate(slots)
        }
        self._host_tables = _PinnedTables(words * _WORD_BYTES)
        self._planes: dict[GroupPlanes, array[int]] = {}

    def queue(self, slot: Slot, batch: Batch, to_cache: bool, owner: Owner) -> None:
        base = 0 if batch.route == DIRECT else slot.buffer_address
        table = array("Q")
        for run in batch.runs:
            planes = self._planes.get(run.group) or self._describe(run.group)
            table.fromlist(
                [
                    run.group.block_bytes,
                    base + run.packed,
                    run.begin,
                    run.nbytes,
                    len(planes) // _PLANE_WORDS,
                    len(run.block_ids),
                ]
            )
            table.extend(planes)
            table.fromlist(run.block_ids)
        status = self._launch(
            slot.handle,
            self._cores,
            self._table_of[slot.buffer_address],
            self._host_tables.add(table, owner),
            len(table) * _WORD_BYTES,
            batch.nbytes,
            to_cache,
        )
        acl.check("Launching the copy kernel", status)

    def _describe(self, group: GroupPlanes) -> "array[int]":
        # Sent with every run, not left on the device: an engine that sleeps discards its memory.
        words = self._planes[group] = array("Q")
        offset = 0
        for plane in group.planes:
            rows, width, stride = plane.rows_per_block, plane.row_bytes, plane.row_stride
            if stride == width:  # adjacent rows are one long row
                rows, width, stride = 1, rows * width, rows * width
            if width:
                words.fromlist([offset, plane.base, width, stride, rows])
            offset += rows * width
        return words


class _Page:
    def __init__(self, nbytes: int) -> None:
        self._memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.address: int = self._memory.data_ptr()
        self.used = 0
        self.owners: set[Owner] = set()


class _PinnedTables:
    """Holds tables until the device has fetched them, in pages that are reused oldest first."""

    def __init__(self, largest_table: int) -> None:
        # torch rounds pinned allocations up like this in any case.
        self._page_bytes = 1 << (largest_table - 1).bit_length()
        self._pages = deque(_Page(self._page_bytes) for _ in range(2))

    def add(self, table: "array[int]", owner: Owner) -> int:
        nbytes = len(table) * _WORD_BYTES
        if self._pages[-1].used + nbytes > self._page_bytes:
            self._turn_page()
        page = self._pages[-1]
        address = page.address + page.used
        ctypes.memmove(address, table.buffer_info()[0], nbytes)
        page.used += -(-nbytes // 64) * 64
        if owner not in page.owners:
            # A page lasts for thousands of transfers, and each would keep an event of the device's.
            page.owners = {owner, *(other for other in page.owners if not other.ended)}
        return address

    def _turn_page(self) -> None:
        oldest = self._pages[0]
        if all(owner.ended for owner in oldest.owners):
            oldest.used = 0
            oldest.owners.clear()
            self._pages.rotate(-1)
        else:
            self._pages.append(_Page(self._page_bytes))
