"""Model configurations with real head sizes and hardly any weights, one for each cache layout."""

import importlib.metadata
import json
from dataclasses import dataclass, field

from packaging.version import Version

SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "max_position_embeddings": 65536,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
}
EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
DENSE = SMALL | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "num_key_value_heads": 2,
    "head_dim": 128,
}
LLAMA = DENSE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
EAGLE3 = LLAMA | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "num_hidden_layers": 1,
    "num_key_value_heads": 4,
    "draft_vocab_size": 512,
}
MLA = SMALL | EXPERTS
MLA |= {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 1,
}
SPARSE = MLA | {
    "model_type": "deepseek_v32",
    "architectures": ["DeepseekV32ForCausalLM"],
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 8,
}
WINDOW = DENSE | {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 128,
    "sliding_window": 300,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": True,
}
SHARING = WINDOW | {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 256,
    "hidden_size_per_layer_input": 0,
}
RECURRENT = DENSE | {
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_hidden_layers": 3,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_conv_kernel_dim": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
COMPRESSED = SMALL | EXPERTS
COMPRESSED |= {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "compress_rope_theta": 160000.0,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 64,
    "o_lora_rank": 64,
    "o_groups": 8,
    "sliding_window": 128,
    "index_topk": 512,
    "index_head_dim": 128,
    "index_n_heads": 8,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 2,
    "num_hash_layers": 0,
    "num_nextn_predict_layers": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 10.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 1.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 65536,
    },
}
COMPRESSED_FLASH = COMPRESSED | {
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
}
_RINGS = COMPRESSED | {
    "model_type": "deepseek_v41",
    "architectures": ["DeepseekV41ForCausalLM"],
    "num_hidden_layers": 5,
    "compress_ratios": [0, 2, 2, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 64,
    "candidate_block_size": 8,
    "engram_layer_ids": [],
    "image_token_id": 5,
}
RINGS = _RINGS | {"text_config": _RINGS}
_MLP = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "self_attn.o_proj"]
DENSE_MODULES = _MLP + [f"self_attn.{name}_proj" for name in "qkv"]
_EXPERTS = [f"mlp.experts.{n}" for n in range(4)] + ["mlp.shared_experts"]
MLA_MODULES = _MLP + [f"{e}.{part}_proj" for e in _EXPERTS for part in ("gate", "up", "down")]
MLA_MODULES += [
    f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
]


@dataclass(frozen=True)
class Family:
    config: dict
    arguments: dict = field(default_factory=dict)  # of the engine
    role: str = "kv_both"
    draft: dict | None = None
    quantisation: dict | None = None  # ModelSlim's description
    environ: dict = field(default_factory=dict)

    def write(self, folder):
        """Writes the configuration files, and returns the engine's arguments."""
        arguments = {"model": _write(folder / "model", self.config), **self.arguments}
        if self.draft:
            draft = {"model": _write(folder / "draft", self.draft)}
            arguments["speculative_config"] = arguments["speculative_config"] | draft
        if self.quantisation:
            description = folder / "model" / "quant_model_description.json"
            description.write_text(json.dumps(self.quantisation))
            arguments["quantization"] = "ascend"
        return arguments


def _write(folder, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def unquantised_weights(modules, layers=2):
    names = [f"model.layers.{layer}.{module}" for layer in range(layers) for module in modules]
    return {f"{name}.weight": "FLOAT" for name in [*names, "model.embed_tokens", "lm_head"]}


def since(version):
    """Known without importing vLLM, so that collecting tests stays quick."""
    return Version(importlib.metadata.version("vllm")).release >= Version(version).release
