"""Real allocations on the real scheduler. The stand-in model checks every byte that it reads."""

import dataclasses

import pytest

from lmcache_ascend.core.groups import Group, Retention
from tests.layouts import blueprints
from tests.layouts.families import since
from tests.layouts.test_allocators import CASES

pytestmark = pytest.mark.slow

FULL = Group(128)
STATE_SPAN = 384 if since("0.30") else 512
GROUPS = {
    "window": [Group(128, Retention.WINDOW, 300), FULL],
    "KV sharing": [Group(256, Retention.WINDOW, 300), FULL],
    "recurrent": [Group(STATE_SPAN), *[Group(STATE_SPAN, Retention.SNAPSHOT)] * 2],
    "EAGLE draft with more heads": [FULL],
    "sparse, packed C8": [FULL],
    "compressed, with rings": [FULL, Group(32, Retention.NONE), *[Group(128, Retention.NONE)] * 3],
}


@pytest.fixture
def rigs():
    from lmcache_ascend.testing import rig

    return rig


def settled(store):
    return store.wait_for(lambda status: not status.reservations)


def repeat(rig, tokens, on=None):
    rig.generate(tokens)
    rig.forget()
    return (on or rig).generate(tokens, max_tokens=4).restored


def can_hit(name):
    return CASES[name].exists and since("0.23" if name == "recurrent" else "0.22")


@pytest.mark.parametrize("name", list(filter(can_hit, GROUPS)))
def test_a_familys_own_caches_are_restored_exactly(start, rigs, in_child, name):
    family = CASES[name].family
    blueprint = in_child(blueprints.draw, family, {"num_gpu_blocks_override": 64})
    drafts = {layer for layer in blueprint.views if ".layers.6." in layer}
    assert bool(drafts) == bool(family.draft)
    if name == "KV sharing":
        assert len(blueprint.views) == 4 == 2 * len(set(map(id, blueprint.views.values())))
    caches = blueprint.for_rig(GROUPS[name], drafts.__contains__)
    connector = rigs.OURS | {"kv_role": "kv_producer" if since("0.30") else "kv_both"}
    rig = start(connector, caches=caches, drafts=len(drafts), max_num_batched_tokens=768)
    assert repeat(rig, rigs.prompt(1600)) == 1536


@pytest.mark.skipif(not since("0.11"), reason="context parallelism came with 0.11")
def test_context_ranks_each_get_their_own_share_back(start, rigs, store):
    def caches(vllm_config):
        rank = vllm_config.parallel_config.rank
        return dataclasses.replace(rigs.Caches()(vllm_config), groups=[Group(512)], slices=[rank])

    sizes = {"tensor_parallel_size": 4, "decode_context_parallel_size": 4}
    if since("0.18"):
        sizes["cp_kv_cache_interleave_size"] = 128
    assert repeat(start(model=rigs.DEEPSEEK, caches=caches, **sizes), rigs.prompt(1900)) == 1536
    assert settled(store).objects == 3 * 4
    without = start(model=rigs.DEEPSEEK, tensor_parallel_size=4)
    assert without.generate(rigs.prompt(1900)).restored == 0


def test_a_refused_layout_leaves_the_engine_serving_and_says_why(start, rigs, log):
    def caches(vllm_config):
        made = rigs.Caches()(vllm_config)
        if vllm_config.parallel_config.rank == 1:
            layer = max(made.tensors)
            made.tensors[layer] = tuple(part[..., ::2] for part in made.tensors[layer])
        return made

    rig = start(caches=caches, tensor_parallel_size=2)
    assert repeat(rig, rigs.prompt(1000)) == 0
    said = [line for line in log if "caching is off" in line]
    assert said
    assert all("layer model.layers.1.self_attn.attn" in m and "not dense" in m for m in said)


@pytest.mark.skipif(not since("0.22"), reason="a connector sees no recurrent state by default")
def test_state_without_prefix_caching_is_served_and_names_the_option(start, rigs, log):
    def caches(vllm_config):
        made = rigs.Caches([FULL, rigs.STATE])(vllm_config)
        state = made.config.kv_cache_groups[1]
        if not since("0.35"):
            state.kv_cache_spec = dataclasses.replace(state.kv_cache_spec, mamba_cache_mode="none")
        return made

    rig = start(caches=caches, enable_prefix_caching=False, check_kv=False)
    assert repeat(rig, rigs.prompt(1000)) == 0
    assert any("caching is off" in m and "--enable-prefix-caching" in m for m in log)


def stored_bytes(store):
    return sum(settled(store).tiers[0].model_bytes.values())


def test_two_engines_of_four_mla_ranks_hold_one_copy_and_share_its_saving(start, rigs, store):
    options = {"model": rigs.DEEPSEEK, "tensor_parallel_size": 4, "max_model_len": 16384}
    first, second = (start(caches=rigs.Caches(num_blocks=100), **options) for _ in range(2))
    saved = []
    for rank, worker in enumerate(first.workers):
        npu = worker.connector.worker.npu

        def save(pool, copies, *rest, rank=rank, save=npu.save):
            saved.extend(rank for copy in copies for _ in copy.block_ids)
            return save(pool, copies, *rest)

        npu.save = save
    assert repeat(first, rigs.prompt(10300), on=second) == 10240
    second.forget()
    assert stored_bytes(store) == 10240 * 2 * 576 * 2
    assert len(saved) == 80
    assert all(0 < saved.count(rank) <= 40 for rank in range(4))


@pytest.mark.parametrize(("saver", "loader"), [(4, 1), (1, 8)])
def test_mla_hits_across_tensor_parallel_sizes(start, rigs, saver, loader):
    first, second = (start(model=rigs.DEEPSEEK, tensor_parallel_size=n) for n in (saver, loader))
    assert repeat(first, rigs.prompt(1000), on=second) == 768


def test_a_repeated_kv_head_is_stored_once_and_a_split_one_misses(start, rigs, store):
    assert rigs.DENSE["num_key_value_heads"] == 2
    eight, two, one = (start(tensor_parallel_size=size) for size in (8, 2, 1))
    assert repeat(eight, rigs.prompt(1000), on=two) == 768
    assert settled(store).objects == 3 * 2
    assert one.generate(rigs.prompt(1000)).restored == 0


def test_pipeline_stages_each_hold_one_copy_and_another_split_misses(start, rigs, store):
    # On 0.23, stages that are scheduled ahead answer wrongly in this role.
    in_step = {"async_scheduling": False} if since("0.23") and not since("0.30") else {}
    staged = start(model=rigs.DEEPSEEK, tensor_parallel_size=2, pipeline_parallel_size=2, **in_step)
    assert repeat(staged, rigs.prompt(1000)) == 768
    assert stored_bytes(store) == 768 * 2 * 576 * 2
    assert start(model=rigs.DEEPSEEK).generate(rigs.prompt(1000)).restored == 0


def test_models_share_a_store_without_meeting(start, rigs, store):
    engines = [start(), start(weights=1), start(model=rigs.DEEPSEEK)]
    for count, engine in enumerate(engines, 1):
        assert engine.generate(rigs.prompt(1000)).restored == 0
        engine.forget()
        assert settled(store).objects == 3 * count
    assert [engine.generate(rigs.prompt(1000)).restored for engine in engines] == [768] * 3
