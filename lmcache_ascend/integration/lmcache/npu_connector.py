"""LMCache's `GPUConnectorInterface` for an NPU: what `LMCacheEngine` stores and retrieves with."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from lmcache.inprocess.v1.gpu_connector import GPUConnectorInterface
from lmcache.v1.memory_management import MemoryFormat, MemoryObj

from lmcache_ascend.integration.lmcache.paged_cache import PagedCache, TokenSpan
from lmcache_ascend.npu import acl
from lmcache_ascend.npu.kernel import DEFAULT_CORES
from lmcache_ascend.npu.planes import tensors_in
from lmcache_ascend.npu.routes import AUTO

LayerCache: TypeAlias = torch.Tensor | Sequence[torch.Tensor]


class PagedNpuConnector(GPUConnectorInterface):
    """Copies between a paged KV cache and LMCache's memory objects, in LMCache's byte order.

    Each call runs behind the work on the calling thread's stream, and returns when the bytes have
    arrived, since the engine then writes the objects to disk or reuses them. It takes LMCache's
    keywords: `slot_mapping`, in which a negative slot is left out, and optionally `kvcaches` and
    `vllm_cached_tokens`.
    """

    def __init__(
        self,
        kv_caches: Sequence[LayerCache],
        use_mla: bool = False,
        copier: str = AUTO,
        cores: int = DEFAULT_CORES,
    ) -> None:
        """Takes each layer's cache: tensors of shape [blocks, block size, ...].

        Without `use_mla` those are K and V, as a pair or stacked. With it they are any number, of
        any widths and types. Raises UnsupportedLayout, or CopyPathError if no copier works.
        """
        self.use_mla = use_mla
        self._copy_settings = copier, cores
        self._lock = threading.RLock()
        self.kvcaches: Sequence[LayerCache] = ()
        self._addresses: list[int] | None = None
        self.initialize_kvcaches_ptr(kvcaches=kv_caches)

    def initialize_kvcaches_ptr(self, **kwargs: Any) -> None:
        """Changes to the caches in `kvcaches`, if they are given and are other tensors."""
        kv_caches = kwargs.get("kvcaches")
        if kv_caches is None or _addresses(kv_caches) == self._addresses:
            return
        layers = [self._tensors_of(layer) for layer in kv_caches]
        self._cache = PagedCache(layers, self.use_mla, *self._copy_settings)
        self.kvcaches, self._addresses = kv_caches, _addresses(kv_caches)
        self.device: torch.device = self._cache.device
        self._buffer = torch.empty(0, dtype=torch.uint8, device=self.device)
        dtypes = {tensor.dtype for layer in layers for tensor in layer}
        self.dtype: torch.dtype = dtypes.pop() if len(dtypes) == 1 else torch.uint8
        self.copier = self._cache.copier

    def get_shape(self, num_tokens: int) -> torch.Size:
        """An object's shape, in elements of `dtype`."""
        halves, num_layers = 1 if self.use_mla else 2, len(self.kvcaches)
        width = self._cache.token_bytes // (halves * num_layers * self.dtype.itemsize)
        return torch.Size([halves, num_layers, num_tokens, width])

    def kv_shape(self, chunk_size: int) -> tuple[int, int, int, int, int]:
        """The `kv_shape` for `LMCacheMetadata`, whose `kv_dtype` is `dtype`."""
        halves, num_layers, _, width = self.get_shape(chunk_size)
        first = self._tensors_of(self.kvcaches[0])[0]
        heads = first.shape[2] if first.dim() == 4 and not self.use_mla else 1
        return num_layers, halves, chunk_size, heads, width // heads

    def from_gpu(self, memory_obj: MemoryObj, start: int, end: int, **kwargs: Any) -> None:
        self.batched_from_gpu([memory_obj], [start], [end], **kwargs)

    def to_gpu(self, memory_obj: MemoryObj, start: int, end: int, **kwargs: Any) -> None:
        self.batched_to_gpu([memory_obj], [start], [end], **kwargs)

    def batched_from_gpu(
        self,
        memory_objs: Sequence[MemoryObj],
        starts: Sequence[int],
        ends: Sequence[int],
        **kwargs: Any,
    ) -> None:
        def save(memory_obj: MemoryObj, buffer: torch.Tensor, spans: list[TokenSpan]) -> None:
            self._cache.gather(buffer, spans)
            _bytes_of(memory_obj, len(buffer)).copy_(buffer, non_blocking=True)
            if self.use_mla:
                memory_obj.metadata.fmt = MemoryFormat.KV_MLA_FMT

        self._copy_each(save, memory_objs, starts, ends, kwargs, skipped_tokens=0)

    def batched_to_gpu(
        self,
        memory_objs: Sequence[MemoryObj | None],
        starts: Sequence[int],
        ends: Sequence[int],
        share: Callable[[torch.Tensor], object] | None = None,
        **kwargs: Any,
    ) -> None:
        """Leaves the first `vllm_cached_tokens` as they are, since other requests read those.

        `share` is called with each object once it is on the device. It broadcasts the object to
        the other ranks, or fills it on a rank that has None in its place.
        """

        def load(memory_obj: MemoryObj, buffer: torch.Tensor, spans: list[TokenSpan]) -> None:
            if memory_obj is not None or share is None:
                buffer.copy_(_bytes_of(memory_obj, len(buffer)), non_blocking=True)
            if share is not None:
                share(buffer)
            self._cache.scatter(buffer, spans)

        skipped_tokens = kwargs.get("vllm_cached_tokens", 0)
        self._copy_each(load, memory_objs, starts, ends, kwargs, skipped_tokens)

    def _copy_each(
        self,
        copy: Callable[[MemoryObj, torch.Tensor, list[TokenSpan]], None],
        memory_objs: Sequence[MemoryObj | None],
        starts: Sequence[int],
        ends: Sequence[int],
        kwargs: dict[str, Any],
        skipped_tokens: int,
    ) -> None:
        """One buffer on the device serves all objects, because a stream runs in order."""
        if "slot_mapping" not in kwargs:
            raise ValueError("slot_mapping is missing: it gives each token's slot in the cache")
        slots = torch.as_tensor(kwargs["slot_mapping"]).cpu().numpy().copy()
        slots[:skipped_tokens] = -1
        if len(slots) < max(ends, default=0):
            raise ValueError(f"slot_mapping has {len(slots)} slots for {max(ends)} tokens")
        with self._lock:
            self.initialize_kvcaches_ptr(**kwargs)
            with torch.inference_mode(), acl.OnDevice(self.device.index):
                try:
                    for memory_obj, start, end in zip(memory_objs, starts, ends, strict=True):
                        spans = self._cache.spans_of_slots(slots[start:end])
                        copy(memory_obj, self._buffer_for(end - start), spans)
                finally:
                    torch.npu.current_stream(self.device).synchronize()

    def _buffer_for(self, num_tokens: int) -> torch.Tensor:
        nbytes = num_tokens * self._cache.token_bytes
        if len(self._buffer) < nbytes:
            self._buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        return self._buffer[:nbytes]

    def _tensors_of(self, layer: LayerCache) -> list[torch.Tensor]:
        is_stacked = isinstance(layer, torch.Tensor) and not self.use_mla
        return list(tensors_in(tuple(layer) if is_stacked and len(layer) == 2 else layer))


def _addresses(kv_caches: Sequence[LayerCache]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors_in(list(kv_caches))]


def _bytes_of(memory_obj: MemoryObj, nbytes: int) -> torch.Tensor:
    if memory_obj.get_size() != nbytes:
        raise ValueError(
            f"the object has {memory_obj.get_size()} bytes, where its tokens take {nbytes}: "
            "give LMCacheMetadata this connector's kv_shape and dtype"
        )
    return memory_obj.raw_tensor.view(-1).view(torch.uint8)[:nbytes]
