"""The connectors' names, and which of them a launch line holds. It does not import vLLM."""

from collections.abc import Iterator, Mapping
from typing import Any

Line = Mapping[str, Any]  # the JSON object of --kv-transfer-config, or a MultiConnector's child

MODULE = "lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1"
NAME = "LMCacheAscendConnectorV1Dynamic"
SHORT_NAME = "LMCacheAscendConnector"
ENGINE_NAME = "LMCacheAscendEngineConnector"

# The stock connectors, which vLLM and LMCache ship.
STOCK_ENGINE_NAMES = ("LMCacheConnectorV1", "LMCacheConnectorV1Dynamic")
SERVER_NAME = "LMCacheMPConnector"
V0_NAME = "LMCacheConnector"
STOCK_NAMES = (*STOCK_ENGINE_NAMES, SERVER_NAME, V0_NAME)

# The class in MODULE that each name stands for.
CLASSES = {
    NAME: NAME,
    SHORT_NAME: NAME,
    ENGINE_NAME: ENGINE_NAME,
    **dict.fromkeys(STOCK_ENGINE_NAMES, ENGINE_NAME),
}

_KNOWN_PACKAGES = ("lmcache", "lmcache_ascend", "vllm", "vllm_ascend")


def children(line: Line) -> list[Line]:
    """A MultiConnector's children. Another connector may keep anything under the same key."""
    match line:
        case {"kv_connector_extra_config": {"connectors": [*items]}}:
            return [item for item in items if isinstance(item, Mapping)]
    return []


def connectors(line: Line) -> Iterator[Line]:
    """The line itself, and then a MultiConnector's children at any depth."""
    yield line
    for child in children(line):
        yield from connectors(child)


def users_module(connector: Line) -> str | None:
    """The module path, if it leads to a class of the user's own, whatever that is called."""
    path = str(connector.get("kv_connector_module_path") or "")
    return path if path and path.partition(".")[0] not in _KNOWN_PACKAGES else None
