"""vLLM's plugin entry point. It runs in every process, and only registers the connector's names.

MultiConnector finds a child's statistics by class name, in the API server too, so the long name
is registered even though a launch line can give the module's path.
"""

import multiprocessing
import re
import sys
from contextlib import suppress

from lmcache_ascend.integration.vllm.compat import ascend
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

MODULE = "lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1"
NAME = "LMCacheAscendConnectorV1Dynamic"
SHORT_NAME = "LMCacheAscendConnector"


def register() -> None:
    """Adds the connector to vLLM's factory, without importing the connector's module."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    names = [NAME]
    if platform_claims_short_name():
        _explain_short_name()
    else:
        names.append(SHORT_NAME)
    for name in names:
        with suppress(ValueError):  # plugins may be loaded more than once
            KVConnectorFactory.register_connector(name, MODULE, NAME)


def platform_claims_short_name() -> bool:
    """Whether vllm-ascend gives SHORT_NAME to a connector of its own, as 0.18 to 0.23 do.

    The name must then stay free: vllm-ascend's plugin may run after ours, and fails if it is taken.
    """
    return ascend.registers_connector(SHORT_NAME)


def _explain_short_name() -> None:
    """Logs which name to use instead, in the engine's first process only."""
    if multiprocessing.parent_process() is not None:
        return
    # Plugins run before the configuration exists, so the command line is the only evidence.
    asked = any(re.search(rf"\b{SHORT_NAME}\b", argument) for argument in sys.argv)
    (logger.error if asked else logger.info)(
        "This vllm-ascend gives the name %s to another connector. For lmcache-ascend, use "
        '--kv-transfer-config \'{"kv_connector": "%s", "kv_role": "kv_both"}\'',
        SHORT_NAME,
        NAME,
    )
