"""Attention, and the operators that write and read the paged KV cache."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmcache_ascend.testing.fake.dispatch import operator, queued_operator
from lmcache_ascend.testing.fake.operators.layers import rms_norm, rotate_halves

# The values of `sparse_mode`.
_UNMASKED, _CAUSAL, _WINDOW = 0, 3, 4


def _write_slots(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    real = slots >= 0  # padding has a negative slot
    slots, block_size = slots[real].long(), cache.shape[1]
    cache[slots // block_size, slots % block_size] = rows[real]


def _by_token(nz_cache: Tensor) -> Tensor:
    """Views [blocks, heads, head size / 32, block size, 32] with the block's tokens second."""
    return nz_cache.permute(0, 3, 1, 2, 4)


def _read_tokens(cache: Tensor, blocks: Tensor, start: int, end: int) -> Tensor:
    positions, block_size = torch.arange(start, end), cache.shape[1]
    return cache[blocks[positions // block_size].long(), positions % block_size]


def _visible(num_queries: int, num_keys: int, window: int | None) -> Tensor:
    """The causal mask for queries that are the last positions; a window includes the query."""
    age = torch.arange(num_keys - num_queries, num_keys)[:, None] - torch.arange(num_keys)
    return age >= 0 if window is None else (age >= 0) & (age < window)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool, window: int | None = None
) -> Tensor:
    """One sequence; every tensor is [tokens, heads, head size]."""
    square = causal and window is None and len(query) == len(key)
    mask = _visible(len(query), len(key), window) if causal and not square else None
    q, k, v = (x.transpose(0, 1)[None].float() for x in (query, key, value))
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=square, scale=scale, enable_gqa=True
    )
    return out[0].transpose(0, 1).to(query.dtype)


def _log_sum_exp(query: Tensor, key: Tensor, scale: float, causal: bool) -> Tensor:
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = torch.einsum("qhd,khd->qhk", query.float(), key.float()) * scale
    if causal:
        scores.masked_fill_(~_visible(len(query), len(key), None)[:, None], -torch.inf)
    return scores.logsumexp(-1, keepdim=True)


@queued_operator
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str | None = None,
) -> None:
    """A cache with five dimensions is in NZ order, which is how C8 keeps its int8 cache."""
    is_nz = key_cache.dim() == 5
    assert cache_mode in (None, "PA_NZ" if is_nz else "Norm"), cache_mode
    for rows, cache in (key, key_cache), (value, value_cache):
        if is_nz:
            rows, cache = rows.unflatten(-1, (-1, cache.shape[-1])), _by_token(cache)
        _write_slots(cache, slot_mapping, rows)


@queued_operator
def npu_gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    seq_offset: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    row = 0
    for blocks, start, length in zip(
        block_table, seq_offset.tolist(), lengths.tolist(), strict=False
    ):
        key[row : row + length] = _read_tokens(key_cache, blocks, start, start + length)
        value[row : row + length] = _read_tokens(value_cache, blocks, start, start + length)
        row += length


@operator
def npu_fused_infer_attention_score(
    query: Tensor, key: Tensor, value: Tensor, *, input_layout: str, **options: Any
) -> tuple[Tensor, Tensor]:
    assert input_layout in ("TND", "BNSD"), input_layout
    attend = _attend_sequences if input_layout == "TND" else _decode_from_int8
    return attend(query, key, value, **options)


def _decode_from_int8(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    key_antiquant_scale: Tensor,
    value_antiquant_scale: Tensor,
    block_table: Tensor,
    block_size: int,
    actual_seq_lengths_kv: Sequence[int],
    num_heads: int,
    num_key_value_heads: int,
    scale: float,
    sparse_mode: int = _UNMASKED,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    inner_precise: int = 0,
) -> tuple[Tensor, Tensor]:
    """C8's decode step: one query for each request, and NZ caches with a scale for each channel."""
    assert key.dtype == value.dtype == torch.int8 and query.shape[2] == 1
    assert sparse_mode == antiquant_mode == key_antiquant_mode == value_antiquant_mode == 0
    out = torch.zeros_like(query)
    for i, length in enumerate(actual_seq_lengths_kv):
        k, v = (
            _read_tokens(_by_token(cache), block_table[i], 0, length).flatten(2) * scales[:, 0]
            for cache, scales in ((key, key_antiquant_scale), (value, value_antiquant_scale))
        )
        out[i] = _attend(query[i].transpose(0, 1), k, v, scale, causal=False).transpose(0, 1)
    return out, query.new_empty(0)


def _attend_sequences(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths: Sequence[int],
    actual_seq_lengths_kv: Sequence[int],
    num_heads: int,
    num_key_value_heads: int,
    scale: float,
    atten_mask: Tensor | None = None,
    block_table: Tensor | None = None,
    block_size: int = 0,
    sparse_mode: int = _UNMASKED,
    pre_tokens: int | None = None,
    next_tokens: int | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    softmax_lse_flag: bool = False,
    antiquant_mode: int = 0,
    antiquant_scale: None = None,
) -> tuple[Tensor, Tensor]:
    """Query lengths are cumulative; so are key lengths, unless the keys are paged."""
    assert sparse_mode in (_UNMASKED, _CAUSAL, _WINDOW), sparse_mode
    if query_rope is not None:
        query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
    if block_table is not None:
        key, value = (x.unflatten(-1, (num_key_value_heads, -1)) for x in (key, value))
    causal, window = sparse_mode != _UNMASKED, pre_tokens if sparse_mode == _WINDOW else None
    out = query.new_zeros(len(query), num_heads, value.shape[-1])
    log_sum_exp = torch.full((len(query), num_heads, 1), -torch.inf)
    key_ends = [0, *map(int, actual_seq_lengths_kv)]
    for i, (start, end) in enumerate(pairwise([0, *map(int, actual_seq_lengths)])):
        if block_table is None:
            k, v = (x[key_ends[i] : key_ends[i + 1]] for x in (key, value))
        else:
            # Blocks behind the window may have been released: what they hold must not matter.
            first = 0 if window is None else max(0, key_ends[i + 1] - (end - start) - window + 1)
            k, v = (_read_tokens(x, block_table[i], first, key_ends[i + 1]) for x in (key, value))
        if start < end and len(k):
            out[start:end] = _attend(query[start:end], k, v, scale, causal, window)
            if softmax_lse_flag:
                log_sum_exp[start:end] = _log_sum_exp(query[start:end], k, scale, causal)
    return out, log_sum_exp


@operator
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor,
    key_rope: Tensor,
    num_query_heads: int,
    num_key_value_heads: int,
    input_layout: str,
    atten_mask: Tensor | None,
    sparse_mode: int,
    softmax_scale: float,
    block_table: Tensor,
    block_size: int,
    actual_seq_qlen: Sequence[int] | None,
    actual_seq_kvlen: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """MLA's decode step. The caches are [blocks, 1, block size, width]; heads lead the output."""
    assert input_layout in ("BNSD_NBSD", "TND_NTD"), input_layout
    query = torch.cat([query, query_rope], -1).flatten(2)
    query_ends = actual_seq_qlen if input_layout == "TND_NTD" else range(1, len(query) + 1)
    assert query_ends is not None
    out = query.new_zeros(len(query), num_query_heads, value.shape[-1])
    for (start, end), blocks, length in zip(
        pairwise([0, *query_ends]), block_table, actual_seq_kvlen, strict=False
    ):
        if start < end and length:
            k, rope, v = (
                _read_tokens(x.transpose(1, 2), blocks, 0, length) for x in (key, key_rope, value)
            )
            k = torch.cat([k, rope], -1)
            out[start:end] = _attend(query[start:end], k, v, softmax_scale, causal=True)
    out = out.transpose(0, 1).contiguous()
    return out if input_layout == "TND_NTD" else out[:, :, None], query.new_empty(0)


def _add_out_variant(attend: Any) -> None:
    """Graphs use this form, which writes its result into `out[0]`."""

    @queued_operator
    def attention_out(*args: Any, workspace: Tensor, out: Sequence[Tensor], **options: Any) -> None:
        assert not options.get("softmax_lse_flag")
        out[0].copy_(attend.__wrapped__(*args, **options)[0])

    attend.out = attention_out


def _workspace(query: Tensor, *args: object, **options: object) -> Tensor:
    return query.new_empty(1, dtype=torch.uint8)


_add_out_variant(npu_fused_infer_attention_score)
_add_out_variant(npu_fused_infer_attention_score_v2)
_npu_fused_infer_attention_score_get_max_workspace = _workspace
_npu_fused_infer_attention_score_v2_get_max_workspace = _workspace


@operator
def npu_attention_update(
    log_sum_exps: Sequence[Tensor], outs: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    """Merges attention over separate runs of keys."""
    stacked = torch.stack(list(log_sum_exps))
    return (stacked.softmax(0)[..., None] * torch.stack(list(outs))).sum(0), stacked.logsumexp(0)


def _interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate_halves(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)


npu_interleave_rope = operator(_interleave_rope)


@operator
def _latent_and_rope(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    latent, rope = kv[..., : len(gamma)], kv[..., len(gamma) :]
    return rms_norm(latent, gamma, epsilon)[0], _interleave_rope(rope, cos, sin)


def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    c_kv_scale: None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "PA",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    assert cache_mode == "PA" and c_kv_scale is None, cache_mode
    latent, rope = _latent_and_rope(kv, gamma, cos, sin, epsilon)
    npu_scatter_pa_kv_cache(rope[:, :, 0], latent[:, :, 0], k_cache, ckv_cache, index)
    return k_cache, ckv_cache, rope, latent
