"""A stand-in for torchair, Huawei's graph compiler. What it is given runs eagerly.

vllm-ascend still takes its torchair path: that path's caches, padded batches and operators.
"""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lmcache_ascend.testing.fake.imports import add_module


class CompilerConfig:
    def __init__(self) -> None:
        self.experimental_config = SimpleNamespace()


def install() -> None:
    add_module(
        "torchair",
        CompilerConfig=CompilerConfig,
        get_npu_backend=_get_npu_backend,
        patch_for_hcom=lambda: None,
    )
    add_module("torchair._contrib.custom_torch_ops")
    add_module("torchair.inference", cache_compile=_cache_compile)
    add_module(
        "torchair.scope",
        npu_stream_switch=_scope,
        npu_wait_tensor=_wait_tensor,
        super_kernel=_scope,
    )


def _get_npu_backend(*, compiler_config: CompilerConfig) -> str:
    """The caller hands the result to `torch.compile`, which from now on traces nothing."""
    torch.compiler.set_stance("force_eager")
    # The caller tests its compiled model for truth, which the torch of its day allowed.
    torch._dynamo.OptimizedModule.__bool__ = lambda model: True
    return "eager"


def _cache_compile(function: Callable[..., Any], **options: object) -> Callable[..., Any]:
    return function


def _scope(name: str, option: object) -> contextlib.AbstractContextManager[None]:
    """A scope only tells the compiler how to lay out a graph."""
    return contextlib.nullcontext()


def _wait_tensor(tensor: Tensor, dependency: Tensor) -> Tensor:
    return tensor
