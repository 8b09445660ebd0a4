"""If vLLM renames what decides a key, caching goes off with the name in the log, and it serves."""

import sys
from typing import NamedTuple

import pytest
import torch
import vllm
from vllm import SamplingParams, config
from vllm.lora import request as lora
from vllm.multimodal import inputs
from vllm.v1 import kv_cache_interface, request

from lmcache_ascend.integration.vllm.compat import kv_cache
from lmcache_ascend.integration.vllm.compat.fields import Field, MissingField
from lmcache_ascend.testing.rig import Image
from lmcache_ascend.testing.rig.compat import build, since
from tests.integration.vllm.identity import checkpoints
from tests.releases.helpers import HIT, LONG, needs, warm

pytestmark = pytest.mark.slow


class Case(NamedTuple):
    module: object
    owner: str
    name: str
    since: str = "0"
    uses: str = ""  # what the engine and its request must have for the field to be read

    def __str__(self):
        return f"{self.owner}.{self.name}"


CASES = [
    Case(request, "Request", "cache_salt"),
    Case(request, "Request", "lora_request"),
    Case(request, "Request", "kv_transfer_params"),
    Case(request, "Request", "prompt_embeds", "0.11"),
    Case(request, "Request", "resumable", "0.18"),
    Case(request, "Request", "mm_features", "0.11", "image"),
    Case(inputs, "MultiModalFeatureSpec", "identifier", "0.11", "image"),
    Case(inputs, "MultiModalFeatureSpec", "mm_position", "0.11", "image"),
    Case(inputs, "PlaceholderRange", "is_embed", uses="image"),
    Case(vllm, "SamplingParams", "extra_args"),
    Case(lora, "LoRARequest", "lora_path", uses="lora"),
    Case(config, "LoRAConfig", "lora_dtype", uses="lora"),
    Case(config, "ModelConfig", "dtype"),
    Case(config, "ModelConfig", "quantization_config", "0.22"),
    Case(config, "ModelConfig", "model_weights", "0.18"),
    Case(config, "CacheConfig", "mamba_cache_dtype", "0.11"),
    Case(config, "AttentionConfig", "use_non_causal", "0.22"),
    Case(config, "ParallelConfig", "tensor_parallel_size"),
    Case(config, "ParallelConfig", "decode_context_parallel_size", "0.11"),
    Case(config, "ParallelConfig", "prefill_context_parallel_size", "0.18"),
    Case(config, "SpeculativeConfig", "draft_model_config", uses="draft"),
    Case(config, "VllmConfig", "num_hash_lookahead_tokens", "0.35"),
    Case(kv_cache_interface, "AttentionSpec", "num_kv_heads", "0.18"),
    Case(kv_cache_interface, "KVCacheGroup", "dcp_sharded", "0.35"),
]


def rename(monkeypatch, cls, name):
    """Takes an attribute from our integration. vLLM keeps it, as it would under a new name."""
    original = cls.__getattribute__

    def get(self, attribute):
        if attribute == name:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith("lmcache_ascend.integration"):
                raise AttributeError(name)
        return original(self, attribute)

    monkeypatch.setattr(cls, "__getattribute__", get)


@pytest.fixture
def repeat(start, tmp_path):
    """`repeat(uses)` sends a prompt twice, and gives the tokens restored the second time."""

    def repeat(uses):
        launch, options = {}, {}
        if uses == "image":
            options["images"] = [Image("photo", 800, 16)]
        elif uses == "lora":
            launch["enable_lora"] = True
            options["lora"] = lora.LoRARequest("sql", 1, str(checkpoints.write_adapter(tmp_path)))
        elif uses == "draft":
            launch["drafts"] = 1
        return warm(start(**launch), **options).generate(LONG, 2, **options).restored

    return repeat


@pytest.mark.parametrize("uses", sorted({case.uses for case in CASES}))
def test_the_installed_release_has_every_field_that_is_expected_of_it(repeat, uses):
    assert repeat(uses) == HIT


@pytest.mark.parametrize("case", [case for case in CASES if since(case.since)], ids=str)
def test_a_renamed_field_switches_caching_off(repeat, log, monkeypatch, case):
    rename(monkeypatch, getattr(case.module, case.owner), case.name)
    assert repeat(case.uses) == 0
    warnings = [line for line in log if line.startswith("WARNING") and "caching is off" in line]
    assert warnings and all(f"has no `{case.name}`" in line for line in warnings)


@needs("0.22", "kv_quant_mode")
def test_a_spec_that_has_lost_its_quantisation_is_refused():
    sizes = {"block_size": 16, "num_kv_heads": 1, "head_size": 8, "dtype": torch.int8}
    spec = build(kv_cache_interface.MLAAttentionSpec, cache_dtype_str="int8", **sizes)
    assert kv_cache.quantisation(spec) == {"cache_dtype_str": "int8"}
    del vars(spec)["kv_quant_mode"]
    with pytest.raises(MissingField, match="MLAAttentionSpec has no `kv_quant_mode`"):
        kv_cache.quantisation(spec)


@pytest.mark.parametrize("where", [{"since": 999}, {"until": 8}, {"only_on": "PoolingParams"}])
def test_a_field_has_its_default_where_it_is_not_expected(where):
    assert Field("novel", default=7, **where).of(SamplingParams()) == 7
