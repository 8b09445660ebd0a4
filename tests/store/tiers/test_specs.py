import pytest

from lmcache_ascend.config import Settings, hide_secrets
from lmcache_ascend.config.remote_url import BadOption, normalise, translate
from lmcache_ascend.config.tiers import tier_specs


@pytest.fixture(autouse=True)
def no_aws_settings(monkeypatch):
    for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "REGION", "DEFAULT_REGION":
        monkeypatch.delenv(f"AWS_{name}", raising=False)


@pytest.mark.parametrize(
    ("url", "options", "expected"),
    [
        ("redis://cache", {}, {"type": "valkey", "startup_nodes": "cache:6379", "password": ""}),
        (
            "rediss://me:p%40ss@cache:1/2",
            {"password": "loses"},
            {"username": "me", "password": "p@ss", "tls_enable": True, "database_id": 2},
        ),
        (
            "valkey://a:1,b:2",
            {"valkey_mode": "cluster", "valkey_password": 123, "tls_enable": "False"},
            {"startup_nodes": "a:1,b:2", "cluster_mode": True, "password": "123"},
        ),
        ("valkey://a", {"valkey_enable_ttl": True, "valkey_ttl_sec": "60"}, {"ttl_seconds": 60}),
        ("valkey://a", {"valkey_ttl_sec": 60}, {"ttl_seconds": 60}),
        ("valkey://a?valkey_enable_ttl=1", {}, {"ttl_seconds": 86400}),
        ("valkey://a?valkey_enable_ttl=false", {"valkey_ttl_sec": 60}, {"ttl_seconds": None}),
        ("valkey://a", {}, {"ttl_seconds": None}),
        (
            "valkey://:p, w@h1:7001, h2:7002",
            {},
            {"startup_nodes": "h1:7001,h2:7002", "password": "p, w"},
        ),
        (
            "resp://cache:1",
            {"username": "me", "password": "word", "resp_num_threads": 3},
            {"type": "valkey", "startup_nodes": "cache:1", "password": "word", "num_workers": 3},
        ),
        ("fs:///mnt/kv/", {}, {"type": "files", "base_path": "/mnt/kv"}),
        (
            "fs://localhost:0/a, /b",
            {"fs_connector_relative_tmp_dir": "tmp"},
            {"base_path": "/a,/b", "relative_tmp_dir": "tmp"},
        ),
        (
            "s3://bucket.example",
            {"s3_region": "r", "aws_access_key_id": "id", "aws_secret_access_key": "key"},
            {"s3_endpoint": "bucket.example", "s3_region": "r", "aws_access_key_id": "id"},
        ),
        (
            "s3://id:key@host:9000/bucket/?disable_tls=1",
            {},
            {"s3_endpoint": "host:9000", "s3_path": "bucket", "disable_tls": True},
        ),
        (
            "mooncakestore://master",
            {"global_segment_size": "1024", "device_name": "mlx5_0"},
            {"master_server_addr": "master:50051", "global_segment_size": 1024},
        ),
    ],
)
def test_urls_and_lmcache_s_options_become_specs(url, options, expected):
    spec, unused = translate(normalise(url), options)
    assert ({key: spec.get(key) for key in expected}, unused) == (expected, [])


def test_resp_takes_from_lmcache_s_variables_what_the_settings_leave_out(monkeypatch):
    def server(url):
        spec, _ = translate(normalise(url), {})
        return spec["startup_nodes"], spec["username"], spec["password"]

    with pytest.raises(BadOption, match="LMCACHE_RESP_HOST"):
        server("resp://")
    for name, value in {"HOST": "h", "PORT": "1", "USERNAME": "u", "PASSWORD": "p"}.items():
        monkeypatch.setenv(f"LMCACHE_RESP_{name}", value)
    assert server("resp://") == ("h:1", "u", "p")
    assert server("resp://a:0") == ("a:1", "u", "p")
    assert server("resp://me:word@a:2") == ("a:2", "me", "word")


def test_descriptions_and_errors_hold_no_secret():
    spec = {"type": "plugin", "base_path": "x://me:hush@a", "params": {"api_key": "quiet"}}
    settings = Settings(remote_url="redis://:hush@a:1", l2_adapters=(spec,))
    assert [tier.description for tier in tier_specs(settings)] == [
        "valkey at a:1",
        "plugin at x://***@a",
    ]
    assert hide_secrets("bad key quiet for y://u:hush@b", spec) == "bad key *** for y://***@b"
    azure = {"account_key": "first", "connection_string": "second", "password": "a"}
    assert hide_secrets("first, second and a", azure) == "***, *** and ***"
