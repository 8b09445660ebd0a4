"""One TP size saves and others hit. The stand-in model checks each head's bytes as it reads."""

import pytest

from lmcache_ascend.testing.rig import DENSE, FULL, STATE, WINDOW, Caches, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.npu.bench import WAYS
from tests.releases.helpers import HIT, LONG, needs, warm

pytestmark = pytest.mark.slow

REUSE = {"LMCACHE_ASCEND_REUSE_ACROSS_TP": "1"}
CHUNKS = HIT // 256


def sized(ranks, heads=4, environ=REUSE, **options):
    if not since("0.18"):
        options["swap_space"] = 0  # its default for eight ranks is 32 GiB
    model = DENSE | {"num_key_value_heads": heads, "head_dim": 16}
    return {"model": model, "tensor_parallel_size": ranks, "environ": environ, **options}


@pytest.mark.parametrize("heads", [8, 4, 2])
def test_four_ranks_save_each_head_once_and_two_and_eight_hit(start, store, heads):
    before = store.status().objects
    warm(start(**sized(4, heads)))
    for ranks in 2, 8:
        rig = start(**sized(ranks, heads))
        assert rig.generate(LONG, 3).restored == HIT
        rig.settle()
    store.wait_until_idle()
    assert store.status().objects - before == CHUNKS * heads


def test_every_route_and_copier_loads_what_another_saved_at_another_size(start, npu):
    npu.set(old_runtime=0)
    rigs = []
    for ranks, (route, copier) in zip((2, 1, 2, 1, 2), WAYS, strict=True):
        way = {"LMCACHE_ASCEND_ROUTE": route, "LMCACHE_ASCEND_COPIER": copier}
        rigs.append(start(**sized(ranks, environ=REUSE | way)))
    for seed, saver in enumerate(rigs):
        warm(saver, prompt(1000, seed))
        assert rigs[seed - 1].generate(prompt(1000, seed), 3).restored == HIT


def test_a_prefix_that_two_sizes_have_built_hits_whole_in_a_burst(start):
    small, large = start(**sized(2)), start(**sized(8))
    prompts = [LONG[:512] + prompt(400, seed) for seed in range(1, 9)]
    warm(small, LONG[:600])
    for tokens in prompts:
        large.add(tokens)
    large.settle()
    small.generate(LONG[:400])  # the device then has the first half of the second chunk
    burst = [small.add(tokens, 2) for tokens in prompts]
    small.run()
    assert all(request.answered for request in burst)
    assert sum(request.restored for request in burst) >= 128 + 256 * len(prompts)


def test_engines_with_and_without_the_option_miss_on_each_other(start, store):
    before = store.status().missed_lookups.get("layout_differs", 0)
    plain, by_head = start(**sized(2, environ={})), start(**sized(2))
    for seed, (saver, asker) in enumerate([(plain, by_head), (by_head, plain)]):
        warm(saver, prompt(1000, seed))
        assert asker.generate(prompt(1000, seed)).restored == 0
    assert store.status().missed_lookups["layout_differs"] - before == 2


@needs("0.18", "hits on several groups")
def test_windows_a_draft_and_pipeline_stages(start):
    options = {"caches": Caches([FULL, WINDOW]), "disable_hybrid_kv_cache_manager": False}
    stages = {"pipeline_parallel_size": 2, "async_scheduling": False}
    for seed, more in enumerate([{"drafts": 2}, stages]):
        warm(start(**sized(1, **options, **more)), prompt(1000, seed))
        assert start(**sized(2, **options, **more)).generate(prompt(1000, seed), 3).restored == HIT


@needs("0.18", "an engine on two hosts")
def test_each_host_of_an_engine_needs_only_its_own_heads(start, other_store):
    def on_two_hosts(ranks):
        second = dict.fromkeys(range(ranks // 2, ranks), other_store.env)
        return start(**sized(ranks, rank_environ=second))

    warm(on_two_hosts(4))
    assert on_two_hosts(2).generate(LONG, 3).restored == HIT
    assert start(**sized(2)).generate(LONG, 3).restored == 0  # this host has half of the heads


@needs("0.23", "hits on recurrent state")
def test_recurrent_state_keeps_its_own_shards_and_says_so_once(start, log):
    options = {"caches": Caches([FULL, STATE]), "disable_hybrid_kv_cache_manager": False}
    warm(start(**sized(2, **options)))
    (line,) = [line for line in log if "reuse_across_tp" in line]
    assert "has no effect" in line and "recurrent state" in line
    assert start(**sized(1, **options)).generate(LONG, 3).restored == 0
    assert start(**sized(2, environ={}, **options)).generate(LONG, 3).restored == 896
