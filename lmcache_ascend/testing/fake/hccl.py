"""The "hccl" backend: gloo, working on the host's view of each tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lmcache_ascend.testing.fake import graphs, memory, streams

_COLLECTIVES = (
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "broadcast",
    "gather",
    "irecv",
    "isend",
    "recv",
    "reduce_scatter_tensor",
    "send",
)


class ProcessGroupHCCL:
    class Options:
        def __init__(self) -> None:
            self.hccl_config: dict[str, object] = {}


def install() -> None:
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu", "cpu"])
    dist.is_hccl_available = lambda: True
    for name in _COLLECTIVES:
        setattr(dist, name, _on_host(getattr(dist, name)))


def _on_host(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> Any:
        return collective(*map(_lower, args), **{k: _lower(v) for k, v in kwargs.items()})

    return call


def _lower(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_lower(item) for item in argument]
    if isinstance(argument, torch.Tensor) and argument.is_npu:
        graphs.refuse_to_capture("a collective")
        streams.current_stream(argument.device).drain()
        return memory.host_view(argument)
    return argument
