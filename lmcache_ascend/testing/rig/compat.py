"""Lets the rig run on every vLLM release, whose records gain and lose fields."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import vllm
from packaging.version import Version


def since(version: str) -> bool:
    """Whether the installed vLLM is this version or a later one."""
    return Version(vllm.__version__).release >= Version(version).release


def build(cls: Callable[..., Any], **fields: Any) -> Any:
    """Calls `cls` with only those of the fields that it takes in this release."""
    taken = _parameters(cls)
    return cls(**{name: value for name, value in fields.items() if name in taken})


@cache
def _parameters(cls: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(cls).parameters)
