"""vLLM's plugin entry points. They run in every process, and only fill in vLLM's registry.

MultiConnector finds a child's statistics by class name, in the API server too, so the classes' own
names are registered even though a launch line can give the module's path.
"""

import importlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata

from lmcache_ascend.install import lmcache_problem
from lmcache_ascend.integration.vllm import names, stock
from lmcache_ascend.integration.vllm.given_line import given_line
from lmcache_ascend.integration.vllm.names import ENGINE_NAME, MODULE, NAME, SHORT_NAME

Loader = Callable[[], type]  # an entry of vLLM's registry

PLATFORM_PLUGIN = "ascend_kv_connector"


def run_platform_plugin() -> None:
    """Runs vllm-ascend's plugin of the name PLATFORM_PLUGIN, if there is one.

    On 0.18 to 0.23 that plugin registers SHORT_NAME and fails if the name is taken, so it must run
    before `register`. vLLM runs one function for each plugin name, in the order in which it first
    meets the names, and packages come in any order. This package therefore lists that name too,
    ahead of its own. vLLM then runs either this function or vllm-ascend's, once and in time.
    """
    for entry in metadata.entry_points(group="vllm.general_plugins", name=PLATFORM_PLUGIN):
        if entry.module != __name__:
            entry.load()()


def register() -> None:
    """Adds the connectors to vLLM's factory, without importing them.

    On an NPU it also takes over the stock names, and raises SettingsError for a launch line that
    cannot work. This precedes the weights, and covers module paths, which skip the factory.
    """
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.platforms import current_platform

    for name in NAME, SHORT_NAME, ENGINE_NAME:
        with suppress(ValueError):  # plugins may be loaded more than once
            KVConnectorFactory.register_connector(name, MODULE, names.CLASSES[name])
    if current_platform.device_type != "npu":
        return
    registry = KVConnectorFactory._registry
    # vllm-ascend's entry leads to a stock connector that relies on the community plugin's patches.
    registry[SHORT_NAME] = registry[NAME]
    if not lmcache_problem():  # another LMCache may have connectors that work on an NPU
        registry.update(dict.fromkeys(names.STOCK_ENGINE_NAMES, registry[ENGINE_NAME]))
        for name in registry.keys() & names.STOCK_NAMES:
            registry[name] = partial(_load_stock, name, registry[name])
    stock.check(given_line())


def _load_stock(name: str, load: Loader) -> type:
    """Checks the launch line again, since `register` may have run before there was one."""
    line = given_line() or {"kv_connector": name, "kv_role": "kv_both"}
    stock.check(line)
    # Up to 0.18 an entry beats a module path, and would hide a user's class of the same name.
    for connector in names.connectors(line):
        if connector.get("kv_connector") == name and (module := names.users_module(connector)):
            users_class: type = getattr(importlib.import_module(module), name)
            return users_class
    return load()
