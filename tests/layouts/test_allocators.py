"""Every family's caches, as the installed release's own model code and runner allocate them."""

from typing import NamedTuple

import pytest

from lmcache_ascend.core.groups import Chunking
from tests.layouts import families
from tests.layouts.families import (
    COMPRESSED,
    DENSE,
    EAGLE3,
    LLAMA,
    MLA,
    RECURRENT,
    RINGS,
    SHARING,
    SPARSE,
    WINDOW,
    Family,
    since,
)

pytestmark = pytest.mark.slow


class Case(NamedTuple):
    family: Family
    shows: str  # in the description of its layout, or else it is not the layout that was meant
    exists: bool = True


def extra(**additional_config):
    return {"additional_config": additional_config}


def drafting(method, **more):
    return {"speculative_config": {"method": method, "num_speculative_tokens": 1, **more}}


def quantised(modules, per_layer=(), **flags):
    each = {f"model.layers.{n}.self_attn.{key}": value for n in (0, 1) for key, value in per_layer}
    return families.unquantised_weights(modules) | each | flags


INT8 = {"kv_cache_dtype": "int8"}
if since("0.30"):
    INDEXER_C8 = {"attention_config": {"indexer_kv_dtype": "int8"}}
    PACKED_C8 = INDEXER_C8 | INT8
else:
    INDEXER_C8 = extra(enable_sparse_c8=True, enable_sparse_li_c8=True)
    PACKED_C8 = extra(enable_sparse_sfa_c8=True, enable_sparse_li_c8=True)
TORCHAIR = extra(torchair_graph_config={"enabled": True}, ascend_scheduler_config={"enabled": True})
TORCHAIR |= {"enforce_eager": False}
HEADS_FIRST = {"VLLM_KV_CACHE_LAYOUT": "HND"}
GROUPS = {"disable_hybrid_kv_cache_manager": False}
SNAPSHOTS = GROUPS | {"enable_prefix_caching": True}
TINY_BLOCKS = {"block_size": 2, "enable_prefix_caching": False, "num_gpu_blocks_override": 400}
HIDDEN_STATES = drafting(
    "extract_hidden_states",
    draft_model_config={"hf_config": {"eagle_aux_hidden_state_layer_ids": [1, 2]}},
)
DENSE_C8 = quantised(families.DENSE_MODULES, [("k_proj.kv_cache_scale", "C8")], kv_cache_type="C8")
PAGED_C8 = quantised(families.DENSE_MODULES, [("quant_type", "QK_INT8_DYNAMIC_V_INT8")])
FA_QUANT = quantised(families.MLA_MODULES, fa_quant_type="FAKQuant")
FA_QUANT["model.layers.0.self_attn.fa_k.scale"] = "FAQuant"
UNQUANTISED = quantised(families.DENSE_MODULES)

CASES = {
    "dense": Case(Family(DENSE), "2 layers of bfloat16[128x2x128]"),
    "dense, heads first": Case(Family(DENSE, environ=HEADS_FIRST), "[2x128x128]", since("0.35")),
    "dense, K and V apart": Case(Family(DENSE | {"head_dim": 512}), "x512]", since("0.30")),
    "dense C8": Case(Family(DENSE, {}, "kv_consumer", None, DENSE_C8), "int8[", since("0.18")),
    "dense paged int8": Case(
        Family(DENSE, INT8, quantisation=PAGED_C8), "int8[2x4x128x32] + float32", since("0.35")
    ),
    "dense MXFP8": Case(
        Family(DENSE, {"kv_cache_dtype": "mxfp8"}, quantisation=UNQUANTISED),
        "float8_e4m3fn[2x4x512x32] + uint8",
        since("0.30"),
    ),
    "dense, torchair": Case(
        Family(DENSE, TORCHAIR), "bfloat16[128x256]", since("0.11") and not since("0.18")
    ),
    "MLA": Case(Family(MLA), "[128x1x64]" if since("0.11") else "[128x1x576]"),
    "MLA, torchair": Case(Family(MLA, TORCHAIR), "[128x1x512] + bfloat16", not since("0.18")),
    "MLA, NZ": Case(Family(MLA, extra(enable_kv_nz=True), "kv_consumer"), "nz", since("0.18")),
    "MLA, fa_quant": Case(
        Family(MLA, INT8 if since("0.30") else {}, "kv_consumer", quantisation=FA_QUANT),
        "int8[128x1x512] + bfloat16[128x1x64]",
        since("0.18"),
    ),
    "MLA, MTP": Case(Family(MLA, drafting("mtp")), "3 layers", since("0.18")),
    "sparse": Case(Family(SPARSE), "bfloat16[128x1x128]", since("0.11")),
    "sparse, C8 indexer": Case(Family(SPARSE, INDEXER_C8), "float16[128x1x1]", since("0.18")),
    "sparse, packed C8": Case(Family(SPARSE, PACKED_C8), "int8[128x1x656]", since("0.23")),
    "window": Case(Family(WINDOW, GROUPS), "keeping window", since("0.18")),
    "KV sharing": Case(Family(SHARING), "1 layers of bfloat16[128x2x256]", since("0.22")),
    "recurrent": Case(Family(RECURRENT, SNAPSHOTS), "keeping snapshot", since("0.18")),
    "compressed": Case(Family(COMPRESSED, TINY_BLOCKS), "4096 tokens a block", since("0.22")),
    "compressed, with rings": Case(
        Family(RINGS, {"num_gpu_blocks_override": 64}), "keeping all", since("0.35")
    ),
    "EAGLE draft with more heads": Case(
        Family(LLAMA | {"num_hidden_layers": 6}, drafting("eagle3"), draft=EAGLE3),
        "bfloat16[128x4x128]",
        since("0.18"),
    ),
    "hidden states": Case(
        Family(LLAMA | {"num_hidden_layers": 4}, HIDDEN_STATES), "5 layers", since("0.23")
    ),
}

# With `reuse_across_tp` these are stored by head, and all others as they are without it.
BY_HEAD = {"dense", "dense, heads first", "dense, K and V apart", "dense, torchair", "window"}
if not since("0.30"):  # from then on, its configuration gives some layers dimensions of their own
    BY_HEAD.add("KV sharing")


def round_trip(family):
    from lmcache_ascend.integration.vllm import layout
    from lmcache_ascend.integration.vllm.lmcache_engine.layers import arrange
    from tests.layouts import startup
    from tests.layouts.round_trip import check_round_trip, members

    config, cache_config, caches = startup.allocate(family)
    chunking = Chunking.of(layout.read_groups(config, cache_config), 256)
    groups, shard = layout.read_caches(config, cache_config, caches, chunking)
    num_blocks = config.cache_config.num_gpu_blocks_override
    if cache_config is None:
        views = {0: [(tensor, 1) for tensor in members(list(caches.values()))]}
    else:
        views = {
            index: [
                (tensor, len(tensor) // num_blocks)
                for tensor in members([caches[name] for name in group.layer_names])
            ]
            for index, group in enumerate(cache_config.kv_cache_groups)
            if getattr(group, "prefix_cacheable", True)
        }
    assert groups.keys() == views.keys()
    assert [shape.block_bytes for shape in shard.groups] == [g.block_bytes for g in groups.values()]
    layers = None
    if len(chunking.groups) == 1:
        planes = layout.read_layers(config, cache_config, caches, chunking)[0][0].values()
        layers = arrange(list(planes), chunking.boundary, config.model_config.use_mla)
    check_round_trip(groups, views, num_blocks, layers)
    by_head = layout.read_caches(config, cache_config, caches, chunking, reuse_across_tp=True)
    if by_head.shard != shard:
        check_round_trip(by_head.planes, views, num_blocks)
    shards = set()
    config.parallel_config.tensor_parallel_size = 2
    for config.parallel_config.rank in range(2):
        shards.add(layout.read_caches(config, cache_config, caches, chunking)[1])
    return shard.layout, shards == {shard}, len(shards), by_head.shard != shard


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.exists])
def test_a_family_round_trips_through_every_route_and_copier(in_child, name):
    layout, same_at_any_size, num_shards, is_by_head = in_child(round_trip, CASES[name].family)
    assert is_by_head == (name in BY_HEAD)
    assert CASES[name].shows in layout
    # These tensors would be the same on both of two ranks, so the specs alone must decide.
    is_latent = name.startswith(("MLA", "sparse", "compressed"))
    assert (same_at_any_size, num_shards) == ((True, 1) if is_latent else (False, 2))
