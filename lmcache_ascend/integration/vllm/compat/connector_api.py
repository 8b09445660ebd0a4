"""The parts of vLLM's connector interface that only some releases have.

Where a base class is missing, `object` stands in. Such a release never calls the hooks that would
need the real one.
"""

from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from lmcache_ascend.core.labels import Medium

try:
    from vllm.distributed.kv_transfer.kv_connector.v1 import metrics
except ImportError:  # 0.9.2
    metrics = None

# From 0.11.
StatsBase: Any = getattr(metrics, "KVConnectorStats", object)

# From 0.18.
SupportsHMA: Any = getattr(base, "SupportsHMA", object)
HandshakeBase: Any = getattr(base, "KVConnectorHandshakeMetadata", object)
WorkerMetadataBase: Any = getattr(base, "KVConnectorWorkerMetadata", object)
PrometheusBase: Any = getattr(metrics, "KVConnectorPromMetrics", object)
HAS_HOOK_AFTER_WARM_UP = hasattr(base.KVConnectorBase_V1, "get_handshake_metadata")

# From 0.22.
BINDS_BLOCK_POOL = hasattr(base.KVConnectorBase_V1, "bind_gpu_block_pool")

# From 0.35.
ANNOUNCES_SLEEP = hasattr(base.KVConnectorBase_V1, "unregister_kv_caches")


def worker_metadata(connector_output: object) -> object:
    """What the workers' `build_connector_worker_meta` returned, merged. None before 0.18."""
    return getattr(connector_output, "kv_connector_worker_meta", None)


def by_hit_source(tokens_by_medium: Mapping[str, int]) -> dict[Any, int]:
    """The same counts under vLLM's names for the media. Only 0.35 and later ask for them."""
    sources: dict[str, Any] = {
        Medium.MEMORY: base.CacheHitSource.HOST,
        Medium.DISK: base.CacheHitSource.DISK,
        Medium.REMOTE: base.CacheHitSource.EXTERNAL_UNSPECIFIED,
    }
    return {sources[medium]: tokens for medium, tokens in tokens_by_medium.items()}


def forbid_page_migration() -> None:
    """Stops vllm-ascend from moving this process's pages between NUMA nodes. From 0.35.

    Migration would spend minutes on a pinned pool. Call this only after warm-up, at whose end
    vllm-ascend moves the model's host memory to the NPU's node.
    """
    try:
        from vllm_ascend.cpu_binding import register_pinned_host_memory
    except ImportError:
        return
    register_pinned_host_memory()
