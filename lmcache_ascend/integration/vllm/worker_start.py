"""Brings a worker's side up, in two halves.

The caches are read when vLLM registers them, and the store is started then. Device buffers and the
pool's mapping wait until after warm-up. Before that, the buffers could land in memory that sleep
discards, graph capture would forbid the calls, and vllm-ascend's page migration would spend minutes
on a pinned pool.
"""

from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.guard import Guard
from lmcache_ascend.integration.vllm.metadata import Handshake
from lmcache_ascend.integration.vllm.metrics import Tally
from lmcache_ascend.integration.vllm.setup import Setup
from lmcache_ascend.integration.vllm.worker_side import WorkerSide
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.store.protocol import Channel, Shard


class WorkerStart:
    def __init__(self, setup: Setup, tally: Tally, guard: Guard) -> None:
        self._setup = setup
        self._tally = tally
        self._guard = guard
        self._registered: tuple[Mapping[int, GroupPlanes], Shard, Channel] | None = None
        self.worker: WorkerSide | None = None

    def register(self, kv_caches: Mapping[str, Any]) -> None:
        self.close()
        setup = self._setup
        planes, shard = layout.read_caches(
            setup.vllm_config, setup.kv_cache_config, dict(kv_caches), setup.chunking
        )
        self._registered = planes, shard, setup.connect()
        _keep_pages_in_place()
        # Such a release has no hook between warm-up and the first step, nor page migration.
        if not hasattr(KVConnectorBase_V1, "get_handshake_metadata") and not setup.may_sleep:
            self.finish(wait_for_store=True)

    def finish(self, wait_for_store: bool) -> None:
        if self._registered is None:
            return
        (planes, shard, channel), self._registered = self._registered, None
        try:
            self.worker = WorkerSide(
                self._setup, planes, shard, channel, self._tally, self._guard.note_error
            )
        finally:
            if self.worker is None:
                channel.close()
        self._guard.on_off = self.worker.switch_off
        self.worker.start(wait_for_store)

    def handshake(self) -> Handshake:
        rank = layout.worker_rank(self._setup.vllm_config)
        welcome = self.worker.welcome if self.worker else None
        return Handshake(rank, self._setup.host, welcome, self._guard.problem)

    def close(self) -> None:
        if self._registered is not None:
            self._registered[2].close()
        worker, self.worker, self._registered = self.worker, None, None
        if worker is not None:
            worker.close()


def _keep_pages_in_place() -> None:
    try:
        from vllm_ascend.cpu_binding import register_pinned_host_memory
    except ImportError:
        return
    register_pinned_host_memory()
