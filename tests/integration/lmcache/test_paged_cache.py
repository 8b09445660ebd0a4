"""Objects equal those of LMCache's own reference code, and a load touches no other byte."""

import random

import pytest
import torch

from lmcache_ascend.integration.lmcache.paged_cache import PagedCache, TokenSpan
from lmcache_ascend.npu import mover
from lmcache_ascend.npu.planes import GroupPlanes, Plane, UnsupportedLayout
from lmcache_ascend.npu.routes import CopyPathError

LAYERS, BLOCKS, BLOCK_SIZE = 3, 12, 16
# The shape of one token in each plane of a layer.
DENSE, MLA, DSA = [(2, 8), (2, 8)], [(1, 32), (1, 4)], [(1, 32), (1, 4), (1, 8)]
both_copiers = pytest.mark.parametrize("copier", ["kernel", "torch"])
each_layout = pytest.mark.parametrize("shapes", [DENSE, MLA, DSA], ids=["dense", "mla", "dsa"])


def random_layers(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        [torch.randn(BLOCKS, BLOCK_SIZE, *each, generator=generator).bfloat16() for each in shapes]
        for _ in range(LAYERS)
    ]


def on(device, layers, padded=False):
    """With `padded`, each plane is a view of larger pages, as on recent releases."""
    if not padded:
        return [[plane.to(device) for plane in layer] for layer in layers]
    doubled = [[torch.cat([plane, plane], 1).to(device) for plane in layer] for layer in layers]
    return [[plane[:, BLOCK_SIZE:] for plane in layer] for layer in doubled]


def reference(layers, shapes, block_ids):
    from lmcache.lmcache_native import EngineKVFormat, TransferDirection
    from lmcache.v1.platform import torch_ops
    from lmcache.v1.platform.ops_types import PageBufferShapeDesc

    is_mla, tokens = shapes is not DENSE, len(block_ids) * BLOCK_SIZE
    heads, size = (1, sum(width for _, width in shapes)) if is_mla else shapes[0]
    shape = PageBufferShapeDesc()
    shape.kv_size, shape.nl, shape.nb, shape.bs = 2 - is_mla, LAYERS, BLOCKS, BLOCK_SIZE
    shape.nh, shape.hs, shape.element_size = heads, size, 2
    result = torch.zeros(2 - is_mla, LAYERS, tokens, heads * size, dtype=torch.bfloat16).squeeze(0)
    formats = EngineKVFormat.NL_X_TWO_X_NB_BS_NH_HS, EngineKVFormat.NL_X_NP_X_NB_BS_ONE_HS
    torch_ops.multi_layer_block_kv_transfer(
        [tuple(layer) for layer in layers],
        [result],
        block_ids,
        "cpu",
        TransferDirection.D2H,
        shape,
        tokens,
        formats[is_mla],
        0,
    )
    return result


@pytest.mark.slow
@both_copiers
@each_layout
@pytest.mark.parametrize("padded", [False, True], ids=["dense_pages", "padded_pages"])
def test_an_object_equals_lmcaches_own(npu, copier, shapes, padded):
    layers, block_ids = random_layers(shapes), [9, 2, 3, 11]
    expected = reference(layers, shapes, block_ids)
    cache = PagedCache(on(npu.device, layers, padded), shapes is not DENSE, copier)
    buffer = torch.zeros_like(expected, device=npu.device)
    cache.gather(buffer, cache.spans_of_blocks(block_ids))
    assert cache.copier == copier
    assert expected.any() and torch.equal(buffer.cpu(), expected)


def random_slots(rng):
    """Runs that start and end inside blocks, whole blocks, lone slots, and tokens left out."""
    slots = []
    for block_id in rng.sample(range(BLOCKS), 5):
        start, end = rng.choice([(0, BLOCK_SIZE), sorted(rng.sample(range(BLOCK_SIZE + 1), 2))])
        run = [block_id * BLOCK_SIZE + slot for slot in range(start, end)]
        slots += rng.choice([run, run, run[:3][::-1]]) + [-1] * rng.choice([0, 0, 3])
    return slots


@both_copiers
@each_layout
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_any_slots_move_and_nothing_else(npu, copier, shapes, seed):
    rng = random.Random(seed)
    sources, targets = random_layers(shapes), random_layers(shapes, seed=1)
    on_device = on(npu.device, targets, padded=seed % 2)
    source = PagedCache(on(npu.device, sources), shapes is not DENSE, copier)
    target = PagedCache(on_device, shapes is not DENSE, copier)
    slots = random_slots(rng)
    moved = [slot if slot < 0 else (slot + 37) % (BLOCKS * BLOCK_SIZE) for slot in slots]
    buffer = torch.zeros(len(slots) * source.token_bytes, dtype=torch.uint8, device=npu.device)
    source.gather(buffer, source.spans_of_slots(slots))
    target.scatter(buffer, target.spans_of_slots(moved))

    old, new = ([slot for slot in each if slot >= 0] for each in (slots, moved))
    for layers in zip(sources, targets, on_device, strict=True):
        for original, expected, found in zip(*layers, strict=True):
            expected.flatten(0, 1)[new] = original.flatten(0, 1)[old]
            assert torch.equal(found.cpu(), expected)


def test_whole_blocks_make_one_span(npu):
    cache = PagedCache(on(npu.device, random_layers(MLA)), True)
    slots = [-1] * 5 + [*range(37, 48), *range(112, 128), *range(0, 16), 64]
    assert cache.spans_of_slots(slots) == [
        TokenSpan(5, [2], 5, 11),
        TokenSpan(16, [7, 0], 0, 16),
        TokenSpan(48, [4], 0, 1),
    ]
    assert cache.spans_of_slots([]) == cache.spans_of_slots([-1, -1]) == []


@pytest.mark.parametrize(
    ("block_ids", "tokens", "extra_bytes", "message"),
    [
        ([BLOCKS], 16, 0, "block id"),
        ([-1], 16, 0, "block id"),
        ([1, 2], 31, 0, "more than the object's 31 tokens"),
        ([1], 16, 2, "bytes a token"),
    ],
)
def test_a_span_out_of_bounds_is_refused(npu, block_ids, tokens, extra_bytes, message):
    cache = PagedCache(on(npu.device, random_layers(MLA)), True)
    size = tokens * cache.token_bytes + extra_bytes
    buffer = torch.zeros(size, dtype=torch.uint8, device=npu.device)
    with pytest.raises(ValueError, match=message):
        cache.scatter(buffer, cache.spans_of_blocks(block_ids))


def test_caches_that_make_no_object_are_refused(npu):
    with pytest.raises(UnsupportedLayout, match="a K and a V of one width"):
        PagedCache(on(npu.device, random_layers(MLA)), False)
    with pytest.raises(UnsupportedLayout, match="layers differ"):
        PagedCache(on(npu.device, random_layers(MLA) + random_layers(DSA)), True)
    with pytest.raises(UnsupportedLayout, match="not on an NPU"):
        PagedCache(random_layers(MLA), True)
    heads_first = torch.zeros(BLOCKS, 2, BLOCK_SIZE, 8, device=npu.device).transpose(1, 2)
    with pytest.raises(UnsupportedLayout, match="one after another"):
        PagedCache([[heads_first]], True)


def test_torch_copies_where_there_is_no_kernel(npu, monkeypatch, log):
    monkeypatch.setenv("LMCACHE_ASCEND_KERNEL_LIBRARY", "/missing")
    layers = on(npu.device, random_layers(MLA))
    assert PagedCache(layers, True).copier == "torch"
    assert any(line.startswith("WARNING") and "/missing" in line for line in log)
    with pytest.raises(CopyPathError, match="/missing"):
        PagedCache(layers, True, "kernel")


@both_copiers
def test_a_block_may_be_larger_than_the_staging_buffer(npu, copier):
    expected = torch.randint(0, 256, (6, 10_000), dtype=torch.uint8)
    memory = expected.to(npu.device)
    group = GroupPlanes((Plane(memory[:, :3000]), Plane(memory[:, 3000:])))
    block_mover = mover.BlockMover(npu.device, 2, copier, buffer_bytes=4096)
    block_mover.move(mover.Blocks(group, [0, 3]), mover.Blocks(group, [5, 1]))
    expected[[5, 1]] = expected[[0, 3]]
    assert torch.equal(memory.cpu(), expected)
