"""Mooncake's options, from the file that LMCache's and AscendStore's users already have."""

import json

import pytest

from lmcache_ascend.client.recipe import Recipe
from lmcache_ascend.config import SettingsError, load_settings
from lmcache_ascend.config.load import pick_tier_settings
from lmcache_ascend.config.tiers import tier_specs

ASCEND_STORE = {
    "metadata_server": "P2PHANDSHAKE",
    "protocol": "ascend",
    "device_name": "",
    "master_server_address": "master:50088",
    "global_segment_size": "1.5 GB",
    "preferred_segment": False,
}
LMCACHE = {
    "local_hostname": "host1",
    "metadata_server": "http://master:8080/metadata",
    "mooncake_protocol": "rdma",
    "protocol": "tcp",
    "rdma_devices": "card0",
    "global_segment_size": 8 << 30,
    "local_buffer_size": "2147483648",
    "mooncake_master_server_addr": "master:50088",
    "tenant_id": "team",
}


@pytest.fixture
def environ(tmp_path):
    def make(content, url="mooncakestore://", encoding="utf-8", **variables):
        path = tmp_path / "mooncake.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return {"MOONCAKE_CONFIG_PATH": str(path), "LMCACHE_REMOTE_URL": url, **variables}

    return make


def server(settings):
    (spec,) = tier_specs(settings)
    return spec.arguments["server"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ascend_store_s_file(environ, encoding):
    settings = load_settings({}, environ(ASCEND_STORE, encoding=encoding))
    assert server(settings) == {
        "type": "mooncake",
        "master_server_addr": "master:50088",
        "metadata_server": "P2PHANDSHAKE",
        "protocol": "ascend",
        "rdma_devices": "",
        "global_segment_size": 3 << 29,
        "local_buffer_size": 1 << 30,
    }
    assert settings.notes == ("The remote tier ignores these options: 'preferred_segment'.",)


def test_lmcache_s_file_reaches_a_store_and_the_clear_command(environ, monkeypatch):
    variables = environ(LMCACHE, "mooncakestore://other:1/")
    settings = load_settings({}, variables)
    assert (server(settings), settings.notes) == (
        {
            "type": "mooncake",
            "master_server_addr": "master:50088",
            "local_hostname": "host1",
            "metadata_server": "http://master:8080/metadata",
            "protocol": "rdma",
            "rdma_devices": "card0",
            "global_segment_size": 8 << 30,
            "local_buffer_size": 2 << 30,
            "tenant_id": "team",
        },
        (),
    )
    handed_over = Recipe.loads(Recipe.of(settings, 1).dumps(), load_settings({}, {}))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert server(handed_over.settings) == server(pick_tier_settings()) == server(settings)


def test_the_url_beats_extra_config_which_beats_the_variables_which_beat_the_file(environ):
    variables = environ(
        LMCACHE,
        "mooncakestore://?protocol=TCP",
        LMCACHE_EXTRA_CONFIG='{"protocol": "ascend", "global_segment_size": "2g"}',
        MOONCAKE_GLOBAL_SEGMENT_SIZE="3GB",
        MOONCAKE_MASTER="etcd://a:1;b:2",
    )
    spec = server(load_settings({}, variables))
    found = spec["protocol"], spec["global_segment_size"], spec["master_server_addr"]
    assert found == ("tcp", 2 << 30, "etcd://a:1;b:2")


def test_the_url_beats_a_prefixed_option_and_a_tenant_is_a_place_of_its_own():
    def spec(url):
        given = {"remote_url": url, "extra_config": {"mooncake_protocol": "rdma"}}
        return tier_specs(load_settings(given, {}))[0]

    assert spec("mooncakestore://m?protocol=tcp").arguments["server"]["protocol"] == "tcp"
    assert spec("mooncakestore://m?tenant_id=a").place != spec("mooncakestore://m").place


def test_the_file_alone_switches_nothing_on(environ):
    settings = load_settings({}, environ("not even JSON", url=""))
    assert not settings.has_lower_tier
    assert "Ignoring MOONCAKE_CONFIG_PATH" in settings.notes[0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{\n"protocol": "tcp",\n}', "MOONCAKE_CONFIG_PATH is .*, but line . is not valid JSON"),
        ("[]", "does not hold an object"),
        ("[" * 50_000, "nested too deeply"),
        ({}, "needs a host"),
        (ASCEND_STORE | {"protocol": "tcp."}, "protocol must be"),
        ({"master_server_address": "master:port"}, "must be numbers"),
        *(
            (ASCEND_STORE | {"global_segment_size": size}, r"mooncake.json\), global_segment_size")
            for size in ("lots", "1,5GB", -1, "1e99", True, [1], "4 GB each")
        ),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_file_stops_start_up_and_says_why(environ, content, words):
    with pytest.raises(SettingsError, match=words):
        load_settings({}, environ(content))


def test_a_missing_file_is_named(environ, tmp_path):
    with pytest.raises(SettingsError, match="cannot be read: No such file"):
        load_settings({}, environ({}) | {"MOONCAKE_CONFIG_PATH": str(tmp_path / "gone")})
