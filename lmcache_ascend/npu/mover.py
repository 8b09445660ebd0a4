"""A device's two lanes and its copiers: all that a transfer needs, by any route."""

import time
from collections.abc import Mapping, Sequence

import torch

from lmcache_ascend.npu.batches import Copy, plan
from lmcache_ascend.npu.kernel import KernelCopier
from lmcache_ascend.npu.lane import Copier, Lane, Transfer
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.npu.pool import Pool
from lmcache_ascend.npu.slot import Event
from lmcache_ascend.npu.torch_copier import TorchCopier

KERNEL, TORCH = COPIERS = ("kernel", "torch")

# Large enough that a DMA's set-up does not count; small enough that a launch keeps the vector cores
# from the model for about a millisecond at most. There are four on the device, and four pinned.
BUFFER_BYTES = 32 << 20

_CLOSE_SECONDS = 5.0
_abandoned: list["Mover"] = []  # a hung device may still write to their buffers


class Mover:
    """Make it, and ask for its copiers, on a thread whose device is set."""

    def __init__(self, device: torch.device, most_planes: int, buffer_bytes: int) -> None:
        self.device = device
        self.saves = Lane(device, False, buffer_bytes)
        self.loads = Lane(device, True, buffer_bytes)
        self._most_planes = most_planes
        self._buffer_bytes = buffer_bytes
        self._copiers: dict[str, Copier] = {TORCH: TorchCopier()}

    def copier(self, name: str) -> Copier:
        """Raises KernelUnavailable."""
        if name not in self._copiers:
            slots = [*self.saves.slots, *self.loads.slots]
            self._copiers[name] = KernelCopier(self.device, slots, self._most_planes)
        return self._copiers[name]

    def mark(self) -> Event:
        return torch.npu.current_stream(self.device).record_event()

    def start(
        self,
        lane: Lane,
        groups: Mapping[int, GroupPlanes],
        pool: Pool,
        copies: Sequence[Copy],
        after: Event,
        route: str,
        copier: str,
    ) -> Transfer:
        batches = plan(groups, copies, pool, route, self._buffer_bytes)
        return lane.start(pool, batches, self.copier(copier), after)

    def close(self) -> None:
        """Waits a short while for what is queued, and drops the rest."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        for lane in (self.saves, self.loads):
            lane.drop_waiting("the connector was closed")
            while not lane.is_idle and time.monotonic() < deadline:
                lane.advance()
                time.sleep(0.001)
        if self.saves.is_idle and self.loads.is_idle:
            # Ended transfers still refer to their lane, and must not keep its buffers.
            self.saves.slots.clear()
            self.loads.slots.clear()
            self._copiers.clear()
        else:
            _abandoned.append(self)
