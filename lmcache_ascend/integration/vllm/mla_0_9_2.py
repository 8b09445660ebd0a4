"""MLA's prefill after a hit, for vllm-ascend 0.9.2rc1. `ascend_0_9_2.Worker` installs it.

The release's own code for that stops the engine in torchair mode. In eager mode it holds every
score at once, which is 8 GB for one prompt of 8k tokens, where a prefill with no hit holds none.
"""

from functools import lru_cache
from itertools import compress
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.utils import cdiv
from vllm_ascend.attention.attention_v1 import AscendAttentionState
from vllm_ascend.attention.mla_v1 import AscendMLAImpl
from vllm_ascend.multistream.context import get_multistream_comm_context

MAX_SCORE_BYTES = 128 << 20  # of one tile
_HEADS_PER_TILE = 4  # their keys and values are copied, to lie head by head
# Tiles compute only the new tokens' scores, but pass over them in memory several times. So they
# are used where at most one token in this many is new. The number is an estimate.
_TOKENS_PER_NEW_TOKEN = 8


class MLAAfterHit(AscendMLAImpl):
    """Prefill is not compiled, so torchair's graphs stay the same."""

    def __init__(self, loaded: AscendMLAImpl, runner: Any) -> None:
        """Takes over from `loaded`, in this model runner."""
        self.__dict__.update(vars(loaded))
        self._runner = runner

    @staticmethod
    def can_replace(loaded: Any) -> bool:
        """Not over torchair's NZ cache, whose tiles this class would read in plain order."""
        return type(loaded) is AscendMLAImpl and not (
            loaded.torchair_graph_enabled and loaded.enable_kv_nz
        )

    def _forward_prefill(
        self, query: Tensor, kv_c_normed: Tensor, k_pe: Tensor, cache: Any, metadata: Any
    ) -> Any:
        # Eager chunked prefill is left alone, since a hit makes it no worse.
        state, prefill = metadata.attn_state, metadata.prefill
        is_torchair = self.torchair_graph_enabled
        if state is AscendAttentionState.PrefillNoCache or not (
            is_torchair or state is AscendAttentionState.PrefillCacheHit
        ):
            return super()._forward_prefill(query, kv_c_normed, k_pe, cache, metadata)

        outputs = []
        queries, lengths = query.split(prefill.query_lens.tolist()), prefill.context_lens.tolist()
        # A mask grows with the square of the length, so none is longer than a step with no hit.
        as_if_cold = [
            length < len(new) * _TOKENS_PER_NEW_TOKEN and length <= self._runner.max_num_tokens
            for new, length in zip(queries, lengths, strict=True)
        ]
        requests = zip(queries, lengths, prefill.block_table, as_if_cold, strict=True)
        for new, length, blocks, needs_mask in requests:
            key, value = self._keys_and_values(cache if is_torchair else (cache,), blocks, length)
            if needs_mask:
                mask = causal_mask(self._runner, max(compress(lengths, as_if_cold)))
                outputs.append(attend_as_if_cold(new, key, value, self.scale, mask))
            else:
                outputs.append(attend_in_tiles(new, key, value, self.scale))
        output = torch.cat(outputs).flatten(1)

        # With dual-batch overlap, the caller goes on with the result on another stream.
        if (overlap := get_multistream_comm_context()) is None:
            return self.o_proj(output, is_prefill=True)[0]
        overlap.comm_stream.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(overlap.comm_stream):
            return self.o_proj(output, is_prefill=True)[0]

    def _keys_and_values(
        self, cache: tuple[Tensor, ...], blocks: Tensor, length: int
    ) -> tuple[Tensor, Tensor]:
        """Of one request, for every head. The step has already written its new tokens' latents."""
        blocks = blocks[: cdiv(length, cache[0].shape[1])]
        cached = torch.cat([part[blocks] for part in cache], dim=-1).flatten(0, 2)[:length]
        latent, rope = cached.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
        heads = self.kv_b_proj(latent.contiguous())[0].view(length, self.num_heads, -1)
        key, value = heads.split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
        return torch.cat([key, rope[:, None].expand(-1, self.num_heads, -1)], dim=-1), value


@lru_cache(2)  # dual-batch overlap runs two batches in turn
def causal_mask(runner: Any, length: int) -> Tensor:
    """It can take gigabytes, so the layers share it, and the worker clears it at each step."""
    return runner.attn_mask_builder.get_attn_mask(length, runner.dtype, runner.device)


def attend_as_if_cold(
    new: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor
) -> Tensor:
    """Takes the operator, time and memory of a prefill with no hit: cached tokens ask with zeros.

    Tensors are [tokens, heads, width], and `new` holds the queries of the last tokens.
    """
    query, output = torch.zeros_like(key), value.new_empty(value.shape)
    query[-len(new) :] = new
    torch_npu._npu_flash_attention(
        query=query,
        key=key,
        value=value,
        mask=mask,
        seq_len=torch.tensor([len(key)], dtype=torch.int32),
        scale_value=scale,
        num_heads=key.shape[1],
        num_kv_heads=key.shape[1],
        out=output,
    )
    return output[-len(new) :].clone()  # a view would keep all of it


def attend_in_tiles(new: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The same for a few heads and queries at a time, whose scores fit `MAX_SCORE_BYTES`."""
    by_heads = (tensor.split(_HEADS_PER_TILE, dim=1) for tensor in (new, key, value))
    return torch.cat([_attend_heads(q, k, v, scale) for q, k, v in zip(*by_heads, strict=True)], 1)


def _attend_heads(new: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    length, heads, _ = key.shape
    rows = max(1, MAX_SCORE_BYTES // (heads * length * torch.float32.itemsize))
    positions = torch.arange(length, device=key.device)
    key, value = key.permute(1, 2, 0).contiguous(), value.transpose(0, 1).contiguous()
    tiles = []
    for tile, own in zip(new.split(rows), positions[-len(new) :].split(rows), strict=True):
        scores = torch.bmm(tile.transpose(0, 1), key).float() * scale
        scores.masked_fill_(positions > own[:, None], -torch.inf)
        tiles.append(torch.bmm(scores.softmax(-1).to(value.dtype), value).transpose(0, 1))
    return torch.cat(tiles)
