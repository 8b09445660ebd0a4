"""What a transfer costs in submissions and copies, which holds on hardware too."""

import contextlib
import mmap
import os
import random

import pytest
import torch

from lmcache_ascend import linux
from lmcache_ascend.npu.connector import Copy, NpuConnector
from lmcache_ascend.npu.planes import GroupPlanes, Plane
from lmcache_ascend.npu.pool import SEGMENT_BYTES
from lmcache_ascend.npu.streams import CopyQueue
from lmcache_ascend.testing import emulator
from tests.npu.bench import finish

pytestmark = pytest.mark.fake_npu

LAYERS, BLOCKS = 61, 256  # DeepSeek-V3, and 32k tokens in blocks of 128


def pool_dmas():
    return [dma.nbytes for dma in emulator.load().dmas() if dma.host_memory == emulator.REGISTERED]


@contextlib.contextmanager
def deepseek(npu, route):
    """Its caches and pool are never touched, so they take no memory."""
    shapes = [(LAYERS, BLOCKS + 1, 128, 1, size) for size in (512, 64)]
    latent, rope = (torch.empty(s, dtype=torch.bfloat16, device=npu.device) for s in shapes)
    group = GroupPlanes(tuple(Plane(part[i]) for i in range(LAYERS) for part in (latent, rope)))
    with (
        contextlib.closing(NpuConnector({0: group}, route)) as connector,
        open(linux.memfd_create("pool"), "rb") as file,
    ):
        os.ftruncate(file.fileno(), 3 * SEGMENT_BYTES)
        pool = connector.map_pool(file.fileno(), 3 * SEGMENT_BYTES)
        assert pool.wait_for_registration(120)
        npu.set(no_bytes=1)
        npu.reset_counters()
        yield connector, pool, group


@pytest.mark.slow
@pytest.mark.parametrize("route", ["direct", "staged"])
def test_a_32k_token_deepseek_load(npu, route):
    with deepseek(npu, route) as (connector, pool, group):
        ids = random.Random(0).sample(range(1, BLOCKS + 1), BLOCKS)
        spacing = 2 * group.block_bytes + mmap.PAGESIZE  # no two chunks are adjacent
        copies = [Copy(0, ids[2 * i : 2 * i + 2], i * spacing) for i in range(BLOCKS // 2)]
        transfer = connector.load(pool, copies, connector.record_event())
        finish(transfer)
        counters, dmas = npu.counters(), pool_dmas()

    assert (transfer.error, transfer.nbytes) == (None, BLOCKS * group.block_bytes)
    everything = counters["submissions"] + counters["records"] + counters["waits"]
    assert everything <= BLOCKS * len(group.planes) / 50
    assert counters["operators"] == counters["syncs"] == counters["blocking_copies"] == 0
    if route == "direct":
        assert dmas == []
    else:
        assert sum(dmas) == transfer.nbytes
        # Only the border of a segment can split a short piece off, and this load crosses two.
        assert sum(nbytes < 4 << 20 for nbytes in dmas) <= 2


@pytest.mark.parametrize("route", ["direct", "staged"])
def test_the_host_copies_no_byte(bench, monkeypatch, route):
    b = bench(route)
    monkeypatch.delattr(CopyQueue, "_copy_on_host")
    b.check(b.save([Copy(0, range(30), 1)]))
    b.check(b.load([Copy(0, range(30, 60), 1)]))


def test_neighbours_in_the_pool_share_a_dma_and_all_share_a_launch(npu, bench):
    b = bench("staged", buffer_bytes=1 << 16)
    npu.reset_counters()
    b.check(b.save([Copy(0, [9], 4096), Copy(0, [1, 7], 0), Copy(0, [3], 9000)]))
    assert pool_dmas() == [3 * 2048, 2048]
    assert npu.counters()["launches"] == 1


@pytest.mark.parametrize("num_blocks", [16, 17, 31, 33, 49])
def test_splitting_for_the_buffer_leaves_no_short_dma(npu, bench, num_blocks):
    b = bench("staged", buffer_bytes=32 << 10, segment_bytes=1 << 20, pool_bytes=1 << 20)
    npu.reset_counters()
    b.check(b.save([Copy(0, range(15), 0), Copy(0, range(num_blocks), 1 << 18)]))
    assert min(pool_dmas()) >= (32 << 10) / 8
