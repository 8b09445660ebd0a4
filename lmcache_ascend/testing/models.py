"""Tiny checkpoints with seeded random weights, one for each kind of KV cache.

vLLM's dummy weights are so small that attention hardly matters. With these, one damaged block
changes the answer, and transformers gives a reference.
"""

import copy
import itertools
import json
import string
from pathlib import Path
from typing import Any

from lmcache_ascend.testing import modelslim

VOCAB_SIZE = 512

# Where an image goes in a prompt for the vision model.
IMAGE_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"

_SPECIAL_TOKENS = [
    *("<|pad|>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}" + IMAGE_PLACEHOLDER + "{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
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
_MLA = {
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
    # vLLM needs these two in the file, though transformers does not.
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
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
    "mla": ("deepseek_v3", _MLA),
    "mtp": (
        "deepseek_v3",
        # Narrower experts would not take the fused int8 operator that DeepSeek's own do.
        _MLA
        | {"first_k_dense_replace": 1, "moe_intermediate_size": 64, "num_nextn_predict_layers": 1},
    ),
    "deepseek": (
        "deepseek_v3",
        # vllm-ascend knows DeepSeek-V3 by its 256 experts. Its torchair mode needs YaRN, and on
        # 0.9.2rc1 at least 32 heads on each rank.
        _MLA
        | {
            "num_hidden_layers": 2,
            "first_k_dense_replace": 1,
            "moe_layer_freq": 1,
            "n_routed_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 64,
            "num_attention_heads": 64,
            "num_key_value_heads": 64,
            "rope_scaling": {
                "type": "yarn",
                "factor": 4,
                "original_max_position_embeddings": 4096,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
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
    "recurrent-moe": (
        "qwen3_next",
        _DELTA_NET
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "vision": (
        "qwen3_vl",
        {
            "head_dim": 64,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10000.0,
                "mrope_section": [12, 10, 10],
                "mrope_interleaved": True,
            },
        },
    ),
    "draft": ("llama", {"head_dim": 64, "num_hidden_layers": 1}),  # EAGLE's draft for "dense"
}
KINDS = tuple(_KINDS)
_QUANTIZATIONS = {
    "dense": modelslim.QUANTIZATIONS,
    "mla": ("W8A8", "W8A8_MIX"),
    "mtp": ("W8A8", "W8A8_MIX"),
    "deepseek": ("W8A8", "W8A8_MIX"),
}

# An image takes one token for each 32 x 32 pixels.
_PATCHES = {"patch_size": 16, "temporal_patch_size": 2}
_VISION_TOWER = {
    "depth": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_heads": 2,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [0],
    "initializer_range": 0.1,
    **_PATCHES,
}


def write_tiny_model(
    kind: str, folder: Path, *, seed: int = 0, quantization: str | None = None, **settings: Any
) -> Path:
    """Writes a bfloat16 checkpoint and its tokenizer. `settings` change its configuration.

    With `quantization` ("W8A8", "W8A8_MIX" or "C8"), the same weights are in ModelSlim's format.
    """
    if kind not in KINDS:
        raise ValueError(f"there is no tiny model of kind {kind!r}; choose from {KINDS}")
    if quantization not in (choices := (None, *_QUANTIZATIONS.get(kind, ()))):
        raise ValueError(f"the {kind} model has no {quantization!r} form; choose from {choices}")
    import torch
    import transformers

    model_type, own_settings = _KINDS[kind]
    settings = copy.deepcopy(_COMMON | own_settings | settings)  # transformers edits nested ones
    tokenizer, factory = _tokenizer(), transformers.AutoModelForCausalLM
    if kind == "vision":
        settings, factory = _with_vision_tower(settings), transformers.AutoModelForImageTextToText
        _vision_processor(tokenizer).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        # Before 4.56, transformers knows the argument only by its old name.
        dtype = "dtype" if hasattr(config, "dtype") else "torch_dtype"
        model = factory.from_config(config, **{dtype: torch.bfloat16})
        weights = {"draft": _eagle_weights, "mtp": _mtp_weights}.get(kind, lambda _: None)(model)
    model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)
    if quantization:
        modelslim.quantize(folder, quantization)
    return folder


def write_tiny_lora(folder: Path, *, seed: int = 0) -> Path:
    """Writes an adapter for the "dense" model. It changes every layer's keys and values."""
    import torch
    from safetensors.torch import save_file

    rank, targets, generator = 8, ["k_proj", "v_proj"], torch.Generator().manual_seed(seed)
    kv_size = _COMMON["num_key_value_heads"] * _KINDS["dense"][1]["head_dim"]
    shapes = {"lora_A": (rank, _COMMON["hidden_size"]), "lora_B": (kv_size, rank)}
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.{name}.weight": (
            0.2 * torch.randn(shape, generator=generator).bfloat16()
        )
        for layer in range(_COMMON["num_hidden_layers"])
        for target in targets
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _eagle_weights(llama: Any) -> dict[str, Any]:
    """A draft borrows its target's embeddings and head, and starts with a projection."""
    import torch

    weights = llama.model.layers.state_dict(prefix="layers.")
    del weights["layers.0.input_layernorm.weight"]
    width = llama.config.hidden_size
    return {**weights, "fc.weight": 0.1 * torch.randn(width, 2 * width).bfloat16()}


def _mtp_weights(deepseek: Any) -> dict[str, Any]:
    """Adds the layer for multi-token prediction, which transformers lacks, after the last one."""
    import torch

    width, last = deepseek.config.hidden_size, deepseek.model.layers[-1]
    layer = {name: weight.flip(0) for name, weight in last.state_dict().items()}
    layer |= {
        f"{norm}.weight": torch.ones(width) for norm in ("enorm", "hnorm", "shared_head.norm")
    }
    layer |= {
        "eh_proj.weight": 0.1 * torch.randn(width, 2 * width),
        "embed_tokens.weight": deepseek.model.embed_tokens.weight.data.clone(),
        "shared_head.head.weight": deepseek.lm_head.weight.data.clone(),
    }
    prefix = f"model.layers.{deepseek.config.num_hidden_layers}."
    return deepseek.state_dict() | {prefix + name: w.bfloat16() for name, w in layer.items()}


def _with_vision_tower(text_settings: dict[str, Any]) -> dict[str, Any]:
    names = ("vision_start", "vision_end", "image", "video")
    first = _SPECIAL_TOKENS.index("<|vision_start|>")
    return {
        "text_config": text_settings,
        "vision_config": _VISION_TOWER | {"out_hidden_size": text_settings["hidden_size"]},
        "tie_word_embeddings": False,
        **{f"{name}_token_id": token for token, name in enumerate(names, first)},
    }


def _vision_processor(tokenizer: Any) -> Any:
    import transformers

    pixels = {"shortest_edge": 64 * 64, "longest_edge": 512 * 512}
    settings = {"size": pixels, "merge_size": 2, **_PATCHES}
    return transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**settings),
        video_processor=transformers.Qwen3VLVideoProcessor(**settings),
        tokenizer=tokenizer,
        chat_template=_CHAT_TEMPLATE,
    )


def _tokenizer() -> Any:
    """Encodes any text: it has a token for every byte, and pairs of letters fill the rest."""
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
