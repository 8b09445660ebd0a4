"""A connection through one of LMCache's L2 adapters.

An adapter has no deadline and cannot cancel, so it only ever sees buffers of its own. A task
that is given up keeps its buffers, and the pool is never at the mercy of a frozen server.

An adapter also reports errors as misses, and gives no reasons. Where there is a direct connection
to the same server, that witness settles what the adapter leaves open. Otherwise the canary does.
"""

import contextlib
import ctypes
import importlib
import inspect
import json
import mmap
import select
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.config import parse_args_to_l2_adapters_config
from lmcache.v1.distributed.quota_manager import QuotaManager
from lmcache.v1.distributed.storage_controllers import L2AdapterEvictionState, L2EvictionController
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
from lmcache.v1.platform import consume_fd

from lmcache_ascend.config.remote_url import Spec
from lmcache_ascend.store.objects import ALIGN_BYTES, aligned
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, ReadResult
from lmcache_ascend.store.tiers.remote.connection import (
    CANARY,
    Connection,
    Delete,
    Purger,
    attempts,
    get_or_raise,
    require_client,
    stored_bytes,
)
from lmcache_ascend.store.tiers.remote.files import FilesConnection
from lmcache_ascend.store.tiers.remote.keys import split

_ARENA_BYTES = 512 << 20  # address space; only what batches have touched takes memory
_POLL_MILLISECONDS = 5  # threads share a descriptor, so one may take another's signal
_DELETE_KEYS = 32  # at once in a purge, since reads queue behind them

# Tasks that were given up may yet write to these buffers, so they are never freed or reused.
_abandoned_buffers: list[Any] = []


class _Arena:
    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.allocator = TensorMemoryAllocator(torch.frombuffer(self.memory, dtype=torch.uint8))

    def allocate(self, size: int) -> Any:
        return self.allocator.allocate(torch.Size([size]), torch.uint8)


class AdapterConnection(Connection):
    def __init__(self, spec: Spec, seconds: float, witness: Connection | None) -> None:
        config = _configure(spec, seconds)
        self._seconds, self._witness = seconds, witness
        # The S3 adapter knows only virtual hosts, but puts a key's first part in the path.
        self._path = f"{spec['s3_path']}/" if spec.get("s3_path") else ""
        self._arena = _Arena(_ARENA_BYTES)
        self._lock = threading.Lock()
        self._stored: dict[int, Any] = {}
        self._abandoned_arenas: list[_Arena] = []
        memory = L1MemoryDesc(self._arena.address, _ARENA_BYTES, ALIGN_BYTES)
        self._adapter = create_l2_adapter(config, memory)
        self._evictor = None
        if config.eviction_config and self._adapter.supports_global_eviction:
            state = L2AdapterEvictionState(0, self._adapter, config.eviction_config)
            self._evictor = L2EvictionController([state], QuotaManager())
            self._evictor.start()

    def check(self) -> None:
        if self._witness:
            self._witness.check()
            self._look_up([CANARY.name])
        else:
            self.has([CANARY.name])

    def has(self, names: Sequence[bytes]) -> list[bool]:
        if self._witness:
            return self._witness.has(names)
        for _ in attempts(self._seconds / 2):
            answers = self._look_up([*names, CANARY.name])
            if any(answers):
                return answers[:-1]
            is_writable = self._store([CANARY])  # the server may just have been emptied
        advice = "fails to answer lookups" if is_writable else "is down, or refuses these settings"
        raise ConnectionError(f"the server {advice}; LMCache's lines in the store's log say why")

    def get(self, items: Sequence[Item]) -> list[ReadResult]:
        if not self._witness:
            return get_or_raise(self._load, self.has, items, self._seconds / 2)
        results, witness = self._load(items), self._witness
        return [
            result or witness.get([item])[0] for result, item in zip(results, items, strict=True)
        ]

    def put(self, items: Sequence[Item]) -> None:
        if self._store(items):
            return
        if self._witness:
            self._witness.put([CANARY])  # raises with the server's reason
        raise ConnectionError(
            "a write failed: the server is down, full or read-only, or refuses these keys"
        )

    def delete(self, names: Sequence[bytes]) -> None:
        self._adapter.delete(self._keys(names))

    def purger(self, delete_first: Delete | None = None) -> Purger:
        """An adapter that evicts deletes first, or it would go on counting the purged bytes."""
        if not self._witness:
            raise NotImplementedError("this adapter cannot list its objects")
        return self._witness.purger(self._delete_in_steps if self._evictor else None)

    def close(self) -> None:
        if self._evictor:
            self._evictor.stop()
        if self._witness:
            self._witness.close()
        try:
            self._adapter.close()
        finally:
            for arena in self._abandoned_arenas:
                arena.memory.madvise(mmap.MADV_DONTNEED)

    def _delete_in_steps(self, names: Sequence[bytes]) -> None:
        for start in range(0, len(names), _DELETE_KEYS):
            self.delete(names[start : start + _DELETE_KEYS])

    def _look_up(self, names: Sequence[bytes]) -> list[bool]:
        with self._locked_in_tier(self._keys(names), stored_bytes(CANARY)) as answers:
            if not self._adapter.report_status().get("is_healthy", True):
                raise ConnectionError("the server cannot be reached")
            return answers

    def _load(self, items: Sequence[Item]) -> list[ReadResult | None]:
        """None for an object that the adapter did not return."""
        adapter, keys = self._adapter, self._keys([item.name for item in items])
        results: list[ReadResult | None] = [None] * len(items)
        with self._locked_in_tier(keys, stored_bytes(items[0])) as answers:
            sizes = {i: self._size_to_load(items[i]) for i, has in enumerate(answers) if has}
            for size, run in _by_size(sizes).items():
                with self._buffers(size, len(run)) as buffers:
                    with self._lock:
                        task = adapter.submit_load_task([keys[index] for index in run], buffers)
                    loaded = self._wait(
                        adapter.get_load_event_fd(), adapter.query_load_result, task
                    )
                    for bit, (index, buffer) in enumerate(zip(run, buffers, strict=True)):
                        if loaded.test(bit):
                            results[index] = format.unpack(_view(buffer), items[index])
        return results

    def _size_to_load(self, item: Item) -> int:
        """An adapter loads only into a buffer of the stored length, which compression shortens."""
        witness, plain = self._witness, stored_bytes(item)
        length = witness.length(item.name) if isinstance(witness, FilesConnection) else None
        return min(length or plain, plain)

    def _store(self, items: Sequence[Item]) -> bool:
        for size, run in _by_size(dict(enumerate(map(stored_bytes, items)))).items():
            batch = [items[index] for index in run]
            with self._buffers(size, len(batch)) as buffers:
                for item, view in zip(batch, map(_view, buffers), strict=True):
                    format.copy(item.data, view)
                    view[len(item.data) :] = format.trailer(item)
                keys = self._keys([item.name for item in batch])
                with self._lock:
                    task = self._adapter.submit_store_task(keys, buffers)
                result = self._wait(self._adapter.get_store_event_fd(), self._query_store, task)
            if not result.is_successful():
                return False
        return True

    def _keys(self, names: Sequence[bytes]) -> list[Any]:
        parts = map(split, names)
        return [ObjectKey(bytes.fromhex(digest), self._path + owner, 0) for owner, digest in parts]

    @contextlib.contextmanager
    def _locked_in_tier(self, keys: list[Any], size: int) -> Iterator[list[bool]]:
        adapter, layouts = self._adapter, {0: MemoryLayoutDesc([torch.Size([size])], [torch.uint8])}
        with self._lock:
            task = adapter.submit_lookup_and_lock_task(keys, layouts)
        fd = adapter.get_lookup_and_lock_event_fd()
        found = self._wait(fd, adapter.query_lookup_and_lock_result, task)
        answers = [found.test(index) for index in range(len(keys))]
        try:
            yield answers
        finally:
            with self._lock:
                adapter.submit_unlock([key for key, has in zip(keys, answers, strict=True) if has])

    @contextlib.contextmanager
    def _buffers(self, size: int, count: int) -> Iterator[list[Any]]:
        arenas, buffers = [self._arena], []
        for _ in range(count):
            with self._lock:
                buffer = self._arena.allocate(size)
            if buffer is None:
                arenas.append(_Arena(aligned(size)))
                buffer = arenas[-1].allocate(size)
            buffers.append(buffer)
        try:
            yield buffers
        except BaseException:
            self._abandoned_arenas += arenas
            _abandoned_buffers.append((arenas, buffers))
            raise
        with self._lock:
            for buffer in buffers:
                buffer.parent_allocator.free(buffer)

    def _query_store(self, task: int) -> Any:
        self._stored.update(self._adapter.pop_completed_store_tasks())
        return self._stored.pop(task, None)

    def _wait(self, fd: int, query: Callable[[int], Any], task: int) -> Any:
        deadline, poller = time.monotonic() + self._seconds, select.poll()
        poller.register(fd, select.POLLIN)
        while time.monotonic() < deadline:
            with self._lock:
                if poller.poll(0):
                    consume_fd(fd)
                if (result := query(task)) is not None:
                    return result
            poller.poll(_POLL_MILLISECONDS)
        raise TimeoutError(f"the server did not answer within {self._seconds:g} s")


def _configure(spec: Spec, seconds: float) -> Any:
    adapter_type = str(spec.get("type"))
    if adapter_type == "fs":
        require_client("aiofiles", "aiofiles")
    if adapter_type.isidentifier():
        # Without this import, LMCache imports one adapter after another until it meets this one.
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(f"lmcache.v1.distributed.l2_adapters.{adapter_type}_l2_adapter")
    defaults = {"request_timeout": seconds, "connection_timeout": seconds / 2}
    text = json.dumps({**(defaults if adapter_type == "valkey" else {}), **spec})
    (config,) = parse_args_to_l2_adapters_config(Namespace(l2_adapter=[text])).adapters
    if adapter_type == "valkey":
        _prepare_valkey(config)
    return config


def _prepare_valkey(config: Any) -> None:
    from glide_sync import ServerCredentials
    from lmcache.v1.distributed.l2_adapters.valkey.worker_pool import ValkeyWorkerPool

    # The adapter passes the user name first, by position, where the client takes the password.
    if next(iter(inspect.signature(ServerCredentials).parameters)) == "password":
        config.username, config.password = config.password, config.username
    # An adapter that fails to connect leaks three descriptors, so a bare pool tries first.
    names = "username", "password", "connection_timeout", "tls_enable", "cluster_mode"
    options = {name: getattr(config, name) for name in (*names, "database_id")}
    ValkeyWorkerPool(config.startup_nodes, num_workers=1, **options).close()


def _by_size(sizes: dict[int, int]) -> dict[int, list[int]]:
    """The indices that have each size. Some adapters take the first size in a task for all."""
    runs: dict[int, list[int]] = {}
    for index, size in sizes.items():
        runs.setdefault(size, []).append(index)
    return runs


def _view(buffer: Any) -> memoryview:
    return buffer.byte_array.cast("B")
