"""Tells cache-aware routers what host memory holds, as vLLM's KV events."""

from cachetools import FIFOCache

from lmcache_ascend.core.transfers import Save
from lmcache_ascend.integration.vllm.compat import kv_events
from lmcache_ascend.integration.vllm.compat.kv_events import BlockEvent
from lmcache_ascend.integration.vllm.compat.types import Request
from lmcache_ascend.integration.vllm.setup import Setup
from lmcache_ascend.protocol.messages import Changed

MAX_UNCONFIRMED = 8192  # a dropped save is never confirmed, so the oldest entries must go


class EventLog:
    """Routers know blocks by vLLM's hashes, and the store by our keys.

    So each event is made when its chunk's save is planned, and held until the store confirms it.
    """

    def __init__(self, setup: Setup) -> None:
        self._chunk_tokens = setup.chunking.tokens
        self._block_size = kv_events.hash_block_size(
            setup.kv_cache_config, setup.vllm_config, setup.chunking.boundary
        )
        self._unconfirmed = FIFOCache[bytes, BlockEvent](MAX_UNCONFIRMED)
        self._announced: dict[bytes, list[bytes | int]] = {}  # each key's block hashes
        self._events: list[BlockEvent] = []

    @classmethod
    def if_wanted(cls, setup: Setup) -> "EventLog | None":
        config = setup.vllm_config.kv_events_config
        is_wanted = config is not None and config.enable_kv_cache_events
        return cls(setup) if is_wanted and kv_events.HAS_MEDIUM else None

    def saving(self, request: Request, save: Save) -> None:
        for each in save.objects:
            if each.key not in self._announced:
                start, end = each.chunk * self._chunk_tokens, (each.chunk + 1) * self._chunk_tokens
                if event := kv_events.block_stored(request, start, end, self._block_size):
                    self._unconfirmed[each.key] = event

    def changed(self, changed: Changed) -> None:
        """Queues an event for each chunk that the store has gained or lost."""
        for key in changed.stored:
            if event := self._unconfirmed.pop(key, None):
                self._announced[key] = event.block_hashes
                self._events.append(event)
        for key in changed.evicted:
            if hashes := self._announced.pop(key, None):
                self._events.append(kv_events.block_removed(hashes))

    def remove_all(self) -> None:
        """Queues the removal of every chunk that was announced."""
        self._unconfirmed.clear()
        self.changed(Changed([], list(self._announced)))

    def take(self) -> list[BlockEvent]:
        events, self._events = self._events, []
        return events
