"""Numbers and counts an engine's workers."""

from pathlib import Path

from lmcache_ascend.integration.vllm.compat.config import hosts_per_engine, world_size
from lmcache_ascend.integration.vllm.compat.types import VllmConfig


def worker_rank(vllm_config: VllmConfig) -> int:
    """vLLM's rank within the engine: by pipeline stage, then prefill context, then tensor rank."""
    return int(vllm_config.parallel_config.rank % world_size(vllm_config))


def ranks_on_host(vllm_config: VllmConfig) -> int:
    """How many of this engine's ranks are on one host."""
    per_host = max(1, world_size(vllm_config) // hosts_per_engine(vllm_config))
    return min(per_host, workers_on_host(vllm_config))


def workers_on_host(vllm_config: VllmConfig) -> int:
    """The deployment's workers on this host, those of its other data-parallel engines included."""
    parallel = vllm_config.parallel_config
    per_engine = world_size(vllm_config) // hosts_per_engine(vllm_config)
    workers = max(1, per_engine) * max(1, parallel.data_parallel_size_local)
    # Ray spreads an engine over hosts without saying so in the configuration. A host has at most
    # one worker for each NPU.
    if parallel.distributed_executor_backend == "ray":
        workers = min(workers, len(list(Path("/dev").glob("davinci[0-9]*"))) or workers)
    return int(workers)
