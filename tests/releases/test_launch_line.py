"""What the connector makes of its own presence and role, on each release."""

import pytest
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

from lmcache_ascend.config import Settings, SettingsError
from lmcache_ascend.core.labels import Role
from lmcache_ascend.integration.vllm import plugin
from lmcache_ascend.integration.vllm.launch import verdict
from lmcache_ascend.integration.vllm.launch.effects import EFFECTS
from lmcache_ascend.integration.vllm.launch.line import Launch
from lmcache_ascend.testing.rig import (
    DEEPSEEK,
    DENSE,
    FULL,
    OURS,
    STATE,
    Caches,
    Rig,
    WrongKV,
    multi,
    prompt,
)
from lmcache_ascend.testing.rig.compat import since
from lmcache_ascend.testing.rig.config import make_config, write_model
from tests.releases.helpers import HIT, LONG, needs, warm
from tests.releases.neighbour import Neighbour
from tests.releases.schedulers import STOCK, USUAL_ROLE

pytestmark = pytest.mark.slow

ATTENTION = "model.layers.0.self_attn"
C8 = {"kv_cache_type": "C8", f"{ATTENTION}.k_proj.kv_cache_scale": "C8"}
MIX = {f"{ATTENTION}.q_proj.weight": "W8A8_MIX"}
W8A8_MLA = {f"{ATTENTION}.q_a_proj.weight": "W8A8"}
FA_QUANT = {"fa_quant_type": "FAKQuant", f"{ATTENTION}.fa_k.scale": "FAQuant"}
has_mix = needs("0.18", "W8A8_MIX")
breaks_c8 = needs("0.22", "the fault in C8")


def only(first, end):
    return pytest.mark.skipif(not since(first) or since(end), reason=f"only {first} to {end} do so")


def ours(role):
    return OURS | {"kv_role": role}


def neighbour(role):
    return {
        "kv_connector": "Neighbour",
        "kv_connector_module_path": Neighbour.__module__,
        "kv_role": role,
    }


def half(role):
    """One half of a prefill/decode deployment, whose transfer connector is the neighbour."""
    return multi(neighbour(role), ours(role), kv_role=role)


def warnings(log):
    return [line for line in log if line.startswith(f"WARNING {plugin.NAME} as")]


@pytest.fixture
def configure(tmp_path):
    """Builds the configuration alone, as the process does that later starts the workers."""

    def configure(connector, quant_description=None, model=DENSE, **launch):
        write_model(tmp_path, model, 0, quant_description)
        return make_config(tmp_path, connector, 0, launch)

    return configure


def test_the_usual_role_has_no_effect_on_a_plain_model(start, log):
    assert warm(start(connector=ours(USUAL_ROLE))).generate(LONG).restored == HIT
    assert warnings(log) == []


@pytest.mark.parametrize("model", [DENSE, DEEPSEEK], ids=["dense", "mla"])
def test_every_condition_can_be_asked_of_this_releases_configuration(configure, model):
    config = configure(OURS, model=model, pipeline_parallel_size=2, enable_prefix_caching=True)
    launch = Launch.of(config, Settings())
    asked = [effect for effect in EFFECTS if launch.release in effect.releases]
    holding = {effect.name for effect in asked if effect.when(launch)}
    assert holding <= {"no preemption", "pipeline tokens", "pipeline in step", "MLA prolog"}
    assert asked or not since("0.11")


@breaks_c8
@pytest.mark.parametrize("role", [role.value for role in Role])
def test_c8_stops_start_up_in_every_role(start, role):
    for connector in ours(role), multi(ours(role), kv_role=role):
        with pytest.raises(ValueError, match=rf"{plugin.NAME}.*\(C8\).*without C8"):
            start(connector=connector, quant_description=C8)


@breaks_c8
@pytest.mark.parametrize("connector", [OURS, half("kv_both")], ids=["alone", "in_multi"])
def test_c8_stops_before_any_worker_exists(configure, connector):
    with pytest.raises(ValueError, match="without C8"):
        configure(connector, C8, enforce_eager=since("0.35"))


@only("0.18", "0.22")
def test_c8_is_served_where_upstream_ignores_the_connector(start):
    assert warm(start(quant_description=C8)).generate(LONG).restored == HIT


@breaks_c8
def test_the_prefill_half_of_c8_starts_and_its_hits_leave_more_than_a_decode(start, log):
    rig = start(connector=half("kv_producer"), quant_description=C8)
    assert any(line.startswith("WARNING") and "Never let it decode" in line for line in log)
    rig.connector._connectors[0].offers_hits = False
    for length, restored in (HIT + 1, HIT - 256), (HIT + 2, HIT):
        assert warm(rig).generate(LONG[:length]).restored == restored


@breaks_c8
@pytest.mark.parametrize("cache", ["OffloadingConnector", "FlexKVConnectorV1", "HF3FSKVConnector"])
def test_another_cache_beside_ours_makes_no_half(configure, cache):
    config = configure(None, C8)
    children = {"kv_connector": cache, "kv_role": "kv_producer"}, ours("kv_producer")
    config.kv_transfer_config = KVTransferConfig(**multi(*children, kv_role="kv_producer"))
    assert verdict.reason_to_stop(Launch.of(config, Settings())).name == "C8"


@breaks_c8
@pytest.mark.parametrize("transfer", ["MooncakeConnectorV1", "LayerwisePoolConnector"])
def test_a_transfer_connector_beside_ours_makes_a_half(configure, transfer):
    config = configure(None, C8)
    children = {"kv_connector": transfer, "kv_role": "kv_producer"}, ours("kv_producer")
    config.kv_transfer_config = KVTransferConfig(**multi(*children, kv_role="kv_producer"))
    assert verdict.reason_to_stop(Launch.of(config, Settings())) is None


@only("0.18", "0.22")
def test_only_its_variable_turns_mlapo_off_on_0_18(start):
    options = {"connector": ours("kv_consumer"), "model": DEEPSEEK, "quant_description": W8A8_MLA}
    with pytest.raises(SettingsError, match="MLAPO"):
        start(additional_config={"enable_mlapo": False}, **options)
    assert warm(start(environ={"VLLM_ASCEND_ENABLE_MLAPO": "0"}, **options)).generate(LONG).restored


@breaks_c8
def test_the_decode_half_of_c8_starts_and_leaves_its_prompts_to_the_transfer(start, log):
    rig = start(connector=half("kv_consumer"), quant_description=C8)
    assert warm(rig).generate(LONG).restored == 896
    assert any("KV caching is off" in line and "(C8)" in line for line in log)


@has_mix
def test_w8a8_mix_as_a_consumer_warns_once_and_has_keys_of_its_own(start, log):
    def engine(connector, **environ):
        options = {"quant_description": MIX, "tensor_parallel_size": 2}
        return start(connector=connector, environ=environ, **options)

    warm(engine(ours("kv_producer")))
    assert not [line for line in log if "W8A8_MIX" in line]
    # A decode engine that saves nothing is meant to go on from the prefill engine's KV.
    decoder = engine(ours("kv_consumer"), LMCACHE_ASCEND_CONSUMER_SAVES="0")
    assert decoder.generate(LONG).restored == HIT
    del log[:]
    both = engine(ours("kv_both"))
    (warning,) = warnings(log)
    assert "W8A8_MIX" in warning and "kv_producer" in warning
    assert both.generate(LONG).restored == 0
    both.forget()
    assert both.generate(LONG).restored == HIT


@has_mix
def test_keys_go_by_the_engines_role_and_not_by_a_childs(start):
    warm(start(connector=ours("kv_both"), quant_description=MIX))
    connector = multi(ours("kv_producer"), neighbour("kv_both"))
    assert start(connector=connector, quant_description=MIX).generate(LONG).restored == HIT


def test_a_model_that_no_role_changes_keeps_its_keys(configure):
    launch = Launch.of(configure(OURS, W8A8_MLA, DEEPSEEK, quantization="ascend"), Settings())
    for role, saves in ("kv_producer", True), ("kv_both", True), ("kv_consumer", False):
        assert verdict.key_names(launch.with_role(role), saves) == []


@needs("0.18", "these faults of a consumer")
@pytest.mark.parametrize(
    ("role", "description", "launch", "words"),
    [
        ("kv_both", FA_QUANT, {"kv_cache_dtype": "int8"} if since("0.30") else {}, "fa_quant"),
        ("kv_both", None, {"additional_config": {"enable_kv_nz": True}}, "Remove enable_kv_nz"),
        ("kv_consumer", W8A8_MLA, {"max_num_batched_tokens": 1024}, "enable_mlapo"),
    ],
    ids=["fa_quant", "nz", "mlapo"],
)
def test_a_consumer_that_cannot_prefill_starts_only_as_a_half(
    start, role, description, launch, words
):
    options = {"model": DEEPSEEK, "quant_description": description, **launch}
    with pytest.raises(ValueError, match=words):
        start(connector=ours(role), **options)
    assert start(connector=half("kv_consumer"), **options).generate(prompt(6)).answered


@needs("0.30", "enable_mm_embeds for consumers")
def test_a_vision_model_takes_embeddings_from_clients_only_as_a_consumer(tiny_model):
    for role, takes_embeddings in ("kv_producer", False), ("kv_both", True):
        config = EngineArgs(
            str(tiny_model("vision")),
            enforce_eager=True,
            kv_transfer_config=KVTransferConfig(**ours(role)),
            additional_config={"refresh": True},
        ).create_engine_config()
        assert config.model_config.multimodal_config.enable_mm_embeds == takes_embeddings
        lines = [str(warning) for warning in verdict.warnings(Launch.of(config, Settings()))]
        assert len(lines) == takes_embeddings
        assert all("enable_mm_embeds" in line and '"kv_producer"' in line for line in lines)


@only("0.30", "0.35")
def test_a_consumer_reads_state_from_the_wrong_position_so_start_up_stops(start, npu):
    options = {"caches": Caches([FULL, STATE], layers=1), "max_num_batched_tokens": 300}

    def serve(rig):
        rig.generate(LONG)
        return rig.generate(LONG[:700] + prompt(9, seed=1))

    with Rig(neighbour("kv_both"), **options) as without_us, pytest.raises(WrongKV):
        serve(without_us)
    with pytest.raises(SettingsError, match=r'wrong position.*"kv_producer"'):
        start(connector=ours("kv_both"), **options)
    producer = start(connector=ours("kv_producer"), **options)
    assert serve(producer).answered
    # The first release saved the misplaced state under the plain keys.
    assert producer.connector.scheduler._setup.effects_on_kv == ["aligned state"]


@only("0.23", "0.35")
def test_a_producer_whose_first_stage_gets_no_tokens_is_stopped(start):
    options = {"connector": ours("kv_producer"), "pipeline_parallel_size": 2}
    with pytest.raises(ValueError, match=r"Add --no-async-scheduling.*set prefill_only"):
        start(async_scheduling=True, **options)
    rig = start(async_scheduling=True, environ={"LMCACHE_ASCEND_PREFILL_ONLY": "1"}, **options)
    assert warm(rig).generate(LONG).restored == HIT


@only("0.30", "0.35")
def test_a_producer_that_misplaces_a_pipelines_drafts_is_stopped(start):
    with pytest.raises(ValueError, match=r'runs drafts before.*"kv_both"'):
        start(STOCK[0], connector=ours("kv_producer"), pipeline_parallel_size=2, drafts=2)


@only("0.23", "0.30")
def test_a_producer_that_never_preempts_is_warned_of(start, log):
    rig = start(connector=ours("kv_producer"), caches=Caches(num_blocks=7))
    (warning,) = warnings(log)
    assert "never preempts" in warning and '"kv_both"' in warning
    requests = [rig.add(prompt(250, seed), 200) for seed in (1, 2)]
    for _ in range(600):
        rig.step()
    assert not any(request.answered for request in requests)
    for request in requests:
        rig.abort(request)


@only("0.23", "0.30")
def test_a_producer_with_recurrent_state_is_never_left_waiting_for_a_load(start, log):
    rig = start(connector=ours("kv_producer"), caches=Caches([FULL, STATE], layers=1))
    assert warm(rig).generate(LONG).restored == 0
    assert any("waiting forever" in line for line in log)


@only("0.11", "0.18")
def test_torchair_gets_a_warning_as_a_producer(start, log):
    torchair = {"torchair_graph_config": {"enabled": True}}
    start(
        connector=ours("kv_producer"),
        model=DEEPSEEK,
        additional_config=torchair,
        enforce_eager=False,
    )
    (warning,) = warnings(log)
    assert "torchair compiles" in warning and '"kv_both"' in warning
