"""Spans and retention, against what the installed release's own cache managers allocate."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from lmcache_ascend.core.groups import Chunking, Group, Retention
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.npu.planes import UnsupportedLayout
from tests.layouts.families import since
from tests.layouts.test_shards import LATENT, engine, model

pytestmark = pytest.mark.slow
if not since("0.18"):
    __test__ = False  # a connector is told nothing of groups

BLOCK, NUM_BLOCKS = 16, 64


@pytest.fixture(scope="module")
def vllm():
    from lmcache_ascend.testing.rig.compat import build

    # isort: split
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.core.block_pool import BlockPool

    return SimpleNamespace(specs=specs, managers=managers, build=build, BlockPool=BlockPool)


def make_group(vllm, kind, layers=("layer",), spec_class=None, **fields):
    """A group of the kind that `<kind>Spec`, or later `<kind>Manager`, stands for."""
    sizes = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 8, "dtype": torch.bfloat16}
    fields = sizes | {"shapes": ((4,),), "dtypes": (torch.bfloat16,)} | fields
    specs = vllm.specs
    spec = vllm.build(spec_class or getattr(specs, f"{kind}Spec", specs.AttentionSpec), **fields)
    if not since("0.35"):
        return specs.KVCacheGroupSpec(list(layers), spec)
    manager = getattr(vllm.managers, f"{kind}Manager")
    layer = specs.KVCacheLayerConfig(
        specs.ManagerConfig(manager, vllm.build(manager.Params, **fields)), spec
    )
    return specs.KVCacheGroup.from_layers(dict.fromkeys(layers, layer))


def cache_config(vllm, *groups):
    return vllm.specs.KVCacheConfig(NUM_BLOCKS, [], list(groups))


def read(vllm, *groups, **parallel):
    config = engine(**parallel)
    return layout.read_groups(config, cache_config(vllm, *groups))


def make_manager(vllm, kind, group, dcp=1, pcp=1):
    pool = vllm.build(
        vllm.BlockPool, num_gpu_blocks=NUM_BLOCKS, enable_caching=True, hash_block_size=BLOCK
    )
    offered = {
        "block_pool": pool,
        "enable_caching": True,
        "kv_cache_group_id": 0,
        "scheduler_block_size": BLOCK,
        "dcp_world_size": dcp,
        "pcp_world_size": pcp,
    }
    taken = inspect.signature(vllm.managers.SingleTypeKVCacheManager).parameters
    arguments = {name: value for name, value in offered.items() if name in taken}
    manager = getattr(vllm.managers, f"{kind}Manager")
    return manager(getattr(group, "kv_cache_spec", group), **arguments)


def held_after_external_hit(manager, tokens):
    if hasattr(manager, "allocate_external_computed_blocks"):
        manager.add_local_computed_blocks("request", [], 0, tokens)
        manager.allocate_external_computed_blocks("request", 0, tokens)
    else:
        manager.allocate_new_computed_blocks("request", [], 0, tokens)
    return [n for n, block in enumerate(manager.req_to_blocks["request"]) if not block.is_null]


SNAPSHOTS = {"mamba_cache_mode": "align", "enable_prefix_caching": True}
KEPT = [("FullAttention", {}), ("Mamba", SNAPSHOTS)] + [
    ("SlidingWindow", {"sliding_window": window, "extra_retained_tokens": extra})
    for window in (2, 16, 17, 18, 100, 1000)
    for extra in (0, 3)
]


@pytest.mark.parametrize(("kind", "fields"), KEPT)
def test_the_objects_of_a_hit_fill_exactly_the_blocks_that_vllm_allocates(vllm, kind, fields):
    group = make_group(vllm, kind, **fields)
    chunking = Chunking.of(read(vllm, group), 64)
    extent = chunking.extents[0]
    for chunks in (1, 2, 5):
        needed = range(chunks) if extent.tail_blocks is None else [chunks - 1]
        held = held_after_external_hit(make_manager(vllm, kind, group), chunks * chunking.tokens)
        assert [position for chunk in needed for position in extent.positions(chunk)] == held


@pytest.mark.parametrize(("dcp", "pcp"), [(2, 1), (1, 2), (4, 2)])
def test_a_span_under_context_parallelism_is_the_managers_block(vllm, dcp, pcp):
    group = make_group(vllm, "FullAttention")
    sizes = {"decode_context_parallel_size": dcp, "prefill_context_parallel_size": pcp}
    attention, state = read(vllm, group, make_group(vllm, "Mamba", **SNAPSHOTS), **sizes)
    assert attention.span == make_manager(vllm, "FullAttention", group, dcp, pcp).block_size
    assert state.span == BLOCK


def test_state_without_snapshots_names_the_option(vllm):
    with pytest.raises(UnsupportedLayout, match=r"layer mixer: .*--enable-prefix-caching"):
        read(vllm, make_group(vllm, "FullAttention"), make_group(vllm, "Mamba", ["mixer"]))


def test_cross_attention_is_refused(vllm):
    with pytest.raises(UnsupportedLayout, match="layer layer: it attends to an encoder"):
        read(vllm, make_group(vllm, "CrossAttention"))


def test_chunked_local_attention_is_kept_whole_where_vllm_shows_what_it_frees(vllm):
    group = make_group(vllm, "ChunkedLocalAttention", attention_chunk_size=64)
    if since("0.30"):
        assert read(vllm, group) == [Group(BLOCK)]
    else:
        with pytest.raises(UnsupportedLayout, match="--disable-hybrid-kv-cache-manager"):
            read(vllm, group)


def test_a_new_kind_of_vllms_is_refused_and_a_platforms_subclass_is_not(vllm, monkeypatch):
    owner, base = (vllm.managers, "Manager") if since("0.35") else (vllm.specs, "Spec")
    for module in ("vllm_ascend.core", "vllm.v1.core"):
        novel = type("Novel", (getattr(owner, f"FullAttention{base}"),), {"__module__": module})
        monkeypatch.setattr(owner, f"Novel{base}", novel, raising=False)
        if module == "vllm_ascend.core":
            assert read(vllm, make_group(vllm, "Novel")) == [Group(BLOCK)]
    with pytest.raises(UnsupportedLayout, match="Novel, is unknown"):
        read(vllm, make_group(vllm, "Novel"))


def read_caches(vllm, config, groups, names):
    caches = {name: torch.empty(NUM_BLOCKS, BLOCK, 1, 8, device="npu") for name in names}
    described = cache_config(vllm, *groups)
    chunking = Chunking.of(layout.read_groups(config, described), 64)
    return layout.read_caches(config, described, caches, chunking)


def test_a_cache_outside_every_group_is_refused(vllm, npu):
    with pytest.raises(UnsupportedLayout, match="layer stray: its cache belongs to no group"):
        read_caches(vllm, engine(), [make_group(vllm, "FullAttention")], ["layer", "stray"])


@pytest.mark.parametrize(
    ("draft_heads", "draft_head_size", "expected"),
    [(1, 8, 1), (2, 8, 2), (4, 8, 4), (1, 64, 4)],
)
def test_a_dense_draft_beside_mla_decides_the_shards(
    vllm, npu, draft_heads, draft_head_size, expected
):
    draft = model(draft_heads)
    draft.get_head_size = lambda: draft_head_size
    latent = make_group(vllm, "FullAttention", ["target"], vllm.specs.MLAAttentionSpec)
    groups = [latent, make_group(vllm, "FullAttention", ["draft"])]
    configs = [engine(LATENT, draft, tensor_parallel_size=4, rank=rank) for rank in range(4)]
    shards = {read_caches(vllm, config, groups, ["target", "draft"])[1] for config in configs}
    assert len(shards) == expected


class TestManagers:
    __test__ = since("0.35")

    @pytest.mark.parametrize(
        ("kind", "fields", "retention"),
        [
            ("SinkFullAttention", {"sink_len": BLOCK}, Retention.ALL),
            ("DFlashSlidingWindow", {"sliding_window": 40}, Retention.WINDOW),
            ("CircularBuffer", {}, Retention.NONE),
            ("SlidingWindow", {"sliding_window": 40, "bounded_replay": True}, Retention.NONE),
            ("SlidingWindow", {"sliding_window": 40, "rebuilt_by_replay": True}, Retention.NONE),
        ],
    )
    def test_the_stored_groups_are_those_that_vllm_expects_loaded(
        self, vllm, kind, fields, retention
    ):
        groups = make_group(vllm, "FullAttention"), make_group(vllm, kind, ["other"], **fields)
        found = read(vllm, *groups)
        assert found[1].retention is retention
        expected = cache_config(vllm, *groups).prefix_cacheable_group_ids
        assert tuple(Chunking.of(found, 64).extents) == expected

    def test_attention_that_depends_on_the_prompts_end_is_refused(self, vllm):
        with pytest.raises(UnsupportedLayout, match="where the prompt ended"):
            read(vllm, make_group(vllm, "RSWA", rswa_window=32))

    @pytest.mark.parametrize(
        ("flag", "value", "reason"),
        [("host_resident", True, "host memory"), ("enable_kv_transfer", False, "from connectors")],
    )
    def test_a_cache_out_of_our_reach_is_refused(self, vllm, flag, value, reason):
        group = make_group(vllm, "FullAttention")
        setattr(group, flag, value)
        with pytest.raises(UnsupportedLayout, match=f"layer layer: .*{reason}"):
            read(vllm, group)

    def test_a_model_with_only_rings_is_refused(self, vllm):
        with pytest.raises(UnsupportedLayout, match="no cache that a prefix"):
            read(vllm, make_group(vllm, "CircularBuffer"))

    def test_a_stage_without_a_groups_layers_reads_the_same_groups(self, vllm, npu):
        from vllm.v1.core.kv_cache_planning import _project_kv_cache_groups_to_worker

        window = make_group(vllm, "SlidingWindow", ["later"], sliding_window=40)
        whole = [make_group(vllm, "FullAttention"), window]
        stage = _project_kv_cache_groups_to_worker(whole, {"layer": None})
        assert read(vllm, *stage) == read(vllm, *whole)
        planes, shard = read_caches(vllm, engine(), stage, ["layer"])
        assert list(planes) == [shape.group for shape in shard.groups] == [0]
