"""Finds out which routes and copiers work on this host, by round trips on scratch memory.

Nothing less shows that one works. A kernel that CANN failed to register "launches" without error,
and what a driver lets a process register depends on its version.
"""

import mmap
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from lmcache_ascend import linux
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu import acl, kernel, routes
from lmcache_ascend.npu.batches import Copy
from lmcache_ascend.npu.planes import GroupPlanes, Plane
from lmcache_ascend.npu.pool import MappedPool
from lmcache_ascend.npu.routes import AUTO, CopierKind, CopyPath, CopyPathError, Route, RuledOut
from lmcache_ascend.npu.streams import (
    STAGING_BYTES,
    Copier,
    CopyQueue,
    CopyStream,
    Direction,
    close_queues,
)
from lmcache_ascend.npu.torch_copier import TorchCopier

logger = get_logger(__name__)

TIMEOUT_SECONDS = 60.0

_SCRATCH_PLANES = 16
_ODD_ROW_BYTES = (37, 475)  # of the last two planes, so that unaligned copies are tried too
_START_UP_ROW_BYTES, _START_UP_BLOCKS = 1024, 4
_SURVEY_ROW_BYTES = 32 << 10
_BYTES_PER_CORE = 4096  # so that the small copies of start-up take as many cores as long ones will
_ROUNDS = 3  # one more than a queue has streams, so that a kernel's table is rewritten


class Trial(NamedTuple):
    """The result of round trips on one path."""

    route: Route
    copier: CopierKind
    problem: str | None  # None if every byte came back, and no other was touched
    save_gbps: float = 0.0
    load_gbps: float = 0.0
    is_ruled_out: bool = False  # the host lacks what the route needs, so no copy was tried


class _TrialFailed(Exception):
    pass


def make_copier(
    kind: CopierKind,
    streams: Sequence[CopyStream],
    max_planes: int,
    cores: int,
    bytes_per_core: int = kernel.BYTES_PER_CORE,
) -> Copier:
    """The arguments are those of KernelCopier, which may raise KernelUnavailable."""
    if kind is CopierKind.TORCH:
        return TorchCopier()
    return kernel.KernelCopier(streams, max_planes, cores, bytes_per_core)


def trials_in_turn(route: str, copier: str, run: Callable[[CopyPath], Trial]) -> Iterator[Trial]:
    """The trials that these settings call for, up to the first that passes.

    A route that was asked for is replaced by the next slower one only if it is ruled out.
    """
    for path in routes.allowed_paths(route, copier):
        yield (trial := run(path))
        if not trial.problem:
            return
        if trial.is_ruled_out and route != AUTO:
            slower = Route.STAGED if route == Route.DIRECT else Route.BOUNCE
            yield from trials_in_turn(slower, copier, run)
            return


def choose(saves: CopyQueue, loads: CopyQueue, route: str, copier: str, cores: int) -> CopyPath:
    """Logs and returns the first path that these settings allow and that works on these queues.

    If none does, this closes the queues and raises CopyPathError. Call it on a thread whose device
    is set.
    """
    prober = _Prober(saves, loads, _START_UP_ROW_BYTES, _START_UP_BLOCKS)
    failed: dict[str, list[CopyPath]] = {}  # by problem
    with open(linux.memfd_create("lmcache-ascend-probe"), "rb") as pool:
        os.posix_fallocate(pool.fileno(), 0, prober.nbytes)
        for trial in trials_in_turn(route, copier, partial(prober.trial, pool.fileno(), cores)):
            path = CopyPath(trial.route, trial.copier)
            if not trial.problem:
                _log_choice(path, failed, is_forced=route != AUTO)
                return path
            failed.setdefault(" ".join(trial.problem.split()), []).append(path)
            if prober.has_faulted:
                break
    close_queues(saves, loads)
    ending = " The device has faulted, and needs a restart of this process." * prober.has_faulted
    raise CopyPathError(f"KV cannot be copied. {_explain(failed)}{ending}")


def survey(
    device: torch.device,
    pool_fd: int,
    nbytes: int,
    paths: Sequence[CopyPath] | None = None,
    cores: Sequence[int] = (kernel.DEFAULT_CORES,),
) -> list[Trial]:
    """Tries and times each path, or every candidate, with each number of cores.

    Each copy is of about `nbytes`, at least 512 KiB, at the start of the file `pool_fd`. A fault
    fails all later trials, so the doctor gives each path a process.
    """
    num_blocks = nbytes // (_SCRATCH_PLANES * _SURVEY_ROW_BYTES)
    with acl.OnDevice(device.index):
        saves = CopyQueue(device, Direction.SAVE, STAGING_BYTES)
        loads = CopyQueue(device, Direction.LOAD, STAGING_BYTES)
        try:
            prober = _Prober(saves, loads, _SURVEY_ROW_BYTES, num_blocks)
            return [
                prober.trial(pool_fd, n, p) for p in paths or routes.candidates() for n in cores
            ]
        finally:
            close_queues(saves, loads)


def _log_choice(path: CopyPath, failed: Mapping[str, list[CopyPath]], is_forced: bool) -> None:
    chosen = f"KV is copied by the {path.route} route with the {path.copier} copier"
    if failed:
        logger.warning("%s, since faster ways do not work. %s", chosen, _explain(failed))
    elif not (is_forced or (chip := routes.chip()).is_supported):
        logger.warning(
            "%s. An %s gets the way that needs least of it, unless LMCACHE_ASCEND_ROUTE names "
            "another. `lmcache-ascend doctor` shows which others work.",
            *(chosen, chip),
        )
    else:
        logger.info(chosen)


def _explain(failed: Mapping[str, list[CopyPath]]) -> str:
    return " ".join(
        f"[{', '.join(f'{p.route}/{p.copier}' for p in paths)}] {problem.rstrip('.')}."
        for problem, paths in failed.items()
    )


class _Prober:
    """Copies half the blocks of a scratch cache of strided planes to a pool and back."""

    def __init__(self, saves: CopyQueue, loads: CopyQueue, row_bytes: int, num_blocks: int) -> None:
        self._saves, self._loads, self._device = saves, loads, saves.device
        self._random = np.random.default_rng(0)
        shape = (2 * num_blocks, _SCRATCH_PLANES * row_bytes)
        noise = bytearray(self._random.bytes(shape[0] * shape[1]))
        self._expected = np.frombuffer(noise, np.uint8).reshape(shape)  # what the cache holds
        self._cache = torch.empty(shape, dtype=torch.uint8, device=self._device)
        widths = [row_bytes] * (_SCRATCH_PLANES - len(_ODD_ROW_BYTES)) + [*_ODD_ROW_BYTES]
        edges = accumulate(widths, initial=0)
        self._group = GroupPlanes(tuple(Plane(self._cache[:, a:b]) for a, b in pairwise(edges)))
        self.nbytes = num_blocks * self._group.block_bytes
        self.has_faulted = False
        # No trial gets the tables of an earlier one. A kernel that read those stale would reach
        # for a pool that is gone, and fault.
        self._copiers: list[Copier] = []

    def trial(self, pool_fd: int, cores: int, path: CopyPath) -> Trial:
        """Times the last round."""
        try:
            copier = self._prepare(path, cores)
            pool = MappedPool(pool_fd, self.nbytes, self._device.index, path.route, warns=False)
            with closing(pool):
                if not pool.wait_for_registration(TIMEOUT_SECONDS):
                    raise _TrialFailed("registering shared memory does not finish")
                if isinstance(pool.refusal, RuledOut):
                    raise pool.refusal
                if pool.refusal:
                    raise _TrialFailed(
                        f"the driver does not register shared memory: {pool.refusal}"
                    )
                packed = np.frombuffer(mmap.mmap(pool_fd, self.nbytes), np.uint8)
                packed = packed.reshape(-1, self._group.block_bytes)
                self._cache.copy_(torch.from_numpy(self._expected))
                rates = [self._round_trip(pool, packed, copier) for _ in range(_ROUNDS)]
            return Trial(*path, None, *rates[-1])
        except (RuledOut, kernel.KernelUnavailable) as error:
            return Trial(*path, str(error), is_ruled_out=isinstance(error, RuledOut))
        except Exception as error:
            problem = acl.describe(error)
            self.has_faulted |= acl.is_fault(problem)
            return Trial(*path, problem)

    def _prepare(self, path: CopyPath, cores: int) -> Copier:
        """Raises unless the path is safe to try in this process."""
        if not (self._saves.is_idle and self._loads.is_idle):
            raise _TrialFailed("an earlier trial is still on the device")
        if path.route is Route.DIRECT:
            routes.check_direct(self._device.index)
        streams = self._saves.streams + self._loads.streams
        copier = make_copier(path.copier, streams, _SCRATCH_PLANES, cores, _BYTES_PER_CORE)
        self._copiers.append(copier)
        if path.route is Route.DIRECT:
            kernel.check_direct(self._device.index)
        return copier

    def _round_trip(
        self, pool: MappedPool, packed: np.ndarray, copier: Copier
    ) -> tuple[float, float]:
        """The CPU changes the pool between the save and the load, which shows a stale cache."""
        sources, targets = self._random.permutation(len(self._expected)).reshape(2, -1).tolist()
        blocks = self._expected[:, : self._group.block_bytes]
        save_gbps = self._timed_copy(self._saves, pool, sources, copier)
        compare(packed, blocks[sources], "saved", copier.kind)
        packed += 1
        blocks[targets] = packed
        load_gbps = self._timed_copy(self._loads, pool, targets, copier)
        compare(self._cache.cpu().numpy(), self._expected, "loaded", copier.kind)
        return save_gbps, load_gbps

    def _timed_copy(
        self, queue: CopyQueue, pool: MappedPool, block_ids: list[int], copier: Copier
    ) -> float:
        """Returns the rate in GB/s."""
        started = time.perf_counter()
        after = torch.npu.current_stream(self._device).record_event()
        transfer = queue.submit({0: self._group}, pool, [Copy(0, block_ids, 0)], after, copier)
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
                "rebuild it with `python -m lmcache_ascend.npu.build`. If that does not help, the "
                "device reads stale bytes"
            )
        raise _TrialFailed(problem)
