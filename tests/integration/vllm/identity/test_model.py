import copy
import itertools

import pytest

from lmcache_ascend.config import Settings
from lmcache_ascend.integration.vllm.identity import model_identity
from tests.integration.vllm.identity import checkpoints

pytestmark = pytest.mark.slow


def identity(vllm_config, **settings):
    return model_identity(vllm_config, Settings(**settings)).result(timeout=120)


def test_known_identity(engine_config):
    assert identity(engine_config()).hex()[:32] == "2c542fec6c07f3b9c69391a291be6f65"


def test_one_future_for_each_engine(engine_config):
    config = engine_config()
    assert model_identity(config, Settings()) is model_identity(copy.copy(config), Settings())


def test_where_and_how_a_model_is_served_do_not_count(engine_config, tmp_path):
    elsewhere = engine_config(
        checkpoints.write(tmp_path, transformers_version="4.40.0", _name_or_path="acme/tiny"),
        served_model_name="other",
        tensor_parallel_size=2,
        max_model_len=1024,
        enable_prefix_caching=False,
        additional_config={"enable_cpu_binding": False},
    )
    ngram = engine_config(speculative_config={"method": "ngram", "num_speculative_tokens": 2})
    assert identity(elsewhere) == identity(ngram) == identity(engine_config())


def test_a_changed_tensor_under_the_same_path_counts(engine_config, tmp_path):
    first_engine = engine_config(checkpoints.write(tmp_path))
    before = identity(first_engine)
    assert identity(engine_config(checkpoints.write(tmp_path, "k_proj"))) != before


def test_each_launch_option_counts(engine_config):
    rope = {"rope_type": "linear", "rope_theta": 10000.0}
    launches = [
        {},
        {"dtype": "float16"},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
        {"hf_overrides": {"rope_parameters": rope | {"factor": 2.0}}},
        {"hf_overrides": {"rope_parameters": rope | {"factor": 4.0}}},
        {"mamba_ssm_cache_dtype": "float32"},
    ]
    found = [identity(engine_config(**launch)) for launch in launches]
    assert len(set(found)) == len(launches)
    assert identity(engine_config(**launches[3])) == found[3]


def test_options_that_need_a_real_checkpoint_count(engine_config):
    edits = [
        lambda config: None,
        lambda config: setattr(config.model_config, "quantization", "ascend"),
        lambda config: setattr(config.cache_config, "cache_dtype", "fp8"),
        lambda config: config.additional_config.update(enable_kv_nz=True),
    ]
    found = []
    for edit in edits:
        edit(config := engine_config())
        found.append(identity(config))
    assert len(set(found)) == len(edits)
    torchair = engine_config()
    torchair.additional_config["torchair_graph_config"] = {"enable_kv_nz": True}
    assert identity(torchair) == found[-1]


def test_the_length_limit_counts_under_longrope(engine_config, tmp_path):
    rope = {"rope_type": "longrope", "long_factor": [2.0] * 32, "short_factor": [1.0] * 32}
    checkpoints.write(tmp_path, rope_scaling=rope | {"original_max_position_embeddings": 1024})
    short, long = (identity(engine_config(tmp_path, max_model_len=n)) for n in (1024, 2048))
    assert short != long


def test_the_draft_model_counts_by_content(engine_config, tmp_path):
    def with_draft(name, changed=None):
        draft = checkpoints.write(tmp_path / name, changed, num_hidden_layers=1)
        options = {"method": "eagle", "model": str(draft), "num_speculative_tokens": 2}
        return identity(engine_config(speculative_config=options))

    first = with_draft("a")
    assert with_draft("b") == first
    assert len({first, with_draft("a", "norm"), identity(engine_config())}) == 3


@pytest.mark.parametrize("trouble", ["dummy", "streamed", "missing"])
def test_unreadable_weights_are_random_unless_named(engine_config, tmp_path, warnings, trouble):
    def config():
        made = engine_config(checkpoints.write(tmp_path))
        if trouble == "dummy":
            made.load_config.load_format = "dummy"
        elif trouble == "streamed":
            made.model_config.model_weights = "s3://key:secret@bucket/model"
        else:
            (tmp_path / "model.safetensors").unlink()
        return made

    assert identity(config(), weights_id="v1") == identity(config(), weights_id="v1")
    assert identity(config(), weights_id="v1") != identity(config(), weights_id="v2")
    assert not warnings()
    assert identity(config()) != identity(config())
    assert ["LMCACHE_ASCEND_WEIGHTS_ID" in line for line in warnings()] == [True, True]
    assert "secret" not in warnings()[0]


def test_a_name_adds_to_readable_weights(engine_config, tmp_path):
    found = {
        identity(engine_config(checkpoints.write(tmp_path, changed)), weights_id=name)
        for changed, name in itertools.product([None, "norm"], [None, "v1"])
    }
    assert len(found) == 4


def test_a_hub_model_is_identified_once_it_is_downloaded(engine_config, tmp_path):
    config = engine_config(download_dir=str(tmp_path))
    config.model_config.model = "acme/tiny"
    too_early = identity(config)
    snapshot = checkpoints.write_hub_entry(tmp_path, "a" * 40)
    local = engine_config()
    local.model_config.model = str(snapshot)
    assert identity(config) == identity(local) != too_early
