"""Moves blocks between an NPU's caches and the host pool. docs/copy-path.md explains how."""

from collections.abc import Mapping, Sequence

import torch

from lmcache_ascend.log import get_logger
from lmcache_ascend.npu import acl, probe
from lmcache_ascend.npu.batches import BOUNCE, ROUTES, Copy
from lmcache_ascend.npu.lane import Transfer
from lmcache_ascend.npu.mover import BUFFER_BYTES, COPIERS, TORCH, Mover
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.npu.pool import SEGMENT_BYTES, Pool
from lmcache_ascend.npu.slot import Event

__all__ = ["Copy", "CopyPathError", "Event", "NpuConnector", "Pool", "Transfer"]

logger = get_logger(__name__)

_SMALLEST_BUFFER_BYTES = 1 << 20  # a buffer need not be larger than the whole cache


class CopyPathError(Exception):
    """No route and copier that the settings allow works. The message says why for each."""


class NpuConnector:
    """Calls may come from any thread, but only one at a time; `mark` needs no such care."""

    def __init__(
        self,
        groups: Mapping[int, GroupPlanes],
        route: str = "auto",
        copier: str = "auto",
        *,
        buffer_bytes: int = BUFFER_BYTES,
        segment_bytes: int = SEGMENT_BYTES,
    ) -> None:
        """Takes the fastest route and copier that return a pattern intact."""
        self._groups = dict(groups)
        self._num_blocks = {
            name: min((len(p.tensor) // p.rows_per_block for p in group.planes), default=0)
            for name, group in groups.items()
        }
        self._device = _device_of(groups)
        self._segment_bytes = segment_bytes
        self._pools: list[Pool] = []
        allowed = _allowed(route, copier)
        most_planes = max(probe.SCRATCH_PLANES, *(len(group.planes) for group in groups.values()))
        cache_bytes = sum(n * groups[name].block_bytes for name, n in self._num_blocks.items())
        buffer_bytes = min(buffer_bytes, max(cache_bytes, _SMALLEST_BUFFER_BYTES))
        try:
            with acl.OnDevice(self._device.index):
                mover = Mover(self._device, most_planes, buffer_bytes)
                self.route, self.copier = _choose(mover, allowed)
        except (RuntimeError, OSError) as error:
            raise CopyPathError(f"cannot set up the copy path: {acl.describe(error)}") from error
        self._mover: Mover | None = mover

    def map_pool(self, fd: int, size: int) -> Pool:
        """Returns at once, and registers the pool in the background. The caller keeps `fd`."""
        self._open_mover()
        pool = Pool(fd, size, self._device.index, self.route != BOUNCE, self._segment_bytes)
        self._pools = [*(other for other in self._pools if not other.closed), pool]
        return pool

    def mark(self) -> Event:
        """An event behind the work queued so far on the calling thread's current stream."""
        return self._open_mover().mark()

    def save(self, pool: Pool, copies: Sequence[Copy], after: Event) -> Transfer:
        mover = self._open_mover()
        self._check(pool, copies)
        return mover.start(mover.saves, self._groups, pool, copies, after, self.route, self.copier)

    def load(
        self, pool: Pool, copies: Sequence[Copy], after: Event, plainly: bool = False
    ) -> Transfer:
        """`plainly` relies on neither the kernel nor the pool's registration: it is for retries."""
        mover = self._open_mover()
        self._check(pool, copies)
        route, copier = (BOUNCE, TORCH) if plainly else (self.route, self.copier)
        return mover.start(mover.loads, self._groups, pool, copies, after, route, copier)

    def close(self) -> None:
        """Waits a few seconds at most. Memory that a hung device may still touch is kept."""
        mover, self._mover = self._mover, None
        if mover:
            mover.close()
        while self._pools:
            self._pools.pop().close()

    def _open_mover(self) -> Mover:
        if self._mover is None:
            raise ValueError("the NPU connector is closed")
        return self._mover

    def _check(self, pool: Pool, copies: Sequence[Copy]) -> None:
        """The device checks nothing: a bad number would overwrite somebody else's memory."""
        if pool.closed:
            raise ValueError("the pool is closed")
        for group, block_ids, offset in copies:
            if group not in self._groups:
                raise ValueError(f"there is no group {group}")
            end = offset + len(block_ids) * self._groups[group].block_bytes
            if offset < 0 or end > pool.size:
                raise ValueError(f"bytes {offset} to {end} are outside a pool of {pool.size}")
            num_blocks = self._num_blocks[group]
            if len(block_ids) and not 0 <= min(block_ids) <= max(block_ids) < num_blocks:
                raise ValueError(f"a block id is not among the {num_blocks} of group {group}")


def _device_of(groups: Mapping[int, GroupPlanes]) -> torch.device:
    devices = {plane.tensor.device for group in groups.values() for plane in group.planes}
    if len(devices) != 1 or next(iter(devices)).type != "npu":
        raise CopyPathError(f"the caches must be on one NPU, not on {sorted(map(str, devices))}")
    return devices.pop()


def _allowed(route: str, copier: str) -> list[tuple[str, str]]:
    for kind, given, known in (("route", route, ROUTES), ("copier", copier, COPIERS)):
        if given != "auto" and given not in known:
            raise CopyPathError(f"the {kind} must be auto or one of {known}, not {given!r}")
    allowed = [
        (r, c) for r, c in probe.candidates() if route in ("auto", r) and copier in ("auto", c)
    ]
    if not allowed:
        raise CopyPathError("the direct route needs the kernel copier")
    return allowed


def _choose(mover: Mover, allowed: list[tuple[str, str]]) -> tuple[str, str]:
    problems: dict[str, list[str]] = {}
    for route, copier, problem, *_ in probe.try_each(mover, allowed):
        if problem:
            problems.setdefault(" ".join(problem.split()), []).append(f"{route}/{copier}")
            continue
        chosen = f"KV is copied by the {route} route with the {copier} copier"
        if problems:
            logger.warning("%s, since faster ways do not work. %s", chosen, _explain(problems))
        else:
            logger.info(chosen)
        return route, copier
    mover.close()
    raise CopyPathError(f"KV cannot be copied. {_explain(problems)}")


def _explain(problems: Mapping[str, list[str]]) -> str:
    return " ".join(f"[{', '.join(ways)}] {why.rstrip('.')}." for why, ways in problems.items())
