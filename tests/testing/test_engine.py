"""Unmodified vLLM and vllm-ascend on the device give the answers that transformers gives."""

import random

import psutil
import pytest
import torch

from lmcache_ascend.testing.device import Npu
from lmcache_ascend.testing.process import ProcessError

pytestmark = [pytest.mark.engine, pytest.mark.fake_npu]  # hardware has no float32 attention

PROMPT = random.Random(0).choices(range(8, 500), k=700)


def assert_matches_transformers(folder, completion, tolerance):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]])
    with torch.no_grad():
        expected = model(tokens).logits[0, -len(completion.token_ids) :].log_softmax(-1)
    for row, candidates in zip(expected, completion.logprobs, strict=True):
        assert list(candidates.values()) == pytest.approx(
            row[list(candidates)].tolist(), abs=tolerance
        )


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
