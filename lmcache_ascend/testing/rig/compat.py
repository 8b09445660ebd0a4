"""vLLM's records gain and lose fields from release to release."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import vllm
from packaging.version import Version


def since(version: str) -> bool:
    return Version(vllm.__version__).release >= Version(version).release


def build(cls: Callable[..., Any], **fields: Any) -> Any:
    """Passes on only the fields that this release's class takes."""
    taken = _parameters(cls)
    return cls(**{name: value for name, value in fields.items() if name in taken})


@cache
def _parameters(cls: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(cls).parameters)
