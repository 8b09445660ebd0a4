"""The entry to the copy path: starts loads and saves between an NPU's caches and the host pool.

docs/copy-path.md explains the routes and the copiers.
"""

from collections.abc import Mapping, Sequence

import torch

from lmcache_ascend.npu import acl, probe
from lmcache_ascend.npu.batches import Copy
from lmcache_ascend.npu.kernel import DEFAULT_CORES
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.npu.pool import MAX_MAPPED_BYTES, SEGMENT_BYTES, MappedPool
from lmcache_ascend.npu.routes import AUTO, CopierKind, CopyPathError, allowed_paths
from lmcache_ascend.npu.streams import (
    STAGING_BYTES,
    CopyQueue,
    Direction,
    Event,
    Transfer,
    close_queues,
)
from lmcache_ascend.npu.torch_copier import TorchCopier

__all__ = ["Copy", "CopyPathError", "Event", "MappedPool", "NpuConnector", "Transfer"]

_MIN_STAGING_BYTES = 1 << 20


class NpuConnector:
    """One rank's copy path. `route` and `copier` say which ones were chosen.

    Calls, including those of its transfers, may come from any thread but only one at a time.
    Only `record_event` may overlap with another call.
    """

    def __init__(
        self,
        groups: Mapping[int, GroupPlanes],
        route: str = AUTO,
        copier: str = AUTO,
        *,
        cores: int = DEFAULT_CORES,
        max_mapped_bytes: int = MAX_MAPPED_BYTES,
        holds_registration: bool = False,
        buffer_bytes: int = STAGING_BYTES,
        segment_bytes: int = SEGMENT_BYTES,
    ) -> None:
        """Allocates the streams and buffers, and chooses the fastest route and copier that work.

        `groups` are the caches, by KV cache group. `route` and `copier` are the settings of those
        names. With `holds_registration`, no pool is registered before `register_pools` is called.
        Raises CopyPathError if nothing works. The caller must call `close` in the end.
        """
        self._groups = dict(groups)
        self._num_blocks = {
            name: min((plane.num_blocks for plane in group.planes), default=0)
            for name, group in groups.items()
        }
        self._device = _device_of(groups)
        self._segment_bytes = segment_bytes
        self._max_mapped_bytes = max_mapped_bytes
        self.holds_registration = holds_registration
        self._pools: list[MappedPool] = []
        self._closed = False
        allowed_paths(route, copier)  # a wrong setting is refused before anything is allocated
        max_planes = max(len(group.planes) for group in groups.values())
        # A staging buffer need not be larger than the whole cache.
        cache_bytes = sum(n * groups[name].block_bytes for name, n in self._num_blocks.items())
        buffer_bytes = min(buffer_bytes, max(cache_bytes, _MIN_STAGING_BYTES))
        try:
            with acl.OnDevice(self._device.index):
                self._saves = CopyQueue(self._device, Direction.SAVE, buffer_bytes)
                self._loads = CopyQueue(self._device, Direction.LOAD, buffer_bytes)
                path = probe.choose(self._saves, self._loads, route, copier, cores)
                self.route, self.copier = path
                streams = self._saves.streams + self._loads.streams
                chosen = probe.make_copier(self.copier, streams, max_planes, cores)
        except (RuntimeError, OSError) as error:
            raise CopyPathError(f"cannot set up the copy path: {acl.describe(error)}") from error
        self._copiers = {CopierKind.TORCH: TorchCopier(), chosen.kind: chosen}

    def map_pool(self, fd: int, size: int) -> MappedPool:
        """Maps a host pool, which is usable at once and is registered in the background.

        The caller still owns `fd`. The pool is closed with the connector, if not before.
        """
        self._check_open()
        sizes = self._segment_bytes, self._max_mapped_bytes
        pool = MappedPool(fd, size, self._device.index, self.route, *sizes)
        if not self.holds_registration:
            pool.register()
        self._pools = [*(other for other in self._pools if not other.closed), pool]
        return pool

    def register_pools(self) -> None:
        """Ends `holds_registration`, for the pools so far and for later ones."""
        self.holds_registration = False
        for pool in self._pools:
            pool.register()

    def record_event(self) -> Event:
        """Returns an event behind the work queued so far on the calling thread's current stream.

        Call it on the model's thread, and pass the event to `save` or `load` as `after`.
        """
        self._check_open()
        return torch.npu.current_stream(self._device).record_event()

    def save(self, pool: MappedPool, copies: Sequence[Copy], after: Event) -> Transfer:
        """Starts copying blocks into the pool, once the device has reached `after`.

        The caller must poll the transfer until it ends, and must call its `fence` before anything
        overwrites one of the blocks. A bad copy raises ValueError, and nothing is queued.
        """
        self._check(pool, copies)
        return self._saves.submit(self._groups, pool, copies, after, self._copiers[self.copier])

    def load(
        self, pool: MappedPool, copies: Sequence[Copy], after: Event, fallback: bool = False
    ) -> Transfer:
        """Starts copying blocks out of the pool, once the device has reached `after`.

        The caller must poll the transfer until it ends, and only then let the model read the
        blocks. `fallback` is for retries: it uses neither the kernel nor the pool's registration.
        A bad copy raises ValueError, and nothing is queued.
        """
        self._check(pool, copies)
        copier = self._copiers[CopierKind.TORCH if fallback else self.copier]
        return self._loads.submit(self._groups, pool, copies, after, copier, bounces=fallback)

    def close(self) -> None:
        """Waits a few seconds at most for queued copies, then frees the buffers and the pools.

        Memory that a hung device may still write to is kept. A second call does nothing.
        """
        if not self._closed:
            self._closed = True
            close_queues(self._saves, self._loads)
            self._copiers.clear()
        while self._pools:
            self._pools.pop().close()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the NPU connector is closed")

    def _check(self, pool: MappedPool, copies: Sequence[Copy]) -> None:
        """The device checks no bounds, so a bad id or offset would overwrite other memory."""
        self._check_open()
        if pool.closed:
            raise ValueError("the pool is closed")
        by_group: dict[int, list[int]] = {group: [] for group in self._groups}
        for group, block_ids, offset in copies:
            if group not in self._groups:
                raise ValueError(f"there is no group {group}")
            end = offset + len(block_ids) * self._groups[group].block_bytes
            if offset < 0 or end > pool.size:
                raise ValueError(f"bytes {offset} to {end} are outside a pool of {pool.size}")
            by_group[group].extend(block_ids)
        for group, block_ids in by_group.items():
            num_blocks = self._num_blocks[group]
            if block_ids and not 0 <= min(block_ids) <= max(block_ids) < num_blocks:
                raise ValueError(f"a block id is not among the {num_blocks} of group {group}")


def _device_of(groups: Mapping[int, GroupPlanes]) -> torch.device:
    devices = {plane.tensor.device for group in groups.values() for plane in group.planes}
    if len(devices) != 1 or next(iter(devices)).type != "npu":
        raise CopyPathError(f"the caches must be on one NPU, not on {sorted(map(str, devices))}")
    return devices.pop()
