"""Tiny checkpoints with seeded random weights, one for each kind of KV cache.

vLLM's dummy weights are so small that attention hardly matters. With these, one damaged block
changes the answer, and transformers gives a reference.
"""

import itertools
import string
from pathlib import Path
from typing import Any

VOCAB_SIZE = 512

_SPECIAL_TOKENS = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON: dict[str, Any] = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DELTA_NET = {
    "head_dim": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}

# For each kind, transformers' model type and its settings.
_KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("qwen3", {"head_dim": 64}),
    "mla": (
        "deepseek_v3",
        {
            "num_key_value_heads": 4,
            "q_lora_rank": 64,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "first_k_dense_replace": 4,
            "n_routed_experts": 8,
            "n_group": 1,
            "topk_group": 1,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "window": (
        "gemma3_text",
        {
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "sliding_window": 128,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "recurrent": ("qwen3_5_text", _DELTA_NET),
}
KINDS = tuple(_KINDS)


def write_tiny_model(kind: str, folder: Path, *, seed: int = 0, **settings: Any) -> Path:
    """Writes a bfloat16 checkpoint and its tokenizer. `settings` change its configuration."""
    if kind not in KINDS:
        raise ValueError(f"there is no tiny model of kind {kind!r}; choose from {KINDS}")
    import torch
    import transformers

    model_type, own_settings = _KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | own_settings | settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def _tokenizer() -> Any:
    """Any text can be written in it: it has every byte, and pairs of letters fill the rest."""
    import tokenizers
    import transformers

    singles = _SPECIAL_TOKENS + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pairs = itertools.product("Ġetaoinshr", string.ascii_lowercase)  # Ġ stands for a space
    merges = list(itertools.islice(pairs, VOCAB_SIZE - len(singles)))
    vocabulary = {token: i for i, token in enumerate(singles + [a + b for a, b in merges])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    pad, bos, eos = _SPECIAL_TOKENS[:3]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        bos_token=bos,
        eos_token=eos,
        chat_template=_CHAT_TEMPLATE,
    )
