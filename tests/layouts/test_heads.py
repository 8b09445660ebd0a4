"""Which bytes each head's planes name, and which caches are not stored by head."""

import pytest
import torch

from lmcache_ascend.core.groups import Chunking, Group, head_group
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.layout import heads, shards
from lmcache_ascend.npu.planes import Plane
from tests.layouts.test_shards import engine, model

BLOCKS, SLOTS, HEADS, WIDTH = 3, 128, 8, 4
WHOLE = torch.arange(2.0 * BLOCKS * SLOTS * HEADS * WIDTH).view(2, BLOCKS, SLOTS, HEADS, WIDTH)
# Each takes K and V of a rank's heads, and lays them out as some release does.
ORDERS = {
    "merged": lambda kv: kv.contiguous(),
    "apart": lambda kv: tuple(kv.contiguous()),
    "taking turns": lambda kv: kv.transpose(0, 1).contiguous().unbind(1),
    "heads first": lambda kv: tuple(kv.transpose(2, 3).contiguous().transpose(2, 3)),
    "torchair": lambda kv: tuple(kv.contiguous().flatten(3)),
}


@pytest.fixture(autouse=True)
def _one_release(npu, monkeypatch):
    monkeypatch.setattr(shards, "platform_release", lambda: "1.0")


def read(config, cache, reuse=True):
    chunking = Chunking.of(layout.read_groups(config, None), 256)
    return layout.read_caches(config, None, {"layer": cache}, chunking, reuse)


def block_of(group, block):
    return torch.cat([plane.tensor[block].cpu().flatten() for plane in group.planes])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("ranks", [1, 4, 8, 16])
def test_a_head_has_one_name_and_the_same_bytes_at_any_size_and_in_any_order(ranks, order):
    owners = torch.arange(max(HEADS, ranks)) * HEADS // max(HEADS, ranks)
    for rank, mine in enumerate(owners.view(ranks, -1).tolist()):
        cache = ORDERS[order](WHOLE[:, :, :, mine].to("npu"))
        planes, shard = read(engine(tensor_parallel_size=ranks, rank=rank), cache)
        assert shard.fingerprint.hex() == "3eb94b0acf156278662c03ff9232d558"
        assert [shape.group for shape in shard.groups] == [65536 * (head + 1) for head in mine]
        for head, shape in zip(mine, shard.groups, strict=True):
            assert shape.block_bytes == planes[shape.group].block_bytes
            assert torch.equal(block_of(planes[shape.group], 2), WHOLE[:, 2, :, head].flatten())


def test_a_block_may_be_several_of_the_attention_kernels():
    kv = WHOLE[:, :2].to("npu")
    layer = {0: {"layer": [Plane(tensor, rows_per_block=2) for tensor in kv]}}
    planes, _ = heads.split_by_head(engine(), 0, Chunking.of([Group(256)], 256), layer, None)
    assert torch.equal(block_of(planes[head_group(0, 5)], 0), WHOLE[:, :2, :, 5].flatten())


def test_the_devices_cache_counts_the_same_with_and_without():
    config = engine(tensor_parallel_size=2)
    cache, chunking = WHOLE[:, :, :, :4].contiguous().to("npu"), Chunking.of([Group(128)], 256)
    for reuse in False, True:
        planes = read(config, cache, reuse).planes
        assert layout.device_bytes(config, None, planes, chunking) == WHOLE.nbytes


def pair(*row, dtype=torch.bfloat16, count=2):
    return [(row, dtype)] * count


@pytest.mark.parametrize(
    ("settings", "tensors", "reason"),
    [
        ({"extra": {"enable_kv_nz": True}}, pair(4, 8), "enable_kv_nz"),
        ({"extra": {"torchair_graph_config": {"enable_kv_nz": 1}}}, pair(32), "enable_kv_nz"),
        ({"extra": {"enable_dsa_cp": True}}, pair(4, 8), "enable_dsa_cp"),
        ({}, pair(4, 8, dtype=torch.int8), "quantised"),
        ({}, pair(4, 8, dtype=torch.float8_e4m3fn), "quantised"),
        ({}, pair(4, 8, count=3), "other than K and V"),
        ({}, pair(8, 8), "cannot be told apart"),  # every rank has all heads
        ({}, pair(4, 2, 4), "cannot be told apart"),
        ({"target": model(256)}, pair(128, 8), "cannot be told apart"),
        ({"target": model(3)}, pair(1, 8), "evenly"),
        ({"target": model(8, swa_num_key_value_heads=4)}, pair(4, 8), "may differ"),
        ({"draft": model(4)}, pair(4, 8), "may differ"),
        ({"target": model(use_mla=True)}, pair(1, 8), "MLA"),
    ],
)
def test_a_doubtful_cache_keeps_its_own_shard_and_the_log_says_why(settings, tensors, reason, log):
    cache = [torch.empty(3, 128, *row, dtype=dtype, device="npu") for row, dtype in tensors]
    for rank in range(2):
        config = engine(tensor_parallel_size=2, rank=rank, **settings)
        assert read(config, cache).shard == read(config, cache, reuse=False).shard
    assert ["reuse_across_tp has no effect" in line and reason in line for line in log] == [True]
