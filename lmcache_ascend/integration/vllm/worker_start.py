"""Starts the connector's worker side, in two halves.

The caches are read when vLLM registers them, and the store is started then. Device buffers and the
pool's mapping wait until after warm-up. Before that, the buffers could land in memory that sleep
discards, graph capture would forbid the calls, and vllm-ascend's page migration would spend minutes
on a pinned pool.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.compat import connector_api
from lmcache_ascend.integration.vllm.guard import Guard
from lmcache_ascend.integration.vllm.metadata import Handshake
from lmcache_ascend.integration.vllm.pool_size import warn_if_pool_is_small
from lmcache_ascend.integration.vllm.setup import Setup, StoreAccess
from lmcache_ascend.integration.vllm.worker import ConnectorWorker
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.protocol.messages import Channel, Shard
from lmcache_ascend.transfer.links import RankLocation
from lmcache_ascend.transfer.stats import StatsCollector


class _Registered(NamedTuple):
    setup: Setup
    planes: Mapping[int, GroupPlanes]
    shard: Shard
    channel: Channel


class WorkerStart:
    def __init__(self, access: StoreAccess, stats: StatsCollector, guard: Guard) -> None:
        self._access = access
        self._stats = stats
        self._guard = guard
        self._setup: Setup | None = None
        self._registered: _Registered | None = None
        self._device_bytes = 0
        self._has_checked_pool = False
        self._announcer: Channel | None = None  # tells the store why this rank cannot cache
        self.worker: ConnectorWorker | None = None

    def set_up(self, setup: Setup) -> None:
        self._setup = setup
        self._guard.on_switch_off = self._switch_off

    def register(self, kv_caches: Mapping[str, object]) -> None:
        """The first half. Replaces a worker that was started before a sleep."""
        if (setup := self._setup) is None:
            return
        self._close_worker()
        planes, shard = layout.read_caches(
            setup.vllm_config,
            setup.kv_cache_config,
            dict(kv_caches),
            setup.chunking,
            setup.settings.reuse_across_tp,
        )
        self._device_bytes = layout.device_bytes(
            setup.vllm_config, setup.kv_cache_config, planes, setup.chunking
        )
        channel = self._access.connect(device_bytes=self._device_bytes)
        self._registered = _Registered(setup, planes, shard, channel)
        # A release with no later hook migrates no pages either, so the worker can start now.
        if not connector_api.HAS_HOOK_AFTER_WARM_UP and not setup.may_sleep:
            self.finish(wait_for_store=True)

    def finish(self, wait_for_store: bool) -> None:
        """The second half, which sets `worker`. Does nothing unless `register` came just before."""
        if self._registered is None:
            return
        (setup, planes, shard, channel), self._registered = self._registered, None
        connector_api.forbid_page_migration()
        try:
            self.worker = ConnectorWorker(setup, planes, shard, channel, self._stats, self._guard)
        finally:
            if self.worker is None:
                channel.close()
        self.worker.start(wait_for_store)
        if self.worker.rank == 0 and not self._has_checked_pool and (pool := self.worker.welcome):
            self._has_checked_pool = True
            warn_if_pool_is_small(setup, pool, self._device_bytes)

    def handshake(self) -> Handshake:
        rank = layout.worker_rank(self._access.vllm_config)
        welcome = self.worker.welcome if self.worker else None
        return Handshake(RankLocation(rank, self._access.store_id, welcome), self._guard.problem)

    def agree_with_scheduler(self, problem: str | None) -> None:
        """Switches caching off if the scheduler has, or tells the store of this rank's problem.

        A rank whose `Setup` has failed does not connect before this call. Usually every process
        fails in the same way, and connecting would start a store for nothing.
        """
        if problem is not None:
            self._guard.switch_off(problem)
        elif self.worker is None:
            self._announce()

    def close(self) -> None:
        try:
            self._close_worker()
        finally:
            if self._announcer is not None:
                self._announcer.close()

    def _switch_off(self, problem: str) -> None:
        if self.worker is not None:
            self.worker.switch_off(problem)
        else:
            self._announce()

    def _announce(self) -> None:
        if self._announcer is None:
            self._announcer = self._access.connect(problem=self._guard.problem)

    def _close_worker(self) -> None:
        if self._registered is not None:
            self._registered.channel.close()
        worker, self.worker, self._registered = self.worker, None, None
        if worker is not None:
            worker.close()
