"""Layouts made by hand: those whose allocator needs other hardware, and those that are refused."""

import pytest
import torch

from lmcache_ascend.npu.planes import GroupPlanes, Paging, UnsupportedLayout, layer_planes
from tests.layouts.round_trip import check_round_trip, members

N, B, H, D = 7, 8, 2, 16
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
DENSE_PAGE = 2 * B * H * D * 2


def empty(*shape, dtype=BF16):
    """A slice of a larger buffer, as a runner gives when a connector is configured."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.empty(size + 96, dtype=torch.int8, device="npu")[64:-32].view(dtype).view(shape)


def in_page(pages, offset, *shape, dtype=BF16):
    size = torch.Size(shape).numel() * dtype.itemsize
    return pages[:, offset : offset + size].view(dtype).unflatten(1, shape)


def indexer_with_overlapping_view():
    pages = empty(N, B * 132 + 32, dtype=torch.int8)
    return [
        in_page(pages, 0, B, 1, 128, dtype=FP8),
        in_page(pages, B * 128, B, 1, 1, dtype=torch.float32),
        in_page(pages, 0, B, 1, 132, dtype=FP8),
    ]


def mla_in_one_page():
    pages = empty(N, B * 576 * 2 + 64, dtype=torch.int8)
    return in_page(pages, 0, B, 1, 512), in_page(pages, B * 1024, B, 1, 64)


def states_in_one_page():
    pages = empty(N, 1024, dtype=torch.int8)
    return [in_page(pages, 0, 3, 5), in_page(pages, 32, 2, 8, 8, dtype=torch.float32)]


def pair(*shape):
    return empty(*shape), empty(*shape)


UNSAID = Paging(B)
# A layer's cache, what the engine says, and each plane's bytes in a row and rows in a block.
LAYOUTS = {
    "merged K and V": (lambda: empty(2, N, B, H, D), UNSAID, [(512, 1)] * 2),
    "merged int8": (lambda: empty(2, N, B, H * D, dtype=torch.int8), UNSAID, [(256, 1)] * 2),
    "as many blocks as slots": (lambda: empty(2, B, B, H, D), UNSAID, [(512, 1)] * 2),
    "torchair dense": (lambda: pair(N, B, H * D), UNSAID, [(512, 1)] * 2),
    "fused MLA": (lambda: empty(N, B, 1, 576), UNSAID, [(9216, 1)]),
    "torchair MLA": (
        lambda: (empty(N, B, 1, 512), empty(N, B, 1, 64)),
        UNSAID,
        [(8192, 1), (1024, 1)],
    ),
    "MLA without rope": (lambda: (empty(N, B, 1, 512), empty(N, B, 1, 0)), UNSAID, [(8192, 1)]),
    "MLA in one page": (mla_in_one_page, Paging(B, N), [(8192, 1), (1024, 1)]),
    "narrower V": (
        lambda: (empty(N, B, H, 24), empty(N, B, H, D)),
        Paging(B, N),
        [(768, 1), (512, 1)],
    ),
    "overlapping indexer views": (indexer_with_overlapping_view, Paging(B, N), [(1056, 1)]),
    "states in one page": (states_in_one_page, Paging(B, N), [(30, 1), (512, 1)]),
    "transposed rows": (lambda: empty(N, B, H, D).transpose(1, 2), Paging(B, N), [(512, 1)]),
    "indexer replicated over context ranks": (
        lambda: (empty(N, B, 1, 512), empty(4 * N, B, 1, 128)),
        Paging(B, N),
        [(8192, 1), (2048, 4)],
    ),
    "kernel blocks": (lambda: pair(3 * N, B, H, D), Paging(24, N, [3072]), [(512, 3)] * 2),
    "kernel blocks, padded": (lambda: pair(3 * N, B, H, D), Paging(24, N, [4000]), [(512, 3)] * 2),
    "a few spare blocks": (lambda: pair(N + 2, B, H, D), Paging(B, N), [(512, 1)] * 2),
    "twice the blocks": (lambda: pair(2 * N, B, H, D), Paging(B, N, [1024]), [(512, 1)] * 2),
    "spare kernel blocks": (lambda: pair(3 * 9, B, H, D), Paging(24, N, [3072]), [(512, 3)] * 2),
}


def planes_of(caches, paging):
    layers = layer_planes(caches, dict.fromkeys(caches, paging))
    return [plane for planes in layers.values() for plane in planes]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_becomes_these_planes(npu, name):
    make, paging, expected = LAYOUTS[name]
    planes = planes_of({"layer": make()}, paging)
    assert [(plane.row_bytes, plane.rows_per_block) for plane in planes] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_round_trips(npu, name):
    make, paging, expected = LAYOUTS[name]
    caches = {"a": make(), "b": make()}
    rows = [rows for _, rows in expected]
    views = [
        (tensor, rows[min(place, len(rows) - 1)])
        for cache in caches.values()
        for place, tensor in enumerate(members(cache))
    ]
    check_round_trip({0: GroupPlanes(tuple(planes_of(caches, paging)))}, {0: views}, N)


def test_a_layer_that_shares_anothers_kv_adds_no_plane(npu):
    target = pair(N, B, H, D)
    layers = layer_planes({"a": target, "b": list(target)}, {"a": UNSAID, "b": UNSAID})
    assert {name: len(planes) for name, planes in layers.items()} == {"a": 2}


def test_the_order_of_layers_does_not_depend_on_the_engines(npu):
    caches = {"b": empty(N, B, 4), "a": empty(N, B, 2)}
    assert [plane.row_bytes for plane in planes_of(caches, UNSAID)] == [32, 64]


REFUSED = {
    "not a tensor": (lambda: (*pair(N, B, H, D), None), Paging(B, N)),
    "host memory": (lambda: (empty(N, B, H, D), torch.empty(N, B, H, D)), Paging(B, N)),
    "no tensor": (lambda: [], Paging(B, N)),
    "not dense": (lambda: empty(N, B, H, 2 * D).split(D, dim=3), Paging(B, N)),
    "are not dense": (lambda: empty(1, B, H, D).expand(N, B, H, D), Paging(B, N)),
    "has no rows": (lambda: empty(N * DENSE_PAGE), Paging(B, N)),
    "not in blocks of 8 slots": (lambda: empty(2, N, H * D // 16, B, 16), UNSAID),
    "do not make 7 whole blocks": (lambda: pair(N - 1, B, H, D), Paging(B, N, [1024])),
    # Two kernel blocks in a padded page, or twice the blocks.
    "whole blocks": (lambda: pair(2 * N, B, H, D), Paging(B, N, [1024, 3000])),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_names_the_layer_and_the_reason(npu, reason):
    make, paging = REFUSED[reason]
    with pytest.raises(UnsupportedLayout, match=rf"^layer model\.layers\.3: .*{reason}"):
        planes_of({"model.layers.3": make()}, paging)


def test_the_310ps_tiled_storage_is_refused(npu):
    import torch_npu

    tiled = torch_npu.npu_format_cast(torch.empty(N, B, B, 16, dtype=BF16, device="npu"), 29)
    with pytest.raises(UnsupportedLayout, match=r"layer a: .*FRACTAL_NZ"):
        planes_of({"a": (tiled, tiled)}, UNSAID)


def test_layers_that_take_turns_in_one_buffer_are_refused(npu):
    buffer = empty(N, B, H, D)
    with pytest.raises(UnsupportedLayout, match="layer b: it takes turns with layer a"):
        planes_of({"a": buffer[:], "b": buffer[:]}, UNSAID)
