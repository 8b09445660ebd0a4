"""MLA as the older releases run it: ATB's operators, and fused attention over latent caches."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch_npu
from torch import Tensor

# The values of `sparse_mode`.
_UNMASKED, _CAUSAL = 0, 3


def operators(newer: Any) -> dict[str, Callable[..., Any]]:
    fused = partial(_fused_attention, newer.npu_fused_infer_attention_score)
    return {
        "_npu_reshape_and_cache": _npu_reshape_and_cache,
        "_npu_reshape_and_cache_siso": _npu_reshape_and_cache_siso,
        "_npu_flash_attention": _npu_flash_attention,
        "_npu_paged_attention_mla": _npu_paged_attention_mla,
        "npu_fused_infer_attention_score": fused,
    }


def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    torch_npu.npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_indices)


def _npu_reshape_and_cache_siso(key: Tensor, key_cache: Tensor, slot_indices: Tensor) -> None:
    """Writes a cache that is one tensor."""
    keys, caches = key.chunk(2, -1), key_cache.chunk(2, -1)
    torch_npu.npu_scatter_pa_kv_cache(*keys, *caches, slot_indices)


def npu_paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    *,
    seq_starts: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    torch_npu.npu_gather_pa_kv_cache(
        key_cache, value_cache, block_table, context_lens, seq_starts, key, value
    )


def _attend(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp of sequences that lie end to end.

    `lengths` is on the host. It has a row for the queries and one for the keys, or one for both.
    """
    assert lengths.is_cpu, "ATB reads sequence lengths on the host"
    query_lengths, key_lengths = lengths.expand(2, -1).tolist()
    out, log_sum_exp = torch_npu.npu_fused_infer_attention_score(
        query,
        key,
        value,
        input_layout="TND",
        actual_seq_lengths=list(accumulate(query_lengths)),
        actual_seq_lengths_kv=list(accumulate(key_lengths)),
        num_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        scale=scale,
        sparse_mode=_CAUSAL if causal else _UNMASKED,
        softmax_lse_flag=True,
    )
    return out, log_sum_exp


def _npu_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    """Whole prompts. The mask is taken to be causal, as every caller's is."""
    out.copy_(_attend(query, key, value, seq_len, scale_value, causal=True)[0])


def npu_ring_mla(
    *,
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    value: Tensor,
    mask: Tensor,
    seqlen: Tensor,
    head_num: int,
    kv_head_num: int,
    pre_out: Tensor | None,
    prev_lse: Tensor | None,
    qk_scale: float,
    kernel_type: str,
    mask_type: str,
    input_layout: str,
    calc_type: str,
    output: Tensor,
    softmax_lse: Tensor,
) -> None:
    """Attends to one run of keys, and merges the result with that of the earlier runs.

    The log-sum-exps are [heads, tokens].
    """
    assert mask_type in ("mask_type_triu", "no_mask"), mask_type
    assert calc_type == ("calc_type_first_ring" if pre_out is None else "calc_type_default")
    query, key = torch.cat([q_nope, q_rope], -1), torch.cat([k_nope, k_rope], -1)
    out, lse = _attend(query, key, value, seqlen, qk_scale, causal=mask_type != "no_mask")
    lse = lse[..., 0]
    if pre_out is not None and prev_lse is not None:
        out, lse = torch_npu.npu_attention_update([prev_lse.T, lse], [pre_out, out], 1)
    output.copy_(out)
    softmax_lse.copy_(lse.T)


def _npu_paged_attention_mla(
    query: Tensor,
    key_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    mla_vheadsize: int,
    out: Tensor,
) -> None:
    """A decode step on a cache that is one tensor: each token's latent, then its rotary part."""
    widths = [mla_vheadsize, query.shape[-1] - mla_vheadsize]
    q_nope, q_rope = query[:, :, None].split(widths, -1)
    latent, rope = key_cache.transpose(1, 2).split(widths, -1)
    attended, _ = _decode_latent(
        q_nope,
        latent,
        latent,
        query_rope=q_rope,
        key_rope=rope,
        num_heads=num_heads,
        num_key_value_heads=num_kv_heads,
        scale=scale_value,
        block_table=block_table,
        block_size=key_cache.shape[1],
        actual_seq_lengths_kv=context_lens.tolist(),
    )
    out.copy_(attended[:, :, 0])


def _fused_attention(newer: Callable[..., Any], *tensors: Tensor, **options: Any) -> Any:
    """Later releases decode from a latent cache with the second version of this operator."""
    is_latent = "query_rope" in options and "block_table" in options
    return (_decode_latent if is_latent else newer)(*tensors, **options)


def _decode_latent(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    num_heads: int,
    scale: float,
    actual_seq_lengths_kv: Sequence[int],
    actual_seq_lengths: Sequence[int] | None = None,
    input_layout: str = "BNSD",
    atten_mask: Tensor | None = None,
    sparse_mode: int = _UNMASKED,
    antiquant_mode: int = 0,
    antiquant_scale: None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    assert input_layout == "BNSD" and query.shape[2] == 1, "only one query for each request"
    out, log_sum_exp = torch_npu.npu_fused_infer_attention_score_v2(
        query,
        key,
        value,
        num_query_heads=num_heads,
        input_layout="BNSD_NBSD",
        atten_mask=atten_mask,
        sparse_mode=sparse_mode,
        softmax_scale=scale,
        actual_seq_qlen=actual_seq_lengths,
        actual_seq_kvlen=actual_seq_lengths_kv,
        **options,
    )
    return out.transpose(0, 1).contiguous(), log_sum_exp
