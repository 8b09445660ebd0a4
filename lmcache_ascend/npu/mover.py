"""Copies blocks between two sets of planes on one device, which reorders their bytes.

A copier gathers the source's blocks into a staging buffer, and scatters them into the target's.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from lmcache_ascend.log import get_logger
from lmcache_ascend.npu import acl, probe
from lmcache_ascend.npu.batches import MAX_BLOCKS, Batch, BlockRange
from lmcache_ascend.npu.kernel import DEFAULT_CORES
from lmcache_ascend.npu.planes import GroupPlanes, Plane
from lmcache_ascend.npu.routes import AUTO, CopyPathError, Route, allowed_paths
from lmcache_ascend.npu.streams import STAGING_BYTES, CopyStream, Direction, Event

logger = get_logger(__name__)


class Blocks(NamedTuple):
    group: GroupPlanes
    block_ids: Sequence[int]  # the caller checks them, since the device checks no bounds


@dataclass(eq=False)
class _Pass:
    """The gathers or the scatters of one move."""

    direction: Direction
    done: Event | None = None

    @property
    def ended(self) -> bool:
        return self.done is not None and bool(self.done.query())


class BlockMover:
    """Any thread may call it. `copier` says which one was chosen."""

    def __init__(
        self,
        device: torch.device,
        max_planes: int,
        copier: str = AUTO,
        buffer_bytes: int = STAGING_BYTES,
        cores: int = DEFAULT_CORES,
    ) -> None:
        """Takes the first copier that the `copier` setting allows and that passes a trial.

        Raises CopyPathError if none does.
        """
        self._device = device
        self._lock = threading.Lock()
        kinds = [path.copier for path in allowed_paths(Route.STAGED, copier)]
        problems = []
        with acl.OnDevice(device.index):
            self._stream = CopyStream(device, buffer_bytes, bounces=False)
            for kind in kinds:
                try:
                    self._copier = probe.make_copier(kind, [self._stream], max_planes, cores)
                    self._try_copier()
                    break
                except Exception as error:
                    problems.append(f"[{kind}] {acl.describe(error).rstrip('.')}.")
            else:
                raise CopyPathError(f"KV cannot be copied. {' '.join(problems)}")
        self.copier = kind
        if problems:
            logger.warning("KV is copied with the slower %s copier. %s", kind, " ".join(problems))
        else:
            logger.info("KV is copied with the %s copier", kind)

    def move(self, source: Blocks, target: Blocks) -> None:
        """Queues the copy in order with the calling thread's stream. The host does not wait.

        Both sides must have as many blocks, and planes of the same sizes in the same order.
        """
        gather, scatter = _Pass(Direction.SAVE), _Pass(Direction.LOAD)
        stream = self._stream
        with self._lock, acl.OnDevice(self._device.index):
            callers = torch.npu.current_stream(self._device)
            stream.wait_event(callers.record_event())
            try:
                for start, nbytes in self._pieces(source):
                    self._copier.enqueue(stream, _batch(source, start, nbytes), gather)
                    self._copier.enqueue(stream, _batch(target, start, nbytes), scatter)
            finally:
                gather.done = scatter.done = stream.record_event()
                callers.wait_event(scatter.done)

    def _pieces(self, blocks: Blocks) -> Iterator[tuple[int, int]]:
        """Byte ranges that fit the staging buffer. They are whole blocks if a block fits."""
        block_bytes, capacity = blocks.group.block_bytes, len(self._stream.staging)
        size = min(capacity // block_bytes, MAX_BLOCKS) * block_bytes or capacity
        total = len(blocks.block_ids) * block_bytes
        return ((start, min(size, total - start)) for start in range(0, total, size))

    def _try_copier(self) -> None:
        """Only a real copy shows that a kernel works: CANN skips one that it cannot run."""
        expected = np.random.default_rng(0).integers(0, 256, (8, 1024), np.uint8)
        scratch = torch.from_numpy(expected.copy()).to(self._device)
        group = GroupPlanes((Plane(scratch[:, :1000]),))
        self.move(Blocks(group, [0, 5, 2]), Blocks(group, [7, 1, 4]))
        expected[[7, 1, 4], :1000] = expected[[0, 5, 2], :1000]
        probe.compare(scratch.cpu().numpy(), expected, "copied", self._copier.kind)


def _batch(blocks: Blocks, start: int, nbytes: int) -> Batch:
    """The blocks' bytes [start, start + nbytes), packed at the head of the staging buffer."""
    block_bytes = blocks.group.block_bytes
    first, begin = divmod(start, block_bytes)
    block_ids = list(blocks.block_ids[first : -(-(start + nbytes) // block_bytes)])
    batch = Batch(Route.STAGED)
    batch.ranges.append(BlockRange(blocks.group, block_ids, begin, nbytes, packed=0))
    batch.nbytes = nbytes
    return batch
