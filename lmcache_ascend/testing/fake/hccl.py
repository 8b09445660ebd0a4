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
_ASYNCHRONOUS = ("irecv", "isend")


class ProcessGroupHCCL:
    class Options:
        def __init__(self) -> None:
            self.hccl_config: dict[str, object] = {}


def install() -> None:
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu", "cpu"])
    dist.is_hccl_available = lambda: True
    # vllm-ascend asks for this name under expert parallelism, even if no fused operator takes it.
    dist.ProcessGroupGloo.get_hccl_comm_name = lambda backend, rank: f"hccl-{id(backend)}"
    for name in _COLLECTIVES:
        setattr(dist, name, _on_host(getattr(dist, name)))


def _on_host(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> Any:
        lowered = {name: _lower(value) for name, value in kwargs.items()}
        work = functools.partial(collective, *map(_lower, args), **lowered)
        if graphs.is_capturing() and any(map(_is_on_device, [*args, *kwargs.values()])):
            if kwargs.get("async_op") or collective.__name__ in _ASYNCHRONOUS:
                graphs.refuse_to_capture("an asynchronous collective")
            graphs.record_collective(work)
        return work()

    return call


def _is_on_device(argument: Any) -> bool:
    if isinstance(argument, list):
        return any(map(_is_on_device, argument))
    return isinstance(argument, torch.Tensor) and argument.is_npu


def _lower(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_lower(item) for item in argument]
    if _is_on_device(argument):
        streams.current_stream(argument.device).drain()
        return memory.host_view(argument)
    return argument
