"""Tells the operator of a pool that is too small to matter beside the devices' own cache."""

import math

from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.setup import Setup
from lmcache_ascend.log import get_logger
from lmcache_ascend.protocol.messages import Welcome

logger = get_logger(__name__)

# Both are multiples of the devices' cache. The first is for a pool that does not repeat it.
_WORTHWHILE = 0.25
_ADVISED = 2


def warn_if_pool_is_small(setup: Setup, welcome: Welcome, device_bytes: int) -> None:
    """Call it on one rank of an engine, with the result of `layout.device_bytes`."""
    config = setup.vllm_config
    if welcome.has_lower_tiers or not (setup.saves and config.cache_config.enable_prefix_caching):
        return
    workers = layout.workers_on_host(config)
    is_shared = workers > layout.ranks_on_host(config)
    is_exclusive = setup.exclusive_chunks and setup.settings.eviction_policy == "auto"
    if is_shared or is_exclusive:
        if welcome.pool_bytes >= _WORTHWHILE * device_bytes:
            return
        effect = "adds few hits"
    else:
        if welcome.pool_bytes > device_bytes:
            return
        effect = "only repeats that cache, and adds no hits unless other engines share it"
    logger.warning(
        "The pool of %.4g GiB is small beside the %.4g GiB of KV cache on this host's NPUs: it %s. "
        "Set LMCACHE_MAX_LOCAL_CPU_SIZE=%g or more for each of the %d worker(s) and restart the "
        "store, or add a disk.",
        welcome.pool_bytes / 2**30,
        device_bytes / 2**30,
        effect,
        _round_up(_ADVISED * device_bytes / workers / 2**30),
        workers,
    )


def _round_up(gib: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(gib)) - 1)
    return math.ceil(gib / unit) * unit
