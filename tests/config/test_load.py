import json
import pickle
import re
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from lmcache_ascend.config import Settings, SettingsError, foreign, load_settings, redact
from lmcache_ascend.config.settings import FIELDS, variable

ROOT = Path(__file__).parents[2]
CLEAN = """\
chunk_size: 512
local_cpu: false
max_local_cpu_size: 5
local_disk: /data/kv
max_local_disk_size: 200
"""
EXPECTED = Settings(
    chunk_size=512, local_cpu=False, local_disk="/data/kv", max_local_disk_size=200.0
)


@pytest.fixture
def from_file(tmp_path):
    def load(content, launch=None, **environ):
        path = tmp_path / "lmcache.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(launch, {"LMCACHE_CONFIG_FILE": str(path), **environ})

    return load


def test_the_launch_line_beats_the_environment_which_beats_the_file(from_file, tmp_path):
    environ = {"LMCACHE_CHUNK_SIZE": "1024", "LMCACHE_MAX_LOCAL_CPU_SIZE": "7"}
    found = from_file(CLEAN, {"lmcache.chunk_size": 128}, **environ)
    assert (found.chunk_size, found.max_local_cpu_size, found.local_cpu) == (128, 7, False)
    assert found.sources["chunk_size"] == "kv_connector_extra_config"
    assert found.sources["max_local_cpu_size"] == "LMCACHE_MAX_LOCAL_CPU_SIZE"
    assert found.sources["local_cpu"] == f"{tmp_path}/lmcache.yaml, line 2"
    assert found.notes == ()
    assert pickle.loads(pickle.dumps(found)) == found


@pytest.mark.parametrize(
    "launch",
    [{"chunk_size": 64}, {"lmcache.chunk_size": "64"}, {"lmcache": {"chunk-size": 64.0}}],
)
def test_forms_on_the_launch_line(launch):
    assert load_settings(launch, {}) == Settings(chunk_size=64)


def test_an_empty_value_is_unset_and_none_is_off(from_file):
    assert from_file(CLEAN, {"chunk_size": None}, LMCACHE_LOCAL_DISK=" ") == EXPECTED
    assert from_file(CLEAN, LMCACHE_LOCAL_DISK="None").local_disk is None
    assert from_file(CLEAN, {"local_disk": None}).local_disk is None
    assert from_file("l2_adapters: [{type: fs}]", {"l2_adapters": "none"}).l2_adapters == ()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-32"),
        ("# 缓存\n" + CLEAN).encode("gbk"),
        "# 缓存\n" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n").replace(": ", ":\t"),
        CLEAN.replace(" ", "\u00a0"),
        re.sub(": (.*)", r': "\1"', CLEAN),
        CLEAN.replace("false", "False").replace("512", "0512").replace(" 5\n", " 5.0\n"),
        CLEAN.replace("false", "no").replace(" 5\n", " 5GB\n").replace("200", "200 GiB"),
        CLEAN.replace("/data/kv", "file:///data/kv/"),
        f"---\n{CLEAN}remote_url:\nsave_decode_cache: ''\nextra_config: null\n---\n",
        f"chunk_size: 1\n{CLEAN}",
    ],
)
def test_files_as_people_save_them(from_file, content):
    found = from_file(content)
    assert (found, found.notes) == (EXPECTED, ())


@pytest.mark.parametrize("content", ["", "\n", "# nothing\n", "---\n", "{}", b"\xef\xbb\xbf"])
def test_an_empty_file(from_file, content):
    assert from_file(content) == Settings()


@pytest.mark.parametrize(
    ("suffix", "text", "name", "value"),
    [
        ("MAX_LOCAL_CPU_SIZE", "512MB", "max_local_cpu_size", 0.5),
        ("MAX_LOCAL_CPU_SIZE", " Auto", "max_local_cpu_size", "auto"),
        ("MAX_LOCAL_CPU_SIZE", "1Ti", "max_local_cpu_size", 1024),
        ("MAX_LOCAL_CPU_SIZE", '"20"\r', "max_local_cpu_size", 20),
        ("ASCEND_TIER_TIMEOUT", "250ms", "tier_timeout", 0.25),
        ("ASCEND_ROUTE", "Staged", "route", "staged"),
        ("ASCEND_WEIGHTS_ID", "1.10", "weights_id", "1.10"),
        ("ASCEND_STORE_DIR", "~/run", "store_dir", "/home/ann/run"),
        ("ASCEND_STORE_DIR", "file://run/", "store_dir", "/run"),
        ("ASCEND_L2_ADAPTERS", '{"type": "s3"}', "l2_adapters", ({"type": "s3"},)),
        ("REMOTE_URL", "valkey://a:1, b:2", "remote_url", "valkey://a:1, b:2"),
        ("REMOTE_URL", "resp://a:1", "remote_url", "resp://a:1"),
        ("REMOTE_URL", "fs://localhost:0/kv", "remote_url", "fs://localhost:0/kv"),
        ("REMOTE_URL", "REDIS://:p%2Fw@[::1]:1/0", "remote_url", "redis://:p%2Fw@[::1]:1/0"),
    ],
)
def test_values(monkeypatch, suffix, text, name, value):
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.chdir("/")
    assert getattr(load_settings({}, {f"LMCACHE_{suffix}": text}), name) == value


@pytest.mark.parametrize(
    ("key", "value", "allowed"),
    [
        *[("chunk_size", value, "whole number") for value in ("0", "-1", "1.5", "true", "1e99")],
        *[("max_local_cpu_size", v, "size in GiB") for v in ("5,5", "nan", "5368709120", "5 PB")],
        ("local_cpu", "maybe", "true or false"),
        ("route", "fast", "auto, direct, staged or bounce"),
        ("store", "../other", "letters"),
        ("lookup_timeout", "0", "seconds"),
        ("local_disk", "s3://bucket", "a directory"),
    ],
)
def test_a_wrong_value_is_named_with_its_source(from_file, key, value, allowed):
    loads = {
        f"{key} in .*lmcache.yaml, line 2": lambda: from_file(f"\n{key}: {value}"),
        f"{variable(key)} in the environment": lambda: load_settings({}, {variable(key): value}),
        f"{key} in kv_connector_extra_config": lambda: load_settings({key: value}, {}),
    }
    for place, load in loads.items():
        with pytest.raises(SettingsError, match=f"^{place} is '{value}'. It must be .*{allowed}"):
            load()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("chunk_size=256", "line 1 is not `key: value`"),
        ("- chunk_size: 256", "line 1 is not `key: value`"),
        ("a: 1\nchunk_size:256\nb: 2", "line 2 is not valid YAML"),
        ("a: !!python/object:os.system []", "line 1 is not valid YAML"),
        ("a: [2026-13-45]", "line 1 needs quotes"),
        ("\0", "not text"),
        ("#" * 65537, "larger than the limit of 64 KiB"),
        ("a: " + "[" * 60000, "deeper than the limit of 16"),
        ("a: &a [1]\nb: [" + "*a," * 17 + "]", "limit of 16 aliases"),
        ("extra_config: &a {b: *a}", "is a mapping. It must be .* 16 levels"),
        ("local_disk: /缓存".encode("gbk"), "in UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused(from_file, content, problem):
    with pytest.raises(SettingsError, match=problem):
        from_file(content)


def test_a_file_that_cannot_be_read_is_refused(tmp_path):
    for path, problem in [(tmp_path / "absent", "No such file"), (tmp_path, "not a regular file")]:
        with pytest.raises(SettingsError, match=f"LMCACHE_CONFIG_FILE is '{path}'.*{problem}"):
            load_settings({}, {"LMCACHE_CONFIG_FILE": str(path)})


def test_a_community_plugin_file_works_with_a_line_for_each_lost_feature(from_file):
    lost = "use_layerwise: True\nenable_p2p: True\np2p_init_ports: [1, 2]\nremote_url: lm://h:1\n"
    harmless = "enable_blending: False\nremote_serde: naive\nenable_pd: false\ncache_policy: LRU\n"
    found = from_file(CLEAN + lost + harmless)
    assert found == EXPECTED
    layerwise, peers, server = found.notes
    assert re.match(r"Ignoring 'use_layerwise' \(.*line 6\): not supported. Whole", layerwise)
    assert re.search("'enable_p2p', 'p2p_init_ports'.*set remote_url", peers)
    assert "lm:// is not supported. Use valkey://" in server


@pytest.mark.parametrize(
    ("launch", "connector"),
    [
        ({"lmcache.enable_controller": True}, "LMCacheAscendEngineConnector"),
        ({"lmcache.enable_p2p": True}, "LMCacheAscendEngineConnector"),
        ({"lmcache.internal_api_server_enabled": True}, "LMCacheAscendEngineConnector"),
        ({"lmcache.storage_plugins": ["mine"]}, "LMCacheAscendEngineConnector"),
        ({"lmcache.runtime_plugin_locations": ["/x"]}, "LMCacheAscendEngineConnector"),
        ({"lmcache.mp.port": 5555}, "LMCacheMPConnector"),
        ({"lmcache": {"mp": {"port": 5555}}}, "LMCacheMPConnector"),
        ({"lmcache.enable_blending": True}, None),
        ({"lmcache.use_layerwise": True}, None),
    ],
)
def test_a_setting_of_lmcaches_engine_or_server_names_the_connector_that_has_it(launch, connector):
    (note,) = load_settings(launch, {}).notes
    assert re.findall(r'"kv_connector" to "(\w+)"', note) == ([connector] if connector else [])


@pytest.mark.parametrize(("role", "kv_role"), [("sender", "producer"), ("receiver", "consumer")])
def test_enable_pd_stops_start_up_with_the_line_to_use(from_file, role, kv_role):
    content = f"enable_pd: True\npd_role: {role}"
    with pytest.raises(SettingsError, match=r"enable_pd in .*line 1") as refusal:
        from_file(content)
    line = json.loads(re.search("--kv-transfer-config '(.*)'", str(refusal.value))[1])
    assert line["kv_role"] == f"kv_{kv_role}"
    assert load_settings(line["kv_connector_extra_config"], {}).remote_url
    assert from_file(content, LMCACHE_ENABLE_PD="False") == Settings()


@pytest.mark.parametrize(
    ("launch", "environ", "ending"),
    [
        ({"chunksize": 1}, {}, "Did you mean chunk_size?"),
        ({"lmcache.max_cpu_size": 1}, {}, "Did you mean max_local_cpu_size?"),
        ({"lmcache.zzz": 1}, {}, "there is no such setting."),
        ({}, {"LMCACHE_ASCEND_STORE_DRI": "1"}, "Did you mean LMCACHE_ASCEND_STORE_DIR?"),
        ({}, {"LMCACHE_CONFIG_FLIE": "1"}, "Did you mean LMCACHE_CONFIG_FILE?"),
        ({"local_disk": "/kv"}, {}, "until max_local_disk_size is above 0."),
        ({"max_local_disk_size": 1}, {}, "until local_disk names a directory."),
        ({"local_cpu": False}, {}, "nothing will be cached."),
        ({"max_local_cpu_size": 0, "remote_url": "redis://h"}, {}, "for lower tiers."),
    ],
)
def test_notes(launch, environ, ending):
    (note,) = load_settings(launch, environ).notes
    assert note.endswith(ending)


@pytest.mark.parametrize(
    ("launch", "environ", "saves"),
    [
        ({"consumer_is_to_put": True}, {}, True),
        ({"save_decode_cache": True}, {}, True),
        ({"consumer_is_to_put": "true"}, {"LMCACHE_ASCEND_CONSUMER_SAVES": "0"}, True),
        ({"consumer_is_to_put": False}, {"LMCACHE_ASCEND_CONSUMER_SAVES": "1"}, False),
        ({"consumer_saves": False, "save_decode_cache": True}, {}, False),
        ({"save_decode_cache": False}, {}, False),
        ({"save_decode_cache": False}, {"LMCACHE_ASCEND_CONSUMER_SAVES": "1"}, True),
        ({"lmcache.save_decode_cache": True}, {}, False),
        ({}, {"LMCACHE_SAVE_DECODE_CACHE": "1"}, False),
    ],
)
def test_ascend_stores_switches_make_a_consumer_save_and_lmcaches_does_not(launch, environ, saves):
    found = load_settings(launch, environ)
    assert (found.consumer_saves, found.notes) == (saves, ())


def test_a_wrong_value_is_blamed_on_ascend_stores_own_key():
    with pytest.raises(SettingsError, match="consumer_is_to_put in kv_connector_extra_config"):
        load_settings({"consumer_is_to_put": "perhaps"}, {})


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("backend", "memcache", "mooncakestore://"),
        ("load_async", False, "blocking_loads"),
        ("enable_lookup", False, "transfer connector"),
        ("consumer_is_to_load", "false", "transfer connector"),
        ("prefill_tp_size", 4, "reuse_across_tp"),
        ("store_tp_size", 8, "reuse_across_tp"),
        ("prefill_pp_layer_partition", "30,31", "pipeline stages"),
        ("decode_dcp_size", 2, "context parallelism"),
        ("cache_prefix", "blue", "weights_id"),
        ("lookup_rpc_port", "1", "AscendStore"),
        ("layerwise_prefetch_layers", 2, "AscendStore"),
    ],
)
def test_ascend_stores_other_keys_get_a_line(key, value, advice):
    found = load_settings({key: value}, {})
    assert found == Settings()
    assert [key in note and advice in note for note in found.notes] == [True]


def test_ascend_stores_keys_that_ask_for_what_happens_anyway_get_none():
    launch = {"load_async": True, "enable_lookup": 1, "consumer_is_to_load": "true"}
    assert load_settings(launch | {"use_layerwise": False}, {}).notes == ()


def test_keys_of_other_programs_are_left_alone():
    launch = ["prefill", "decode", "use_ascend_direct", "store_threshold", "block_size", "mine"]
    variables = ["TRACK_USAGE", "ASCEND_KERNEL_LIBRARY", "SERVICE_HOST", "STORE_PORT_6379_TCP"]
    found = load_settings(dict.fromkeys(launch, 1), {f"LMCACHE_{name}": "1" for name in variables})
    assert (found, found.notes) == (Settings(), ())


@pytest.mark.parametrize(
    "content",
    [
        "remote_url: redis://user:hunter2@host:6379",
        "remote_url: redis://host?password=hunter2",
        "remote_url: redis://host?password=x@hunter2",
        "remote_url: redis://:hunter2",
        "remote_url: redis://user:12/hunter2@host",
        "remote_url: redis://user:12?hunter2@host",
        "remote_url: lm://:hunter2@host",
        "remote_url: hunter2@host",
        'remote_url: "redis://:hunter2@host',
        "remote_uri: redis://:hunter2@host",
        "remote_url:redis://:hunter2@host: 1",
        "local_disk: redis://:hunter2@host",
        "extra_config: {password: hunter2}",
        "extra_config: {password: *hunter2}",
        "extra_config: {password: !hunter2 x}",
        "extra_config: {password: !!int hunter2}",
        "extra_config: '{password: hunter2'",
        "l2_adapters: [{type: valkey, password: hunter2}]",
        "l2_adapters: [{password: hunter2}]",
        "tiers: [{type: mine, password: hunter2}]",
        "tiers: hunter2",
    ],
)
def test_secrets_are_never_shown(from_file, content):
    try:
        found = from_file(content)
        shown = f"{found!r} {found.shown()} {found.notes} {found.sources}"
    except SettingsError:
        shown = traceback.format_exc()
    assert "hunter2" not in shown


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("remote_url: redis://:hush@", "percent-encoded"),
        ("remote_url: redis://:hush@a:b", "percent-encoded"),
        ("remote_url: redis://user:12?hush@a", "percent-encoded"),
        ("remote_url: resp://user:12?hush@a", "percent-encoded"),
        ("remote_url: resp://:hush", "must be numbers"),
        ("remote_url: valkey://a:1, hush b:2", "percent-encoded"),
        ("remote_url: fs://hush/kv", "fs:///path"),
        ("remote_url: fs:///a,hush", "fs:///path"),
        ("remote_url: fs:///a?fs_connector_relative_tmp_dir=/hush", "a folder inside"),
        ("remote_url: valkey://a?valkey_ttl_sec=-1", "valkey_ttl_sec must be above 0"),
        ("remote_url: redis://a/hush", "a database must be numbers"),
        ("remote_url: s3://a?disable_tls=hush", "disable_tls must be true or false"),
        ("remote_url: redis://a\nextra_config: {tls_enable: hush}", r"line 2\), tls_enable must"),
    ],
)
def test_a_wrong_remote_option_stops_start_up_and_is_not_quoted(from_file, content, words):
    with pytest.raises(SettingsError, match=words) as raised:
        from_file(content)
    assert "hush" not in str(raised.value)


def test_remote_options_that_do_nothing_are_named(from_file):
    found = from_file("remote_url: redis://a\nextra_config: {save_chunk_meta: false}")
    assert found.notes == ("The remote tier ignores these options: 'save_chunk_meta'.",)


@pytest.mark.parametrize("password", ["012345", "1_000", "1.50", "yes", "2026-01-01"])
def test_a_password_that_looks_like_a_number_is_kept_as_written(from_file, password):
    found = from_file(
        f"extra_config: {{valkey_password: {password}}}\n"
        f"l2_adapters: [{{type: valkey, password: {password}, num_workers: 2}}]"
    )
    assert found.extra_config == {"valkey_password": password}
    assert found.l2_adapters == ({"type": "valkey", "password": password, "num_workers": 2},)


def test_a_redacted_url_still_names_its_host():
    assert redact("redis://u:p@w@host:1/0?tls=1") == "redis://***@host:1/0?***"
    assert redact("s3://bucket/prefix") == "s3://bucket/prefix"


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@pytest.mark.slow
@hypothesis_settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from([*FIELDS, "use_layerwise", "lmcache.x\ny", "lmcache"]), _JSON)
def test_any_value_is_taken_or_refused_in_one_line(key, value):
    try:
        lines = load_settings({key: value}, {}).notes
    except SettingsError as error:
        lines = [str(error)]
    assert all(len(line.splitlines()) == 1 for line in lines)


def test_the_manual_lists_every_setting_with_its_variable_and_default():
    rows = re.findall(
        r"^\| `(\w+)` \| `(LMCACHE_\w+)` \| (.*?) \|", (ROOT / "docs/settings.md").read_text(), re.M
    )
    assert dict(row[:2] for row in rows) == {name: variable(name) for name in FIELDS}
    written = load_settings({name: default.strip("`") for name, _, default in rows}, {})
    assert written == Settings()
    assert written.sources.keys() == FIELDS.keys()


@pytest.mark.slow
def test_every_key_of_lmcache_is_supported_or_explained():
    from lmcache.inprocess.v1.config import _CONFIG_ALIASES, _CONFIG_DEFINITIONS

    keys = {*_CONFIG_DEFINITIONS, *_CONFIG_ALIASES} - FIELDS.keys()
    assert len(keys) > 80
    for key in keys - {*foreign.PREFILL_DECODE_SWITCHES}:
        (note,) = load_settings({key: "other"}, {}).notes
        assert "not supported" in note
