"""Which ranks share a shard, and what changes a fingerprint, where the engine gives no specs."""

from types import SimpleNamespace

import pytest
import torch

from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.layout import shards
from lmcache_ascend.npu.planes import UnsupportedLayout


def model(kv_heads=8, use_mla=False, **config):
    return SimpleNamespace(
        use_mla=use_mla,
        quantization=None,
        is_hybrid=False,
        is_attention_free=False,
        is_encoder_decoder=False,
        model_arch_config=None,
        get_total_num_kv_heads=lambda: kv_heads,
        get_head_size=lambda: 8,
        hf_text_config=SimpleNamespace(to_dict=lambda: config, **config),
    )


def engine(target=None, draft=None, extra=None, cache_dtype="auto", **parallel):
    defaults = {
        "rank": 0,
        "tensor_parallel_size": 1,
        "pipeline_parallel_size": 1,
        "prefill_context_parallel_size": 1,
        "decode_context_parallel_size": 1,
        "cp_kv_cache_interleave_size": 1,
        "dcp_kv_cache_interleave_size": 1,
        "data_parallel_size_local": 1,
        "distributed_executor_backend": "mp",
    }
    return SimpleNamespace(
        model_config=target or model(),
        speculative_config=draft and SimpleNamespace(draft_model_config=draft),
        parallel_config=SimpleNamespace(**defaults | parallel),
        cache_config=SimpleNamespace(block_size=128, cache_dtype=cache_dtype),
        scheduler_config=SimpleNamespace(scheduler_cls=None),
        diffusion_config=None,
        additional_config=extra,
    )


def shard(config=None, layers=("a", "b"), blocks=4, row=(1, 8), dtype=torch.bfloat16, chunk=256):
    config = config or engine()
    caches = {name: torch.empty(blocks, 128, *row, dtype=dtype, device="npu") for name in layers}
    chunking = Chunking.of(layout.read_groups(config, None), chunk)
    return layout.read_caches(config, None, caches, chunking)[1]


def slices(ranks, **settings):
    """For each rank, the first rank that has its shard."""
    found = [shard(engine(tensor_parallel_size=ranks, rank=r, **settings)) for r in range(ranks)]
    return [found.index(one) for one in found]


@pytest.fixture(autouse=True)
def _one_release(npu, monkeypatch):
    monkeypatch.setattr(shards, "platform_release", lambda: "1.0")


def test_the_fingerprint_is_pinned():
    assert shard().fingerprint.hex() == "dbb93341eb249d731d329602e7d3819e"


def test_the_fingerprint_ignores_the_number_and_order_of_blocks_and_layers():
    assert shard(blocks=9, layers=("b", "a")) == shard()


def test_whatever_changes_the_bytes_changes_the_fingerprint(monkeypatch):
    quantised = model()
    quantised.quantization = "ascend"
    variants = [
        shard(),
        shard(chunk=512),
        shard(layers=("a", "c")),
        shard(row=(2, 4)),
        shard(dtype=torch.float16),
        shard(engine(extra={"enable_kv_nz": True})),
        shard(engine(extra={"torchair_graph_config": {"enabled": True}})),
        shard(engine(extra={"torchair_graph_config": {"enabled": True, "enable_kv_nz": True}})),
        shard(engine(cache_dtype="fp8")),
        shard(engine(quantised)),
        shard(engine(tensor_parallel_size=2)),
    ]
    monkeypatch.setattr(shards, "platform_release", lambda: "1.1")
    assert len({variant.fingerprint for variant in [*variants, shard()]}) == len(variants) + 1


LATENT = model(128, use_mla=True)
APART = list(range(8))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"target": LATENT}, [0] * 8),
        ({"target": LATENT, "draft": LATENT}, [0] * 8),
        ({"target": LATENT, "draft": model(8)}, APART),
        ({"target": LATENT, "draft": model(2)}, [0, 0, 0, 0, 4, 4, 4, 4]),
        ({"target": LATENT, "decode_context_parallel_size": 2}, APART),
        ({"target": LATENT, "extra": {"enable_dsa_cp": True}}, APART),
        ({"target": model(8)}, APART),
        ({"target": model(16)}, APART),
        ({"target": model(3)}, APART),
        ({"target": model(4)}, [0, 0, 2, 2, 4, 4, 6, 6]),
        ({"target": model(1)}, [0] * 8),
        ({"target": model(4, swa_num_key_value_heads=8)}, APART),
        ({"target": model(2, num_kv_heads_per_layer=[2, 4])}, [0, 0, 2, 2, 4, 4, 6, 6]),
        ({"target": model(2, other={"num_attention_groups": 8})}, APART),
    ],
)
def test_ranks_share_a_shard_only_if_their_bytes_are_identical(settings, expected):
    assert slices(8, **settings) == expected


def test_a_slice_is_the_same_at_any_tensor_parallel_size():
    def at(target, ranks, rank):
        return shard(engine(target, tensor_parallel_size=ranks, rank=rank))

    assert at(LATENT, 1, 0) == at(LATENT, 4, 3)
    assert at(model(4), 4, 1) == at(model(4), 8, 3) != at(model(4), 8, 1)


def test_context_ranks_differ_by_how_tokens_are_dealt_out():
    def dealt(interleave):
        sizes = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
        return shard(engine(LATENT, cp_kv_cache_interleave_size=interleave, **sizes))

    assert dealt(1) != dealt(128)


def test_ranks_are_counted_within_one_engine_and_workers_over_the_host():
    config = engine(
        rank=21,
        tensor_parallel_size=4,
        pipeline_parallel_size=2,
        prefill_context_parallel_size=2,
        nnodes_within_dp=2,
    )
    assert (layout.world_size(config), layout.worker_rank(config)) == (16, 5)
    assert layout.workers_on_host(config) == 8
    assert layout.workers_on_host(engine(tensor_parallel_size=4, data_parallel_size_local=2)) == 8


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"extra": {"enable_kvpp": True}}, "enable_kvpp"),
        ({"extra": {"hamming_sparse": {"enabled": True}}}, "hamming_sparse"),
        ({"distributed_executor_backend": "external_launcher"}, "external_launcher"),
        ({"target": model(prefix_lm=True)}, "both directions"),
    ],
)
def test_an_option_that_blocks_cannot_cover_is_named(settings, names):
    with pytest.raises(UnsupportedLayout, match=names):
        layout.read_groups(engine(tensor_parallel_size=2, **settings), None)


def test_an_option_that_is_spelled_out_as_off_is_off():
    extra = {"enable_kvpp": "false", "hamming_sparse": {"enabled": False}}
    assert len(layout.read_groups(engine(tensor_parallel_size=2, extra=extra), None)) == 1


def test_a_layer_with_only_a_placeholder_is_left_out():
    config, cache = engine(), torch.empty(4, 128, 1, 8, device="npu")
    chunking = Chunking.of(layout.read_groups(config, None), 256)
    groups, _ = layout.read_caches(config, None, {"a": cache, "b": torch.tensor([])}, chunking)
    assert [plane.tensor is cache for plane in groups[0].planes] == [True]
    with pytest.raises(UnsupportedLayout, match="no cache"):
        layout.read_caches(config, None, {"b": torch.tensor([])}, chunking)
