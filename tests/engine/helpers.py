"""The oracle of the engine tests: a hit from us must equal, bit for bit, a hit on the device."""

import contextlib
import os
import random
import re
from pathlib import Path

import pytest

from lmcache_ascend.testing.connector import KV_TRANSFER_CONFIG, wipe_device_cache
from lmcache_ascend.testing.simulation import is_simulated
from lmcache_ascend.testing.store import PrivateStore

ROOT = Path(__file__).parents[2]
CHUNK = 256
FEW = {"max_tokens": 2, "ignore_eos": True}
INT8_ERROR = 0.75  # in a log-probability, against the same weights in float32
# Deadlines have tests of their own. Elsewhere a busy machine must not turn a hit into a miss.
PATIENT = {"LMCACHE_ASCEND_STRICT": "1", "LMCACHE_ASCEND_LOOKUP_TIMEOUT": "60"}


def connector_as(role):
    return KV_TRANSFER_CONFIG | {"kv_role": role}


def importing_env():
    """Lets a server import from tests/, and on the fake NPU spares its children their imports."""
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(ROOT)])
    fork = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"} if is_simulated() else {}
    return {"PYTHONPATH": path, **fork}


def restored_tokens(engine, prompt, **sampling):
    wipe_device_cache(engine)
    return engine.generate(prompt, **FEW | sampling).num_cached_tokens


def tokens(count, seed):
    return random.Random(seed).choices(range(10, 500), k=count)


@contextlib.contextmanager
def serving(start, model, env=None, pool_gib=0.25, **arguments):
    """An engine or server with a store of its own, which must be left with nothing held."""
    with contextlib.closing(PrivateStore(pool_gib)) as store:
        arguments.setdefault("kv_transfer_config", KV_TRANSFER_CONFIG)
        with start(model, env=store.env | PATIENT | (env or {}), **arguments) as engine:
            engine.store = store
            yield engine
            store.wait_until_idle()
            assert "KV caching is off" not in engine.read_log()


def assert_restored_exactly(engine, prompt, hit_tokens, first=None, **sampling):
    """Serves `first` (or the prompt) cold, then the prompt from the device and from the store."""
    sampling = FEW | sampling
    assert engine.generate(first or prompt, **sampling).num_cached_tokens == 0
    on_device = engine.generate(prompt, **sampling)
    wipe_device_cache(engine)
    restored = engine.generate(prompt, **sampling)
    assert (restored.num_cached_tokens, on_device.num_cached_tokens) == (hit_tokens, hit_tokens)
    assert restored.logprobs == on_device.logprobs, "the logprobs differ"
    return restored


def assert_matches_transformers(folder, completion, tolerance, lora=None):
    import torch
    import transformers
    from safetensors.torch import load_file

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    adapter = load_file(lora / "adapter_model.safetensors") if lora else {}
    for name in (name for name in adapter if "lora_A" in name):
        weight = model.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A", ""))
        weight.data += adapter[name.replace("lora_A", "lora_B")].float() @ adapter[name].float()
    tokens = torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]])
    with torch.no_grad():
        expected = model(tokens).logits[0, -len(completion.token_ids) :].log_softmax(-1)
    for row, candidates in zip(expected, completion.logprobs, strict=True):
        assert list(candidates.values()) == pytest.approx(
            row[list(candidates)].tolist(), abs=tolerance
        )


def metric(text, name, **labels):
    """The sum of the series of /metrics that have this name and these labels."""
    series = re.findall(rf"^{re.escape(name)}{{(.*)}} (\S+)$", text, re.MULTILINE)
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    return sum(float(value) for have, value in series if all(w in have for w in wanted))
