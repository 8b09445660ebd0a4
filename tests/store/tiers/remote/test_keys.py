"""Hosts of other releases share a remote tier, so these keys and bytes must never change."""

import pytest

from lmcache_ascend.store.tiers import Item
from lmcache_ascend.store.tiers.remote.keys import mooncake_key
from lmcache_ascend.testing.proxies import S3Proxy
from lmcache_ascend.testing.remotes import HOST, SECRET
from tests.store.tiers.remote.objects import INTACT, OWNER, read

DIGEST = "ab" * 32
FIRST = Item(bytes.fromhex(DIGEST), memoryview(b"kv"))
SECOND = Item(OWNER + FIRST.name, FIRST.data)
V1, V2 = "lmcache-ascend-v1", "lmcache-ascend-v2/0001020304050607/08090a0b0c0d0e0f1011121314151617"
# What the first release stored for FIRST.
STORED = bytes.fromhex(
    f"6b764c4d434153434e4401000000000000000200000000000000{DIGEST}9efb167777a55e31"
)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"eviction": {"eviction_policy": "LRU"}}])
@pytest.mark.parametrize("prefix", ["", "ours@"])
def test_valkey(opened, valkey, prefix, options):
    spec = {"type": "valkey", "startup_nodes": f"{HOST}:{valkey.port}", "key_prefix": prefix[:-1]}
    tier = opened(spec | options | {"password": SECRET})
    tier.write([FIRST, SECOND])
    keys = [f"{prefix}{owner}@00000000@0@{DIGEST}" for owner in (V1, V2)]
    assert sorted(valkey.run("KEYS", "*").split()) == keys
    assert read(tier, [FIRST, SECOND]) == [INTACT] * 2


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/cache", "/cache/some/prefix"])
def test_s3(opened, closing, s3, path):
    proxy = closing(S3Proxy(s3.port))
    tier = opened(proxy.in_front_of(s3.url).replace("/cache", path))
    tier.write([FIRST, SECOND])
    written = [path for method, path in proxy.requests if method == "PUT" and DIGEST in path]
    assert sorted(written) == [f"{path}/{owner}%4000000000%400%40{DIGEST}" for owner in (V1, V2)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["url", "fs", "fs_native"])
def test_files(opened, tmp_path, kind):
    spec = {"type": kind, "base_path": str(tmp_path), "num_read_workers": 2}
    opened(f"fs://{tmp_path}" if kind == "url" else spec).write([FIRST, SECOND])
    files = [f"{owner}@0x00000000@0@{DIGEST}.data" for owner in (V1, V2.replace("/", "-SEP-"))]
    assert sorted(path.name for path in tmp_path.iterdir()) == files
    assert (tmp_path / files[0]).read_bytes() == STORED


def test_mooncake():
    keys = [mooncake_key(item.name) for item in (FIRST, SECOND)]
    assert keys == [f"{V1}@{DIGEST}", f"{V2}@{DIGEST}"]
