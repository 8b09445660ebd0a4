"""vLLM's plugin entry point. It runs in every process, and only registers the connector's names.

MultiConnector finds a child's statistics by class name, in the API server too, so the long name
is registered even though a launch line can give the module's path.
"""

import importlib.util
import multiprocessing
import re
import sys
from contextlib import suppress
from pathlib import Path

from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

MODULE = "lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1"
NAME = "LMCacheAscendConnectorV1Dynamic"
SHORT_NAME = "LMCacheAscendConnector"


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    names = [NAME]
    if _platform_claims_short_name():
        _explain_short_name()
    else:
        names.append(SHORT_NAME)
    for name in names:
        with suppress(ValueError):  # plugins may be loaded more than once
            KVConnectorFactory.register_connector(name, MODULE, NAME)


def _platform_claims_short_name() -> bool:
    """Read from its source: its plugin may run after ours, and would then fail on a taken name."""
    package = importlib.util.find_spec("vllm_ascend")
    folders = (package.submodule_search_locations or []) if package else []
    sources = [
        Path(folder, registry, "__init__.py")
        for folder in folders
        for registry in ("distributed", "distributed/kv_transfer")
    ]
    quoted = f'"{SHORT_NAME}"'.encode()
    return any(quoted in source.read_bytes() for source in sources if source.is_file())


def _explain_short_name() -> None:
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
