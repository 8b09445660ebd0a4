"""Asks from the API server whether this host's engines have their store."""

from lmcache_ascend.client import admin
from lmcache_ascend.config.load import pick_settings
from lmcache_ascend.integration.vllm.compat.types import VllmConfig

_ANSWER_SECONDS = 5.0


def local_engines(vllm_config: VllmConfig) -> range:
    """The indices of the data-parallel engines that run on this host."""
    parallel = vllm_config.parallel_config
    first = parallel.data_parallel_rank
    return range(first, first + parallel.data_parallel_size_local)


def is_store_up(vllm_config: VllmConfig) -> bool:
    """Whether this host's store answers, and caches for an engine of this model.

    An engine is known here only by its model, since it settles its name in its own process.
    """
    extra_config = vllm_config.kv_transfer_config.kv_connector_extra_config
    settings = pick_settings(("store", "store_dir"), extra_config)
    try:
        status = admin.read_status(settings, _ANSWER_SECONDS)
    except OSError:
        return False
    model = str(vllm_config.model_config.served_model_name)
    return status is not None and any(e.model == model and not e.problem for e in status.engines)
