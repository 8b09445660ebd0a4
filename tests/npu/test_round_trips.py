"""Every route and copier equals a plain reference, and touches no other byte."""

import random

import pytest
import torch

from lmcache_ascend.npu import batches
from lmcache_ascend.npu.connector import Copy
from tests.npu.bench import PAGE, WAYS, Rows, finish, interleaved

DTYPES = [torch.uint8, torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64]
SEEDS = [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))]


def random_layout(rng, num_blocks):
    """Planes that are dense, padded, or share their pages. Some layouts have only round sizes."""
    grain = rng.choice([1, 1, 4, 64])
    layout, end = {}, 0
    for group in rng.sample(range(9), rng.randint(1, 3)):
        layout[group] = []
        for _ in range(rng.randint(1, 3)):
            dtype, per_block = rng.choice(DTYPES), rng.choice([1, 1, 2, 5])
            unit = max(grain, dtype.itemsize)
            most = rng.choice([3, 40, 3000]) // unit + 1
            widths = [unit * rng.randint(1, most) for _ in range(rng.choice([1, 1, 2]))]
            stride = sum(widths) + unit * rng.choice([0, 0, 1, widths[0] // unit, 77])
            base = (end // unit + rng.randint(1, 9)) * unit
            gap = unit * rng.choice([0, 0, 1, per_block * stride // unit])
            end = base + num_blocks * (per_block * stride + gap)
            for width in widths:
                layout[group].append(Rows(base, width, stride, per_block, dtype, gap))
                base += width
    return layout


def random_copies(rng, groups, num_blocks):
    """No two overlap, in the cache or in the pool."""
    copies, offset = [], 0
    unused = {group: rng.sample(range(num_blocks), num_blocks) for group in groups}
    for _ in range(rng.randint(1, 7)):
        group = rng.choice(list(groups))
        count = rng.choice([0, 1, 2, 6])
        block_ids, unused[group] = unused[group][:count], unused[group][count:]
        offset += rng.choice([0, 0, 1, 64, 999])
        copies.append(Copy(group, rng.choice([list, tuple])(block_ids), offset))
        offset += len(block_ids) * groups[group].block_bytes
    rng.shuffle(copies)
    return copies


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("route", "copier"), WAYS)
def test_random_planes_and_blocks(npu, bench, route, copier, seed):
    rng, num_blocks = random.Random(seed), 14
    layout = random_layout(rng, num_blocks)
    all_blocks = num_blocks * sum(r.width * r.per_block for g in layout.values() for r in g)
    b = bench(
        route,
        copier,
        layout,
        num_blocks,
        mapped=False,
        pool_bytes=all_blocks + 7000,
        buffer_bytes=rng.choice([5001, 16384, 1 << 20]),
        segment_bytes=PAGE * rng.choice([2, 16, 1024]),
    )
    if npu.is_fake:
        npu.set(refuse_register=rng.choice([0, 0, 3]))
    b.map_pool()
    for _ in range(2):
        copies = random_copies(rng, b.groups, num_blocks)
        cut = rng.randint(0, len(copies))
        b.check(b.save(copies[:cut]), b.save(copies[cut:]))
        copies = random_copies(rng, b.groups, num_blocks)
        b.check(b.load(copies[:cut]), b.load(copies[cut:]))


@pytest.mark.parametrize(("route", "copier"), WAYS)
def test_a_block_larger_than_the_buffer(bench, route, copier):
    layout = {0: [Rows(3, 9001, 10000, 2), Rows(100_000, 20_000, 20_000)]}
    b = bench(route, copier, layout, num_blocks=4)
    b.check(b.save([Copy(0, [2, 0], 11)]))
    b.check(b.load([Copy(0, [1, 3], 11)]))


def by_head(layers, num_blocks, heads=2, width=256):
    """A group for each head of K and V that take turns, with a row for each of 128 tokens."""
    half = 128 * heads * width
    bases = [2 * half * num_blocks * layer + kv for layer in range(layers) for kv in (0, half)]
    return {
        head: [Rows(at + head * width, width, heads * width, 128, block_gap=half) for at in bases]
        for head in range(heads)
    }


@pytest.mark.parametrize(("route", "copier"), WAYS)
def test_one_head_moves_and_its_neighbour_stays(bench, route, copier):
    sizes = {"pool_bytes": 1 << 20, "buffer_bytes": 1 << 20, "segment_bytes": 1 << 20}
    b = bench(route, copier, by_head(1, 4), num_blocks=4, **sizes)
    b.check(b.save([Copy(0, [3, 1], 0), Copy(1, [3, 1], 1 << 17)]))
    b.check(b.load([Copy(1, [0, 2], 0)]))


@pytest.mark.fake_npu
def test_torch_copies_token_by_token_only_the_plane_that_a_segment_cuts(npu, bench):
    sizes = {"pool_bytes": 2 << 20, "buffer_bytes": 1 << 20, "segment_bytes": 1 << 20}
    b = bench("staged", "torch", by_head(8, 2), num_blocks=2, **sizes)
    npu.reset_counters()
    b.check(b.load([Copy(0, [1], (1 << 20) - 5 * PAGE)]))
    counters = npu.counters()
    assert counters["submissions"] + counters["operators"] < 128 * 16 / 4


@pytest.mark.slow
@pytest.mark.parametrize(("route", "copier"), WAYS)
def test_real_sizes(bench, route, copier):
    width, size = 300 << 10, 40 << 20
    sizes = {"pool_bytes": size, "buffer_bytes": 32 << 20, "segment_bytes": 1 << 30}
    b = bench(route, copier, interleaved(width), num_blocks=120, **sizes)
    block_ids = random.Random(0).sample(range(120), 120)
    b.check(b.save([Copy(0, block_ids[:60], 4096)]))
    b.check(b.load([Copy(0, block_ids[60:], 4096)]))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["direct", "staged"])
def test_more_blocks_and_ranges_than_one_table_holds(bench, route):
    count = 5 * batches.MAX_BLOCKS
    layout = {0: [Rows(0, 1, 2)], 1: [Rows(1, 1, 2)]}
    b = bench(route, "kernel", layout, num_blocks=count, buffer_bytes=1 << 20)
    block_ids = random.Random(0).sample(range(count), count)
    first = batches.MAX_BLOCKS - 1  # the fullest that a batch can be and still take more
    b.check(b.save([Copy(0, block_ids[:first], 0), Copy(0, block_ids[first:], first)]))
    b.check(b.load([Copy(i % 2, [block_ids[i]], 3 * i) for i in range(20 * batches.MAX_RANGES)]))


@pytest.mark.parametrize(("route", "copier"), WAYS)
def test_many_transfers_polled_newest_first(bench, route, copier):
    b = bench(route, copier)
    saves = [b.save([Copy(0, range(i, i + 4), i * 2048)]) for i in range(0, 24, 4)]
    loads = [b.load([Copy(0, range(i, i + 4), i * 2048)]) for i in range(32, 56, 4)]
    for transfer in reversed(saves + loads):
        finish(transfer)
    b.check(*saves, *loads)
    assert {transfer.nbytes for transfer in saves + loads} == {4 * 2048}


@pytest.mark.slow
def test_tables_outlive_their_launches_and_are_then_reused(bench):
    b = bench("direct", "kernel", num_blocks=8, buffer_bytes=512, pool_bytes=2 << 20)
    pages = b.connector._copiers["kernel"]._host_tables._pages
    sizes = []
    for _ in range(3):
        transfers = [b.save([Copy(0, [i % 8] * 8, i << 14)]) for i in range(100)]
        b.check(*transfers)
        sizes.append(len(pages))
    assert 2 < sizes[0] <= sizes[-1] <= sizes[0] + 1
