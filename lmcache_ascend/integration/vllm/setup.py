"""What both sides of the connector work out from the launch line, each in its own process."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lmcache_ascend.config import Settings
from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.integration.vllm import layout, releases
from lmcache_ascend.log import get_logger
from lmcache_ascend.store.client import StoreClient, store_identity
from lmcache_ascend.store.protocol import Channel, Hello

logger = get_logger(__name__)

# How long start-up waits for the store, or for the weights' fingerprint, before serving without.
START_SECONDS = 120.0

SPANS_HOSTS = (
    "this engine's ranks span hosts, and its scheduler cannot hear from their stores. "
    "That takes vllm-ascend 0.18.0 or later, 0.35.0 inside MultiConnector, and for pipeline "
    "stages the mp executor or Ray's second one."
)


class CachingOff(Exception):
    """This engine cannot cache. The message gives the cause and, if there is one, the cure."""


@dataclass(frozen=True)
class Runtime:
    """The connector's ties to the world outside it, which a simulation replaces."""

    clock: Callable[[], float] = time.monotonic
    connect: Callable[[Settings, Hello, int], Channel] = StoreClient
    threaded: bool = True  # else transfers advance only in hooks and in `WorkerSide.pump`
    random_bytes: Callable[[int], bytes] = os.urandom


class Setup:
    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, settings: Settings, runtime: Runtime
    ) -> None:
        self.vllm_config = vllm_config
        self.kv_cache_config = kv_cache_config
        self.settings = settings
        self.runtime = runtime
        groups = layout.read_groups(vllm_config, kv_cache_config)
        self.capabilities = releases.capabilities(vllm_config, groups, settings.blocking_loads)
        if self.capabilities.load == "none" or not self.capabilities.calls_worker_hooks:
            raise CachingOff(self.capabilities.no_load_reason)
        parallel = vllm_config.parallel_config
        if getattr(parallel, "nnodes_within_dp", 1) > 1 and not self.capabilities.spans_hosts:
            raise CachingOff(SPANS_HOSTS)
        self.chunking = Chunking.of(groups, settings.chunk_size)
        self.role: str = vllm_config.kv_transfer_config.kv_role
        self.engine = _engine_name(vllm_config, self.capabilities.shares_engine_id)
        self.may_sleep = bool(vllm_config.model_config.enable_sleep_mode)

    def log_once(self) -> None:
        for note in self.settings.notes:
            logger.warning("%s", note)
        capabilities = self.capabilities
        if self.settings.blocking_loads and capabilities.load == "async":
            logger.warning("blocking_loads is ignored: it needs one group of full attention.")
        logger.info(
            "Caching KV on %s%s, with %s loads. The shortest possible hit is %d tokens.",
            capabilities.release,
            "" if capabilities.tested else " (untested)",
            capabilities.load,
            self.chunking.tokens,
        )

    @property
    def host(self) -> tuple[str, str]:
        return store_identity(self.settings), self.engine

    def connect(self, watch: bool = False) -> Channel:
        model = str(self.vllm_config.model_config.served_model_name)
        hello = Hello(self.engine, model, self.role, watch)
        return self.runtime.connect(self.settings, hello, layout.workers_on_host(self.vllm_config))


def _engine_name(vllm_config: Any, with_engine_id: bool) -> str:
    # Operators set `engine_id` by hand for transfer connectors, often the same on every engine.
    parallel = vllm_config.parallel_config
    replica = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
    engine_id = vllm_config.kv_transfer_config.engine_id if with_engine_id else ""
    return f"{engine_id}/{vllm_config.instance_id}/{replica}"
