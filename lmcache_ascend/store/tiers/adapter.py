"""A connection through one of LMCache's L2 adapters.

An adapter has no deadline and cannot cancel, so it only ever sees buffers of its own. A task
that is given up keeps its buffers, and the pool is never at the mercy of a frozen server.
"""

import contextlib
import ctypes
import importlib
import importlib.util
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
from lmcache_ascend.install import pip_command
from lmcache_ascend.store.objects import ALIGN_BYTES, aligned
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, ReadResult

_ARENA_BYTES = 512 << 20  # address space; only what batches have touched takes memory
_POLL_MILLISECONDS = 5  # threads share a descriptor, so one may take another's signal
_LIBRARIES = {
    "valkey": ("glide_sync", "valkey-glide-sync"),
    "s3": ("awscrt", "awscrt"),
    "fs": ("aiofiles", "aiofiles"),
}

# Tasks that were given up may yet write to these buffers, so they are never freed or reused.
_abandoned_buffers: list[Any] = []


class _Arena:
    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.allocator = TensorMemoryAllocator(torch.frombuffer(self.memory, dtype=torch.uint8))

    def allocate(self, size: int) -> Any:
        return self.allocator.allocate(torch.Size([size]), torch.uint8)


class AdapterConnection:
    def __init__(self, spec: Spec, seconds: float) -> None:
        config = _configure(spec, seconds)
        self._seconds = seconds
        # The S3 adapter knows only virtual hosts, but puts this name at the start of the path.
        self._namespace = "/".join(filter(None, (spec.get("s3_path"), format.NAMESPACE)))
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

    def has(self, names: Sequence[bytes]) -> list[bool]:
        with self._locked_in_tier(self._keys(names), format.TRAILER_BYTES) as answers:
            if not self._adapter.report_status().get("is_healthy", True):
                raise ConnectionError("the server cannot be reached")
            return answers

    def get(self, items: Sequence[Item]) -> list[ReadResult]:
        adapter, keys = self._adapter, self._keys([item.name for item in items])
        results = [ReadResult.MISSING] * len(items)
        size = len(items[0].data) + format.TRAILER_BYTES
        with self._locked_in_tier(keys, size) as answers:
            for run in _by_size(items, [index for index, has in enumerate(answers) if has]):
                with self._buffers([items[index] for index in run]) as buffers:
                    with self._lock:
                        task = adapter.submit_load_task([keys[index] for index in run], buffers)
                    loaded = self._wait(
                        adapter.get_load_event_fd(), adapter.query_load_result, task
                    )
                    for bit, (index, buffer) in enumerate(zip(run, buffers, strict=True)):
                        if loaded.test(bit):
                            name, _, data = items[index]
                            is_intact = format.unpack(name, _view(buffer), data)
                            results[index] = ReadResult.INTACT if is_intact else ReadResult.DAMAGED
        return results

    def put(self, items: Sequence[Item]) -> None:
        for run in _by_size(items, range(len(items))):
            batch = [items[index] for index in run]
            with self._buffers(batch) as buffers:
                for (name, _, data), view in zip(batch, map(_view, buffers), strict=True):
                    format.copy(data, view)
                    view[len(data) :] = format.trailer(name, data)
                keys = self._keys([item.name for item in batch])
                with self._lock:
                    task = self._adapter.submit_store_task(keys, buffers)
                result = self._wait(self._adapter.get_store_event_fd(), self._query_store, task)
            if not result.is_successful():
                raise ConnectionError(
                    "a write failed: the server is down, full or read-only, or refuses these keys"
                )

    def delete(self, names: Sequence[bytes]) -> None:
        self._adapter.delete(self._keys(names))

    def close(self) -> None:
        if self._evictor:
            self._evictor.stop()
        try:
            self._adapter.close()
        finally:
            for arena in self._abandoned_arenas:
                arena.memory.madvise(mmap.MADV_DONTNEED)

    def _keys(self, names: Sequence[bytes]) -> list[Any]:
        return [ObjectKey(name, self._namespace, 0) for name in names]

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
    def _buffers(self, items: Sequence[Item]) -> Iterator[list[Any]]:
        arenas, buffers = [self._arena], []
        for size in (len(item.data) + format.TRAILER_BYTES for item in items):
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
    if adapter_type == "resp":
        raise ValueError('the resp adapter loses writes and never reconnects: use "valkey"')
    if spec.get("serde"):
        raise ValueError("serde is not supported, since a hit must give back the bytes saved")
    if adapter_type in _LIBRARIES and not importlib.util.find_spec(_LIBRARIES[adapter_type][0]):
        raise ImportError(f"its client is missing. Run: {pip_command(_LIBRARIES[adapter_type][1])}")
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
    from glide_sync import Logger, LogLevel, ServerCredentials
    from lmcache.v1.distributed.l2_adapters.valkey.worker_pool import ValkeyWorkerPool

    Logger.set_logger_config(LogLevel.OFF)  # or each retry writes lines
    # The adapter passes the user name first, by position, where the client takes the password.
    if next(iter(inspect.signature(ServerCredentials).parameters)) == "password":
        config.username, config.password = config.password, config.username
    # An adapter that fails to connect leaks three descriptors, so a bare pool tries first.
    names = "username", "password", "connection_timeout", "tls_enable", "cluster_mode"
    options = {name: getattr(config, name) for name in (*names, "database_id")}
    ValkeyWorkerPool(config.startup_nodes, num_workers=1, **options).close()


def _by_size(items: Sequence[Item], indices: Sequence[int]) -> list[list[int]]:
    """Some adapters take the first size in a task for all."""
    runs: dict[int, list[int]] = {}
    for index in indices:
        runs.setdefault(len(items[index].data), []).append(index)
    return list(runs.values())


def _view(buffer: Any) -> memoryview:
    return buffer.byte_array.cast("B")
