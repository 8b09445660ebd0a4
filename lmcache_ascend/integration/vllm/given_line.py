"""Finds the engine's --kv-transfer-config from a plugin or a registry entry.

vLLM passes those no argument. So the line is read from the call stack, or else from the command
line, since `vllm serve` runs its plugins before it has parsed that.
"""

import dataclasses
import json
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lmcache_ascend.integration.vllm.names import Line

_FLAG = re.compile(r"--kv[-_]transfer[-_]config(=|$)")


def given_line() -> Line:
    """The whole line, also where a MultiConnector's child is meant. Empty if there is none."""
    configs = list(_configs_on_the_stack())
    return _as_line(configs[-1]) if configs else _from_command_line()


def _configs_on_the_stack() -> Iterator[Any]:
    """Yields the innermost first."""
    from vllm.config import KVTransferConfig

    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("vllm"):
            found = [frame.f_locals.get("kv_transfer_config")]
            for name in "self", "vllm_config":
                with suppress(TypeError):  # no such variable, or one without attributes
                    found.append(vars(frame.f_locals.get(name)).get("kv_transfer_config"))
            yield from (config for config in found if isinstance(config, KVTransferConfig))


def _as_line(config: Any) -> Line:
    """The fields that differ from their defaults, except the id, which vLLM draws at random."""
    defaults = dataclasses.asdict(type(config)())
    return {
        name: getattr(config, name)
        for name, default in defaults.items()
        if name != "engine_id" and getattr(config, name) != default
    }


def _from_command_line() -> Line:
    text = ""
    for word, next_word in zip(sys.argv, [*sys.argv[1:], ""], strict=True):
        if flag := _FLAG.match(word):
            text = word[flag.end() :] or next_word
    with suppress(ValueError):  # vLLM reports a malformed line itself
        if isinstance(line := json.loads(text), dict):
            return line
    return {}
