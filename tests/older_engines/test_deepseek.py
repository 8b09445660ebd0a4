"""DeepSeek at TP=2 on the release's model runner, with and without torchair and AscendScheduler.

The cases hold every pair of mode, scheduler and connector. EVERY_DEPLOYMENT=1 runs every
combination of those, each with both kinds of weights.
"""

import itertools
import os
import random
from functools import cache
from typing import NamedTuple

import pytest

from lmcache_ascend.integration.vllm.compat.releases import WORKER_0_9_2
from lmcache_ascend.testing.connector import ENGINE_CONNECTOR, KV_TRANSFER_CONFIG, wipe_device_cache
from lmcache_ascend.testing.device import Npu
from lmcache_ascend.testing.engine import Completion
from lmcache_ascend.testing.process import ProcessError
from tests.older_engines.deployment import IS_0_9_2, Deployment

pytestmark = [pytest.mark.engine, pytest.mark.fake_npu]

CONNECTORS = {
    "default": KV_TRANSFER_CONFIG | {"kv_role": "kv_both"},
    "engine": ENGINE_CONNECTOR | {"kv_role": "kv_both"},
}
CHUNK = 256
SHORT, LONG, CHUNK_AND_ONE = (
    random.Random(length).choices(range(10, 500), k=length) for length in (6, 300, CHUNK + 1)
)
FEW_MORE = LONG[: CHUNK + 9]  # so few new tokens take another path on 0.9.2rc1
SAMPLING = {"max_tokens": 3, "logprobs": 20, "ignore_eos": True}
# Batches that are split differently round differently, by at most this much of a log-probability.
ROUNDING = 0.25

PRODUCTION = Deployment(torchair=True, ascend_scheduler=True, quantization="W8A8")
CASES = [
    (PRODUCTION, "default"),
    (Deployment(torchair=True, ascend_scheduler=False, quantization="W8A8"), "engine"),
    (Deployment(torchair=False, ascend_scheduler=True, quantization=None), "engine"),
    (Deployment(torchair=False, ascend_scheduler=False, quantization=None), "default"),
]
if os.environ.get("EVERY_DEPLOYMENT"):
    _choices = itertools.product([True, False], [True, False], ["W8A8", None])
    CASES = list(itertools.product(itertools.starmap(Deployment, _choices), CONNECTORS))


class Answers(NamedTuple):
    few_more: Completion
    short: Completion
    long: Completion
    chunk_and_one: Completion
    device_hit: Completion  # the long prompt again


@pytest.fixture(scope="module")
def with_no_connector(start_shared_engine, tiny_model):
    """A deployment's `Answers`. The scheduler does not change them, so one engine serves both."""

    @cache
    def answers(deployment):
        model = tiny_model("deepseek", quantization=deployment.quantization)
        with start_shared_engine(model, **deployment.line_for_hits(model)) as engine:
            few_more = engine.generate(FEW_MORE, **SAMPLING)
            assert engine.reset_prefix_cache()
            prompts = SHORT, LONG, CHUNK_AND_ONE, LONG
            found = Answers(few_more, *(engine.generate(prompt, **SAMPLING) for prompt in prompts))
        assert found.device_hit.num_cached_tokens == CHUNK
        assert distance(found.device_hit, found.long) < ROUNDING
        return found

    return lambda deployment: answers(deployment._replace(ascend_scheduler=False))


def distance(answer, expected):
    """The largest change in log-probability among the five likeliest first tokens."""
    found = answer.logprobs[0]
    likeliest = itertools.islice(expected.logprobs[0].items(), 5)
    return max(abs(found.get(token, min(found.values())) - value) for token, value in likeliest)


def scheduler_name(llm):
    return type(llm.llm_engine.engine_core.engine_core.scheduler).__name__


def deployment_in(worker):
    """Whether torchair has the model and ran the last step, and the experts' data type."""
    runner = worker.model_runner
    layers = worker.vllm_config.compilation_config.static_forward_context
    attention = layers["model.layers.1.self_attn.attn"].impl
    is_compiled = getattr(runner, "torchair_compiled_model", None) is not None
    experts = runner.model.model.layers[1].mlp.experts.w13_weight
    return is_compiled, getattr(attention, "running_in_graph", False), str(experts.dtype)


def lose_the_second_ranks_loads(worker):
    Npu().set(silent_launch=worker.rank)


@pytest.mark.parametrize(("deployment", "connector"), CASES, ids=str)
def test_six_tokens_and_then_a_long_prompt_twice(
    private_store, start_engine, tiny_model, with_no_connector, deployment, connector
):
    expected = with_no_connector(deployment)
    model = tiny_model("deepseek", quantization=deployment.quantization)
    engine = start_engine(model, **deployment.line_for_hits(model, CONNECTORS[connector]))
    assert engine.generate(SHORT, **SAMPLING) == expected.short
    assert engine.generate(LONG, **SAMPLING) == expected.long
    assert engine.generate(CHUNK_AND_ONE, **SAMPLING) == expected.chunk_and_one
    wipe_device_cache(engine)
    restored = engine.generate(LONG, **SAMPLING)
    assert restored.num_cached_tokens == CHUNK
    if IS_0_9_2 and deployment.ascend_scheduler and not deployment.torchair:
        assert restored.token_ids == expected.long.token_ids  # the reference rounds otherwise
        assert distance(restored, expected.long) < ROUNDING
    else:
        assert restored == expected.device_hit

    assert engine.call(scheduler_name) == deployment.scheduler
    dtype = "torch.int8" if deployment.quantization else "torch.bfloat16"
    in_use = deployment.torchair, deployment.torchair, dtype
    assert engine.collective_rpc(deployment_in) == [in_use, in_use]

    # One token after a hit is a decode, which 0.9.2rc1's torchair cannot batch with a prefill.
    wipe_device_cache(engine)
    first, second = engine.generate_batch([CHUNK_AND_ONE, LONG], **SAMPLING)
    assert first.num_cached_tokens == (0 if IS_0_9_2 and deployment.torchair else CHUNK)
    assert second.num_cached_tokens == CHUNK
    assert distance(first, expected.chunk_and_one) < ROUNDING
    assert distance(second, expected.long) < ROUNDING

    # The device has the first block, and the cache has the second.
    wipe_device_cache(engine)
    engine.generate(LONG[:200], max_tokens=1)
    mixed = engine.generate(FEW_MORE, **SAMPLING)
    assert mixed.num_cached_tokens == CHUNK
    assert distance(mixed, expected.few_more) < ROUNDING

    # The comparisons above can fail.
    wipe_device_cache(engine)
    engine.collective_rpc(lose_the_second_ranks_loads)
    unloaded = engine.generate(LONG, **SAMPLING)
    assert unloaded.num_cached_tokens == CHUNK
    assert distance(unloaded, expected.long) > 2 * ROUNDING


def test_with_no_connector_the_plain_line_cannot_take_a_hit(
    start_engine, tiny_model, with_no_connector
):
    """This is upstream alone. Its cold answers also show that the additions change none."""
    expected = with_no_connector(PRODUCTION)
    model = tiny_model("deepseek", quantization=PRODUCTION.quantization)
    engine = start_engine(model, **PRODUCTION.plain_line(model), enable_prefix_caching=True)
    assert engine.generate(SHORT, **SAMPLING) == expected.short
    assert engine.generate(LONG, **SAMPLING) == expected.long
    if IS_0_9_2:
        with pytest.raises(ProcessError, match="'tuple' object has no attribute 'size'"):
            engine.generate(LONG, **SAMPLING)
    else:
        device_hit = engine.generate(LONG, **SAMPLING)
        assert device_hit.num_cached_tokens == CHUNK
        assert distance(device_hit, expected.long) > 2 * ROUNDING


def test_with_a_connector_the_plain_line_answers_and_names_what_to_add(
    private_store, start_engine, tiny_model, with_no_connector
):
    expected = with_no_connector(PRODUCTION)
    model = tiny_model("deepseek", quantization=PRODUCTION.quantization)
    line = PRODUCTION.plain_line(model, CONNECTORS["default"])
    engine = start_engine(model, **line, enable_prefix_caching=False)
    assert engine.generate(SHORT, **SAMPLING) == expected.short
    assert [engine.generate(LONG, **SAMPLING) for _ in range(2)] == 2 * [expected.long]
    cure = f"--worker-cls {WORKER_0_9_2}" if IS_0_9_2 else '"enable_chunked_prefill": true'
    assert cure in engine.read_log()
