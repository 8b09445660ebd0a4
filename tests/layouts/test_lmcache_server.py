"""Real allocations through `lmcache server`. The stand-in model checks every byte that it reads."""

import pytest

from lmcache_ascend.core.groups import Group
from lmcache_ascend.testing.store import wait_until
from tests.layouts import blueprints
from tests.layouts.families import since
from tests.layouts.test_allocators import CASES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not since("0.23") or since("0.30"), reason="vllm-ascend's recipe is for its 0.23 image"
    ),
]


@pytest.mark.parametrize(
    "name", ["dense", "MLA", "sparse", "sparse, C8 indexer", "sparse, packed C8"]
)
def test_a_familys_own_caches_are_restored_exactly(lmcache_server, in_child, npu, name):
    from lmcache_ascend.testing.rig import DEEPSEEK, DENSE, Rig, prompt

    blueprint = in_child(blueprints.draw, CASES[name].family, {"num_gpu_blocks_override": 64})
    caches, model = blueprint.for_rig([Group(128)]), DENSE if name == "dense" else DEEPSEEK
    with Rig(**lmcache_server.rig_options(), caches=caches, model=model) as rig:
        expected = lmcache_server.count_objects() + 7
        rig.generate(prompt(1000))
        wait_until(lambda: lmcache_server.count_objects() == expected, "the chunks")
        rig.forget()
        assert rig.generate(prompt(1000), max_tokens=4).restored == 7 * 128
