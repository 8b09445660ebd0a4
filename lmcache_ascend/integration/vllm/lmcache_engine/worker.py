"""The worker's side: one rank's `LMCacheEngine`. Loads and saves run on the model's thread."""

from collections.abc import Mapping, Sequence

import numpy as np
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from vllm.distributed import parallel_state

from lmcache_ascend.config import SettingsError
from lmcache_ascend.core.transfers import Load, Save
from lmcache_ascend.integration.lmcache.leases import DISK, MEMORY
from lmcache_ascend.integration.lmcache.npu_connector import PagedNpuConnector
from lmcache_ascend.integration.vllm import identity, layout
from lmcache_ascend.integration.vllm.lmcache_engine import keys, layers
from lmcache_ascend.integration.vllm.lmcache_engine.config import needs_default_connector
from lmcache_ascend.integration.vllm.lmcache_engine.plan import EnginePlan
from lmcache_ascend.integration.vllm.lmcache_engine.services import WorkerServices
from lmcache_ascend.integration.vllm.setup import Setup
from lmcache_ascend.integration.vllm.worker import LoadFailed
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu.planes import UnsupportedLayout
from lmcache_ascend.npu.routes import CopyPathError

logger = get_logger(__name__)


class EngineWorker:
    def __init__(
        self, config: LMCacheEngineConfig, setup: Setup, kv_caches: Mapping[str, object]
    ) -> None:
        """Starts LMCache's engine. Raises SettingsError, since a hit needs every rank."""
        self._setup = setup
        self._block_size = setup.chunking.boundary
        arranged, fingerprint = self._read(kv_caches)
        try:
            settings = setup.settings
            self.npu = PagedNpuConnector(*arranged, settings.copier, settings.copy_cores)
        except CopyPathError as error:
            raise SettingsError(str(error)) from error
        if not layout.has_one_shard(setup.vllm_config, setup.kv_cache_config, setup.chunking):
            if config.extra_config["save_only_first_rank"]:
                raise SettingsError("Remove save_only_first_rank: these ranks hold different KV.")
            config.extra_config["remote_enable_mla_worker_id_as0"] = False
        config.enable_kv_events = False  # the scheduler makes them, with vLLM's hashes
        model = identity.model_identity(setup.vllm_config, setup.settings).result()
        self._services = WorkerServices(
            config, setup, self.npu, keys.model_name(setup, model, fingerprint)
        )
        self._manager = self._services.start()
        self.engine, self.leases = self._manager.lmcache_engine, self._services.leases
        self._saves: list[Save] = []
        self._has_warned = False

    def register(self, kv_caches: Mapping[str, object]) -> None:
        """Takes the caches again, after a sleep."""
        self.npu.initialize_kvcaches_ptr(kvcaches=self._read(kv_caches)[0].kv_caches)

    def start_step(self, plan: EnginePlan) -> None:
        """Loads before the model runs. Raises LoadFailed, which only the device can cause."""
        for load in plan.loads:
            try:
                self._load(load)
            except Exception as error:
                raise LoadFailed(f"KV that this step needs was not loaded: {error}") from error
        self.leases.keep_only(plan.open_leases, plan.next_lease)
        self._saves = plan.saves

    def save(self) -> None:
        """Call it once all that writes the step's KV is queued, and before the next step writes."""
        saves, self._saves = self._saves, []
        for save in saves:
            try:
                self._save(save)
            except Exception:
                if not self._has_warned:
                    logger.warning("A save failed. This is not logged again.", exc_info=True)
                self._has_warned = True

    def close(self) -> None:
        self.leases.close()
        self._services.stop(self._manager)

    def _read(self, kv_caches: Mapping[str, object]) -> tuple[layers.Layers, bytes]:
        setup = self._setup
        try:
            planes, shard = layout.read_layers(
                setup.vllm_config, setup.kv_cache_config, kv_caches, setup.chunking
            )
            in_order = [planes[0][name] for name in kv_caches if name in planes[0]]
            use_mla = setup.vllm_config.model_config.use_mla
            return layers.arrange(in_order, self._block_size, use_mla), shard.fingerprint
        except UnsupportedLayout as error:
            raise needs_default_connector(str(error)) from error

    def _load(self, load: Load) -> None:
        if load.lease is None:
            raise ValueError("vLLM asks for tokens that were not offered")
        engine, size = self.engine, self._setup.chunking.tokens
        is_shared = engine.save_only_first_rank and engine.metadata.world_size > 1
        if is_shared and not engine.metadata.is_first_rank():
            objects = [None] * len(load.objects)
        else:
            leased = self.leases.objects(load.lease)
            objects = [leased[each.object_index] for each in load.objects]
        slots = np.full((len(objects), size), -1)
        for row, each in zip(slots, load.objects, strict=True):
            filled = self._slots(each.block_ids)
            row[each.skipped_blocks * self._block_size :][: len(filled)] = filled
        tokens = len(load.block_ids) * self._block_size
        stats = engine.stats_monitor.on_retrieve_request(tokens)
        with stats.profile_to_gpu():
            self.npu.batched_to_gpu(
                objects,
                range(0, slots.size, size),
                range(size, slots.size + 1, size),
                parallel_state.get_tp_group().broadcast if is_shared else None,
                slot_mapping=slots.ravel(),
            )
        engine.stats_monitor.on_retrieve_finished(stats, tokens)

    def _save(self, save: Save) -> None:
        engine, size = self.engine, self._setup.chunking.tokens
        if engine.storage_manager is None:  # the first rank saves for this one
            return
        hashes = [keys.chunk_hash(each.key) for each in save.objects]
        chunks = engine.token_database.process_tokens(hashes=hashes, offsets=[size] * len(hashes))
        # The engine would copy a chunk that it has already, and only then drop it.
        has_local_tier = engine.config.local_cpu or engine.config.local_disk
        stored, _ = engine.storage_manager.batched_contains(
            [key for _, _, key in chunks], [MEMORY, DISK] if has_local_tier else None
        )
        if new := save.objects[stored:]:
            slots = self._slots([block_id for each in new for block_id in each.block_ids])
            engine.store(
                hashes=hashes[stored:],
                offsets=[size] * len(new),
                slot_mapping=slots,
                req_id=save.request_id,
            )

    def _slots(self, block_ids: Sequence[int]) -> np.ndarray:
        first_slots = np.asarray(block_ids, np.int64)[:, None] * self._block_size
        return (first_slots + np.arange(self._block_size)).ravel()
