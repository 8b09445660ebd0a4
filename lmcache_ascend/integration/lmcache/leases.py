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
from functools import partial
from itertools import islice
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
                whole = self._get_whole(backend, lookup_id, found)
                objects += whole
                if len(whole) < len(found):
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

    def _room(self, wanted: int) -> int:
        """How many of so many chunks fit in host memory. A backend would wait for ever for more.

        Only allocating tells, since leases, the controller's pins and unfinished writes hold room.
        """
        metadata, memory = self._engine.metadata, self._engine.storage_manager.local_cpu_backend
        allocate = partial(
            memory.allocate, metadata.get_shapes(), metadata.get_dtypes(), busy_loop=False
        )
        trials = list(islice(iter(allocate, None), wanted))
        _release(trials)
        return len(trials)

    def _get_whole(
        self, backend: str, lookup_id: str, keys: list[CacheEngineKey]
    ) -> list[MemoryObj]:
        """The leading objects that arrive whole. A damaged one is removed, so it is saved again."""
        stamps = [self._stamp(backend, key) for key in keys]
        self._drop(backend, [key for key, stamp in zip(keys, stamps, strict=True) if stamp is None])
        count = stamps.index(None) if None in stamps else len(keys)
        keys = keys[: count if backend == MEMORY else self._room(count)]
        fetched = self._get(backend, lookup_id, keys) if keys else []
        whole: list[MemoryObj] = []
        for index, (key, stamp, memory_obj) in enumerate(zip(keys, stamps, fetched, strict=False)):
            if memory_obj is None:
                continue
            if memory_obj.get_size() != self._object_bytes or self._stamp(backend, key) != stamp:
                self._drop(backend, [key])
            elif index == len(whole):
                whole.append(memory_obj)
        _release(fetched[len(whole) :])
        return whole

    def _stamp(self, backend: str, key: CacheEngineKey) -> int | None:
        """When a chunk's file was written, 0 if the backend has no files, or None if it is damaged.

        The disk backend takes a short file for a whole one. It also writes in place, so a file is
        short for a moment while any engine that shares the folder saves that chunk again.
        """
        if backend != DISK:
            return 0
        try:
            stat = os.stat(self._engine.storage_manager.storage_backends[DISK].dict[key].path)
        except (KeyError, OSError):
            return None
        return stat.st_mtime_ns if stat.st_size == self._object_bytes else None

    def _drop(self, backend: str, keys: list[CacheEngineKey]) -> None:
        for key in keys:
            logger.warning("Dropping a chunk that is lost or damaged from %s.", backend)
            with suppress(OSError):  # the backend may have copied it into host memory too
                self._engine.storage_manager.remove(key, [MEMORY, backend])


def _release(objects: Sequence[MemoryObj | None]) -> None:
    for memory_obj in objects:
        if memory_obj is not None:
            memory_obj.ref_count_down()
