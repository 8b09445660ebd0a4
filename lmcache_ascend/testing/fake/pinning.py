"""Provides `pin_memory` by wrapping torch's factories, as Python cannot supply an allocator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from lmcache_ascend.testing.fake import memory

_UNINITIALISED = ("empty", "empty_like", "empty_strided")
_INITIALISED = (
    *("arange", "full", "full_like", "ones", "ones_like", "rand"),
    *("randint", "randn", "tensor", "zeros", "zeros_like"),
)


def install() -> None:
    _device_constructors()  # caches the originals, which `with torch.device(...)` must recognise
    for name in _UNINITIALISED + _INITIALISED:
        setattr(torch, name, _pinning(getattr(torch, name), poison=name in _UNINITIALISED))
    for name in ("new_empty", "new_full", "new_ones", "new_zeros"):
        setattr(Tensor, name, _pinning(getattr(Tensor, name), poison=name == "new_empty"))
    Tensor.is_pinned = memory.is_pinned
    Tensor.pin_memory = _pin_memory


def _pinning(factory: Callable[..., Tensor], *, poison: bool) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        tensor = factory(*args, **kwargs)
        if not (pin_memory and tensor.is_cpu):  # torch_npu ignores the flag on the device
            return tensor
        return memory.pin(memory.poisoned(tensor) if poison else tensor)

    return create


def _pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return tensor if memory.is_pinned(tensor) else memory.pin(tensor.clone())
