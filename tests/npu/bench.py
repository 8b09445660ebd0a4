"""A device cache, a pool and a connector, beside a plain model of what their bytes should be."""

import mmap
import os
import time
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from lmcache_ascend import linux
from lmcache_ascend.npu import probe
from lmcache_ascend.npu.connector import NpuConnector
from lmcache_ascend.npu.planes import GroupPlanes, Plane, SpacedPlane
from lmcache_ascend.store.process.pool import SharedPool

PAGE = mmap.PAGESIZE
SEGMENT = 64 << 10  # the least that keeps every segment aligned for an A3
WAYS = [
    ("direct", "kernel"),
    ("staged", "kernel"),
    ("bounce", "kernel"),
    ("staged", "torch"),
    ("bounce", "torch"),
]


class Rows(NamedTuple):
    """A plane, in bytes from the start of the bench's one device allocation."""

    base: int
    width: int
    stride: int
    per_block: int = 1
    dtype: torch.dtype = torch.uint8
    block_gap: int = 0

    @property
    def block_stride(self):
        return self.per_block * self.stride + self.block_gap


def interleaved(width=1024):
    """K and V taking turns, as vllm-ascend lays out a dense model."""
    return {0: [Rows(0, width, 2 * width), Rows(width, width, 2 * width)]}


def finish(*transfers):
    deadline = time.monotonic() + 120
    while False in [transfer.poll() for transfer in transfers]:
        assert time.monotonic() < deadline, "a transfer never ended"


def survey(device):
    with closing(SharedPool(1 << 20)) as pool:
        return probe.survey(device, pool.fd, pool.size)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Bench:
    def __init__(self, device, layout, num_blocks, pool_bytes, route, copier, **options):
        self.layout = layout
        random = np.random.default_rng(0)
        ends = [r.base + num_blocks * r.block_stride for g in layout.values() for r in g]
        self.cache_model = random.integers(0, 256, -(-max(ends) // 8) * 8 + 8, np.uint8)
        self.cache = torch.from_numpy(self.cache_model).to(device)
        self.groups = {
            name: GroupPlanes(tuple(self._plane(rows, num_blocks) for rows in planes))
            for name, planes in layout.items()
        }
        self.connector = NpuConnector(self.groups, route, copier, **options)
        self.fd = linux.memfd_create("bench-pool")
        os.ftruncate(self.fd, pool_bytes)
        self.pool_bytes = np.frombuffer(mmap.mmap(self.fd, pool_bytes), np.uint8)
        self.pool_model = random.integers(0, 256, pool_bytes, np.uint8)
        self.pool_bytes[:] = self.pool_model
        self.pool = None

    def map_pool(self, wait=True):
        self.pool = self.connector.map_pool(self.fd, len(self.pool_bytes))
        assert not wait or self.pool.wait_for_registration(120)
        return self

    def close(self):
        self.connector.close()
        os.close(self.fd)

    def save(self, copies, after=None):
        """Starts a save, and makes it in the model."""
        transfer = self.connector.save(self.pool, copies, after or self.connector.record_event())
        for in_cache, in_pool in self._rows(copies):
            self.pool_model[in_pool] = self.cache_model[in_cache]
        return transfer

    def load(self, copies, after=None, **options):
        transfer = self.connector.load(
            self.pool, copies, after or self.connector.record_event(), **options
        )
        for in_cache, in_pool in self._rows(copies):
            self.cache_model[in_cache] = self.pool_model[in_pool]
        return transfer

    def overwrite_cache(self, value):
        """Queues on the current stream what a model step would do."""
        self.cache.fill_(value)
        self.cache_model[:] = value

    def pool_is_right(self):
        return np.array_equal(self.pool_bytes, self.pool_model)

    def cache_is_right(self):
        return np.array_equal(self.cache.cpu().numpy(), self.cache_model)

    def check(self, *transfers):
        """They end well, and every byte of cache and pool is what it should be."""
        finish(*transfers)
        assert [transfer.error for transfer in transfers] == [None] * len(transfers)
        assert self.pool_is_right()
        assert self.cache_is_right()

    def _plane(self, rows, num_blocks):
        size = rows.dtype.itemsize
        shape = (num_blocks * rows.per_block, rows.width // size)
        typed = self.cache.view(rows.dtype)
        if rows.block_gap:
            shape = (num_blocks, rows.per_block, rows.width // size)
            strides = (rows.block_stride // size, rows.stride // size, 1)
            return SpacedPlane(typed.as_strided(shape, strides, rows.base // size), rows.per_block)
        tensor = typed.as_strided(shape, (rows.stride // size, 1), rows.base // size)
        return Plane(tensor, rows.per_block)

    def _rows(self, copies):
        for group, block_ids, offset in copies:
            for block in block_ids:
                for rows in self.layout[group]:
                    for row in range(rows.per_block):
                        start = rows.base + block * rows.block_stride + row * rows.stride
                        yield slice(start, start + rows.width), slice(offset, offset + rows.width)
                        offset += rows.width
