"""Judges a launch line that names a stock LMCache connector on an NPU, and gives one that works."""

import json
from functools import cache
from typing import Any

from lmcache_ascend.config import SettingsError, hide_secrets
from lmcache_ascend.core.labels import Role
from lmcache_ascend.install import lmcache_problem
from lmcache_ascend.integration.vllm import names
from lmcache_ascend.integration.vllm.compat import releases, stock_connectors
from lmcache_ascend.integration.vllm.names import Line
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

SERVER_KEYS = (
    f"{names.SERVER_NAME}'s keys leave out the LoRA adapter, so a request can be given KV that was "
    "computed with another adapter, or with none. They hold the cache salt and the images, and "
    "know the weights only by the model's name or path."
)
SERVER_KEYS_CURE = (
    "Give each adapter's requests a cache_salt of their own, and clear the server when the weights "
    f"change. Or use {names.NAME}, whose keys hold both."
)


def check(line: Line) -> None:
    """Raises SettingsError, with the line to use, if this one would crash or never hit."""
    stock = [c["kv_connector"] for c in names.connectors(line) if _is_stock(c)]
    if stock and (other_lmcache := lmcache_problem()):
        _warn_once(f"{stock[0]} is left as it is, and may not work on an NPU: {other_lmcache}")
    elif reason := problem(line):
        raise SettingsError(f"{reason} {cure(line)}")
    elif names.SERVER_NAME in stock:
        _warn_once(f"{SERVER_KEYS} {SERVER_KEYS_CURE}")


def problem(line: Line) -> str | None:
    """Why the first of the line's connectors that cannot work here does not."""
    return next(filter(None, map(_problem_of, names.connectors(line))), None)


def cure(line: Line) -> str:
    """Gives the line with each connector that has a problem replaced, and its secrets hidden."""
    working = _replaced(line)
    words = "Launch with"
    if line.get("kv_connector") == names.SERVER_NAME:
        words = "Remove any --kv-offloading-backend lmcache, which selects it too, and launch with"
        if working.get("kv_role") == Role.BOTH:
            working["kv_role"] = releases.installed_release().usual_role
    text = hide_secrets(json.dumps(working, default=str), working)
    return f"{words}:\n--kv-transfer-config '{text}'"


def _is_stock(connector: Line) -> bool:
    return connector.get("kv_connector") in names.STOCK_NAMES and not names.users_module(connector)


def _problem_of(connector: Line) -> str | None:
    name, module = connector.get("kv_connector"), connector.get("kv_connector_module_path")
    if names.users_module(connector):
        return None
    if name == names.V0_NAME:
        return f"{name} is the connector of vLLM's V0 engine, which LMCache no longer supports."
    if name == names.SERVER_NAME:
        reason = stock_connectors.server_connector_problem(module)
        return reason and f"{name} cannot run here. {reason}."
    is_alias = name in (names.SHORT_NAME, *names.STOCK_ENGINE_NAMES)
    if is_alias and module and stock_connectors.module_path_beats_registry():
        return f"This vLLM takes {name} from {module}, which has no such connector for an NPU."
    return None


def _replaced(connector: Line) -> dict[str, Any]:
    line = dict(connector)
    extra = dict(line.pop("kv_connector_extra_config", None) or {})
    if children := names.children(connector):
        extra["connectors"] = [_replaced(child) for child in children]
    if _problem_of(connector):
        line["kv_connector"] = names.CLASSES.get(line["kv_connector"], names.NAME)
        line.pop("kv_connector_module_path", None)
        extra = {key: value for key, value in extra.items() if not key.startswith("lmcache.mp.")}
    return line | ({"kv_connector_extra_config": extra} if extra else {})


@cache
def _warn_once(text: str) -> None:
    """vLLM looks a connector's class up many times in each process."""
    logger.warning("%s", text)
