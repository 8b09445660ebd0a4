"""Compressed objects on each kind of real server."""

import dataclasses
import uuid

import pytest

from lmcache_ascend.store.tiers import Owners, format
from tests.store.tiers.compressible import kv, stored
from tests.store.tiers.remote.objects import DAMAGED, INTACT, MIB, OWNER, make_tier, names, read
from tests.store.tiers.remote.test_purge import valkey_spec

pytestmark = pytest.mark.slow

EVICTING = {"max_capacity_gb": 1, "eviction": {"eviction_policy": "LRU"}}


@pytest.fixture(params=["valkey", "s3", "fs://", "fs", "fs_native"])
def tier(request, opened, tmp_path):
    match request.param:
        case "valkey":
            return opened(request.getfixturevalue("valkey").url)
        case "s3":
            url = request.getfixturevalue("s3").url
            return opened(url.replace("/cache", f"/cache/{uuid.uuid4().hex}"))
        case "fs://":
            return opened(f"fs://{tmp_path}")
    return opened({"type": request.param, "base_path": str(tmp_path)})


def test_both_forms_mix_and_a_purge_knows_them(tier):
    items = [kv(size) for size in (4096, 4096, 8192, MIB, 13 * MIB)]  # S3 sends the last in parts
    written = [items[0], *map(format.compressed, items[1:])]
    assert tier.capabilities.can_compress
    tier.write(written)
    tier.write([format.compressed(items[0]), *items[1:]])  # the other form changes nothing
    assert read(tier, items[:-1]) == [INTACT] * 4
    assert [read(tier, [item]) for item in items[-2:]] == [[INTACT]] * 2
    tier.delete(names(items[:1]))
    assert tier.models() == {(OWNER[:8], "served")}
    removed = tier.purge(Owners(frozenset([OWNER[:8]])), False)
    assert removed.objects == 4
    assert removed.nbytes in (None, sum(len(stored(item)) for item in written[1:]))


def test_a_compressed_object_that_is_cut_short_is_damaged(tier):
    item = kv(MIB)
    smaller = format.compressed(item)
    tier.write([dataclasses.replace(smaller, data=smaller.data[:-1])])
    assert read(tier, [item]) == [DAMAGED]


def test_an_adapter_of_a_file_tier_loads_compressed_objects_itself(opened, tmp_path, monkeypatch):
    tier, item = opened({"type": "fs", "base_path": str(tmp_path)}), kv(MIB)
    tier.write([format.compressed(item)])
    monkeypatch.setattr(tier._connection._witness, "get", lambda items: pytest.fail("read twice"))
    assert read(tier, [item]) == [INTACT]


def test_an_evicting_adapter_cannot_compress_but_reads_what_other_hosts_did(opened, valkey):
    items, adapter = [kv(4096), kv(MIB)], opened(valkey_spec(valkey, **EVICTING))
    opened(valkey_spec(valkey)).write([format.compressed(item) for item in items])
    assert read(adapter, items) == [INTACT] * 2
    assert not adapter.capabilities.can_compress
    assert not make_tier({"type": "native_plugin"}).capabilities.can_compress
