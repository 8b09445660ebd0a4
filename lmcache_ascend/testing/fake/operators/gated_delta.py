"""The operators for the gated delta net of Qwen3.5 and Qwen3-Next.

Its convolution state is [slots, width - 1, channels] and its recurrent state is
[slots, value heads, value size, key size]. Slot 0 is vLLM's null block.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from lmcache_ascend.testing.fake.dispatch import operator


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    starts: Tensor,
    slots: Tensor,
    resumes: Tensor | None,
    activation: str | None,
) -> Tensor:
    out, memory = torch.zeros_like(x), len(weight) - 1
    for i, (start, end) in enumerate(pairwise(starts.tolist())):
        if start == end or (slot := int(slots[i].flatten()[0])) <= 0:
            continue
        state = states[slot, :memory]
        past = state if resumes is None or resumes[i] else torch.zeros_like(state)
        history = torch.cat([past, x[start:end].to(state.dtype)])
        y = (history.float().unfold(0, len(weight), 1) * weight.float().T).sum(-1)
        y = y if bias is None else y + bias
        out[start:end] = F.silu(y) if activation else y
        state.copy_(history[-memory:])
    return out


@operator
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor | None,
    activation: str | None,
    pad_slot_id: int,
    null_block_id: int,
    head_num: int = 0,
) -> Tensor:
    out = _convolve(
        x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, activation
    )
    return out.unflatten(1, (head_num, -1)).transpose(0, 1).contiguous() if head_num else out


@operator
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    conv_state_indices: Tensor,
    query_start_loc: Tensor,
    max_query_len: int,
    null_block_id: int,
    out: Tensor,
) -> Tensor:
    slots = conv_state_indices
    return out.copy_(
        _convolve(x, weight, bias, conv_state, query_start_loc, slots, None, activation)
    )


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Token by token, so that the result does not depend on where a prompt was split."""
    q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None] for x in (q, k))
    values, decay, beta = v.float()[:, :, None], g.float().exp(), beta.float()
    state = state.to(torch.float32, copy=True)
    out = torch.empty_like(values)
    for t in range(len(v)):
        state *= decay[t, :, None, None]
        surprise = (values[t] - k[t] @ state.mT) * beta[t, :, None, None]
        state.addcmul_(surprise.mT, k[t])
        torch.bmm(q[t], state.mT, out=out[t])
    return (out[:, :, 0] * scale).to(v.dtype), state


@operator
def npu_chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    actual_seq_lengths: Tensor,
    scale: float,
    g: Tensor,
) -> tuple[Tensor, Tensor]:
    out, final_state = torch.zeros_like(v), initial_state.clone()
    for i, bounds in enumerate(pairwise([0, *actual_seq_lengths.cumsum(0).tolist()])):
        run = slice(*bounds)
        out[run], final_state[i] = _delta_rule(
            q[run], k[run], v[run], g[run], beta[run], initial_state[i], scale
        )
    return out, final_state


@operator
def recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
) -> Tensor:
    """The decode step: one token for each request."""
    out = torch.zeros_like(v)
    for i, slot in enumerate(ssm_state_indices.tolist()[: len(v)]):
        run = slice(i, i + 1)
        out[run], state[slot] = _delta_rule(
            q[run], k[run], v[run], g[run], beta[run], state[slot], scale
        )
    return out
