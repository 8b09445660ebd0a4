"""`lmcache_ascend.ops`, called as LMCache calls it, and compared with LMCache's torch operators."""

import mmap
import subprocess
import sys

import pytest
import torch

from lmcache_ascend import linux, ops
from lmcache_ascend.npu import acl
from lmcache_ascend.npu.planes import UnsupportedLayout

pytestmark = pytest.mark.slow

LAYERS, BLOCKS, BLOCK_SIZE, CHUNK = 3, 16, 128, 256
BLOCK_IDS = [9, 2, 15, 4, 7, 1]
NAMES = [
    "lmcache_memcpy_async",
    "multi_layer_block_kv_transfer",
    "record_completion_on_stream",
    "record_event_on_stream",
]
# The shape of one token in each plane of a layer. Without planes, K and V are stacked.
LAYOUTS = {
    "dense": [(2, 16), (2, 16)],
    "mla": [(1, 64), (1, 16)],
    "dsa": [(1, 64), (1, 16), (1, 32)],
    "stacked": [],
}


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)


def test_lmcache_would_adopt_nothing_by_accident():
    assert [name for name in dir(ops) if name[0] != "_" and callable(getattr(ops, name))] == NAMES


@pytest.mark.parametrize("first", ["lmcache", "lmcache_ascend.ops"])
def test_lmcache_adopts_the_operations_without_importing_their_code(first):
    run_python(
        f"import {first}, lmcache, sys; from lmcache_ascend import ops\n"
        f"assert all(getattr(lmcache.device_ops, n) is getattr(ops, n) for n in {NAMES})\n"
        "assert 'lmcache_ascend.integration' not in sys.modules"
    )


def test_a_worker_that_copies_for_itself_passes_tensors():
    from lmcache.v1.multiprocess.transfer_context.base import _detect_block_transfer_accepts_tensor

    assert _detect_block_transfer_accepts_tensor(ops.multi_layer_block_kv_transfer)


def random_layers(layout, seed):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator).bfloat16()

    if not LAYOUTS[layout]:
        return [random(2, BLOCKS, BLOCK_SIZE, 2, 16) for _ in range(LAYERS)]
    shapes = LAYOUTS[layout]
    return [tuple(random(BLOCKS, BLOCK_SIZE, *each) for each in shapes) for _ in range(LAYERS)]


def on(device, layers):
    return [
        layer.to(device) if torch.is_tensor(layer) else tuple(plane.to(device) for plane in layer)
        for layer in layers
    ]


class Local:
    """Takes the place of LMCache's wrapper for another process's tensors."""

    def __init__(self, layer):
        self.to_tensor = lambda: layer


def make_context(layers):
    from lmcache.v1.platform.devices.npu.cache_context import NpuCacheContext

    return NpuCacheContext([Local(layer) for layer in layers], CHUNK)


def make_objects(context, seed):
    """Three objects of random bytes in pinned memory."""
    from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator

    shape, dtype = context.get_kernel_group_shape_dtype(CHUNK, 0)
    pool = torch.empty(4 * shape.numel() * dtype.itemsize, dtype=torch.uint8, pin_memory=True)
    objects = TensorMemoryAllocator(pool).batched_allocate(shape, dtype, 3)
    for index, each in enumerate(objects):
        each.tensor.normal_(generator=torch.Generator().manual_seed(seed + index))
    return objects


def as_the_server(context, layers, objects, direction, skipped):
    with torch.npu.stream(context.stream):
        context.transfer_object_group(
            context.stage_block_ids([BLOCK_IDS]),
            objects,
            object_group_id=0,
            batch_size=2,
            skip_first_n_tokens=skipped * BLOCK_SIZE,
            direction=direction,
            transfer_key="",
        )


def call(operations, context, paged, objects, device, direction, skipped):
    described = context.get_shape_desc(0), CHUNK, context.get_engine_kv_format(0)
    operations.multi_layer_block_kv_transfer(
        paged, objects, BLOCK_IDS, device, direction, *described, skipped
    )


def as_a_worker(context, layers, objects, direction, skipped):
    call(
        ops, context, layers, [each.tensor for each in objects], context.device, direction, skipped
    )


def by_addresses_alone(context, layers, objects, direction, skipped):
    staged = [each.tensor.to(context.device) for each in objects]
    table, addresses = context.get_kernel_group_kv_pointers(0), [t.data_ptr() for t in staged]
    call(ops, context, table, addresses, context.device, direction, skipped)
    for each, tensor in zip(objects, staged, strict=True):
        each.tensor.copy_(tensor)


CALLS = [(caller, layout) for caller in (as_the_server, as_a_worker) for layout in LAYOUTS]


@pytest.mark.parametrize(("caller", "layout"), [*CALLS, (by_addresses_alone, "dense")])
@pytest.mark.parametrize(("way", "skipped"), [("D2H", 0), ("H2D", 0), ("H2D", 3)])
def test_a_transfer_gives_the_bytes_of_lmcaches_own(npu, caller, layout, way, skipped):
    from lmcache.lmcache_native import TransferDirection
    from lmcache.v1.platform import torch_ops

    direction, expected_layers = getattr(TransferDirection, way), random_layers(layout, 0)
    layers = on(npu.device, expected_layers)
    context = make_context(layers)
    objects = make_objects(context, 1)
    expected_objects = [each.tensor.clone() for each in objects]
    call(torch_ops, context, expected_layers, expected_objects, "cpu", direction, skipped)

    caller(context, layers, objects, direction, skipped)
    torch.npu.synchronize()

    torch.testing.assert_close([each.tensor for each in objects], expected_objects, rtol=0, atol=0)
    torch.testing.assert_close(on("cpu", layers), expected_layers, rtol=0, atol=0)
    if npu.is_fake:
        assert bool(npu.counters()["launches"]) == (layout != "stacked")


def test_mlas_addresses_alone_are_refused(npu):
    from lmcache.lmcache_native import TransferDirection

    context = make_context(on(npu.device, random_layers("mla", 0)))
    with pytest.raises(UnsupportedLayout, match="how wide"):
        by_addresses_alone(context, None, make_objects(context, 1), TransferDirection.D2H, 0)


def test_a_copy_may_span_two_registrations_of_the_pool(npu):
    from lmcache.lmcache_native import TransferDirection

    piece, pool = 1 << 16, mmap.mmap(-1, 2 << 16)
    start, host = linux.address_of(pool), torch.frombuffer(pool, dtype=torch.uint8).random_()
    offset, nbytes = piece - 1000, 3000
    expected = host[offset : offset + nbytes].clone()
    staged = torch.empty(nbytes, dtype=torch.uint8, device=npu.device)
    for address in (start, start + piece):
        acl.pin(address, piece)
    try:
        where = offset, piece
        ops.lmcache_memcpy_async(
            staged.data_ptr(), start + offset, nbytes, TransferDirection.H2D, *where
        )
        assert torch.equal(staged.cpu(), expected)
        host.zero_()
        ops.lmcache_memcpy_async(
            start + offset, staged.data_ptr(), nbytes, TransferDirection.D2H, *where
        )
        torch.npu.synchronize()
        assert torch.equal(host[offset : offset + nbytes], expected)
    finally:
        for address in (start, start + piece):
            acl.unregister(address)


def test_a_completion_follows_the_work_on_its_stream(npu):
    from lmcache import device_ops

    side, landed = torch.npu.Stream(), torch.zeros(8, pin_memory=True)
    with torch.npu.stream(side):
        landed.copy_(torch.ones(8, device=npu.device), non_blocking=True)
    ops.record_completion_on_stream(side.npu_stream, "copied", b"")
    assert device_ops.drain_recorded_completions() == [("copied", b"")]
    assert landed.tolist() == [1] * 8
