"""Makes vLLM's KV events, whose fields differ between releases.

A router files a block by all that its event says. So vLLM's own code describes our blocks too: they
are cached in a scratch `BlockPool`, and its event is taken.
"""

import inspect
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import msgspec
from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool

from lmcache_ascend.core.errors import CachingOff
from lmcache_ascend.core.groups import Chunking

# From 0.11. Without a medium, a router would take our events for the NPU's.
HAS_MEDIUM = hasattr(kv_events, "MEDIUM_GPU")

CPU, STORAGE = "CPU", "STORAGE"  # vLLM's media. Older releases have no constants for them

_HASH_OPTIONS = "hash_block_size", "num_hash_lookahead_tokens"  # from 0.18, and from 0.35


class BlockEvent(Protocol):
    block_hashes: list[bytes | int]
    medium: str | None


class DeviceEvents:
    """How the device's cache describes blocks. Construct it inside a hook of the scheduler."""

    def __init__(self, chunking: Chunking) -> None:
        manager = _calling_manager()
        self._chunking, self._pool = chunking, manager.block_pool
        self._queue = self._pool.kv_event_queue
        self._kinds = getattr(manager, "kv_cache_event_metadata", None)  # from 0.22
        taken = inspect.signature(BlockPool).parameters
        self._options = {name: getattr(self._pool, name) for name in _HASH_OPTIONS if name in taken}
        self._hashes_per_chunk = chunking.tokens // self._options.get(
            "hash_block_size", chunking.boundary
        )

    def chunk_hash(self, request: Any, chunk: int) -> bytes | None:
        """vLLM's hash of the request up to this chunk's end, or None if it has none yet."""
        hashes, end = request.block_hashes, (chunk + 1) * self._hashes_per_chunk
        return hashes[end - 1] if end <= len(hashes) else None

    def describe(self, request: Any, group: int, chunks: range) -> list[BlockEvent]:
        """A `BlockStored` for the group's object of each chunk. Each must have a `chunk_hash`."""
        extent = self._chunking.extents[group]
        if extent.tail_blocks is not None:
            return [self._stored(request, group, extent.positions(chunk)) for chunk in chunks]
        size = extent.blocks_per_chunk
        whole = self._stored(request, group, range(chunks.start * size, chunks.stop * size))
        return split(whole, len(chunks))

    def was_cleared(self) -> bool:
        """Whether `AllBlocksCleared` precedes our events. Call it once in each `take_events`.

        No hook tells of a reset of the device alone. vLLM has just taken the pool's queue and
        left a new one, so the queue that the last call saw is what this step publishes.
        """
        taken, self._queue = self._queue, self._pool.kv_event_queue
        return kv_events.AllBlocksCleared in map(type, taken)

    def _stored(self, request: Any, group: int, positions: range) -> Any:
        pool = BlockPool(len(positions) + 1, True, enable_kv_cache_events=True, **self._options)
        parent, *blocks = pool.blocks
        if not self._options:  # 0.11, which also reads the parent's hash from its block
            request, block_hash = _with_lora_id(request), request.block_hashes[positions.start - 1]
            parent.block_hash = kv_cache_utils.make_block_hash_with_group_id(block_hash, group)
        table, span = [parent] * positions.start + blocks, self._chunking.groups[group].span
        pool.cache_full_blocks(request, table, positions.start, positions.stop, span, group)
        (event,) = pool.take_events()
        if self._kinds:
            event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window = self._kinds[group]
        event.medium = CPU
        return event


def removal(stored: BlockEvent) -> BlockEvent:
    """The `BlockRemoved` that undoes this `BlockStored`."""
    names = kv_events.BlockRemoved.__struct_fields__
    return kv_events.BlockRemoved(**{name: getattr(stored, name) for name in names})


def group_of(event: BlockEvent) -> int | None:
    """Events name their group from 0.22."""
    return getattr(event, "group_idx", None)


def split(event: Any, count: int) -> list[BlockEvent]:
    """Equal parts. Each of an event's lists has as many items for one block as for another."""
    fields = msgspec.structs.asdict(event)
    lists: dict[str, Sequence[object]] = {n: v for n, v in fields.items() if isinstance(v, list)}
    parts: list[BlockEvent] = []
    for index in range(count):
        for name, values in lists.items():
            size = len(values) // count
            fields[name] = values[index * size : (index + 1) * size]
        parts.append(type(event)(**fields))
        fields["parent_block_hash"] = parts[-1].block_hashes[-1]
    return parts


def _with_lora_id(request: Any) -> SimpleNamespace:
    """For its events, 0.11 reads an `id` that no adapter has."""
    lora = request.lora_request and SimpleNamespace(id=request.lora_request.adapter_id)
    return SimpleNamespace(
        block_hashes=request.block_hashes, all_token_ids=request.all_token_ids, lora_request=lora
    )


def _calling_manager() -> Any:
    """The `KVCacheManager` of the scheduler that is calling. Only 0.35 hands it to a connector."""
    frame = inspect.currentframe()
    while frame is not None:
        if manager := getattr(frame.f_locals.get("self"), "kv_cache_manager", None):
            return manager
        frame = frame.f_back
    raise CachingOff(
        "this scheduler has no `kv_cache_manager` to make KV events with. "
        "Set LMCACHE_ASCEND_KV_EVENTS=false."
    )
