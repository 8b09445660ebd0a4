"""Removing an owner's objects from each kind of real server."""

import contextlib
import os
import re
import subprocess
import sys
import uuid

import pytest

from lmcache_ascend.store.tiers import Owners
from lmcache_ascend.store.tiers.remote.keys import file_name, server_key
from lmcache_ascend.testing.proxies import Refusal, S3Proxy, TcpProxy
from lmcache_ascend.testing.remotes import (
    HOST,
    S3_DOMAIN,
    SECRET,
    Mooncake,
    ValkeyCluster,
    passes_in_own_network,
    unshare,
)
from lmcache_ascend.testing.store import PrivateStore
from tests.store.tiers.remote.hosts import check_command, check_expired_copies_are_replaced, clear
from tests.store.tiers.remote.objects import INTACT, MIB, make_tier, names, objects, read, reason
from tests.store.tiers.remote.purging import (
    ALICE,
    BOB,
    GLM,
    QWEN,
    UNSALTED,
    check_purges,
    labelled,
    markers,
    write,
)

slow = pytest.mark.slow


def valkey_spec(valkey, **options):
    address = f"{HOST}:{valkey.port}"
    return {"type": "valkey", "startup_nodes": address, "password": SECRET, **options}


def both_formats():
    return objects(1, owner=QWEN + ALICE) + objects(1, owner=b"")


def near_misses(key_of):
    """Keys that look like ours, but that we never write."""
    keys = [key_of(item.name) for item in both_formats()]
    return [wrong for key in keys for wrong in (f"{key}@x", f"x{key}", key.replace("@0@", "@1@"))]


@pytest.fixture
def s3_url(s3):
    """With a path of its own, since all tests share the bucket."""
    return s3.url.replace("/cache", f"/cache/{uuid.uuid4().hex}")


@slow
@pytest.mark.parametrize("prefix", ["", "a*[b]?\\é"])
def test_valkey_loses_only_its_own_prefix_and_database(opened, valkey, prefix):
    places = [(prefix, 0), ("axbyé", 3), ("lmcache-ascend-v1", 3), ("" if prefix else "a", 3)]
    neighbours = [opened(valkey_spec(valkey, key_prefix=p, database_id=d)) for p, d in places]
    items, start = both_formats(), f"{prefix}@" if prefix else ""
    for neighbour in neighbours:
        neighbour.write(items)
    foreign = [start + key for key in near_misses(server_key)]
    valkey.run("-n", 3, "MSET", *(word for key in foreign for word in (key, "theirs")))
    valkey.run("ACL", "SETUSER", "default", "-keys", "-del", "-flushdb")
    check_purges(opened(valkey_spec(valkey, key_prefix=prefix, database_id=3)), many=2500)
    assert [read(neighbour, items) for neighbour in neighbours] == [[INTACT] * 2] * 4
    assert valkey.run("-n", 3, "EXISTS", *foreign) == str(len(foreign))


@slow
def test_a_cluster_is_purged_on_every_node_or_says_why_not(opened, closing, tmp_path):
    cluster = closing(ValkeyCluster(tmp_path))
    cluster.start()
    tier = opened(f"{cluster.url}?valkey_mode=cluster", seconds=2.0)
    check_purges(tier, many=4000)
    cluster.nodes[2].run("ACL", "SETUSER", "default", "-scan")
    assert re.search("'scan'.*grant the user SCAN", reason(tier, "purge", Owners(), False))
    cluster.nodes[2].kill()
    assert reason(tier, "purge", Owners(), False)


@slow
def test_valkey_names_a_missing_right_and_stays_in_use(opened, valkey):
    tier, items = opened(valkey.url), labelled(2, QWEN + ALICE, "qwen")
    tier.write(items)
    purge = "purge", Owners(), False
    for command, call in ("getrange", ["models"]), ("unlink", purge), ("scan", purge):
        valkey.run("ACL", "SETUSER", "default", f"-{command}")
        tier.open()  # which finds out whether reads may use GETRANGE
        assert re.search(f"'{command}'.*grant.*{command.upper()}", reason(tier, *call))
        assert read(tier, items) == [INTACT] * 2


@slow
@pytest.mark.parametrize("kind", ["valkey", "s3"])
def test_models_come_from_a_few_trailers_among_many_markers(opened, closing, request, kind):
    server = request.getfixturevalue(kind)
    url = request.getfixturevalue("s3_url") if kind == "s3" else server.url
    items = labelled(1, QWEN + BOB, "qwen", MIB) + labelled(1, QWEN + BOB, "alias", MIB)
    items += markers(150, QWEN + UNSALTED) + labelled(100, GLM + BOB, "glm", 1 << 16)
    write(opened(url), items + objects(1, owner=GLM + ALICE))
    proxy = closing(TcpProxy(server.port))
    models = opened(proxy.in_front_of(url)).models()
    assert models == {(QWEN, "qwen"), (QWEN, "alias"), (GLM, "glm")}
    assert proxy.to_client.carried_bytes < MIB / 4
    assert proxy.round_trips < 100


@slow
def test_s3_loses_only_its_own_path(opened, s3_url):
    url, items = s3_url.replace("?", "/a&b c+d?"), both_formats()
    urls = s3_url, url.replace("?", "2?"), url.replace("?", f"/lmcache-ascend-v2/{QWEN.hex()}?")
    neighbours = [opened(each) for each in urls]
    for neighbour in neighbours:
        neighbour.write(items)
    check_purges(opened(url), many=260)
    assert [read(neighbour, items) for neighbour in neighbours] == [[INTACT] * 2] * 3


@slow
def test_s3_names_a_missing_right_and_stays_in_use(opened, closing, s3, s3_url):
    proxy, items = closing(S3Proxy(s3.port)), labelled(2, QWEN + ALICE, "qwen")
    tier, reader = opened(proxy.in_front_of(s3_url)), opened(s3_url.replace("test:", "reader:"))
    tier.write(items)
    assert reader.purge(Owners(), is_dry_run=True).objects == 2
    assert re.search("AccessDenied.*DeleteObject", reason(reader, "purge", Owners(), False))
    for part, refusal, words in [
        ("list-type", Refusal(403, "AccessDenied"), "403 AccessDenied.*ListBucket"),
        ("list-type", Refusal(501, "NotImplemented"), "501 NotImplemented"),
        ("delete", Refusal(403, "AccessDenied"), "403 AccessDenied.*DeleteObject"),
    ]:
        proxy.refuse = lambda method, path, p=part, r=refusal: r if p in path else None
        assert re.search(words, reason(tier, "purge", Owners(), False))
        assert read(tier, items) == [INTACT] * 2


_PURGE_EACH = """
import sys
from tests.store.tiers.remote.objects import make_tier
from tests.store.tiers.remote.purging import check_purges

for url in sys.argv[1:]:
    tier = make_tier(url)
    tier.open()
    check_purges(tier, many=3)
"""


@slow
def test_s3_finds_a_bucket_that_the_host_names(s3, tmp_path):
    """The bucket's name is in an /etc/hosts that only the client sees, and no DNS is asked."""
    (tmp_path / "hosts").write_text(f"{HOST} localhost cache.{S3_DOMAIN}\n")
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    script = (
        'for f in hosts nsswitch.conf; do mount --bind "$0/$f" /etc/$f || exit; done; exec "$@"'
    )
    url = f"s3://test:{SECRET}@cache.{S3_DOMAIN}:{s3.tls_port}/cache/{uuid.uuid4().hex}"
    client = [sys.executable, "-c", _PURGE_EACH, url]
    command = [*unshare("--mount"), "sh", "-c", script, tmp_path, *client]
    subprocess.run(command, env=os.environ | s3.env, check=True)


def test_folders_lose_only_our_files(opened, tmp_path):
    tier = opened(f"fs://{tmp_path}/a,{tmp_path}/b")
    foreign = [tmp_path / "a" / name for name in near_misses(file_name)]
    for path in foreign:
        path.touch()
    check_purges(tier, many=700)
    assert all(path.exists() for path in foreign)


def test_folders_lose_the_files_of_a_host_that_lists_them_in_another_order(opened, tmp_path):
    other, items = opened(f"fs://{tmp_path}/b,{tmp_path}/a"), both_formats()
    other.write(items)
    assert opened(f"fs://{tmp_path}/a,{tmp_path}/b").purge(Owners(), False).objects == 2
    assert other.has(names(items)) == [False] * 2


@slow
@pytest.mark.parametrize("kind", ["fs", "fs_native", "valkey"])
def test_an_adapter_is_purged_through_its_direct_connection(opened, request, tmp_path, kind):
    spec = {"type": kind, "base_path": str(tmp_path), "num_read_workers": 2}
    if kind == "valkey":
        spec = valkey_spec(request.getfixturevalue("valkey"))
    if kind != "fs":
        spec |= {"max_capacity_gb": 1, "eviction": {"eviction_policy": "LRU"}}
    tier = opened(spec)
    check_purges(tier, many=40)
    if kind != "fs":  # it would evict early if it still counted what was purged
        assert tier._connection._adapter.get_usage().total_bytes_used < 1000


def test_an_adapter_with_no_direct_connection_cannot_purge():
    tier = make_tier({"type": "native_plugin", "module_path": "any", "class_name": "Any"})
    assert (tier.capabilities.can_purge, tier.models()) == (False, set())


@pytest.fixture
def server(request, tmp_path):
    """A URL or an adapter's spec, by the test's parameter."""
    match request.param:
        case "valkey":
            return request.getfixturevalue("valkey").url
        case "s3":
            return request.getfixturevalue("s3_url")
        case "folder":
            return f"fs://{tmp_path}"
    return {"type": request.param, "base_path": str(tmp_path), "num_read_workers": 2}


@slow
@pytest.mark.parametrize("server", ["valkey", "s3", "folder"], indirect=True)
def test_the_command_clears_an_owner_with_a_store_and_with_none(opened, server):
    check_command(opened(server), server)


@slow
def test_the_command_clears_a_model_from_an_adapter_or_says_why_not(opened, closing, tmp_path):
    store, spec = closing(PrivateStore()), {"type": "fs_native", "base_path": str(tmp_path)}
    opened(f"fs://{tmp_path}").write(labelled(2, GLM + BOB, "glm") + both_formats())
    for options, words in (["--dry-run"], "Would remove 2"), ([], "Removed 2"):
        status, said = clear(store, spec, "--remote", "--model", "glm", *options)
        assert (status, said.partition(" objects")[0]) == (0, words)
    assert len(list(tmp_path.glob("*.data"))) == 2
    plugin = {"type": "native_plugin", "module_path": "any", "class_name": "Any"}
    status, said = clear(store, plugin, "--remote")
    assert status == 1 and "cannot find an owner's objects" in said


@slow
@pytest.mark.parametrize("server", ["valkey", "s3", "folder", "fs", "fs_native"], indirect=True)
def test_an_expired_copy_is_replaced_by_the_next_save(opened, server):
    check_expired_copies_are_replaced(opened(server), server)


@slow
def test_mooncake_is_purged_by_its_master_and_replaces_expired_copies(request, tmp_path):
    """In a process of its own, since the client needs its libraries' path from the start."""
    if passes_in_own_network(request):
        return
    with contextlib.closing(Mooncake(tmp_path)) as master:
        master.start()
        client = [sys.executable, "-m", "tests.store.tiers.remote.mooncake_client", master.url]
        subprocess.run(client, env=os.environ | master.env, check=True)
