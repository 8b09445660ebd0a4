"""Tries routes and copiers on scratch memory.

Only a round trip shows that one works: a kernel that CANN failed to register "launches" without
error, and what a driver lets a process register depends on its version and on the host's kernel.
"""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from lmcache_ascend.npu import acl
from lmcache_ascend.npu.batches import BOUNCE, DIRECT, STAGED, Copy
from lmcache_ascend.npu.lane import Lane
from lmcache_ascend.npu.mover import BUFFER_BYTES, COPIERS, KERNEL, Mover
from lmcache_ascend.npu.planes import GroupPlanes, Plane
from lmcache_ascend.npu.pool import Pool

SCRATCH_PLANES = 16
TIMEOUT_SECONDS = 60.0

_A3_SOC_VERSIONS = range(250, 260)


class Trial(NamedTuple):
    route: str
    copier: str
    problem: str | None  # None if every byte came back, and no other was touched
    save_gbps: float = 0.0
    load_gbps: float = 0.0


class _Failed(Exception):
    pass


def candidates() -> list[tuple[str, str]]:
    """Every route and copier that go together, the fastest first.

    A kernel that reaches into host memory outruns a DMA on an A3, and is far behind one on an A2.
    Timing them at start-up would measure the other ranks, which are all starting too.
    """
    import torch_npu

    is_a3 = torch_npu.npu.get_soc_version() in _A3_SOC_VERSIONS
    routes = (DIRECT, STAGED, BOUNCE) if is_a3 else (STAGED, DIRECT, BOUNCE)
    return [(r, c) for c in COPIERS for r in routes if c == KERNEL or r != DIRECT]


def try_each(mover: Mover, pairs: list[tuple[str, str]]) -> Iterator[Trial]:
    """A quick trial of each route and copier, as far as the caller reads."""
    scratch = _Scratch(mover, row_bytes=1024, num_blocks=4)
    return (scratch.trial(route, copier, passes=1) for route, copier in pairs)


def survey(device: torch.device, nbytes: int = 256 << 20) -> list[Trial]:
    """Tries and times every route and copier on about `nbytes`, in rows of 32 KiB."""
    index = torch.npu.current_device() if device.index is None else device.index
    with acl.OnDevice(index):
        mover = Mover(torch.device("npu", index), SCRATCH_PLANES, BUFFER_BYTES)
        with closing(mover):
            row_bytes = 32 << 10
            scratch = _Scratch(mover, row_bytes, max(1, nbytes // (SCRATCH_PLANES * row_bytes)))
            return [scratch.trial(route, copier, passes=2) for route, copier in candidates()]


class _Scratch:
    """A cache of strided planes, two of odd size. Half its blocks are copied to the rest."""

    def __init__(self, mover: Mover, row_bytes: int, num_blocks: int) -> None:
        self._mover = mover
        random = np.random.default_rng(0)
        shape = (2 * num_blocks, SCRATCH_PLANES * row_bytes)
        self._pattern = np.frombuffer(bytearray(random.bytes(shape[0] * shape[1])), np.uint8)
        self._pattern = self._pattern.reshape(shape)
        self._cache = torch.empty(shape, dtype=torch.uint8, device=mover.device)
        edges = [plane * row_bytes for plane in range(SCRATCH_PLANES - 1)]
        edges += [edges[-1] + 37, edges[-1] + 512]
        planes = (Plane(self._cache[:, a:b]) for a, b in pairwise(edges))
        self._group = GroupPlanes(tuple(planes))
        order = random.permutation(2 * num_blocks).tolist()
        self._sources, self._targets = order[:num_blocks], order[num_blocks:]
        self._packed = self._pattern[self._sources, : self._group.block_bytes]

    def trial(self, route: str, copier: str, passes: int) -> Trial:
        try:
            if not (self._mover.saves.is_idle and self._mover.loads.is_idle):
                raise _Failed("an earlier trial is still on the device")
            self._mover.copier(copier)
            self._cache.copy_(torch.from_numpy(self._pattern))
            with open(os.memfd_create("lmcache-ascend-probe"), "rb") as file:
                os.posix_fallocate(file.fileno(), 0, self._packed.nbytes)
                rates = self._round_trip(file.fileno(), route, copier, passes)
        except Exception as error:
            return Trial(route, copier, acl.describe(error))
        return Trial(route, copier, None, *rates)

    def _round_trip(self, fd: int, route: str, copier: str, passes: int) -> tuple[float, float]:
        mover, nbytes = self._mover, self._packed.nbytes
        with closing(Pool(fd, nbytes, mover.device.index, route != BOUNCE, warns=False)) as pool:
            if not pool.wait_for_registration(TIMEOUT_SECONDS):
                raise _Failed("registering shared memory does not finish")
            if pool.refusal:
                raise _Failed(
                    "the driver does not register shared memory, which takes a Linux newer than "
                    f"5.10 and room under `ulimit -l`: {pool.refusal}"
                )
            for _ in range(passes):
                save_gbps = self._move(mover.saves, pool, self._sources, route, copier)
            saved = np.frombuffer(mmap.mmap(fd, nbytes), np.uint8)
            self._compare(saved, self._packed.ravel(), "saved", copier)
            for _ in range(passes):
                load_gbps = self._move(mover.loads, pool, self._targets, route, copier)
        expected = self._pattern.copy()
        expected[self._targets, : self._group.block_bytes] = self._packed
        self._compare(self._cache.cpu().numpy(), expected, "loaded", copier)
        return save_gbps, load_gbps

    def _move(self, lane: Lane, pool: Pool, block_ids: list[int], route: str, copier: str) -> float:
        started = time.perf_counter()
        copies, after = [Copy(0, block_ids, 0)], self._mover.mark()
        transfer = self._mover.start(lane, {0: self._group}, pool, copies, after, route, copier)
        while not transfer.poll():
            if time.perf_counter() - started > TIMEOUT_SECONDS:
                raise _Failed(f"a copy did not finish in {TIMEOUT_SECONDS:g} seconds")
            time.sleep(0)
        if transfer.error:
            raise _Failed(transfer.error)
        return transfer.nbytes / (time.perf_counter() - started) / 1e9

    def _compare(self, found: np.ndarray, expected: np.ndarray, verb: str, copier: str) -> None:
        if not np.array_equal(found, expected):
            advice = (
                ". CANN skips a kernel that was built for another chip or CANN release: "
                "rebuild it with `python -m lmcache_ascend.npu.build`"
            )
            raise _Failed(f"the bytes {verb} are wrong{advice if copier == KERNEL else ''}")
