"""The class that the launch line names. Each of vLLM's hooks goes to one side, under a guard."""

from collections.abc import Iterable, Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from lmcache_ascend.config import load_settings
from lmcache_ascend.integration.vllm import identity, releases
from lmcache_ascend.integration.vllm.guard import Guard, guarded
from lmcache_ascend.integration.vllm.metadata import Handshake, StepPlan, WorkerMail
from lmcache_ascend.integration.vllm.metrics import Prometheus, Stats, Tally
from lmcache_ascend.integration.vllm.scheduler_side import SchedulerSide
from lmcache_ascend.integration.vllm.setup import Runtime, Setup
from lmcache_ascend.integration.vllm.worker_start import WorkerStart

_SupportsHMA: Any = getattr(base, "SupportsHMA", object)


class LMCacheAscendConnectorV1Dynamic(base.KVConnectorBase_V1, _SupportsHMA):
    runtime = Runtime()

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, *([kv_cache_config] if kv_cache_config else []))
        settings = load_settings(vllm_config.kv_transfer_config.kv_connector_extra_config)
        is_scheduler = role == base.KVConnectorRole.SCHEDULER
        if is_scheduler:
            releases.check_scheduler(vllm_config, kv_cache_config)
        self.tally = Tally()
        self.guard = Guard(self.tally, settings.strict)
        self.scheduler: SchedulerSide | None = None
        self.worker_start: WorkerStart | None = None
        self._bound_step = 0
        self._invalid_blocks: set[int] = set()
        with self.guard:
            setup = Setup(vllm_config, kv_cache_config, settings, self.runtime)
            if is_scheduler:
                setup.log_once()
                self.scheduler = SchedulerSide(setup, self.tally)
                self.guard.on_off = self.scheduler.switch_off
            else:
                self.worker_start = WorkerStart(setup, self.tally, self.guard)

    # What vLLM asks of the class, or asks once.

    requires_kv_delivery = False  # a dropped save is only a later miss
    supports_transfer_polling = True

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        # This hook and the next precede the model's loading, so a wrong setting stops it at once.
        load_settings(kv_transfer_config.kv_connector_extra_config)
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        load_settings(extra_config)
        return False

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        # The first hook that sees the model: fingerprint it while the workers warm up.
        settings = load_settings(vllm_config.kv_transfer_config.kv_connector_extra_config)
        with Guard(Tally(), settings.strict):
            identity.model_identity(vllm_config, settings)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> Prometheus:
        return Prometheus(*args, **kwargs)

    # The scheduler's hooks.

    def set_xfer_handshake_metadata(self, metadata: Mapping[Any, Any]) -> None:
        handshakes = [item for item in metadata.values() if isinstance(item, Handshake)]
        if self.scheduler and handshakes:
            with self.guard:
                self.scheduler.meet_workers(handshakes)

    set_xfer_handshake_metadata_pp_aware = set_xfer_handshake_metadata

    @guarded(False)
    def may_load_async(self, request: Any) -> bool:
        return self.scheduler is not None and self.scheduler.may_hit(request)

    @guarded((0, False))
    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self.scheduler is None:
            return 0, False
        tokens = self.scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens) and self.scheduler.loads_async

    @guarded(None)
    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self.scheduler:
            self.scheduler.allocated(request, blocks, num_external_tokens)

    @guarded({})
    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        if self.scheduler is None:
            return {}
        source = base.CacheHitSource
        names = {"memory": source.HOST, "disk": source.DISK, "remote": source.EXTERNAL_UNSPECIFIED}
        tiers = self.scheduler.hit_tiers(request.request_id, num_external_tokens)
        return {names[tier]: tokens for tier, tokens in tiers.items()}

    def build_connector_meta(self, scheduler_output: Any) -> StepPlan:
        if self.scheduler is None:
            return StepPlan(0)
        with self.guard:
            return self.scheduler.plan_step(scheduler_output)
        return self.scheduler.plan_last_loads()

    @guarded(None)
    def update_connector_output(self, connector_output: Any) -> None:
        mail = getattr(connector_output, "kv_connector_worker_meta", None)
        if self.scheduler and isinstance(mail, WorkerMail):
            self.scheduler.lookups.deliver(mail.by_rank)

    @guarded((False, None))
    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        if self.scheduler:
            self.scheduler.finish(request.request_id)
        return False, None

    request_finished_all_groups = request_finished

    @guarded(False)
    def has_pending_push_work(self) -> bool:
        return self.scheduler is not None and self.scheduler.lookups.has_mail

    @guarded(())
    def take_events(self) -> Iterable[Any]:
        return self.scheduler.events.take() if self.scheduler and self.scheduler.events else ()

    @guarded(True)
    def reset_cache(self) -> bool:
        if self.scheduler:
            self.scheduler.reset()
        return True

    # The workers' hooks.

    @guarded(None)
    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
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
    def worker(self) -> Any:
        return self.worker_start and self.worker_start.worker

    @guarded(None)
    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        if self.worker and isinstance(kv_connector_metadata, StepPlan):
            self.worker.protect_blocks(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        """Starts the step's work, since `start_load_kv` may come after the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        plan = connector_metadata
        if not (self.worker_start and isinstance(plan, StepPlan)) or plan.step == self._bound_step:
            return
        self._bound_step = plan.step
        if self.worker is None:
            with self.guard:
                self.worker_start.finish(wait_for_store=False)
        if worker := self.worker:
            self.handle_preemptions(plan)
            if plan.loads:
                worker.start_loads(plan)
            with self.guard:
                worker.start_saves(plan)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass

    @guarded(None)
    def wait_for_save(self) -> None:
        if worker := self.worker:
            worker.step_is_queued()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        finished, failed = self._take_ended_loads(finished_req_ids)
        return base.KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        return None, self._take_ended_loads(finished_req_ids)[0] or None

    def get_block_ids_with_load_errors(self) -> set[int]:
        block_ids, self._invalid_blocks = self._invalid_blocks, set()
        return block_ids

    @guarded(None)
    def build_connector_worker_meta(self) -> WorkerMail | None:
        worker = self.worker
        return WorkerMail({worker.rank: worker.take_mail()}) if worker and worker.mail else None

    @guarded(None)
    def unregister_kv_caches(self) -> None:
        if worker := self.worker:
            worker.drain()

    def _take_ended_loads(self, gone: set[str]) -> tuple[set[str], set[str]]:
        finished: set[str] = set()
        failed: set[str] = set()
        if worker := self.worker:
            with self.guard:
                worker.report_loads(gone, finished, failed, self._invalid_blocks)
        return finished, failed

    # Hooks of both.

    def get_kv_connector_stats(self) -> Stats | None:
        return self.tally.take()

    def shutdown(self) -> None:
        for side in self.scheduler, self.worker_start:
            if side is not None:
                with self.guard:
                    side.close()
