"""The fake's `Tensor.copy_` and `Tensor.to`: copies to, from and within the device."""

from typing import Any

import torch
from torch import Tensor

from lmcache_ascend.testing.fake import acl, graphs, memory, streams

aten = torch.ops.aten


def copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """Queues the copy. With a host tensor it also waits, unless pinned and `non_blocking`."""
    if not target.numel():
        return target
    if source.is_cpu:
        kind, host, stream = acl.HOST_TO_DEVICE, source, streams.current_stream(target.device)
    elif target.is_cpu:
        kind, host, stream = acl.DEVICE_TO_HOST, target, streams.current_stream(source.device)
    else:
        kind, host, stream = acl.DEVICE_TO_DEVICE, None, streams.current_stream(target.device)
        if source.device != target.device:
            streams.current_stream(source.device).drain()
    if source.shape != target.shape:
        source = source.expand(target.shape)  # raises now what the copy would raise later
    _enqueue(source, target, kind, stream)
    if host is not None and not (non_blocking and memory.is_pinned(host)):
        stream.synchronize()
    return target


def _enqueue(source: Tensor, target: Tensor, kind: int, stream: streams.Stream) -> None:
    # Only side streams' copies become DMAs of the runtime, on which the fault switches act. The
    # model, on the default stream, therefore keeps running while a transfer fails.
    plain = source.dtype == target.dtype and source.is_contiguous() and target.is_contiguous()
    if plain and stream.stream_id and not graphs.is_capturing():
        nbytes = target.nbytes
        stream.submit(
            "aclrtMemcpyAsync", target.data_ptr(), nbytes, source.data_ptr(), nbytes, kind
        )
        stream.enqueue(lambda: (source, target))  # keeps both alive until the DMA has run
        return
    acl.runtime.lib.emu_count_copies(kind, 1, target.nbytes)
    if stream.moves_bytes:
        to, of = memory.host_view(target), memory.host_view(source)
        graphs.submit(stream, lambda: to.copy_(of))


def to_copy(
    tensor: Tensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **unused: Any,
) -> Tensor:
    """`Tensor.to`. As on hardware, a non-blocking copy to the host lands in pinned memory."""
    if device is not None and device.type == "npu" and device.index == 0:
        # torch has turned a bare "npu" into "npu:0": it cannot ask Python for the current device.
        device = torch.device("npu", acl.current_device())
    target = aten.empty_like.default(
        tensor, dtype=dtype, device=device, memory_format=memory_format
    )
    if target.is_meta:
        return target
    if target.is_cpu and non_blocking:
        target = memory.pin(memory.poisoned(target))
    return copy(tensor, target, non_blocking)
