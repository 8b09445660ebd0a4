"""Unmodified vLLM and vllm-ascend on the device give the answers that transformers gives."""

import random

import psutil
import pytest

from lmcache_ascend.testing import environment
from lmcache_ascend.testing.device import Npu
from lmcache_ascend.testing.process import ProcessError
from tests.engine.helpers import assert_matches_transformers

pytestmark = [pytest.mark.engine, pytest.mark.fake_npu]  # hardware has no float32 attention

PROMPT = random.Random(0).choices(range(8, 500), k=700)


@pytest.fixture(scope="module")
def engine(start_shared_engine, tiny_model):
    return start_shared_engine(tiny_model("window"), dtype="float32", tensor_parallel_size=2)


def test_a_chunked_prefill_on_two_devices_matches_transformers(engine, tiny_model):
    assert engine.reset_prefix_cache()
    cold, warm = engine.generate(PROMPT), engine.generate(PROMPT)
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 640)
    assert_matches_transformers(tiny_model("window"), cold, 1e-3)
    assert_matches_transformers(tiny_model("window"), warm, 1e-3)


def test_functions_run_on_every_worker(engine):
    def describe(worker):
        return str(Npu().device), Npu().counters()["h2d_bytes"] > 0

    assert engine.collective_rpc(describe) == [("npu:0", True), ("npu:1", True)]


def test_an_exception_comes_back_and_the_engine_goes_on(engine):
    with pytest.raises(ProcessError, match="ZeroDivisionError"):
        engine.collective_rpc(lambda worker: 1 / 0)
    assert len(engine.generate("Any text will do: 你好").token_ids) == 8


def test_every_socket_is_on_loopback(engine):
    root = psutil.Process(engine.process.pid)
    sockets = [s for p in [root, *root.children(recursive=True)] for s in p.net_connections()]
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}


def test_an_adapter_matches_transformers_before_and_after_sleep(
    start_engine, tiny_model, tiny_lora
):
    model, lora = tiny_model("dense"), tiny_lora()
    engine = start_engine(
        model,
        env=environment(chip="a3"),
        enable_lora=True,
        max_loras=2,
        enable_sleep_mode=True,
        additional_config={"weight_nz_mode": 0},
    )
    plain, adapted = engine.generate(PROMPT), engine.generate(PROMPT, lora=lora)
    assert_matches_transformers(model, plain, 0.15)  # bfloat16 against float32
    assert_matches_transformers(model, adapted, 0.15, lora)
    assert plain.token_ids != adapted.token_ids

    def cache_is_poison(worker):
        keys = worker.model_runner.kv_caches[0]
        return bool(keys[0][1].isnan().all())

    assert engine.collective_rpc(cache_is_poison) == [False]
    engine.call(lambda llm: llm.sleep(level=1))
    assert engine.collective_rpc(cache_is_poison) == [True]
    engine.call(lambda llm: llm.wake_up())
    assert engine.generate(PROMPT, lora=lora) == adapted
