import pytest

from lmcache_ascend.config import Settings, hide_secrets
from lmcache_ascend.config.remote_url import translate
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
    spec, unused = translate(url, options)
    assert ({key: spec[key] for key in expected}, unused) == (expected, [])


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
