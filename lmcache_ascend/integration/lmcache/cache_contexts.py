"""Finds what LMCache's server knows about an address that it passes to a device operation.

The server keeps a cache context for each rank, but passes on only addresses. Those do not say how
wide each of MLA's planes is, or on which device a stream lies. So the context is read from the call
stack, and nothing there is changed. A device plug-in could supply a context of its own, but LMCache
takes one in place of its NPU backend only if the user sets a variable.
"""

import inspect
from collections.abc import Iterator, Sequence

import torch
from lmcache.v1.platform.base.cache_context import BaseCacheContext


def layers_behind(table: torch.Tensor) -> list[Sequence[torch.Tensor]] | None:
    """Each layer's tensors, if this table of their addresses is a caller's cache context's."""
    for context in _callers_contexts():
        for index, group in enumerate(context.kv_layer_groups_manager.kernel_groups):
            if context.get_kernel_group_kv_pointers(index) is table:
                return [context.kv_tensors[layer] for layer in group.layer_indices]
    return None


def stream_behind(handle: int) -> "torch.npu.Stream | None":
    """The stream with this handle, if it is a caller's cache context's."""
    streams = (context.stream for context in _callers_contexts())
    return next((stream for stream in streams if stream.npu_stream == handle), None)


def _callers_contexts() -> Iterator[BaseCacheContext]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("lmcache."):
            values = list(frame.f_locals.values())
            yield from (value for value in values if isinstance(value, BaseCacheContext))
        frame = frame.f_back
