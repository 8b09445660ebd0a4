"""Each family of caches on a full engine, with the device's own prefix hit as the oracle."""

import hashlib

import pytest

from lmcache_ascend.testing import connector, models
from tests.engine.helpers import (
    CHUNK,
    FEW,
    assert_restored_exactly,
    restored_tokens,
    serving,
    tokens,
)

pytestmark = pytest.mark.engine


def test_mla_by_the_direct_route_without_async_scheduling(start_engine, tiny_model):
    env = {"LMCACHE_ASCEND_ROUTE": "direct"}
    with serving(start_engine, tiny_model("mla"), env, async_scheduling=False) as engine:
        assert_restored_exactly(engine, tokens(3 * CHUNK + 7, seed=1), 3 * CHUNK)
        assert connector.copy_path(engine) == ("direct", "kernel")


def test_sliding_windows_with_no_kernel(start_engine, tiny_model):
    env = {"LMCACHE_ASCEND_KERNEL_LIBRARY": "/nonexistent/library.so"}
    with serving(start_engine, tiny_model("window"), env) as engine:
        prompt = tokens(6 * CHUNK - 3, seed=1)
        first = prompt[: 5 * CHUNK] + tokens(CHUNK - 3, seed=2)
        assert_restored_exactly(engine, first[: 5 * CHUNK + 9], 5 * CHUNK)
        assert connector.copy_path(engine)[1] == "torch"

        answer = engine.generate(prompt, max_tokens=6, ignore_eos=True)
        assert restored_tokens(engine, prompt + answer.token_ids + [11]) == 6 * CHUNK

        # Resume points fell on chunks 1, 2, 4 and 5. The second request adds one where it parts.
        system = prompt[: 3 * CHUNK + 20]
        assert restored_tokens(engine, system + tokens(400, seed=3)) == 2 * CHUNK
        assert restored_tokens(engine, system + tokens(400, seed=4)) == 3 * CHUNK


def assert_the_answers_state_is_restored(engine, block):
    prompt = tokens(block - 3, seed=3)
    answer = engine.generate(prompt, max_tokens=6, ignore_eos=True)
    following = prompt + answer.token_ids + [11]
    on_device = engine.generate(following, **FEW)
    connector.wipe_device_cache(engine)
    restored = engine.generate(following, **FEW)
    assert (on_device.num_cached_tokens, restored.num_cached_tokens) == (block, block)
    assert restored.logprobs == on_device.logprobs


@pytest.mark.parametrize("kind", ["recurrent", "recurrent-moe"])
def test_recurrent_hybrids(start_engine, tiny_model, kind):
    block = 384
    with serving(start_engine, tiny_model(kind), enable_prefix_caching=True) as engine:
        assert f"The shortest possible hit is {block} tokens" in engine.read_log()
        prompt = tokens(2 * block + 9, seed=1)
        answer = assert_restored_exactly(engine, prompt, 2 * block)
        if kind == "recurrent":
            assert restored_tokens(engine, prompt + answer.token_ids + [11]) == 2 * block
            assert restored_tokens(engine, prompt[: block + 20] + tokens(block, seed=2)) == block
            assert_the_answers_state_is_restored(engine, block)


def block_digests(worker):
    """For each cache tensor, a digest of each of its first blocks."""
    import torch

    return [
        [hashlib.sha256(row.view(torch.uint8).numpy()).digest() for row in tensor[:32].cpu()]
        for tensor in connector.cache_tensors(worker)
    ]


def test_a_drafters_layer_is_restored_byte_for_byte(start_engine, tiny_model):
    drafter = {"method": "eagle", "model": str(tiny_model("draft")), "num_speculative_tokens": 2}
    arguments = {"speculative_config": drafter | {"enforce_eager": True}}
    with serving(
        start_engine, tiny_model("dense"), num_gpu_blocks_override=33, **arguments
    ) as engine:
        prompt = tokens(2 * CHUNK + 9, seed=1)
        engine.generate(prompt, **FEW)
        (computed,) = engine.collective_rpc(block_digests)
        assert restored_tokens(engine, prompt) == 2 * CHUNK
        (restored,) = engine.collective_rpc(block_digests)
        assert len(computed) == 2 * 5  # K and V of four layers and of the drafter's
        for before, after in zip(computed, restored, strict=True):
            assert len(set(before[1:5])) == 4
            assert set(before[1:5]) <= set(after)
        # The drafter's KV at a chunk's end depends on the token after it.
        assert restored_tokens(engine, [*prompt[: 2 * CHUNK], 9, 9]) == CHUNK


def test_an_adapter_counts_by_content(start_engine, tiny_model, tiny_lora):
    one, same, other = tiny_lora(seed=1), tiny_lora(seed=1), tiny_lora(seed=2)
    with serving(start_engine, tiny_model("dense"), enable_lora=True, max_lora_rank=8) as engine:
        prompt = tokens(CHUNK + 9, seed=1)
        assert_restored_exactly(engine, prompt, CHUNK, lora=one)
        assert restored_tokens(engine, prompt, lora=same) == CHUNK
        assert restored_tokens(engine, prompt, lora=other) == 0
        assert restored_tokens(engine, prompt) == 0


def test_images_count_by_content(start_engine, tiny_model):
    from PIL import Image

    def about(*colours):
        images = [Image.new("RGB", (512, 512), colour) for colour in colours]  # 256 tokens each
        text = models.IMAGE_PLACEHOLDER * 2 + "What is this?"
        return {"prompt": "Look. " + text, "multi_modal_data": {"image": images}}

    arguments = {"limit_mm_per_prompt": {"image": 2, "video": 0}, "mm_processor_cache_gb": 0}
    with serving(start_engine, tiny_model("vision"), **arguments) as engine:
        assert_restored_exactly(engine, about("red", "green"), 2 * CHUNK)
        assert restored_tokens(engine, about("red", "blue")) == CHUNK
        assert restored_tokens(engine, about("blue", "green")) == 0
