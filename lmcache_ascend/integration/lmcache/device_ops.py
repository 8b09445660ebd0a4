"""The code behind `lmcache_ascend.ops`. Arguments have the names and the order of LMCache's.

`lmcache server` maps each rank's cache and copies it itself. It passes a table of the planes'
addresses, and the addresses of objects on the device. In LMCache's engine-driven mode the worker
copies, and passes the cache's tensors and objects on the host.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

import cachetools
import torch
from lmcache import device_ops
from lmcache.lmcache_native import EngineKVFormat, PageBufferShapeDesc, TransferDirection
from lmcache.logging import init_logger
from lmcache.v1.platform import torch_ops
from torch.utils.weak import WeakTensorKeyDictionary

from lmcache_ascend.config.load import pick_settings
from lmcache_ascend.integration.lmcache import cache_contexts
from lmcache_ascend.integration.lmcache.paged_cache import PagedCache, TokenSpan
from lmcache_ascend.log import PREFIX
from lmcache_ascend.npu import acl
from lmcache_ascend.npu.planes import UnsupportedLayout

logger = init_logger(__name__)  # the server sets up no vLLM logger, which ours are children of

Layers: TypeAlias = Sequence[Sequence[torch.Tensor]]

_K_AND_V = EngineKVFormat.NL_X_TWO_X_NB_BS_NH_HS
_MLA = EngineKVFormat.NL_X_NP_X_NB_BS_ONE_HS
_KEPT_CACHES = 16  # a worker has one for each group of layers
_KEPT_VIEWS = 256  # the server has four buffers for each group of each rank


class _Cache:
    """One group of a rank's layers. Any thread may use it."""

    def __init__(self, layers: Layers, is_mla: bool) -> None:
        cores = pick_settings(["copy_cores"], {}).copy_cores
        self._paged = PagedCache(layers, is_mla, cores=cores)
        device, copier = self._paged.device, self._paged.copier
        logger.info("%sLMCache copies the KV of %s with the %s copier", PREFIX, device, copier)
        self._lock = threading.Lock()
        self._buffers: dict[tuple[int, int], torch.Tensor] = {}

    def copy(
        self,
        objects: Sequence[int | torch.Tensor],
        block_ids: list[int],
        chunk_tokens: int,
        skipped_blocks: int,
        is_load: bool,
    ) -> None:
        paged = self._paged
        count, rest = divmod(chunk_tokens, paged.block_size)
        if rest or count <= 0 or skipped_blocks < 0:
            raise ValueError(
                f"cannot skip {skipped_blocks} blocks of {paged.block_size} tokens in chunks of "
                f"{chunk_tokens}: a chunk must be whole blocks"
            )
        with self._lock, acl.OnDevice(paged.device.index):
            for index, stored in enumerate(objects):
                first = max(0, skipped_blocks - index * count)
                mine = block_ids[index * count + first : (index + 1) * count]
                if not (spans := paged.spans_of_blocks(mine, first * paged.block_size)):
                    continue
                if isinstance(stored, torch.Tensor):
                    self._copy_through_a_buffer(stored, spans, is_load, len(mine) < count)
                else:
                    buffer = _bytes_at(stored, chunk_tokens * paged.token_bytes, paged.device)
                    (paged.scatter if is_load else paged.gather)(buffer, spans)

    def _copy_through_a_buffer(
        self, stored: torch.Tensor, spans: list[TokenSpan], is_load: bool, is_partial: bool
    ) -> None:
        stored = stored.view(-1).view(torch.uint8)
        # One buffer serves all objects of a stream, because a stream runs in order.
        key = torch.npu.current_stream().npu_stream, len(stored)
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(stored, device=self._paged.device)
        buffer = self._buffers[key]
        if is_load or is_partial:
            buffer.copy_(stored, non_blocking=True)
        if is_load:
            self._paged.scatter(buffer, spans)
        else:
            self._paged.gather(buffer, spans)
            stored.copy_(buffer, non_blocking=True)


_by_table = WeakTensorKeyDictionary()  # a rank's entry ends with its cache context


def transfer_blocks(
    paged_buffer_ptrs_tensor: torch.Tensor | list[Any],
    lmcache_objects_ptrs: Sequence[int | torch.Tensor],
    block_ids: torch.Tensor | list[int],
    device: torch.device | str,
    direction: TransferDirection,
    shape_desc: PageBufferShapeDesc,
    lmcache_chunk_size: int,
    engine_kv_format: EngineKVFormat,
    skip_prefix_n_blocks: int,
) -> None:
    """Queues the copy between blocks and objects on the current stream.

    Block ids on the device make the host wait for that stream first. A format that vllm-ascend's
    attention does not use is left to LMCache's torch operators.
    """
    paged, objects, device = paged_buffer_ptrs_tensor, lmcache_objects_ptrs, torch.device(device)
    if engine_kv_format not in (_K_AND_V, _MLA) or device.type != "npu":
        if device.type == "npu":  # those operators would take an address for one on the host
            objects = [_as_tensor(each, shape_desc, lmcache_chunk_size, device) for each in objects]
        rest = direction, shape_desc, lmcache_chunk_size, engine_kv_format, skip_prefix_n_blocks
        torch_ops.multi_layer_block_kv_transfer(paged, objects, block_ids, device, *rest)
        return
    is_mla = engine_kv_format == _MLA
    if not isinstance(paged, torch.Tensor):
        cache = _cache_of(paged, is_mla)
    elif (cache := _by_table.get(paged)) is None:
        cache = _by_table[paged] = _Cache(_layers_at(paged, shape_desc, is_mla), is_mla)
    ids = block_ids.tolist() if isinstance(block_ids, torch.Tensor) else block_ids
    is_load = direction == TransferDirection.H2D
    cache.copy(objects, ids, lmcache_chunk_size, skip_prefix_n_blocks, is_load)


def copy_async(
    dest: int | torch.Tensor,
    src: int | torch.Tensor,
    nbytes: int,
    direction: TransferDirection,
    host_buffer_offset: int,
    host_buffer_alignments: int,
) -> None:
    """Queues a copy between the server's pool and the device, on the current stream.

    The pool is registered piece by piece as it grows, and no DMA may span two registrations.
    LMCache's own operation for NPUs does not split a copy there.
    """
    if isinstance(dest, torch.Tensor) or isinstance(src, torch.Tensor):
        rest = nbytes, direction, host_buffer_offset, host_buffer_alignments
        torch_ops.lmcache_memcpy_async(dest, src, *rest)
        return
    kind = acl.HOST_TO_DEVICE if direction == TransferDirection.H2D else acl.DEVICE_TO_HOST
    handle, done = torch.npu.current_stream().npu_stream, 0
    while done < nbytes:
        room = host_buffer_alignments - (host_buffer_offset + done) % host_buffer_alignments
        piece = min(room, nbytes - done)
        acl.copy_async(dest + done, src + done, piece, kind, handle)
        done += piece


def record_completion(stream_ptr: int, *args: Any, **kwargs: Any) -> None:
    """Waits for the stream, and then tells the server that a copy has ended."""
    _wait_for(stream_ptr)
    torch_ops.record_completion_on_stream(0, *args, **kwargs)


def record_event(stream_ptr: int, *args: Any, **kwargs: Any) -> None:
    """Waits for the stream, and then notes the time for the server's metrics."""
    _wait_for(stream_ptr)
    torch_ops.record_event_on_stream(0, *args, **kwargs)


def _wait_for(handle: int) -> None:
    """LMCache's own wait fails unless the thread's device is the stream's, as with two ranks."""
    if (stream := cache_contexts.stream_behind(handle)) is not None:
        stream.synchronize()
    else:
        torch.npu.synchronize()


def _identify(layers: Layers, is_mla: bool) -> object:
    tensors = (tensor for layer in layers for tensor in layer)
    return is_mla, *((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors)


@cachetools.cached(cachetools.LRUCache(_KEPT_CACHES), _identify, threading.Lock())
def _cache_of(layers: Layers, is_mla: bool) -> _Cache:
    return _Cache(layers, is_mla)


def _layers_at(table: torch.Tensor, shape: PageBufferShapeDesc, is_mla: bool) -> Layers:
    """Views that own no memory, so that a rank's cache is freed as soon as the rank has left."""
    if (layers := cache_contexts.layers_behind(table)) is not None:
        return [[_borrow(tensor) for tensor in layer] for layer in layers]
    if is_mla:
        raise UnsupportedLayout(
            "a table of addresses does not say how wide each of MLA's planes is: pass the tensors"
        )
    token_bytes = shape.nh * shape.hs * shape.element_size
    stride = shape.block_stride_elems * shape.element_size or shape.bs * token_bytes
    extent = (shape.nb - 1) * stride + shape.bs * token_bytes
    planes = [
        _bytes_at(address, extent, table.device).as_strided(
            (shape.nb, shape.bs, token_bytes), (stride, token_bytes, 1)
        )
        for address in table.tolist()
    ]
    return list(zip(planes[::2], planes[1::2], strict=True))


def _borrow(tensor: torch.Tensor) -> torch.Tensor:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat = device_ops.tensor_from_ptr(tensor.data_ptr(), (last + 1,), tensor.dtype, tensor.device)
    return flat.as_strided(tensor.shape, tensor.stride())


@functools.lru_cache(_KEPT_VIEWS)
def _bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    return device_ops.tensor_from_ptr(address, (nbytes,), torch.uint8, device)


def _as_tensor(
    stored: int | torch.Tensor, shape: PageBufferShapeDesc, tokens: int, device: torch.device
) -> torch.Tensor:
    if isinstance(stored, torch.Tensor):
        return stored
    size = shape.kv_size, shape.nl, tokens, shape.nh * shape.hs
    return device_ops.tensor_from_ptr(stored, size, shape.dtype, device).squeeze(0)
