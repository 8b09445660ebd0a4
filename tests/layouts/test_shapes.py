"""The real-shaped caches that benchmarks use."""

import pytest

from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.testing.shapes import MODELS, real_caches
from tests.layouts.families import COMPRESSED_FLASH, DENSE, MLA, Family, since
from tests.layouts.test_allocators import TINY_BLOCKS

FAMILIES = {
    "deepseek-v3": Family(MLA | {"num_hidden_layers": 61, "first_k_dense_replace": 60}),
    "qwen3-32b-tp4": Family(DENSE | {"num_hidden_layers": 64}),
    "deepseek-v4": Family(COMPRESSED_FLASH, TINY_BLOCKS),
}


@pytest.mark.parametrize(
    ("model", "for_a_token", "for_a_resume_point"),
    [
        ("deepseek-v3", 70_272, 0),
        ("qwen3-32b-tp4", 65_536, 0),
        ("deepseek-v4", 6_218.5, 17_842_176),
    ],
)
def test_sizes_are_as_documented(npu, model, for_a_token, for_a_resume_point):
    groups, planes = real_caches(model, 2)
    chunking = Chunking.of(groups, 256)
    sizes = {
        n: len(extent.positions(0)) * planes[n].block_bytes
        for n, extent in chunking.extents.items()
    }
    assert sum(sizes[n] for n in chunking.full_groups) / chunking.tokens == for_a_token
    assert sum(sizes[n] for n in chunking.tail_groups) == for_a_resume_point


def outline(groups, planes):
    return groups, [
        sorted((str(p.tensor.dtype), p.tensor.shape[1:], p.row_stride) for p in group.planes)
        for group in planes.values()
    ]


def allocated_outline(family):
    from lmcache_ascend.integration.vllm import layout
    from tests.layouts import startup

    config, cache_config, caches = startup.allocate(family)
    groups = layout.read_groups(config, cache_config)
    planes, _ = layout.read_caches(config, cache_config, caches, Chunking.of(groups, 256))
    return outline(groups, planes)


@pytest.mark.slow
@pytest.mark.skipif(not since("0.35"), reason="they follow the newest release")
@pytest.mark.parametrize("model", MODELS)
def test_they_are_what_the_release_allocates(npu, in_child, model):
    assert outline(*real_caches(model, 2)) == in_child(allocated_outline, FAMILIES[model])
