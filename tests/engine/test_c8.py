"""With any connector, upstream lets an engine with an int8 KV cache only prefill or only decode."""

from typing import NamedTuple

import pytest

from lmcache_ascend.testing.connector import wipe_device_cache
from lmcache_ascend.testing.engine import Completion
from lmcache_ascend.testing.process import ProcessError
from tests.engine.courier import Courier
from tests.engine.helpers import (
    CHUNK,
    INT8_ERROR,
    assert_matches_transformers,
    connector_as,
    serving,
    tokens,
)
from tests.engine.int8_courier import Int8Courier

pytestmark = pytest.mark.engine

PROMPT = tokens(CHUNK + 1, seed=1)  # the courier carries all but its last token
FOUR = {"max_tokens": 4, "ignore_eos": True}
LOADING_WEIGHTS = "Loading safetensors"


class Reference(NamedTuple):
    cold: Completion
    device_hit: Completion
    log: str


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("dense", quantization="C8")


@pytest.fixture(scope="module")
def no_connector(start_shared_engine, model):
    with start_shared_engine(model) as engine:
        cold, device_hit = engine.generate(PROMPT, **FOUR), engine.generate(PROMPT, **FOUR)
        return Reference(cold, device_hit, engine.read_log())


def beside(courier, role):
    theirs = {"kv_connector": courier.__name__, "kv_connector_module_path": courier.__module__}
    children = [theirs | {"kv_role": role}, connector_as(role)]
    return {
        "kv_connector": "MultiConnector",
        "kv_role": role,
        "kv_connector_extra_config": {"connectors": children},
    }


def transferring(**params):
    return {"extra_args": {"kv_transfer_params": params}}


def test_with_no_connector_it_answers_as_the_float_model_does(no_connector, tiny_model):
    assert no_connector.device_hit.num_cached_tokens == CHUNK
    assert_matches_transformers(tiny_model("dense"), no_connector.cold, INT8_ERROR)
    assert_matches_transformers(tiny_model("dense"), no_connector.device_hit, INT8_ERROR)


def test_our_connector_alone_stops_start_up_before_the_weights_load(
    private_store, start_engine, model, no_connector, tmp_path
):
    with pytest.raises(ProcessError, match=r"LMCacheAscendConnectorV1Dynamic.*\bC8\b"):
        start_engine(model, kv_transfer_config=connector_as("kv_producer"))
    (log,) = tmp_path.glob("*/vllm.log")
    assert LOADING_WEIGHTS in no_connector.log
    assert LOADING_WEIGHTS not in log.read_text()


def test_the_halves_of_a_deployment_answer_as_one_engine_does(
    private_store, start_engine, model, no_connector, tmp_path
):
    with serving(start_engine, model, kv_transfer_config=beside(Courier, "kv_producer")) as prefill:
        cold = prefill.generate(PROMPT, max_tokens=1, **transferring(do_remote_decode=True))
        assert cold.logprobs == no_connector.cold.logprobs[:1]

        longer = PROMPT + tokens(8, seed=2)
        device_hit = prefill.generate(longer, max_tokens=1)
        wipe_device_cache(prefill)
        restored = prefill.generate(longer, max_tokens=1)
        assert restored == device_hit and restored.num_cached_tokens == CHUNK

        # A hit that left one token would make a decode step, where this engine skips attention.
        wipe_device_cache(prefill)
        assert prefill.generate(PROMPT, max_tokens=1) == cold

    (parcel,) = tmp_path.glob("*/*.pt")
    decode = start_engine(model, kv_transfer_config=beside(Int8Courier, "kv_consumer"))
    sent = transferring(do_remote_prefill=True, file=str(parcel))
    assert decode.generate(PROMPT, **FOUR, **sent) == no_connector.device_hit
    assert "KV caching is off" in decode.read_log()  # since it cannot prefill what a hit leaves
