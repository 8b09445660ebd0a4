import time

import pytest

from lmcache_ascend.core.keys import Inputs, KeyChain
from lmcache_ascend.integration.vllm.identity import (
    RequestInputs,
    comes_from_prefill,
    needs_real_prefill,
    skips_save,
    weights,
)
from tests.integration.vllm.identity import checkpoints

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(engine_config):
    return engine_config()


@pytest.fixture
def inputs(config):
    return RequestInputs(config)


def request(transfer=None, sampling=None, tokens=range(512), **fields):
    from vllm import SamplingParams
    from vllm.v1.request import Request

    params = SamplingParams(**sampling or {})
    if transfer is not None:
        params.extra_args = {"kv_transfer_params": transfer}
    return Request("r", tokens and list(tokens), params, None, **fields)


def keys(inputs, request):
    chain = KeyChain(b"root", inputs.of(request), 128)
    return chain.keys(request.all_token_ids, 0, chain.num_chunks(request.num_tokens))


def with_adapter(folder, number=1, name="sql", **options):
    from vllm.lora.request import LoRARequest

    return request(lora_request=LoRARequest(name, number, str(folder), **options))


def start_engine(config):
    # File times are coarse, so what is written from now on must be told from what was before.
    inputs = RequestInputs(config)
    time.sleep(0.02)
    return inputs


def test_plain_text_has_no_other_inputs(inputs):
    for plain in (request(), request(cache_salt=""), request({"do_remote_decode": True})):
        assert inputs.of(plain) == Inputs()


def test_known_head(inputs):
    tagged = request({"lmcache.tag.user": "ann"}, cache_salt="盐")
    assert inputs.of(tagged).head.hex()[:32] == "f1f127020aae5177aa2fdb7d0414aa97"


def test_salts_and_tags_never_run_together(inputs):
    salts = ["a", "a\0", "a" * 10**6, "a" * 10**6 + "b", "../..", "😀", "\ud83d\ude00", "\n"]
    tags = [{"a": "b"}, {"ab": ""}, {"a": "b", "c": "d"}, {"a": "b,c=d"}, {"a": 1}, {"a": "1"}]
    tags += [{"a": None}, {"a": ["b"]}, {"a": {"b": 1}}, {"": "a"}]
    requests = [request(), *(request(cache_salt=salt) for salt in salts)]
    requests += [request({f"lmcache.tag.{k}": v for k, v in tag.items()}) for tag in tags]
    found = [keys(inputs, each) for each in requests]
    assert len({key for chain in found for key in chain}) == 4 * len(requests)
    assert [keys(inputs, each) for each in requests] == found


def test_the_order_of_tags_and_other_parameters_do_not_count(inputs):
    one = request({"lmcache.tag.a": 1, "lmcache.tag.b": 2})
    other = request({"lmcache.tag.b": 2, "remote_port": 1, "lmcache.tag.a": 1})
    assert inputs.of(one) == inputs.of(other)


def test_odd_transfer_parameters_do_no_harm(inputs, warnings):
    for odd in ("text", 7, [1], {1: 2}, {None: None}, {"lmcache.skip_save": []}):
        each = request(odd)
        assert (inputs.of(each), skips_save(each), comes_from_prefill(each)) == (Inputs(), 0, 0)
    assert inputs.of(request({"lmcache.tag.a": object()})).limit == 0
    assert not warnings()


def test_tags_past_the_limit_are_never_hashed_and_bypass_the_cache(inputs, warnings, monkeypatch):
    for largest in list(range(255)), "x" * (16384 - len("lmcache.tag.a")):
        assert inputs.of(request({"lmcache.tag.a": largest})).limit is None
    assert not warnings()
    nested = []
    for _ in range(5000):
        nested = [nested]
    hashed = []
    monkeypatch.setattr(f"{RequestInputs.__module__}.content_digest", hashed.append)
    too_large = [list(range(256)), list(range(100_000)), "x" * 16384, {"k" * 16384: 1}, nested]
    for tags in (
        *({"lmcache.tag.a": v} for v in too_large),
        {f"lmcache.tag.{n}": 1 for n in range(257)},
    ):
        assert inputs.of(request(tags)).limit == 0
    assert hashed == []
    (warning,) = warnings()
    assert "256 values" in warning


def test_flags():
    for value in (True, 1, "true", "True"):
        assert skips_save(request({"lmcache.skip_save": value}))
    for value in (False, 0, "false", "0", None):
        assert not skips_save(request({"lmcache.skip_save": value}))
    params = {"do_remote_prefill": True}
    assert comes_from_prefill(request(params))
    assert params == {"do_remote_prefill": True}
    assert not comes_from_prefill(request({"do_remote_decode": True}))


def test_prompt_logprobs_and_pooled_states_need_a_prefill():
    from vllm import PoolingParams
    from vllm.v1.request import Request

    assert not needs_real_prefill(request(sampling={"logprobs": 1}))
    assert needs_real_prefill(request(sampling={"prompt_logprobs": 0}))
    assert needs_real_prefill(request(sampling={"skip_reading_prefix_cache": True}))
    for skips in (True, False):
        pooled = Request("r", [1], None, PoolingParams(skip_reading_prefix_cache=skips))
        assert needs_real_prefill(pooled) is skips


def test_prompt_embeddings_count_from_their_position(inputs):
    import torch

    embeddings = torch.randn(512, 8, generator=torch.manual_seed(0)).bfloat16()
    first = keys(inputs, request(tokens=None, prompt_embeds=embeddings))
    strided = embeddings.t().contiguous().t()
    assert keys(inputs, request(tokens=None, prompt_embeds=strided)) == first
    assert keys(inputs, request(tokens=None, prompt_embeds=embeddings[:300])) == first[:2]
    assert not {*first} & {*keys(inputs, request(tokens=[0] * 512))}
    embeddings[300, 7] += 1
    changed = keys(inputs, request(tokens=None, prompt_embeds=embeddings))
    assert [a == b for a, b in zip(first, changed, strict=True)] == [True, True, False, False]
    masks = [[True] * 512, [True] * 511 + [False]]
    mixed = [
        request(None, None, [0] * 512, prompt_embeds=embeddings, prompt_is_token_ids=m)
        for m in masks
    ]
    assert keys(inputs, mixed[0])[-1] != keys(inputs, mixed[1])[-1]


def test_requests_whose_kv_is_not_decided_by_a_prefix(inputs, engine_config):
    assert inputs.of(request(resumable=True)).limit == 512
    assert inputs.of(request(sampling={"extra_args": {"prefix_lm_len": 9}})).limit == 0
    assert inputs.of(request({"mrope_position_delta": -5})).limit == 0
    two_way = engine_config()
    two_way.model_config.hf_config.is_causal = False
    assert RequestInputs(two_way).of(request()).limit == 0


def test_adapters_count_by_content(config, tmp_path):
    folders = [
        checkpoints.write_adapter(tmp_path / "a"),
        checkpoints.write_adapter(tmp_path / "b", "norm"),
        checkpoints.write_adapter(tmp_path / "c", alpha=32),
    ]
    copied = checkpoints.write_adapter(tmp_path / "copy")
    found = [start_engine(config).of(with_adapter(folder)) for folder in folders]
    assert len({*found, Inputs()}) == 4
    assert {each.limit for each in found} == {None}
    assert start_engine(config).of(with_adapter(copied, 7, "other")) == found[0]
    checkpoints.write_adapter(folders[0], "k_proj")
    assert start_engine(config).of(with_adapter(folders[0])) != found[0]


def test_an_adapter_is_read_once_for_each_load(inputs, tmp_path, monkeypatch):
    read, fingerprint = [], weights.fingerprint
    monkeypatch.setattr(weights, "fingerprint", lambda path: read.append(path) or fingerprint(path))
    checkpoints.write_adapter(tmp_path)
    assert len({inputs.of(with_adapter(tmp_path)) for _ in range(3)}) == 1
    assert read == [tmp_path]


def test_an_adapter_that_changes_while_loaded_is_not_cached(config, tmp_path, warnings):
    checkpoints.write_adapter(tmp_path)
    inputs, name = start_engine(config), "sql\nERROR forged"
    before = inputs.of(with_adapter(tmp_path, name=name))
    checkpoints.write_adapter(tmp_path, "norm")
    assert [inputs.of(with_adapter(tmp_path, name=name)).limit for _ in range(2)] == [0, 0]
    (warning,) = warnings()
    assert "changed while it was loaded" in warning
    assert "\n" not in warning
    for reload in (with_adapter(tmp_path, 2), with_adapter(tmp_path, load_inplace=True)):
        after = inputs.of(reload)
        assert after.limit is None
        assert after == inputs.of(reload) != before


def test_kv_that_may_stem_from_other_weights_is_not_shared(config, tmp_path):
    old = checkpoints.write_adapter(tmp_path / "old")
    new = checkpoints.write_adapter(tmp_path / "new", "norm")
    inputs = start_engine(config)
    inputs.of(with_adapter(old))
    assert inputs.of(with_adapter(new, 1)).limit == 0, "workers go by the id"
    assert inputs.of(with_adapter(new, 2)) != start_engine(config).of(with_adapter(new))
    late = checkpoints.write_adapter(tmp_path / "late")
    assert inputs.of(with_adapter(late, 3, "late")) != start_engine(config).of(with_adapter(late))


def test_an_unreadable_adapter_is_not_cached(inputs, tmp_path, warnings):
    assert [inputs.of(with_adapter(tmp_path)).limit for _ in range(2)] == [0, 0]
    assert len(warnings()) == 1
