"""Finds out which routes and copiers work on this host, by round trips on scratch memory.

Nothing less shows that one works. A kernel that CANN failed to register "launches" without error,
and what a driver lets a process register depends on its version and on the host's Linux.
"""

import mmap
import os
import time
from collections.abc import Mapping
from contextlib import closing
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from lmcache_ascend import linux
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu import acl
from lmcache_ascend.npu.batches import Copy, Route
from lmcache_ascend.npu.kernel import KernelCopier
from lmcache_ascend.npu.planes import GroupPlanes, Plane
from lmcache_ascend.npu.pool import MappedPool
from lmcache_ascend.npu.streams import (
    STAGING_BYTES,
    Copier,
    CopierKind,
    CopyQueue,
    Direction,
    close_queues,
)
from lmcache_ascend.npu.torch_copier import TorchCopier

logger = get_logger(__name__)

AUTO = "auto"  # as a setting: any route, or any copier
TIMEOUT_SECONDS = 60.0

_A3_SOC_VERSIONS = range(250, 260)
_SCRATCH_PLANES = 16
_ODD_ROW_BYTES = (37, 475)  # of the last two planes, so that unaligned copies are tried too
_START_UP_ROW_BYTES, _START_UP_BLOCKS = 1024, 4
_SURVEY_ROW_BYTES = 32 << 10


class CopyPathError(Exception):
    """No route and copier that the settings allow works. The message says why for each."""


class CopyPath(NamedTuple):
    route: Route
    copier: CopierKind


class Trial(NamedTuple):
    """The result of a round trip on one path."""

    route: Route
    copier: CopierKind
    problem: str | None  # None if every byte came back, and no other was touched
    save_gbps: float = 0.0
    load_gbps: float = 0.0


class _TrialFailed(Exception):
    pass


def candidates() -> list[CopyPath]:
    """Every route and copier that go together, the fastest first.

    A kernel that reaches into host memory outruns a DMA on an A3, and is far behind one on an A2.
    The order is not measured at start-up, because the other ranks are starting too and would
    disturb the timing.
    """
    import torch_npu

    if torch_npu.npu.get_soc_version() in _A3_SOC_VERSIONS:
        routes = Route.DIRECT, Route.STAGED, Route.BOUNCE
    else:
        routes = Route.STAGED, Route.DIRECT, Route.BOUNCE
    return [
        CopyPath(route, copier)
        for copier in CopierKind
        for route in routes
        if copier is CopierKind.KERNEL or route is not Route.DIRECT
    ]


def allowed_paths(route: str, copier: str) -> list[CopyPath]:
    """The candidates that the `route` and `copier` settings allow. Raises CopyPathError if none."""
    for setting, given, choices in (("route", route, Route), ("copier", copier, CopierKind)):
        known = tuple(map(str, choices))
        if given != AUTO and given not in known:
            raise CopyPathError(f"the {setting} must be auto or one of {known}, not {given!r}")
    allowed = [p for p in candidates() if route in (AUTO, p.route) and copier in (AUTO, p.copier)]
    if not allowed:
        raise CopyPathError("the direct route needs the kernel copier")
    return allowed


def choose(
    saves: CopyQueue, loads: CopyQueue, paths: list[CopyPath], max_planes: int
) -> tuple[Route, Copier]:
    """Logs and returns the first path that works, with its copier made for these queues.

    `max_planes` is the most that any of the caller's groups has. If no path works, this closes the
    queues and raises CopyPathError. Call it on a thread whose device is set.
    """
    prober = _Prober(saves, loads, max_planes, _START_UP_ROW_BYTES, _START_UP_BLOCKS)
    failed: dict[str, list[CopyPath]] = {}  # by problem
    for path in paths:
        if problem := prober.trial(path, passes=1).problem:
            failed.setdefault(" ".join(problem.split()), []).append(path)
            continue
        chosen = f"KV is copied by the {path.route} route with the {path.copier} copier"
        if failed:
            logger.warning("%s, since faster ways do not work. %s", chosen, _explain(failed))
        else:
            logger.info(chosen)
        return path.route, prober.copier(path.copier)
    close_queues(saves, loads)
    raise CopyPathError(f"KV cannot be copied. {_explain(failed)}")


def survey(device: torch.device, nbytes: int = 256 << 20) -> list[Trial]:
    """Tries and times every candidate on about `nbytes`, for the doctor and the benchmark."""
    index = torch.npu.current_device() if device.index is None else device.index
    device = torch.device("npu", index)
    num_blocks = max(1, nbytes // (_SCRATCH_PLANES * _SURVEY_ROW_BYTES))
    with acl.OnDevice(index):
        saves = CopyQueue(device, Direction.SAVE, STAGING_BYTES)
        loads = CopyQueue(device, Direction.LOAD, STAGING_BYTES)
        try:
            prober = _Prober(saves, loads, _SCRATCH_PLANES, _SURVEY_ROW_BYTES, num_blocks)
            return [prober.trial(path, passes=2) for path in candidates()]
        finally:
            close_queues(saves, loads)


def _explain(failed: Mapping[str, list[CopyPath]]) -> str:
    return " ".join(
        f"[{', '.join(f'{p.route}/{p.copier}' for p in paths)}] {problem.rstrip('.')}."
        for problem, paths in failed.items()
    )


class _Prober:
    """Saves half the blocks of a scratch cache of strided planes, and loads them into the rest."""

    def __init__(
        self, saves: CopyQueue, loads: CopyQueue, max_planes: int, row_bytes: int, num_blocks: int
    ) -> None:
        self._saves, self._loads, self._device = saves, loads, saves.device
        self._max_planes = max(max_planes, _SCRATCH_PLANES)
        self._copiers: dict[CopierKind, Copier] = {CopierKind.TORCH: TorchCopier()}
        random = np.random.default_rng(0)
        shape = (2 * num_blocks, _SCRATCH_PLANES * row_bytes)
        self._pattern = np.frombuffer(bytearray(random.bytes(shape[0] * shape[1])), np.uint8)
        self._pattern = self._pattern.reshape(shape)
        self._cache = torch.empty(shape, dtype=torch.uint8, device=self._device)
        widths = [row_bytes] * (_SCRATCH_PLANES - len(_ODD_ROW_BYTES)) + [*_ODD_ROW_BYTES]
        edges = accumulate(widths, initial=0)
        self._group = GroupPlanes(tuple(Plane(self._cache[:, a:b]) for a, b in pairwise(edges)))
        order = random.permutation(2 * num_blocks).tolist()
        self._sources, self._targets = order[:num_blocks], order[num_blocks:]
        self._packed = self._pattern[self._sources, : self._group.block_bytes]

    def copier(self, kind: CopierKind) -> Copier:
        """The kernel's copier is made when first asked for, which may raise KernelUnavailable."""
        if kind not in self._copiers:
            streams = [*self._saves.streams, *self._loads.streams]
            self._copiers[kind] = KernelCopier(self._device, streams, self._max_planes)
        return self._copiers[kind]

    def trial(self, path: CopyPath, passes: int) -> Trial:
        """Makes each copy `passes` times, and times the last."""
        try:
            if not (self._saves.is_idle and self._loads.is_idle):
                raise _TrialFailed("an earlier trial is still on the device")
            self.copier(path.copier)
            self._cache.copy_(torch.from_numpy(self._pattern))
            with open(linux.memfd_create("lmcache-ascend-probe"), "rb") as file:
                os.posix_fallocate(file.fileno(), 0, self._packed.nbytes)
                return self._round_trip(file.fileno(), path, passes)
        except Exception as error:
            return Trial(path.route, path.copier, acl.describe(error))

    def _round_trip(self, fd: int, path: CopyPath, passes: int) -> Trial:
        nbytes, register = self._packed.nbytes, path.route is not Route.BOUNCE
        with closing(MappedPool(fd, nbytes, self._device.index, register, warns=False)) as pool:
            if not pool.wait_for_registration(TIMEOUT_SECONDS):
                raise _TrialFailed("registering shared memory does not finish")
            if pool.refusal:
                raise _TrialFailed(
                    "the driver does not register shared memory, which takes a Linux newer than "
                    f"5.10 and room under `ulimit -l`: {pool.refusal}"
                )
            for _ in range(passes):
                save_gbps = self._timed_copy(self._saves, pool, self._sources, path)
            saved = np.frombuffer(mmap.mmap(fd, nbytes), np.uint8)
            compare(saved, self._packed.ravel(), "saved", path.copier)
            for _ in range(passes):
                load_gbps = self._timed_copy(self._loads, pool, self._targets, path)
        expected = self._pattern.copy()
        expected[self._targets, : self._group.block_bytes] = self._packed
        compare(self._cache.cpu().numpy(), expected, "loaded", path.copier)
        return Trial(path.route, path.copier, None, save_gbps, load_gbps)

    def _timed_copy(
        self, queue: CopyQueue, pool: MappedPool, block_ids: list[int], path: CopyPath
    ) -> float:
        """Returns the rate in GB/s."""
        started = time.perf_counter()
        after = torch.npu.current_stream(self._device).record_event()
        copies, copier = [Copy(0, block_ids, 0)], self.copier(path.copier)
        transfer = queue.submit({0: self._group}, pool, copies, after, path.route, copier)
        while not transfer.poll():
            if time.perf_counter() - started > TIMEOUT_SECONDS:
                raise _TrialFailed(f"a copy did not finish in {TIMEOUT_SECONDS:g} seconds")
            time.sleep(0)
        if transfer.error:
            raise _TrialFailed(transfer.error)
        return transfer.nbytes / (time.perf_counter() - started) / 1e9


def compare(found: np.ndarray, expected: np.ndarray, verb: str, copier: CopierKind) -> None:
    """Raises an error that names the likely cause, if a trial's bytes are wrong."""
    if not np.array_equal(found, expected):
        problem = f"the bytes {verb} are wrong"
        if copier is CopierKind.KERNEL:
            problem += (
                ". CANN skips a kernel that was built for another chip or CANN release: "
                "rebuild it with `python -m lmcache_ascend.npu.build`"
            )
        raise _TrialFailed(problem)
