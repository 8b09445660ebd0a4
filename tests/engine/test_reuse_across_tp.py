"""Engines at TP=1 and TP=2 on one store. The first also serves as the test of blocking loads."""

import hashlib

import pytest

from lmcache_ascend.testing import connector
from lmcache_ascend.testing.device import Npu
from tests.engine.helpers import (
    CHUNK,
    FEW,
    PATIENT,
    assert_restored_exactly,
    importing_env,
    serving,
    tokens,
)

pytestmark = pytest.mark.engine

REUSE = {"LMCACHE_ASCEND_REUSE_ACROSS_TP": "1"}


def arguments():
    return {"dtype": "float32" if Npu().is_fake else "auto", "num_gpu_blocks_override": 33}


@pytest.fixture(scope="module")
def one_rank(start_shared_engine, tiny_model):
    env, model = REUSE | {"LMCACHE_ASCEND_BLOCKING_LOADS": "1"}, tiny_model("dense")
    with serving(start_shared_engine, model, env, async_scheduling=True, **arguments()) as engine:
        yield engine


def test_blocking_loads_under_async_scheduling(one_rank):
    assert "with sync loads" in one_rank.read_log()
    assert_restored_exactly(one_rank, tokens(3 * CHUNK + 7, seed=1), 3 * CHUNK)


def head_digests(worker):
    """For each of the rank's heads and each cache tensor, the digests of the blocks with KV."""
    import torch

    def digests(blocks):
        full = [block for block in blocks if not (block == 7).any()]  # what a wipe writes
        return {hashlib.sha256(b.contiguous().view(torch.uint8).numpy()).digest() for b in full}

    tensors = [tensor[1:].cpu() for tensor in connector.cache_tensors(worker)]
    return [[digests(t[:, :, head]) for t in tensors] for head in range(tensors[0].shape[2])]


def kv_by_head(engine):
    return [head for rank in engine.collective_rpc(head_digests) for head in rank]


def test_each_size_restores_the_others_bytes_and_answers_as_it_would_alone(
    one_rank, start_engine, tiny_model
):
    two_ranks = start_engine(
        tiny_model("dense"),
        env=one_rank.store.env | PATIENT | REUSE | importing_env(),
        kv_transfer_config=connector.KV_TRANSFER_CONFIG,
        tensor_parallel_size=2,
        **arguments(),
    )
    assert two_ranks.read_log().count("KV is stored by head") == 1
    for seed, (saver, loader) in enumerate([(one_rank, two_ranks), (two_ranks, one_rank)], 2):
        prompt = tokens(2 * CHUNK + 9, seed)
        alone = loader.generate({"prompt_token_ids": prompt, "cache_salt": "alone"}, **FEW)
        for engine in saver, loader:
            connector.wipe_device_cache(engine)
        assert saver.generate(prompt, **FEW).num_cached_tokens == 0
        one_rank.store.wait_until_idle()
        restored = loader.generate(prompt, **FEW)
        assert (alone.num_cached_tokens, restored.num_cached_tokens) == (0, 2 * CHUNK)

        saved = kv_by_head(saver)
        assert [[len(blocks) for blocks in head] for head in saved] == [[4] * 8] * 2
        assert kv_by_head(loader) == saved
        best, expected = (max(answer.logprobs[0].values()) for answer in (restored, alone))
        assert best == pytest.approx(expected, abs=1e-3 if Npu().is_fake else 0.1)
