"""Small checkpoints, written without torch."""

import json

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "vocab_size": 512,
    "torch_dtype": "bfloat16",
}


def tensors(changed=None):
    """The same values on every host; `changed` names the one tensor that differs."""
    sizes = {"embed": 100_000, "k_proj": 20_000, "v_proj": 20_000, "norm": 64, "empty": 0}
    return {
        name: (np.arange(size) * (index + 1) + (name == changed)).astype("<i4")
        for index, (name, size) in enumerate(sizes.items())
    }


def write(folder, changed=None, name="model.safetensors", **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    save_file(tensors(changed), folder / name)
    return folder


def write_shards(folder, changed=None, stem="model", subfolder="."):
    (folder / subfolder).mkdir(parents=True, exist_ok=True)
    weights, where = tensors(changed), {}
    for number, (name, tensor) in enumerate(weights.items(), 1):
        where[name] = f"{subfolder}/{stem}-{number:05}-of-{len(weights):05}.safetensors"
        save_file({name: tensor}, folder / where[name])
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return folder


def write_adapter(folder, changed=None, alpha=16):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": alpha}))
    save_file(tensors(changed), folder / "adapter_model.safetensors")
    return folder


def write_hub_entry(cache, commit, changed=None):
    """`acme/tiny` in a Hugging Face cache, with `main` at this commit."""
    repository = cache / "models--acme--tiny"
    snapshot = write_shards(repository / "snapshots" / commit, changed)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    return snapshot
