"""What both sides of the connector work out from the launch line, each in its own process."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from lmcache_ascend.client.store_client import StoreClient, store_identity
from lmcache_ascend.config import Settings
from lmcache_ascend.core.errors import CachingOff
from lmcache_ascend.core.groups import Chunking, Retention
from lmcache_ascend.core.labels import Role
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.compat import connector_api, kv_events, releases
from lmcache_ascend.integration.vllm.compat.config import data_parallel_index, hosts_per_engine
from lmcache_ascend.integration.vllm.compat.releases import LoadMode
from lmcache_ascend.integration.vllm.compat.types import KVCacheConfig, VllmConfig
from lmcache_ascend.integration.vllm.launch import verdict
from lmcache_ascend.integration.vllm.launch.line import Launch
from lmcache_ascend.log import get_logger
from lmcache_ascend.protocol.messages import Channel, Hello
from lmcache_ascend.transfer.links import StoreId

logger = get_logger(__name__)

# Start-up waits this long for the store, and as long for the weights' fingerprint. After that the
# engine serves, with no hits until they are ready.
START_SECONDS = 120.0

SPANS_HOSTS = (
    "this engine's ranks span hosts, and its scheduler cannot hear from their stores. "
    "That takes vllm-ascend 0.18.0 or later, 0.35.0 inside MultiConnector, and for pipeline "
    "stages the mp executor or Ray's second one."
)


@dataclass(frozen=True)
class Runtime:
    """The connector's ties to the world outside it, which a simulation replaces."""

    clock: Callable[[], float] = time.monotonic
    connect: Callable[[Settings, Hello, int], Channel] = StoreClient
    threaded: bool = True  # else transfers advance only in hooks and in `ConnectorWorker.pump`
    random_bytes: Callable[[int], bytes] = os.urandom
    time_ns: Callable[[], int] = time.time_ns


@dataclass(frozen=True)
class StoreAccess:
    """How a process of this engine reaches its store. It works even if `Setup` has failed."""

    vllm_config: VllmConfig  # with this connector's own transfer config, under MultiConnector too
    settings: Settings
    runtime: Runtime

    @property
    def role(self) -> str:
        return str(self.vllm_config.kv_transfer_config.kv_role)

    @property
    def engine(self) -> str:
        """The engine's name in the store. `engine_id` alone is often the same on every engine."""
        config = self.vllm_config
        replica = data_parallel_index(config)
        is_shared = releases.installed_release().shares_engine_id
        engine_id = config.kv_transfer_config.engine_id if is_shared else ""
        return f"{engine_id}/{config.instance_id}/{replica}"

    @property
    def store_id(self) -> StoreId:
        return StoreId(store_identity(self.settings), self.engine)

    def connect(
        self,
        watch: bool = False,
        problem: str | None = None,
        device_chunks: int = 0,
        device_bytes: int = 0,
    ) -> Channel:
        model = str(self.vllm_config.model_config.served_model_name)
        hello = Hello(
            self.engine,
            model,
            self.role,
            watch,
            problem=problem,
            device_chunks=device_chunks,
            device_bytes=device_bytes,
            pid=os.getpid(),
        )
        return self.runtime.connect(self.settings, hello, layout.workers_on_host(self.vllm_config))


class Setup:
    """How this engine caches. Raises CachingOff or UnsupportedLayout if it cannot."""

    def __init__(
        self, access: StoreAccess, launch: Launch, kv_cache_config: KVCacheConfig | None
    ) -> None:
        self.access = access
        self.vllm_config = vllm_config = launch.vllm_config
        self.kv_cache_config = kv_cache_config
        self.settings = settings = access.settings
        self.runtime = access.runtime
        if reason := verdict.reason_not_to_cache(launch):
            raise CachingOff(str(reason))
        self.min_computed_tokens = verdict.min_computed_tokens(launch)
        groups = layout.read_groups(vllm_config, kv_cache_config)
        self.capabilities = releases.capabilities(vllm_config, groups, settings.blocking_loads)
        if self.capabilities.load is LoadMode.NONE or not self.capabilities.calls_worker_hooks:
            raise CachingOff(self.capabilities.no_load_reason)
        if hosts_per_engine(vllm_config) > 1 and not self.capabilities.spans_hosts:
            raise CachingOff(SPANS_HOSTS)
        self.chunking = Chunking.of(groups, settings.chunk_size)
        # vLLM shares a synchronous load's blocks at once, and none without its prefix cache.
        self.shares_loads = (
            self.capabilities.load is LoadMode.ASYNC
            and self.capabilities.defers_lookup
            and vllm_config.cache_config.enable_prefix_caching
        )
        self.may_sleep = bool(vllm_config.model_config.enable_sleep_mode)
        # A sleep before the next step would discard the blocks that such a save reads.
        self.saves_last_point = not self.may_sleep and not (
            self.chunking.has_snapshots and releases.state_lags_last_step(vllm_config)
        )
        self.is_consumer = access.role == Role.CONSUMER
        self.has_transfer_connector = launch.has_transfer_connector
        self.saves = not settings.force_skip_save and (
            settings.consumer_saves or not self.is_consumer
        )
        self.effects_on_kv = verdict.key_names(launch, self.saves)

    @property
    def publishes_events(self) -> bool:
        config = self.vllm_config.kv_events_config
        vllm_publishes = config is not None and config.enable_kv_cache_events
        return vllm_publishes and self.settings.kv_events and kv_events.HAS_MEDIUM

    @property
    def device_chunks(self) -> int:
        """At least as many as the device's cache holds."""
        blocks = self.vllm_config.cache_config.num_gpu_blocks or 0
        span = max(group.span for group in self.chunking.groups)
        return int(blocks * span // self.chunking.tokens)

    @property
    def exclusive_chunks(self) -> int:
        """The chunks that fit on the device, or 0 if this engine cannot cache exclusively."""
        if not (
            connector_api.BINDS_BLOCK_POOL
            and self.kv_cache_config is not None
            and self.saves
            and self.vllm_config.cache_config.enable_prefix_caching
            # vLLM does not keep the windows and states that a second save would need.
            and [group.retention for group in self.chunking.groups] == [Retention.ALL]
        ):
            return 0
        return self.kv_cache_config.num_blocks // self.chunking.extents[0].blocks_per_chunk

    def log_once(self) -> None:
        for note in self.settings.notes:
            logger.warning("%s", note)
        capabilities = self.capabilities
        if self.settings.blocking_loads and capabilities.load is LoadMode.ASYNC:
            logger.warning("blocking_loads is ignored: it needs one group of full attention.")
        logger.info(
            "Caching KV on %s%s, with %s loads. The shortest possible hit is %d tokens.",
            capabilities.release,
            "" if capabilities.tested else " (untested)",
            capabilities.load,
            self.chunking.tokens,
        )
