"""Copies tokens between a paged KV cache and an object in LMCache's byte order.

LMCache orders an object by layer and then by token, where the host store orders one by block:

    K and V   [2, layers, tokens, width]
    MLA       [layers, tokens, summed width], with each token's planes side by side

An object is itself a set of strided planes, so the copiers need to know nothing of this order.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import cachetools
import numpy as np
import torch

from lmcache_ascend.npu.kernel import DEFAULT_CORES
from lmcache_ascend.npu.mover import BlockMover, Blocks
from lmcache_ascend.npu.planes import GroupPlanes, Plane, UnsupportedLayout
from lmcache_ascend.npu.routes import AUTO

# Describing a model's planes takes hundreds of views, and callers reuse a few buffers.
_KEPT_DESCRIPTIONS = 32


class TokenSpan(NamedTuple):
    """An object's tokens from `first_token` on: `length` in each block, from its slot `start`."""

    first_token: int
    block_ids: Sequence[int]
    start: int
    length: int


class PagedCache:
    """One rank's cache. Use it from one thread at a time."""

    def __init__(
        self,
        layers: Sequence[Sequence[torch.Tensor]],
        is_mla: bool,
        copier: str = AUTO,
        cores: int = DEFAULT_CORES,
    ) -> None:
        """Takes each layer's tensors, all of shape [blocks, block size, ...].

        Raises UnsupportedLayout if they do not make such objects, or CopyPathError.
        """
        self._is_mla = is_mla
        self._layers = [[_as_bytes(tensor) for tensor in layer] for layer in layers]
        planes = [plane for layer in self._layers for plane in layer]
        self._check_shapes(planes)
        self.device = planes[0].device
        self.num_blocks = min(len(plane) for plane in planes)
        self.block_size: int = planes[0].shape[1]
        self.token_bytes: int = sum(plane.shape[2] for plane in planes)
        self._mover = BlockMover(self.device, len(planes), copier, cores=cores)
        self.copier = self._mover.copier
        self._groups = cachetools.LRUCache[object, GroupPlanes](_KEPT_DESCRIPTIONS)

    def spans_of_blocks(self, block_ids: Sequence[int], first_token: int = 0) -> list[TokenSpan]:
        """Whole blocks, which hold the object's tokens from `first_token` on."""
        return [TokenSpan(first_token, block_ids, 0, self.block_size)] if len(block_ids) else []

    def spans_of_slots(self, slots: Sequence[int] | np.ndarray) -> list[TokenSpan]:
        """The object's token i is in `slots[i]`. A token whose slot is negative is left out."""
        slots = np.asarray(slots, np.int64)
        follows_on = (np.diff(slots) == 1) & (slots[1:] % self.block_size > 0) & (slots[:-1] >= 0)
        edges = [0, *(np.flatnonzero(~follows_on) + 1).tolist(), len(slots)]
        spans: list[TokenSpan] = []
        block_ids: list[int] = []
        expected = None  # the run of slots that would extend the last span
        for first, end in pairwise(edges):
            if first == end or slots[first] < 0:
                continue
            block_id, start = divmod(int(slots[first]), self.block_size)
            if (first, start, end - first) != expected:
                block_ids = []
                spans.append(TokenSpan(first, block_ids, start, end - first))
            block_ids.append(block_id)
            expected = end, start, end - first
        return spans

    def gather(self, buffer: torch.Tensor, spans: Iterable[TokenSpan]) -> None:
        """Copies the spans into the object in `buffer`, a contiguous tensor on the device.

        The copy is in order with the calling thread's stream, and the host does not wait.
        A span that lies outside the cache or the object raises ValueError, and nothing is copied.
        """
        for in_cache, in_object in self._pair_up(buffer, spans):
            self._mover.move(in_cache, in_object)

    def scatter(self, buffer: torch.Tensor, spans: Iterable[TokenSpan]) -> None:
        """The reverse of `gather`. No other slot of the cache is written."""
        for in_cache, in_object in self._pair_up(buffer, spans):
            self._mover.move(in_object, in_cache)

    def _pair_up(
        self, buffer: torch.Tensor, spans: Iterable[TokenSpan]
    ) -> list[tuple[Blocks, Blocks]]:
        num_tokens, rest = divmod(buffer.nbytes, self.token_bytes)
        if rest or buffer.device != self.device or not buffer.is_contiguous():
            raise ValueError(
                f"an object must be contiguous on {self.device}, at {self.token_bytes} bytes a "
                f"token; this one has {buffer.nbytes} bytes on {buffer.device}"
            )
        pairs = []
        for first_token, block_ids, start, length in spans:
            if not 0 <= min(block_ids) <= max(block_ids) < self.num_blocks:
                raise ValueError(f"a block id is not among the cache's {self.num_blocks}")
            if not 0 <= first_token <= num_tokens - len(block_ids) * length:
                raise ValueError(f"the blocks hold more than the object's {num_tokens} tokens")
            first, skipped = divmod(first_token, length)
            positions = range(first, first + len(block_ids))
            in_object = Blocks(self._object_planes(buffer, skipped, length), positions)
            pairs.append((Blocks(self._cache_planes(start, length), block_ids), in_object))
        return pairs

    @cachetools.cachedmethod(lambda self: self._groups)
    def _cache_planes(self, start: int, length: int) -> GroupPlanes:
        planes = (plane for layer in self._layers for plane in layer)
        return GroupPlanes(tuple(Plane(plane[:, start : start + length]) for plane in planes))

    @cachetools.cachedmethod(
        lambda self: self._groups,
        lambda _, buffer, *rest: (buffer.data_ptr(), buffer.nbytes, *rest),
    )
    def _object_planes(self, buffer: torch.Tensor, skipped: int, length: int) -> GroupPlanes:
        """The object's planes in the cache's order: blocks of `length` after `skipped` tokens."""
        data = buffer.view(-1).view(torch.uint8)
        num_tokens = len(data) // self.token_bytes
        if self._is_mla:
            views = []
            rows = data.view(len(self._layers), num_tokens, -1)
            for layer, tokens in zip(self._layers, rows, strict=True):
                edges = accumulate((plane.shape[2] for plane in layer), initial=0)
                views += [tokens[skipped:, left:right] for left, right in pairwise(edges)]
        else:
            halves = data.view(2, len(self._layers), num_tokens, -1)
            views = [half[i, skipped:] for i in range(len(self._layers)) for half in halves]
        return GroupPlanes(tuple(Plane(view, length) for view in views))

    def _check_shapes(self, planes: list[torch.Tensor]) -> None:
        widths = {tuple(plane.shape[2] for plane in layer) for layer in self._layers}
        if len({(plane.device, plane.shape[1]) for plane in planes}) != 1:
            raise UnsupportedLayout("the cache's tensors must share one device and one block size")
        if planes[0].device.type != "npu":
            raise UnsupportedLayout(f"the cache is on {planes[0].device}, not on an NPU")
        if self._is_mla and len(set(map(sum, widths))) > 1:
            raise UnsupportedLayout(f"layers differ in their bytes a token: {sorted(widths)}")
        if not self._is_mla and widths != {(planes[0].shape[2],) * 2}:
            raise UnsupportedLayout(
                f"each layer needs a K and a V of one width, not bytes a token of {sorted(widths)}"
            )


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of shape [blocks, block size, bytes a token]."""
    if tensor.dim() < 2 or not tensor.numel() or not tensor[0].is_contiguous():
        raise UnsupportedLayout(
            f"a tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} does not hold "
            "each block's tokens one after another"
        )
    return tensor.view(*tensor.shape[:2], -1).view(torch.uint8)
