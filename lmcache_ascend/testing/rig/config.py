"""Turns launch arguments into a VllmConfig through vLLM and the real Ascend platform."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from vllm import EngineArgs, ModelRegistry
from vllm.config import KVTransferConfig
from vllm.plugins import load_general_plugins

from lmcache_ascend.integration.vllm import plugin
from lmcache_ascend.testing.rig.requests import VOCABULARY, digest

OURS = {
    "kv_connector": plugin.NAME,
    "kv_connector_module_path": plugin.MODULE,
    "kv_role": "kv_both",
}

_ARCHITECTURE = "StandInForCausalLM"
DENSE = {
    "model_type": "llama",
    "hidden_size": 64,
    "head_dim": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 1024,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}


def multi(*children: Mapping[str, Any], kv_role: str = "kv_both") -> dict[str, Any]:
    """The transfer config of a MultiConnector with these children."""
    return {
        "kv_connector": "MultiConnector",
        "kv_role": kv_role,
        "kv_connector_extra_config": {"connectors": [dict(child) for child in children]},
    }


def write_model(
    folder: Path,
    model: Mapping[str, Any],
    weights: int,
    quant_description: Mapping[str, Any] | None = None,
) -> None:
    common = {
        "architectures": [_ARCHITECTURE],
        "num_hidden_layers": 8,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 2**20,
        "torch_dtype": "bfloat16",
    }
    (folder / "config.json").write_text(json.dumps(common | dict(model)))
    if quant_description is not None:
        (folder / "quant_model_description.json").write_text(json.dumps(dict(quant_description)))
    values = np.array([digest(weights) % 2**20], dtype=np.float32)
    save_file({"weight": values}, folder / "model.safetensors")


def make_config(
    folder: Path, connector: Mapping[str, Any] | None, drafts: int, launch: Mapping[str, Any]
) -> Any:
    _register_stand_in()
    arguments = {
        "model": str(folder),
        "served_model_name": "stand-in",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "distributed_executor_backend": "mp",
        "max_model_len": 4096,
        "max_num_batched_tokens": 4096,
        "max_num_seqs": 16,
        "kv_transfer_config": KVTransferConfig(**connector) if connector else None,
        **launch,
    }
    # The platform keeps its part of the configuration in a global.
    arguments["additional_config"] = {"refresh": True, **launch.get("additional_config", {})}
    if drafts:
        drafter = {"method": "eagle", "model": str(folder), "num_speculative_tokens": drafts}
        arguments.setdefault("speculative_config", drafter)
    return EngineArgs(**arguments).create_engine_config()


class StandIn(torch.nn.Module):
    """The model's class, which vLLM only inspects. A real one would cost a subprocess."""

    supports_pp = True
    supports_lora = True
    packed_modules_mapping: Mapping[str, Any] = {}
    embedding_modules: Mapping[str, Any] = {}
    embedding_padding_modules: tuple[str, ...] = ()

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        raise NotImplementedError

    def forward(self, input_ids: Any, positions: Any, intermediate_tensors: Any = None) -> None: ...

    def compute_logits(self) -> None: ...

    def embed_input_ids(self) -> None: ...

    def get_input_embeddings(self) -> None: ...

    def make_empty_intermediate_tensors(self) -> None: ...


@cache
def _register_stand_in() -> None:
    load_general_plugins()
    for name in (_ARCHITECTURE, f"Eagle{_ARCHITECTURE}"):
        ModelRegistry.register_model(name, StandIn)
