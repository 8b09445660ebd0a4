"""The device operations that LMCache takes from this package wherever it sees an NPU.

`import lmcache` adopts every public callable here, so there must be no other. It does so half way
through its own import, and in the host store too, so the code is imported only when it is called.
"""

from __future__ import annotations

import typing as _typing

if _typing.TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from torch import Tensor


def multi_layer_block_kv_transfer(
    paged_buffer_ptrs_tensor: Tensor | list[Any],
    # LMCache reads this annotation. Without "Tensor" in it, a worker would pass host addresses.
    lmcache_objects_ptrs: list[int] | list[Tensor],
    *args: Any,
    **kwargs: Any,
) -> None:
    _code().transfer_blocks(paged_buffer_ptrs_tensor, lmcache_objects_ptrs, *args, **kwargs)


def lmcache_memcpy_async(*args: Any, **kwargs: Any) -> None:
    _code().copy_async(*args, **kwargs)


def record_completion_on_stream(*args: Any, **kwargs: Any) -> None:
    _code().record_completion(*args, **kwargs)


def record_event_on_stream(*args: Any, **kwargs: Any) -> None:
    _code().record_event(*args, **kwargs)


def _code() -> ModuleType:
    from lmcache_ascend.integration.lmcache import device_ops

    return device_ops
