"""Quantises a tiny checkpoint into the format of ModelSlim, Huawei's quantisation tool.

The recipe is that of the published DeepSeek checkpoints: attention's projections take the scheme
that was asked for, feed-forward layers and experts take W8A8_DYNAMIC, and the rest stays float.
"""

import json
import re
from pathlib import Path
from typing import Any

QUANTIZATIONS = ("W8A8", "W8A8_MIX", "C8")

# MLA folds kv_b_proj into other products, so that projection stays float.
_ATTENTION = re.compile(r".*\.self_attn\.(?!kv_b_proj)\w+_proj\w*\.weight")
_FEED_FORWARD = re.compile(r".*\.mlp\..*_proj\.weight")

# The int8 scale. It needs no calibration, since activations, keys and values lie within about ±5.
_STEP = 5 / 127
# The offset is not zero, so that an operator which ignores the offset gives a wrong answer.
_INPUT_OFFSET = 3

Weights = dict[str, Any]


def quantize(folder: Path, quantization: str) -> None:
    """Rewrites the folder's weights, and describes them in quant_model_description.json.

    "C8" is W8A8 with an int8 KV cache, as in Qwen3-32B-w8a8c8.
    """
    from safetensors.torch import load_file, save_file

    scheme = "W8A8" if quantization == "C8" else quantization
    description = {"model_quant_type": scheme}
    weights: Weights = {}

    def add(layer: str, tensors: Weights, label: str) -> None:
        for name, tensor in tensors.items():
            weights[f"{layer}.{name}"], description[f"{layer}.{name}"] = tensor, label

    for name, weight in load_file(folder / "model.safetensors").items():
        layer, _, leaf = name.rpartition(".")
        if _ATTENTION.fullmatch(name):
            add(layer, _static(weight), scheme)
        elif _FEED_FORWARD.fullmatch(name):
            add(layer, _dynamic(weight), "W8A8_DYNAMIC")
        else:
            add(layer, {leaf: weight}, "FLOAT")
        if quantization == "C8" and name.endswith(("k_proj.weight", "v_proj.weight")):
            add(layer, _int8_cache(weight), "C8")
            description["kv_cache_type"] = "C8"
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "quant_model_description.json").write_text(json.dumps(description, indent=1))


def _dynamic(weight: Any) -> Weights:
    """A scale for each output channel. The engine finds a scale for each token as it runs."""
    scale = weight.abs().amax(1, keepdim=True) / 127
    return {
        "weight": (weight.float() / scale).round().clamp(-127, 127).char(),
        "weight_scale": scale,
        "weight_offset": scale.new_zeros(scale.shape),
    }


def _static(weight: Any) -> Weights:
    """Adds one scale and offset for all tokens, and the bias that cancels that offset."""
    tensors, input_scale = _dynamic(weight), weight.new_tensor([_STEP])
    return tensors | {
        "input_scale": input_scale,
        "input_offset": weight.new_tensor([_INPUT_OFFSET]).char(),
        "deq_scale": tensors["weight_scale"].flatten().float() * input_scale.float(),
        "quant_bias": (-_INPUT_OFFSET * tensors["weight"].sum(1)).int(),
    }


def _int8_cache(weight: Any) -> Weights:
    """Scales differ by channel, so that a cache read in the wrong order gives a wrong answer."""
    import torch

    scale = _STEP * torch.linspace(1, 1.5, len(weight))
    return {
        "kv_cache_scale": scale.to(weight.dtype),
        "kv_cache_offset": weight.new_zeros(len(weight)),
    }
