"""What the installed vLLM makes of LMCache's stock connectors."""

import importlib
import os

from lmcache_ascend.integration.vllm.compat import releases

SERVER_MODULE = "lmcache.integration.vllm.lmcache_mp_connector"
_FALLBACK_VARIABLE = "LMCACHE_USE_UPSTREAM_MP"


def module_path_beats_registry() -> bool:
    """Whether `kv_connector_module_path` counts for a registered name. Up to 0.18 it does not."""
    return releases.vllm_minor_version() > 18


def server_connector_problem(module_path: str | None) -> str | None:
    """Why `LMCacheMPConnector` cannot run with this vLLM, or None.

    Only LMCache's own class works. Where that does not import, vLLM falls back to a copy of its
    own, which calls LMCache's client with arguments that the client no longer takes.
    """
    try:
        importlib.import_module(SERVER_MODULE)
    except ImportError as error:
        return f"LMCache's class does not import with this vLLM: {error}"
    if module_path != SERVER_MODULE and os.environ.get(_FALLBACK_VARIABLE):
        return f"{_FALLBACK_VARIABLE} selects vLLM's copy of it, which does not fit this LMCache"
    return None
