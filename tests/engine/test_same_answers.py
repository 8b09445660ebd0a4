"""Switching the connector on changes no answer. The oracle is the same engine with no connector.

A device hit cannot be that oracle, since upstream computes differently when any connector is set.
test_compiled.py and test_parallel.py make the same comparison with graphs.
"""

from typing import NamedTuple

import pytest

from lmcache_ascend.testing.connector import wipe_device_cache
from lmcache_ascend.testing.engine import Completion
from tests.engine.helpers import (
    CHUNK,
    INT8_ERROR,
    PATIENT,
    assert_matches_transformers,
    assert_restored_exactly,
    connector_as,
    serving,
    tokens,
)

pytestmark = pytest.mark.engine

PROMPT = tokens(CHUNK + 9, seed=1)
FOUR = {"max_tokens": 4, "ignore_eos": True}


class Answers(NamedTuple):
    cold: Completion
    device_hit: Completion
    restored: Completion
    first_turn: Completion  # its second decode step completes a chunk
    second_turn: Completion  # restores that chunk


def converse(engine, forget=wipe_device_cache):
    cold, device_hit = engine.generate(PROMPT, **FOUR), engine.generate(PROMPT, **FOUR)
    forget(engine)
    restored = engine.generate(PROMPT, **FOUR)
    question = tokens(CHUNK - 2, seed=2)
    # With drafts a key covers the token after its chunk, which the scheduler learns a step late.
    first_turn = engine.generate(question, max_tokens=5, ignore_eos=True)
    forget(engine)
    second_turn = engine.generate(question + first_turn.token_ids + tokens(8, seed=3), **FOUR)
    answers = Answers(cold, device_hit, restored, first_turn, second_turn)
    assert [answer.num_cached_tokens for answer in answers] == [0, CHUNK, CHUNK, 0, CHUNK]
    return answers


def converse_with_no_connector(engine, float_model):
    """Its hits are all on the device. Two engines that agreed on nonsense would prove nothing."""
    answers = converse(engine, forget=lambda engine: None)
    assert_matches_transformers(float_model, answers.cold, INT8_ERROR)
    return answers


def test_w8a8_mix_as_a_producer_and_then_as_both(start_engine, tiny_model):
    def warnings(engine):
        lines = engine.read_log().splitlines()
        return [line for line in lines if "W8A8_MIX" in line and "kv_producer" in line]

    model = tiny_model("dense", quantization="W8A8_MIX")
    with start_engine(model) as engine:
        expected = converse_with_no_connector(engine, tiny_model("dense"))
    with serving(start_engine, model, kv_transfer_config=connector_as("kv_producer")) as producer:
        assert converse(producer) == expected
        assert not warnings(producer)

        # Upstream quantises a consumer's activations in another way, so the two share no KV.
        env = producer.store.env | PATIENT
        with start_engine(model, env=env, kv_transfer_config=connector_as("kv_both")) as both:
            restored = assert_restored_exactly(both, PROMPT, CHUNK, **FOUR)
            assert restored.logprobs != expected.restored.logprobs
            assert len(warnings(both)) == 1


def test_pooling(start_engine, tiny_model):
    model, pooling = tiny_model("dense"), {"runner": "pooling", "convert": "embed"}
    with start_engine(model, **pooling) as engine:
        cold, device_hit = engine.embed(PROMPT), engine.embed(PROMPT)
    assert (cold.num_cached_tokens, device_hit.num_cached_tokens) == (0, CHUNK)
    ours = connector_as("kv_producer")
    with serving(start_engine, model, kv_transfer_config=ours, **pooling) as engine:
        assert (engine.embed(PROMPT), engine.embed(PROMPT)) == (cold, device_hit)
        wipe_device_cache(engine)
        assert engine.embed(PROMPT) == device_hit
