"""Answers a scheduler's lookups on one rank, and keeps what it promises in host memory.

LMCache's own lookup only asks each backend whether it has a chunk, so the load that follows may
come back short. Several vLLM releases cannot be told of that. Here a lookup also fetches the
chunks, counts only those that arrived, and holds them until the load.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from lmcache.inprocess.v1.cache_engine import LMCacheEngine
from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryObj

from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

# A lookup's `request_configs` has this key: the chunks before it are on the device already.
FIRST_CHUNK = "lmcache_ascend.first_chunk"
MEMORY, DISK, PEERS = "LocalCPUBackend", "LocalDiskBackend", "P2PBackend"  # LMCache's names


class Leases:
    """Stands in for the engine behind LMCache's lookup server. A lookup's id is its lease."""

    def __init__(self, engine: LMCacheEngine) -> None:
        self._engine = engine
        self.config = engine.config
        self._object_bytes = engine.metadata.get_shapes()[0].numel()
        self._object_bytes *= engine.metadata.kv_dtype.itemsize
        self._lock = threading.Lock()
        self._held: dict[int, list[MemoryObj]] = {}
        self._next_lease = 0
        self._open_leases: Collection[int] = ()
        self._fetcher = ThreadPoolExecutor(1, "lmcache-ascend-lookups")
        self.reply: Callable[[str, int], None] = lambda lookup_id, tokens: None

    def __len__(self) -> int:
        return len(self._held)

    def objects(self, lease: int) -> Sequence[MemoryObj]:
        """The chunks from the lookup's first on. They stay valid until `keep_only`."""
        return self._held.get(lease, ())

    def keep_only(self, open_leases: Collection[int], next_lease: int) -> None:
        """Releases every other lease before `next_lease`, even one that is answered later."""
        with self._lock:
            self._open_leases, self._next_lease = open_leases, next_lease
            for lease in [lease for lease in self._held if self._is_over(lease)]:
                _release(self._held.pop(lease))

    def close(self) -> None:
        self.keep_only((), 1 << 63)
        self._fetcher.shutdown(cancel_futures=True)  # no reply may come while its socket closes

    # What LMCache's lookup servers call, on their own threads.

    def lookup(
        self,
        hashes: list[int],
        offsets: list[int],
        lookup_id: str,
        request_configs: Mapping[str, str] | None,
        pin: bool,
    ) -> int:
        """Returns the token at which the leased chunks end, or 0. Any trouble is a miss."""
        if not request_configs or FIRST_CHUNK not in request_configs:  # not our scheduler's
            return int(self._engine.lookup(hashes=hashes, offsets=offsets))
        lease, first_chunk = int(lookup_id), int(request_configs[FIRST_CHUNK])
        objects: list[MemoryObj] = []
        try:
            if not self._is_over(lease):
                self._fetch(hashes, offsets, lookup_id, first_chunk, objects)
        except Exception:
            logger.warning("A lookup in LMCache's engine failed.", exc_info=True)
        with self._lock:
            if not objects or self._is_over(lease):
                _release(objects)
                return 0
            self._held[lease] = objects
        return sum(offsets[: first_chunk + len(objects)])

    def async_lookup_and_prefetch(self, lookup_id: str, **arguments: Any) -> None:
        self._fetcher.submit(
            lambda: self.reply(lookup_id, self.lookup(lookup_id=lookup_id, **arguments))
        )

    def cleanup_memory_objs(self, lookup_id: str) -> None:
        """Does nothing, since a cancelled lease ends with the next `keep_only`."""

    def _is_over(self, lease: int) -> bool:
        return lease < self._next_lease and lease not in self._open_leases

    def _fetch(
        self,
        hashes: list[int],
        offsets: list[int],
        lookup_id: str,
        first_chunk: int,
        objects: list[MemoryObj],
    ) -> None:
        """Appends the chunks from `first_chunk` to `objects`, up to the first that is missing."""
        engine = self._engine
        chunks = engine.token_database.process_tokens(hashes=hashes, offsets=offsets)
        keys = [key for _, _, key in chunks][first_chunk:]
        try:
            engine.lookup(hashes=hashes, offsets=offsets, lookup_id=lookup_id, pin=True)
            for backend, found in self._sources(lookup_id, keys, objects):
                wanted = found if backend == MEMORY else found[: self._room(objects)]
                fetched = self._get(backend, lookup_id, wanted) if wanted else []
                whole = self._count_whole(backend, wanted, fetched)
                objects += fetched[:whole]
                _release(fetched[whole:])
                if whole < len(found):
                    return
        finally:
            engine.lookup_unpin(lookup_id)

    def _sources(
        self, lookup_id: str, keys: list[CacheEngineKey], objects: list[MemoryObj]
    ) -> Iterator[tuple[str, list[CacheEngineKey]]]:
        """Each backend with the next run of `keys`. Peers are asked last, for what is left."""
        needed = set(keys)
        for backend, found in self._engine.lookup_pins.get(lookup_id, {}).items():
            yield backend, [key for key in found if key in needed]
        rest, manager = keys[len(objects) :], self._engine.storage_manager
        if rest and self._engine.is_healthy():
            for _, peers in manager.get_active_storage_backends(PEERS):
                yield PEERS, rest[: self._run(peers.batched_async_contains(lookup_id, rest))]

    def _get(
        self, backend: str, lookup_id: str, keys: list[CacheEngineKey]
    ) -> list[MemoryObj | None]:
        manager = self._engine.storage_manager
        if backend != PEERS:
            return list(manager.batched_get(keys, backend))
        edges = [index * self.config.chunk_size for index in range(len(keys) + 1)]
        peers = manager.storage_backends[PEERS]
        fetched = self._run(
            peers.batched_get_non_blocking(lookup_id, keys, {"cum_chunk_lengths": edges})
        )
        for memory_obj in fetched:
            if memory_obj.is_pinned:
                memory_obj.unpin()
        return list(fetched)

    def _run(self, coroutine: Any) -> Any:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._engine.storage_manager.loop)
        return future.result(self.config.blocking_timeout_secs)

    def _room(self, objects: list[MemoryObj]) -> int:
        """How many more chunks fit in host memory. A backend waits for ever for room it lacks."""
        with self._lock:
            held = {id(each) for lease in (objects, *self._held.values()) for each in lease}
        budget = self._engine.storage_manager.local_cpu_backend.calculate_chunk_budget()
        return max(0, int(budget) - len(held))

    def _count_whole(
        self, backend: str, keys: list[CacheEngineKey], fetched: list[MemoryObj | None]
    ) -> int:
        """How many of the leading objects arrived whole. The others that did not are removed."""
        whole = len(fetched)
        for index, (key, memory_obj) in enumerate(zip(keys, fetched, strict=False)):
            if memory_obj is None:
                whole = min(whole, index)
            elif memory_obj.get_size() != self._object_bytes or self._is_cut_short(backend, key):
                whole = min(whole, index)
                logger.warning("Dropping a chunk of the wrong size from %s.", backend)
                with suppress(OSError):  # the backend has copied it into host memory too
                    self._engine.storage_manager.remove(key, [MEMORY, backend])
        return whole

    def _is_cut_short(self, backend: str, key: CacheEngineKey) -> bool:
        """The disk backend takes a short file for a whole one, and leaves the rest unwritten."""
        if backend != DISK:
            return False
        try:
            path = self._engine.storage_manager.storage_backends[DISK].dict[key].path
            return os.path.getsize(path) != self._object_bytes
        except (KeyError, OSError):
            return True


def _release(objects: Sequence[MemoryObj | None]) -> None:
    for memory_obj in objects:
        if memory_obj is not None:
            memory_obj.ref_count_down()
