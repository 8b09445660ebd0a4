"""A full pool that serves one engine adds to its device's cache, and does not repeat it."""

import random

import pytest

from lmcache_ascend.testing.rig import DENSE, OURS, Caches, multi, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import each, needs
from tests.releases.neighbour import UnorderedNeighbour
from tests.releases.router import Router, publishing
from tests.releases.schedulers import STOCK

pytestmark = [pytest.mark.slow, needs("0.22", "the connector's view of vLLM's free blocks")]

MODEL = DENSE | {"head_dim": 64}
HIT, POOL_PROMPTS = 1024, 12  # the device holds as many
PROMPTS = [prompt(HIT + 6, seed) for seed in range(17)]


@pytest.fixture
def small(private_store, start):
    """Starts an engine on a store of its own, and fills the device and the pool."""

    def start_small(*scheduler, policy="auto", ranks=1, **options):
        environ = private_store.env | {
            "LMCACHE_MAX_LOCAL_CPU_SIZE": str(POOL_PROMPTS * HIT * 1024 / 2**30 / ranks),
            "LMCACHE_ASCEND_EVICTION_POLICY": policy,
        }
        caches = Caches(num_blocks=POOL_PROMPTS * HIT // 128 + 2)
        options |= {"model": MODEL, "caches": caches, "tensor_parallel_size": ranks}
        rig = start(*scheduler, environ=environ, **options)
        for seed in range(100, 100 + POOL_PROMPTS + 3):
            rig.generate(prompt(HIT + 6, seed))
        return rig

    return start_small


def hits_of_a_second_round(rig, prompts=PROMPTS):
    def hits(tokens):
        # A second token puts a step between the save and the request's end, as a real model's does.
        request = rig.generate(tokens, 2)
        rig.settle()
        return request.computed < 256

    assert not any(map(hits, prompts))
    return sum(map(hits, prompts))


@each(STOCK)
def test_prompts_that_fit_only_in_both_caches_together_all_hit(small, scheduler, log):
    assert hits_of_a_second_round(small(scheduler)) == len(PROMPTS)
    assert sum("Exclusive caching is on" in line for line in log) == 1


def test_so_they_do_with_two_shards_and_drafts(small):
    prompts = PROMPTS[:14]  # a draft layer's KV takes some of the pool
    assert hits_of_a_second_round(small(ranks=2, drafts=2), prompts) == len(prompts)


@pytest.mark.skipif(not since("0.35"), reason="no release differs in this")
def test_routers_hear_of_second_saves(small, private_store):
    rig = small(**publishing())
    router = Router(rig, private_store)
    assert hits_of_a_second_round(rig) == len(PROMPTS)
    router.catch_up()
    on_device = [router.tokens("GPU", tokens) for tokens in PROMPTS]
    pairs = zip(PROMPTS, on_device, strict=True)
    assert min(on_device) == 0
    assert all(router.tokens("CPU", tokens, start=start) == HIT for tokens, start in pairs)


def test_plain_lru_repeats_the_device_and_misses_them_all(small):
    assert hits_of_a_second_round(small(policy="lru")) == 0


def test_a_prompt_that_takes_most_of_the_device_at_once_pushes_the_others_into_the_pool(small):
    rig, prompts = small(max_num_batched_tokens=16384, max_model_len=16384), PROMPTS[:6]
    for tokens in prompts:
        rig.generate(tokens)
    rig.generate(prompt(11 * HIT, 99), kv_transfer_params={"lmcache.skip_save": True})
    rig.forget()
    assert [rig.generate(tokens).restored for tokens in prompts[:5]] == [HIT] * 5


def test_an_emptied_device_is_never_saved_from(small):
    rig, draw = small(), random.Random(0)
    for _ in range(4):
        for tokens in draw.sample(PROMPTS, 16):
            rig.generate(tokens)  # which checks every restored byte
        rig.forget()
    rig.generate(PROMPTS[0])
    rig.forget()
    assert rig.generate(PROMPTS[0]).restored == HIT


def test_a_second_save_never_stores_what_another_connector_loads_in_that_step(small, npu):
    both = {"kv_role": "kv_both"}
    other = both | {
        "kv_connector": UnorderedNeighbour.__name__,
        "kv_connector_module_path": UnorderedNeighbour.__module__,
    }
    sizes = {"max_num_batched_tokens": 16384, "max_model_len": 16384}
    rig = small(connector=multi(other, OURS | both, **both), **sizes)
    neighbour, large = rig.connector._connectors[0], prompt(11 * HIT + 5, 99)
    skip_save = {"kv_transfer_params": {"lmcache.skip_save": True}}
    rig.generate(large, **skip_save)
    rig.forget()
    for tokens in PROMPTS[:12]:
        rig.generate(tokens, 2)
        rig.settle()
    calls = rig.hooks.record()
    npu.set(patience=100000)  # so that the saves are still queued when the other's load runs
    rig.generate(large, **skip_save)
    npu.set(patience=2)
    plans = [call.result.metadata[1] for call in calls if call.hook == "build_connector_meta"]
    assert neighbour.hits == 1 and any(plan.second_saves for plan in plans)
    neighbour.offers_hits = False
    rig.forget()
    assert all(rig.generate(tokens, **skip_save).answered for tokens in PROMPTS[:12])


def test_a_second_engine_ends_it_and_hits_on_what_the_first_computes(small, log):
    first = small()
    second = small()
    for tokens in PROMPTS[:8]:
        first.generate(tokens)
    first.settle()
    assert [second.generate(tokens).restored for tokens in PROMPTS[:8]] == [HIT] * 8
    assert sum("Exclusive caching is off" in line for line in log) == 1
