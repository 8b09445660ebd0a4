"""Moves blocks out and into other block ids, and compares all memory with what torch expects."""

import os
import random
import time

import torch

from lmcache_ascend import linux
from lmcache_ascend.core.groups import by_engine_group
from lmcache_ascend.integration.lmcache.paged_cache import PagedCache
from lmcache_ascend.npu import routes
from lmcache_ascend.npu.connector import Copy, NpuConnector

BLOCKS_MOVED = 2  # of each group
BUFFER_BYTES = 1 << 20


def members(value):
    if isinstance(value, tuple | list):
        return [tensor for member in value for tensor in members(member)]
    if value.dim() > 3 and len(value) == 2:
        return list(value)
    return [value] if value.numel() else []


def check_round_trip(groups, views, num_blocks, layers=None):
    """`views` has, for each group, every tensor with the rows that one block takes in it.

    `layers` are those of a cache with one group, which then goes through LMCache's order too.
    """
    memories = {}
    for tensor, _ in (view for group in views.values() for view in group):
        storage = tensor.untyped_storage()
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        memories[storage.data_ptr()] = whole
    before = {at: _position_code(len(memories[at]), n) for n, at in enumerate(memories)}
    after = {at: memory.clone() for at, memory in before.items()}
    ids = iter([num_blocks - 1, *random.Random(0).sample(range(1, num_blocks - 1), num_blocks - 2)])
    saves, loads, size = [], [], 0
    for index, stored_as in by_engine_group(groups).items():
        targets, sources = ([next(ids) for _ in range(BLOCKS_MOVED)] for _ in range(2))
        for group in stored_as:
            saves.append(Copy(group, sources, size))
            loads.append(Copy(group, targets, size))
            size += BLOCKS_MOVED * groups[group].block_bytes
        for tensor, rows in views[index]:
            mirror = _bytes_like(tensor, after[tensor.untyped_storage().data_ptr()])
            for source, target in zip(sources, targets, strict=True):
                mirror.narrow(0, target * rows, rows).copy_(mirror.narrow(0, source * rows, rows))
    assert any(not torch.equal(before[at], after[at]) for at in memories)

    in_lmcaches_order = [(None, "kernel"), (None, "torch")] if layers else []
    for route, copier in [*routes.candidates(), *in_lmcaches_order]:
        for at, memory in memories.items():
            memory.copy_(before[at])
        if route is None:
            _move_through_object(PagedCache(*layers, copier), *saves, *loads, size)
        else:
            connector = NpuConnector(groups, route, copier, buffer_bytes=BUFFER_BYTES)
            _move(connector, saves, loads, size)
        for at, memory in memories.items():
            assert torch.equal(memory.cpu(), after[at]), f"{route} route, {copier} copier"


def _move_through_object(cache, save, load, size):
    buffer = torch.empty(size, dtype=torch.uint8, device=cache.device)
    cache.gather(buffer, cache.spans_of_blocks(save.block_ids))
    cache.scatter(buffer, cache.spans_of_blocks(load.block_ids))


def _position_code(size, memory_index):
    """No four bytes of a memory are the same as any other four."""
    words = torch.arange(size // 4 + 1, dtype=torch.int32).add_(memory_index << 26)
    return words.mul_(0x3779B1).view(torch.uint8)[:size]


def _bytes_like(tensor, memory):
    item = tensor.element_size()
    strides = [stride * item for stride in tensor.stride()]
    return memory.as_strided((*tensor.shape, item), (*strides, 1), tensor.storage_offset() * item)


def _move(connector, saves, loads, size):
    fd = linux.memfd_create("pool")
    try:
        os.ftruncate(fd, size := -(-size // 4096) * 4096)
        pool = connector.map_pool(fd, size)
        assert pool.wait_for_registration(60)
        for start, copies in ((connector.save, saves), (connector.load, loads)):
            transfer = start(pool, copies, connector.record_event())
            deadline = time.monotonic() + 120
            while not transfer.poll():
                assert time.monotonic() < deadline
            assert transfer.error is None
    finally:
        connector.close()
        os.close(fd)
