"""Checks of a launch line that runs LMCache's own engine or server, for the probe of vLLM."""

import importlib
from collections.abc import Iterator
from importlib.util import find_spec

from lmcache_ascend.cli.doctor import store
from lmcache_ascend.cli.doctor.findings import Finding, describe, info, problem, warning
from lmcache_ascend.config import SettingsError
from lmcache_ascend.install import lmcache_problem, pip_command
from lmcache_ascend.integration.vllm import names, stock
from lmcache_ascend.integration.vllm.names import Line

# What LMCache's engine imports beyond this package's dependencies, and the package that has each.
# An import stops at the first that is missing, so only a list can name them all.
_ENGINE_IMPORTS = {
    "aiofile": "aiofile",
    "aiohttp": "aiohttp",
    "cpuinfo": "py-cpuinfo",
    "fastapi": "fastapi",
    "numba": "numba",
    "prometheus_client": "prometheus-client",
    "transformers": "transformers",
    "uvicorn": "uvicorn",
    "zmq": "pyzmq",
}


def check(line: Line) -> Iterator[Finding]:
    if lmcache_problem():  # the check of packages reports it
        return
    if reason := stock.problem(line):
        yield problem("stock connector", f"{reason} Start-up would stop.", stock.cure(line))
        return
    for connector in names.connectors(line):
        name = str(connector.get("kv_connector"))
        if names.CLASSES.get(name) == names.ENGINE_NAME:
            yield from _check_engine(connector)
        elif name == names.SERVER_NAME:
            yield info("stock connector", f"{name} imports. Its `lmcache server` is not checked.")
            yield warning("stock keys", stock.SERVER_KEYS, stock.SERVER_KEYS_CURE)


def _check_engine(connector: Line) -> Iterator[Finding]:
    try:
        getattr(importlib.import_module(names.MODULE), names.ENGINE_NAME)
    except Exception as error:
        yield _import_problem(error)
        return
    yield info("LMCache's engine", "imports")
    from lmcache_ascend.integration.vllm.lmcache_engine.config import read_config

    try:
        _, settings = read_config(connector.get("kv_connector_extra_config") or {})
    except SettingsError as error:
        yield problem("LMCache's settings", str(error), "Correct it: start-up would stop.")
        return
    yield info("LMCache's settings", "LMCache accepts them. Its backends are not tried.")
    for note in settings.notes:
        yield warning("note", note, "Change or remove the setting.")


def _import_problem(error: Exception) -> Finding:
    detail, cure = f"it does not import: {describe(error)}", store.CURE
    if missing := [package for module, package in _ENGINE_IMPORTS.items() if not find_spec(module)]:
        detail += f"\nThese packages are missing: {', '.join(missing)}"
        cure = f"Run: {pip_command(*missing)}"
    return problem("LMCache's engine", detail, cure)
