"""The class that the launch line names. Each hook goes to scheduler.py or worker.py."""

from collections.abc import Iterable, Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from lmcache_ascend.config import Settings
from lmcache_ascend.core.transfers import BlockTables
from lmcache_ascend.integration.vllm.base import ConnectorBase
from lmcache_ascend.integration.vllm.compat import connector_api
from lmcache_ascend.integration.vllm.compat.types import (
    KVCacheBlocks,
    KVCacheConfig,
    Request,
    VllmConfig,
)
from lmcache_ascend.integration.vllm.guard import Guard, guarded
from lmcache_ascend.integration.vllm.launch import verdict
from lmcache_ascend.integration.vllm.launch.line import Launch, engine_config
from lmcache_ascend.integration.vllm.lmcache_engine import config
from lmcache_ascend.integration.vllm.lmcache_engine.plan import EnginePlan
from lmcache_ascend.integration.vllm.lmcache_engine.scheduler import EngineScheduler
from lmcache_ascend.integration.vllm.lmcache_engine.worker import EngineWorker
from lmcache_ascend.integration.vllm.setup import Setup, StoreAccess
from lmcache_ascend.log import get_logger
from lmcache_ascend.transfer.stats import StatsCollector

logger = get_logger(__name__)


class LMCacheAscendEngineConnector(ConnectorBase):
    def __init__(
        self, vllm_config: VllmConfig, role: Any, kv_cache_config: KVCacheConfig | None = None
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        extra_config = vllm_config.kv_transfer_config.kv_connector_extra_config
        self._config, settings = config.read_config(extra_config)
        self.guard = Guard(StatsCollector(), settings.strict)
        self.scheduler: EngineScheduler | None = None
        self.worker: EngineWorker | None = None
        self._setup: Setup | None = None
        self._kv_caches: Mapping[str, object] | None = None  # until the worker has taken them
        self._bound_step = 0
        with self.guard:
            launch = Launch.of(engine_config(vllm_config), settings, kv_cache_config)
            self.check(launch)
            setup = Setup(StoreAccess(vllm_config, settings, self.runtime), launch, kv_cache_config)
            config.fit_to_engine(self._config, setup)
            self._setup = setup
            if role == base.KVConnectorRole.SCHEDULER:
                for warning in verdict.warnings(launch):
                    logger.warning("%s", warning)
                setup.log_once()
                self.scheduler = EngineScheduler(self._config, setup)

    @classmethod
    def read_settings(cls, extra_config: Mapping[str, Any]) -> Settings:
        return config.our_settings(extra_config)

    @classmethod
    def check(cls, launch: Launch) -> None:
        if launch.is_hybrid:
            raise config.needs_default_connector("it has recurrent layers")
        super().check(launch)

    # The scheduler's hooks.

    @guarded((0, False))
    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self.scheduler is None or self.guard.problem:
            return 0, False
        return self.scheduler.match(request, num_computed_tokens), False

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        # Unguarded, since the model would read the blocks of a load that was lost here.
        if self.scheduler:
            self.scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: object) -> EnginePlan:
        if self.scheduler is None:
            return EnginePlan(0)
        with self.guard:
            if self.guard.problem:
                self.scheduler.finish_all()
            else:
                self.scheduler.plan_step(scheduler_output)
        return self.scheduler.take_plan()

    @guarded((False, None))
    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, None]:
        if self.scheduler:
            self.scheduler.finish(request)
        return False, None

    def request_finished_all_groups(
        self, request: Request, block_ids: BlockTables
    ) -> tuple[bool, None]:
        return self.request_finished(request, block_ids)

    def take_events(self) -> Iterable[object]:
        return self.scheduler.take_events() if self.scheduler else ()

    @guarded(True)
    def reset_cache(self) -> bool:
        if self.scheduler:
            self.scheduler.reset()
        return True

    # The workers' hooks.

    def register_kv_caches(self, kv_caches: Mapping[str, object]) -> None:
        self._kv_caches = dict(kv_caches)
        if self.worker or not connector_api.HAS_HOOK_AFTER_WARM_UP:
            self.on_kv_cache_ready()

    def on_kv_cache_ready(self) -> None:
        """Starts the engine after warm-up, whose page migration is slow on pinned memory."""
        kv_caches, self._kv_caches = self._kv_caches, None
        if kv_caches is not None and self.worker:
            self.worker.register(kv_caches)
        elif kv_caches is not None and self._setup:
            connector_api.forbid_page_migration()
            self.worker = EngineWorker(self._config, self._setup, kv_caches)

    def get_handshake_metadata(self) -> None:
        self.on_kv_cache_ready()

    def handle_preemptions(self, kv_connector_metadata: object) -> None:
        """Makes the last step's saves, if those had to wait, before this step writes."""
        plan = kv_connector_metadata
        if self.worker and isinstance(plan, EnginePlan) and plan.step != self._bound_step:
            self.worker.save()

    def bind_connector_metadata(self, connector_metadata: object) -> None:
        """Loads here, since `start_load_kv` may come after the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        self.on_kv_cache_ready()
        plan = connector_metadata
        if self.worker and isinstance(plan, EnginePlan) and plan.step != self._bound_step:
            self.worker.save()
            self._bound_step = plan.step
            self.worker.start_step(plan)

    def wait_for_save(self) -> None:
        # Where the draft model runs after this hook, the next step saves. A sleep may come before
        # that step, and drafts with no KV cost only speed.
        setup = self._setup
        if self.worker and setup and (setup.may_sleep or not setup.capabilities.draft_kv_lags):
            self.worker.save()

    def unregister_kv_caches(self) -> None:
        if self.worker:
            self.worker.save()

    def shutdown(self) -> None:
        for side in self.scheduler, self.worker:
            if side is not None:
                side.close()
        self.scheduler = self.worker = None
