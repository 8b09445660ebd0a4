"""The main path on one shared engine: async scheduling, chunked prefill and prefix caching."""

import pytest

from lmcache_ascend.testing import connector
from lmcache_ascend.testing.connector import copy_path, wipe_device_cache
from lmcache_ascend.testing.device import Npu
from tests.engine.helpers import (
    CHUNK,
    FEW,
    assert_restored_exactly,
    restored_tokens,
    serving,
    tokens,
)

pytestmark = [pytest.mark.engine, pytest.mark.basic]

BYTES_PER_TOKEN = 4 * 2 * 2 * 64 * 2  # layers, K and V, heads, head size, bfloat16
DEVICE_BLOCKS = 17  # of 128 tokens, one of them vLLM's null block


@pytest.fixture(scope="module")
def shared(start_shared_engine, tiny_model):
    with serving(
        start_shared_engine,
        tiny_model("dense"),
        max_model_len=2048,
        num_gpu_blocks_override=DEVICE_BLOCKS,
        enable_prompt_embeds=True,
        enable_sleep_mode=True,
        additional_config={"weight_nz_mode": 0},
    ) as engine:
        yield engine


@pytest.fixture
def engine(shared):
    yield shared
    shared.store.wait_until_idle()
    wipe_device_cache(shared)  # which vLLM refuses while a block is held


@pytest.mark.fake_npu
def test_a_repeat_is_restored_exactly_by_the_kernel(engine):
    engine.collective_rpc(lambda worker: Npu().reset_counters())
    assert_restored_exactly(engine, tokens(4 * CHUNK + 9, seed=1), 4 * CHUNK)
    (counters,) = engine.collective_rpc(lambda worker: Npu().counters())
    assert counters["kernel_bytes"] == 2 * 4 * CHUNK * BYTES_PER_TOKEN  # saved once, loaded once
    assert copy_path(engine) == ("staged", "kernel")
    assert engine.read_log().count("KV is copied by the staged route with the kernel copier") == 1


@pytest.mark.parametrize("length", [1, 6, CHUNK, 2 * CHUNK - 1, 2 * CHUNK, 2 * CHUNK + 1])
def test_prompts_around_a_chunk_boundary(engine, length):
    hit = (length - 1) // CHUNK * CHUNK
    prompt = tokens(length, seed=length)
    # The device's blocks are shorter than a chunk: another ending keeps its hit as short as ours.
    first = prompt[:hit] + tokens(length - hit, seed=-length - 5000)
    assert_restored_exactly(engine, prompt, hit, first)


def test_a_load_continues_a_device_hit_that_ends_inside_a_chunk(engine):
    prompt = tokens(3 * CHUNK + 5, seed=2)
    expected = assert_restored_exactly(engine, prompt, 3 * CHUNK)
    engine.generate(tokens(13 * 128 - 8, seed=3), **FEW)  # evicts all but the first 3 blocks
    hits_before = engine.store.status().hit_tokens["memory"]
    assert engine.generate(prompt, **FEW) == expected
    engine.store.wait_for(lambda status: status.hit_tokens["memory"] == hits_before + 3 * 128)


def test_the_next_turn_of_a_chat_hits_the_generated_tokens(engine):
    prompt = tokens(2 * CHUNK - 3, seed=4)
    answer = engine.generate(prompt, max_tokens=6, ignore_eos=True)
    follow_up = prompt + answer.token_ids + tokens(20, seed=5)
    on_device = engine.generate(follow_up, **FEW, extra_args=skip_save())
    wipe_device_cache(engine)
    assert engine.generate(follow_up, **FEW) == on_device
    assert on_device.num_cached_tokens == 2 * CHUNK


@pytest.mark.fake_npu
@pytest.mark.parametrize("burst", ["n", "beam search"])
def test_the_sequences_of_one_request_load_their_prompt_once(engine, burst):
    def answer(llm, prompt):
        from vllm.sampling_params import BeamSearchParams, SamplingParams

        if burst == "n":
            (result,) = llm.generate(prompt, SamplingParams(n=4, seed=1, max_tokens=3))
            return [list(output.token_ids) for output in result.outputs]
        (result,) = llm.beam_search([prompt], BeamSearchParams(beam_width=4, max_tokens=3))
        return [sequence.tokens[-3:] for sequence in result.sequences]

    prompt = {"prompt_token_ids": tokens(2 * CHUNK + 5, seed=burst)}
    engine.generate(prompt, **FEW)
    on_device = engine.call(answer, prompt)
    wipe_device_cache(engine)
    engine.collective_rpc(lambda worker: Npu().reset_counters())
    assert engine.call(answer, prompt) == on_device and len(on_device) == 4
    (counters,) = engine.collective_rpc(lambda worker: Npu().counters())
    assert counters["kernel_bytes"] == 2 * CHUNK * BYTES_PER_TOKEN


def skip_save():
    return {"kv_transfer_params": {"lmcache.skip_save": True}}


def test_a_request_can_ask_not_to_be_saved(engine):
    prompt = tokens(CHUNK + 1, seed=6)
    engine.generate(prompt, **FEW, extra_args=skip_save())
    assert restored_tokens(engine, prompt) == 0


def test_a_salt_parts_equal_prompts(engine):
    prompt = {"prompt_token_ids": tokens(CHUNK + 1, seed=7), "cache_salt": "盐" * 40}
    assert_restored_exactly(engine, prompt, CHUNK)
    assert restored_tokens(engine, prompt | {"cache_salt": "pepper"}) == 0


def test_prompt_embeddings_count_by_content(engine):
    import torch

    def embeddings(seed):
        rows = torch.randn(CHUNK + 1, 128, generator=torch.Generator().manual_seed(seed))
        return {"prompt_embeds": rows.bfloat16()}

    assert_restored_exactly(engine, embeddings(1), CHUNK)
    assert restored_tokens(engine, embeddings(2)) == 0


def test_prompt_logprobs_get_a_real_prefill(engine):
    prompt = tokens(CHUNK + 1, seed=8)
    engine.generate(prompt, **FEW)
    assert restored_tokens(engine, prompt, prompt_logprobs=1) == 0
    assert restored_tokens(engine, prompt) == CHUNK


@pytest.mark.parametrize("how", ["reset", "sleep"])
def test_a_reset_or_a_sleep_makes_earlier_entries_miss_and_deletes_none(engine, how):
    prompt = tokens(CHUNK + 1, seed=how)
    engine.generate(prompt, **FEW)
    objects = engine.store.wait_until_idle().objects
    if how == "reset":
        assert engine.reset_prefix_cache(reset_connector=True)
    else:
        engine.call(lambda llm: (llm.sleep(1), llm.wake_up()))
    assert_restored_exactly(engine, prompt, CHUNK)
    assert engine.store.wait_until_idle().objects == objects + 1


def test_control_one_damaged_block_fails_the_check(engine):
    def damage_the_next_load(worker):
        npu = connector.worker_side().npu

        def load(pool, copies, after, fallback=False):
            del npu.load
            first = copies[0]  # its first block is left as the wipe left it
            rest = first.offset + 128 * BYTES_PER_TOKEN
            copies = [first._replace(block_ids=first.block_ids[1:], offset=rest), *copies[1:]]
            return npu.load(pool, copies, after, fallback)

        npu.load = load

    engine.collective_rpc(damage_the_next_load)
    with pytest.raises(AssertionError, match="the logprobs differ"):
        assert_restored_exactly(engine, tokens(2 * CHUNK + 1, seed=9), 2 * CHUNK)


@pytest.mark.fake_npu
@pytest.mark.parametrize("waits", [True, False], ids=["as_built", "control_without_the_wait"])
def test_a_step_that_reuses_blocks_waits_for_their_save(engine, waits):
    def hold_saves_back(worker):
        Npu().set(patience=1 << 30)  # they run only once a stream waits for them
        if not waits:
            connector.worker_side().saves.fence = lambda saves: None

    def let_saves_run(worker):
        Npu().set(patience=2)
        vars(connector.worker_side().saves).pop("fence", None)

    prompt = tokens(2 * CHUNK + 1, seed=f"reused {waits}")
    engine.collective_rpc(hold_saves_back)
    engine.generate(prompt, **FEW)
    on_device = engine.generate(prompt, **FEW, extra_args=skip_save())
    engine.generate(tokens(2040, seed=10), **FEW, extra_args=skip_save())  # takes every block
    engine.collective_rpc(let_saves_run)
    wipe_device_cache(engine)
    restored = engine.generate(prompt, **FEW)
    assert restored.num_cached_tokens == on_device.num_cached_tokens == 2 * CHUNK
    assert (restored.logprobs == on_device.logprobs) == waits
