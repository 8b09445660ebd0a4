"""Tells cache-aware routers what the host holds, as vLLM's KV events."""

import inspect
from collections import OrderedDict
from typing import Any

from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_utils

from lmcache_ascend.core.transfers import Save
from lmcache_ascend.integration.vllm.setup import Setup
from lmcache_ascend.store.protocol import Changed

MEDIUM = "CPU"
MAX_UNCONFIRMED = 8192  # saves may be dropped, and are then never heard of again


class EventLog:
    """Routers know blocks by vLLM's hashes, so those are noted when a chunk's save is planned."""

    def __init__(self, setup: Setup) -> None:
        self._chunk_tokens = setup.chunking.tokens
        self._block_size = setup.chunking.boundary  # the tokens in one of vLLM's hashes
        if resolve := getattr(kv_cache_utils, "resolve_kv_cache_block_sizes", None):
            self._block_size = resolve(setup.kv_cache_config, setup.vllm_config)[1]
        self._stored_fields = set(inspect.signature(kv_events.BlockStored).parameters)
        self._unconfirmed: OrderedDict[bytes, Any] = OrderedDict()
        self._announced: dict[bytes, list[Any]] = {}
        self._events: list[Any] = []

    @classmethod
    def if_wanted(cls, setup: Setup) -> "EventLog | None":
        config = setup.vllm_config.kv_events_config
        wanted = config is not None and config.enable_kv_cache_events
        return cls(setup) if wanted and hasattr(kv_events, "MEDIUM_GPU") else None

    def saving(self, request: Any, save: Save) -> None:
        hashed_tokens = len(request.block_hashes) * self._block_size
        for key, chunk, *_ in save:
            start, end = chunk * self._chunk_tokens, (chunk + 1) * self._chunk_tokens
            if end <= hashed_tokens and key not in self._announced:
                self._unconfirmed[key] = self._stored(request, start, end)
        while len(self._unconfirmed) > MAX_UNCONFIRMED:
            self._unconfirmed.popitem(last=False)

    def changed(self, changed: Changed) -> None:
        for key in changed.stored:
            if event := self._unconfirmed.pop(key, None):
                self._announced[key] = event.block_hashes
                self._events.append(event)
        for key in changed.evicted:
            if hashes := self._announced.pop(key, None):
                self._events.append(kv_events.BlockRemoved(block_hashes=hashes, medium=MEDIUM))

    def forget_all(self) -> None:
        self._unconfirmed.clear()
        self.changed(Changed([], list(self._announced)))

    def take(self) -> list[Any]:
        events, self._events = self._events, []
        return events

    def _stored(self, request: Any, start: int, end: int) -> Any:
        block_size = self._block_size
        convert, hashes = kv_cache_utils.maybe_convert_block_hash, request.block_hashes
        first, lora = start // block_size, request.lora_request
        fields = {
            "block_hashes": [convert(h) for h in hashes[first : end // block_size]],
            "parent_block_hash": convert(hashes[first - 1]) if first else None,
            "token_ids": request.all_token_ids[start:end],
            "block_size": block_size,
            "medium": MEDIUM,
            "lora_id": lora.adapter_id if lora else None,
            "lora_name": lora.name if lora else None,
        }
        return kv_events.BlockStored(
            **{name: value for name, value in fields.items() if name in self._stored_fields}
        )
