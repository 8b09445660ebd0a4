"""Makes vLLM's KV events, whose fields differ between releases."""

import inspect
from functools import cache
from typing import Any, Protocol

from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_utils

from lmcache_ascend.integration.vllm.compat.types import KVCacheConfig, VllmConfig

# From 0.11. Without a medium, a router would take our events for the NPU's.
HAS_MEDIUM = hasattr(kv_events, "MEDIUM_GPU")

_MEDIUM = "CPU"


class BlockEvent(Protocol):
    block_hashes: list[bytes | int]


def hash_block_size(
    kv_cache_config: KVCacheConfig | None, vllm_config: VllmConfig, boundary: int
) -> int:
    """The tokens in one of vLLM's block hashes. Before 0.22, that is the groups' `boundary`."""
    if resolve := getattr(kv_cache_utils, "resolve_kv_cache_block_sizes", None):
        return int(resolve(kv_cache_config, vllm_config)[1])
    return boundary


def block_stored(request: Any, start: int, end: int, block_size: int) -> BlockEvent | None:
    """The event for tokens start..end-1, or None if vLLM has not hashed them."""
    convert, hashes = kv_cache_utils.maybe_convert_block_hash, request.block_hashes
    if end > len(hashes) * block_size:
        return None
    first, lora = start // block_size, request.lora_request
    fields = {
        "block_hashes": [convert(each) for each in hashes[first : end // block_size]],
        "parent_block_hash": convert(hashes[first - 1]) if first else None,
        "token_ids": request.all_token_ids[start:end],
        "block_size": block_size,
        "medium": _MEDIUM,
        "lora_id": lora.adapter_id if lora else None,
        "lora_name": lora.name if lora else None,
    }
    return kv_events.BlockStored(
        **{name: value for name, value in fields.items() if name in _stored_fields()}
    )


def block_removed(block_hashes: list[bytes | int]) -> BlockEvent:
    return kv_events.BlockRemoved(block_hashes=block_hashes, medium=_MEDIUM)


@cache
def _stored_fields() -> set[str]:
    return set(inspect.signature(kv_events.BlockStored).parameters)
