"""Lets an engine of an older release start on the fake NPU."""

from typing import Any

from lmcache_ascend.testing.fake import loopback, startup
from lmcache_ascend.testing.fake.imports import after_import


def install() -> None:
    after_import("vllm.utils", loopback._probe_ports_on_loopback)
    startup.adjust = adjust


def adjust(arguments: Any) -> None:
    """Changes vLLM's `EngineArgs` in place: the engine runs eagerly unless it asks for torchair."""
    torchair = (arguments.additional_config or {}).get("torchair_graph_config", {})
    if not (torchair.get("enabled") or arguments.enforce_eager):
        startup.logger.warning("This is the fake NPU, so the engine runs with enforce_eager")
        arguments.enforce_eager = True
