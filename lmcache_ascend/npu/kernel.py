"""The copier that launches the AscendC kernel, kernels/copy_planes.cpp.

Each launch is described by a table of 64-bit words, which is uploaded just ahead of it. For each of
the batch's ranges the table holds the kernel's `BlockRange`, then its `Plane`s, then the block ids.
"""

import ctypes
import functools
import os
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_uint32, c_uint64, c_void_p
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from lmcache_ascend.config import EngineSettings
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu import acl, build, canary
from lmcache_ascend.npu.batches import MAX_BLOCK_IDS, MAX_RANGES, Batch
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.npu.routes import CopierKind, RuledOut
from lmcache_ascend.npu.streams import CopyStream, Direction, Work

logger = get_logger(__name__)

LIBRARY_VARIABLE = "LMCACHE_ASCEND_KERNEL_LIBRARY"
DEFAULT_CORES = EngineSettings.copy_cores
BYTES_PER_CORE = 256 << 10  # a smaller share would end sooner than its core has started

_ABI = 2  # as in kernels/launcher.cpp
_RANGE_WORDS = 6  # as in kernels/copy_planes.cpp
_PLANE_WORDS = 6
_WORD_BYTES = 8
_TABLE_ALIGNMENT = 64
_INITIAL_PAGES = 2
_MIN_VECTOR_CORES = 40  # of any A2 or A3, for a torch_npu that does not report the number
_CURE = "Build it where CANN is installed, with `python -m lmcache_ascend.npu.build`."


class KernelUnavailable(Exception):
    """The kernel library cannot be used. The message gives the reason and the cure."""


def find_library() -> Path:
    """Returns the kernel library's path, or raises KernelUnavailable.

    The library is not loaded, because loading registers its kernel, which needs a device.
    """
    if given := os.environ.get(LIBRARY_VARIABLE):
        if not Path(given).is_file():
            raise KernelUnavailable(f"{LIBRARY_VARIABLE} names {given}, which is not a file.")
        return Path(given).resolve()
    if (built := build.LIBRARY_DIR / build.LAUNCHER).is_file():
        return built
    note = build.LIBRARY_DIR / build.FAILURE_NOTE
    reason = f" ({note.read_text(errors='replace').strip()})" if note.is_file() else ""
    raise KernelUnavailable(f"The kernel library has not been built{reason}. {_CURE}")


def _load_launcher() -> Callable[..., int]:
    """Returns `lmcache_ascend_copy` of kernels/launcher.cpp."""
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


def check_direct(device: int) -> None:
    """Raises RuledOut unless the kernel has reached host memory in another process."""
    if problem := _run_canary(device, reaches_host=True).problem:
        raise RuledOut(f"a trial process could not copy to host memory: {problem}")


def vector_cores(device: torch.device) -> int:
    properties = torch.npu.get_device_properties(device)
    return getattr(properties, "vector_core_num", None) or _MIN_VECTOR_CORES


@functools.cache  # once is enough
def _warn_untried(problem: str) -> None:
    logger.warning("The kernel is used untried, since its trial process got no device: %s", problem)


def _run_canary(device: int, reaches_host: bool) -> canary.Verdict:
    return canary.run(acl.runtime_path(), str(find_library()), device, reaches_host)


class KernelCopier:
    """Gathers or scatters a whole batch in one launch."""

    kind = CopierKind.KERNEL

    def __init__(
        self, streams: Sequence[CopyStream], max_planes: int, cores: int, bytes_per_core: int
    ) -> None:
        """Serves these streams, for groups of up to `max_planes`. Raises KernelUnavailable.

        A launch takes a vector core for each `bytes_per_core`, and `cores` at most. Make it on a
        thread whose device is set.
        """
        device = streams[0].staging.device
        self._launch = _load_launcher()
        # A host that gives a second process no device still gets the kernel. On device memory it
        # needs nothing of the driver that vllm-ascend's own kernels do not.
        has_launched, problem = _run_canary(device.index, reaches_host=False)
        if has_launched and problem:
            raise KernelUnavailable(f"The kernel failed in a trial process: {problem}. {_CURE}")
        if problem:
            _warn_untried(problem)
        self._cores = min(cores, vector_cores(device))
        self._bytes_per_core = bytes_per_core
        words = MAX_RANGES * (_RANGE_WORDS + max_planes * _PLANE_WORDS) + MAX_BLOCK_IDS
        self._device_tables = torch.empty(len(streams), words, dtype=torch.int64, device=device)
        # Each stream has one table. The key is not the stream, which would keep its buffers alive.
        self._table_of = {
            stream.staging_address: self._device_tables.data_ptr() + index * words * _WORD_BYTES
            for index, stream in enumerate(streams)
        }
        self._host_tables = _PinnedTables(words * _WORD_BYTES)
        self._plane_words: WeakKeyDictionary[GroupPlanes, array[int]] = WeakKeyDictionary()

    def enqueue(self, stream: CopyStream, batch: Batch, transfer: Work) -> None:
        """Queues the upload of the batch's table and the launch that reads it."""
        base = 0 if batch.is_direct else stream.staging_address
        table = array("Q")
        for blocks in batch.ranges:
            planes = self._plane_words.get(blocks.group) or self._encode_planes(blocks.group)
            table.fromlist(
                [
                    blocks.group.block_bytes,
                    base + blocks.packed,
                    blocks.begin,
                    blocks.nbytes,
                    len(planes) // _PLANE_WORDS,
                    len(blocks.block_ids),
                ]
            )
            table.extend(planes)
            table.fromlist(blocks.block_ids)
        status = self._launch(
            stream.handle,
            min(self._cores, -(-batch.nbytes // self._bytes_per_core)),
            self._table_of[stream.staging_address],
            self._host_tables.add(table, transfer),
            len(table) * _WORD_BYTES,
            batch.nbytes,
            transfer.direction is Direction.LOAD,
        )
        acl.check("Launching the copy kernel", status)

    def _encode_planes(self, group: GroupPlanes) -> "array[int]":
        # These words are sent with every range, because vLLM's sleep mode discards device memory.
        words = self._plane_words[group] = array("Q")
        offset = 0
        for plane in group.planes:
            rows, width, stride = plane.rows_per_block, plane.row_bytes, plane.row_stride
            if stride == width:  # adjacent rows are one long row
                rows, width, stride = 1, rows * width, rows * width
            if width:
                words.fromlist([offset, plane.base, width, stride, rows, plane.block_stride])
            offset += rows * width
        return words


class _Page:
    """Pinned memory that holds tables back to back, and the transfers that they belong to."""

    def __init__(self, nbytes: int) -> None:
        self._memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.address: int = self._memory.data_ptr()
        memory = (ctypes.c_char * nbytes).from_address(self.address)
        self.words = memoryview(memory).cast("B").cast("Q")
        self.used = 0
        self.transfers: set[Work] = set()


class _PinnedTables:
    """Holds tables until the device has fetched them, in pages that are reused oldest first."""

    def __init__(self, max_table_bytes: int) -> None:
        # torch rounds a pinned allocation up to a power of two in any case.
        self._page_bytes = 1 << (max_table_bytes - 1).bit_length()
        self._pages = deque(_Page(self._page_bytes) for _ in range(_INITIAL_PAGES))

    def add(self, table: "array[int]", transfer: Work) -> int:
        """Returns the address of a pinned copy, which stays intact until the transfer has ended."""
        nbytes = len(table) * _WORD_BYTES
        if self._pages[-1].used + nbytes > self._page_bytes:
            self._start_page()
        page = self._pages[-1]
        address = page.address + page.used
        first = page.used // _WORD_BYTES
        page.words[first : first + len(table)] = table  # ctypes.memmove would drop the GIL
        page.used += -(-nbytes // _TABLE_ALIGNMENT) * _TABLE_ALIGNMENT
        if transfer not in page.transfers:
            # Ended transfers are let go here. A page lasts for thousands of transfers, and each
            # holds an event, of which the device has a limited number.
            page.transfers = {transfer, *(other for other in page.transfers if not other.ended)}
        return address

    def _start_page(self) -> None:
        oldest = self._pages[0]
        if all(transfer.ended for transfer in oldest.transfers):
            oldest.used = 0
            oldest.transfers.clear()
            self._pages.rotate(-1)
        else:
            self._pages.append(_Page(self._page_bytes))
