"""The class that the launch line names.

vLLM makes one instance in the scheduler and one in each worker. Each hook goes to `scheduler.py` or
`worker.py`, under a guard that keeps their errors out of the engine.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from lmcache_ascend.config import load_settings
from lmcache_ascend.core.transfers import BlockTables
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.base import ConnectorBase
from lmcache_ascend.integration.vllm.compat import connector_api, releases
from lmcache_ascend.integration.vllm.compat.types import (
    BlockPool,
    KVCacheBlocks,
    KVCacheConfig,
    Request,
    VllmConfig,
)
from lmcache_ascend.integration.vllm.guard import Guard, guarded
from lmcache_ascend.integration.vllm.launch import verdict
from lmcache_ascend.integration.vllm.launch.line import Launch, engine_config
from lmcache_ascend.integration.vllm.metadata import Handshake, RelayedMessages, StepPlan
from lmcache_ascend.integration.vllm.metrics import Prometheus, Stats
from lmcache_ascend.integration.vllm.scheduler import ConnectorScheduler
from lmcache_ascend.integration.vllm.setup import Setup, StoreAccess
from lmcache_ascend.integration.vllm.worker import ConnectorWorker, LoadReport
from lmcache_ascend.integration.vllm.worker_start import WorkerStart
from lmcache_ascend.log import get_logger
from lmcache_ascend.transfer.stats import StatsCollector

logger = get_logger(__name__)


class LMCacheAscendConnectorV1Dynamic(ConnectorBase):
    def __init__(
        self, vllm_config: VllmConfig, role: Any, kv_cache_config: KVCacheConfig | None = None
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        settings = load_settings(vllm_config.kv_transfer_config.kv_connector_extra_config)
        access = StoreAccess(vllm_config, settings, self.runtime)
        rank = None if role == base.KVConnectorRole.SCHEDULER else layout.worker_rank(vllm_config)
        self.stats = StatsCollector()
        self.guard = Guard(self.stats, settings.strict, rank)
        self.scheduler: ConnectorScheduler | None = None
        self.worker_start = None if rank is None else WorkerStart(access, self.stats, self.guard)
        self._bound_step = 0
        self._invalid_blocks: set[int] = set()
        with self.guard:
            launch = Launch.of(engine_config(vllm_config), settings, kv_cache_config)
            verdict.check(launch)
            if self.worker_start:
                self.worker_start.set_up(Setup(access, launch, kv_cache_config))
            else:
                for warning in verdict.warnings(launch):
                    logger.warning("%s", warning)
                self._start_scheduler(Setup(access, launch, kv_cache_config))

    def _start_scheduler(self, setup: Setup) -> None:
        setup.log_once()
        self.scheduler = ConnectorScheduler(setup, self.stats, self.guard)
        self.guard.on_switch_off = self.scheduler.switch_off
        self.scheduler.start()

    # What vLLM asks of the class, or asks once.

    supports_transfer_polling = True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> Prometheus:
        return Prometheus(*args, **kwargs)

    # The scheduler's hooks.

    def set_xfer_handshake_metadata(self, metadata: Mapping[object, object]) -> None:
        handshakes = [item for item in metadata.values() if isinstance(item, Handshake)]
        if self.scheduler and handshakes:
            with self.guard:
                self.scheduler.meet_workers(handshakes)

    set_xfer_handshake_metadata_pp_aware = set_xfer_handshake_metadata

    @guarded(None)
    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        if self.scheduler:
            self.scheduler.bind_block_pool(gpu_block_pool)

    @guarded(None)
    def on_new_request(self, request: Request) -> None:
        if self.scheduler:
            self.scheduler.arrive(request)

    @guarded(False)
    def may_load_async(self, request: Request) -> bool:
        return self.scheduler is not None and self.scheduler.may_hit(request)

    @guarded((0, False))
    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self.scheduler is None:
            return 0, False
        tokens = self.scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens) and self.scheduler.loads_async

    @guarded(None)
    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if self.scheduler:
            self.scheduler.allocated(request, blocks, num_external_tokens)

    @guarded({})
    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[Any, int]:
        if self.scheduler is None:
            return {}
        by_medium = self.scheduler.tracker.hit_tokens(request.request_id, num_external_tokens)
        return connector_api.by_hit_source(by_medium)

    def build_connector_meta(self, scheduler_output: object) -> StepPlan:
        if self.scheduler is None:
            return StepPlan(0, self.guard.problem)
        with self.guard:
            return self.scheduler.plan_step(scheduler_output)
        return self.scheduler.plan_with_caching_off()  # the guard has caught an error

    @guarded(None)
    def update_connector_output(self, connector_output: object) -> None:
        relayed = connector_api.worker_metadata(connector_output)
        if self.scheduler and isinstance(relayed, RelayedMessages):
            self.scheduler.links.add_relayed(relayed.by_rank)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, None]:
        return self._finish(request, [block_ids])

    def request_finished_all_groups(
        self, request: Request, block_ids: BlockTables
    ) -> tuple[bool, None]:
        return self._finish(request, block_ids)

    @guarded((False, None))
    def _finish(self, request: Request, tables: BlockTables) -> tuple[bool, None]:
        if self.scheduler:
            self.scheduler.finish(request, tables)
        return False, None

    @guarded(False)
    def has_pending_push_work(self) -> bool:
        return self.scheduler is not None and self.scheduler.wants_step

    @guarded(())
    def take_events(self) -> Iterable[object]:
        return self.scheduler.events.take() if self.scheduler and self.scheduler.events else ()

    @guarded(True)
    def reset_cache(self) -> bool:
        if self.scheduler:
            self.scheduler.reset()
        return True

    # The workers' hooks.

    @guarded(None)
    def register_kv_caches(self, kv_caches: Mapping[str, object]) -> None:
        if self.worker_start:
            self.worker_start.register(kv_caches)

    @guarded(None)
    def on_kv_cache_ready(self) -> None:
        if self.worker_start:
            self.worker_start.finish(wait_for_store=True)

    @guarded(None)
    def get_handshake_metadata(self) -> Handshake | None:
        self.on_kv_cache_ready()
        if self.worker_start and releases.sends_handshake(self):
            return self.worker_start.handshake()
        return None

    @property
    def worker(self) -> ConnectorWorker | None:
        return self.worker_start.worker if self.worker_start else None

    @guarded(None)
    def handle_preemptions(self, kv_connector_metadata: object) -> None:
        if self.worker and isinstance(kv_connector_metadata, StepPlan):
            self.worker.protect_blocks(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: object) -> None:
        """Starts the step's work, since `start_load_kv` may come after the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        plan = connector_metadata
        if not (self.worker_start and isinstance(plan, StepPlan)):
            return
        if plan.problem != self.guard.problem:
            with self.guard:
                self.worker_start.agree_with_scheduler(plan.problem)
        if plan.step == self._bound_step:
            return
        self._bound_step = plan.step
        if self.worker is None:
            with self.guard:
                self.worker_start.finish(wait_for_store=False)
        if worker := self.worker:
            worker.begin_step()  # this and `start_loads` are unguarded: LoadFailed must get out
            self.handle_preemptions(plan)
            if plan.loads:
                worker.start_loads(plan)
            with self.guard:
                worker.start_saves(plan)

    @guarded(None)
    def wait_for_save(self) -> None:
        if worker := self.worker:
            worker.step_is_queued()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        report = self._report_loads(finished_req_ids)
        return base.KVConnectorTransferResults(
            finished_recving=report.finished, failed_recving=report.failed
        )

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        return None, self._report_loads(finished_req_ids).finished or None

    def get_block_ids_with_load_errors(self) -> set[int]:
        block_ids, self._invalid_blocks = self._invalid_blocks, set()
        return block_ids

    @guarded(None)
    def build_connector_worker_meta(self) -> RelayedMessages | None:
        worker = self.worker
        if worker is None or not worker.relayed:
            return None
        return RelayedMessages({worker.rank: worker.take_relayed()})

    @guarded(None)
    def unregister_kv_caches(self) -> None:
        if worker := self.worker:
            worker.drain()

    def _report_loads(self, finished_requests: set[str]) -> LoadReport:
        report = LoadReport(invalid_blocks=self._invalid_blocks)
        if worker := self.worker:
            with self.guard:
                worker.report_loads(finished_requests, report)
        return report

    # Hooks of both.

    def get_kv_connector_stats(self) -> Stats | None:
        values = self.stats.take()
        return Stats(values) if values else None

    def shutdown(self) -> None:
        for side in self.scheduler, self.worker_start:
            if side is not None:
                with self.guard:
                    side.close()


def __getattr__(name: str) -> type:
    """The engine connector is imported on demand, since LMCache's engine is slow to import."""
    if name != "LMCacheAscendEngineConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lmcache_ascend.integration.vllm.lmcache_engine import connector

    return connector.LMCacheAscendEngineConnector
