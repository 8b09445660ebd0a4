"""Remote tiers against real servers. Each store here stands for a host."""

import contextlib
import gc
import os
import sys

import pytest

from lmcache_ascend.config import Settings
from lmcache_ascend.protocol.messages import LookupReply, Usage
from lmcache_ascend.store.objects import ObjectSpec
from lmcache_ascend.store.tiers import Item, ReadResult, format
from lmcache_ascend.store.tiers.factory import make_tiers
from lmcache_ascend.testing.remotes import HOST, S3, SECRET, Mooncake, Valkey
from lmcache_ascend.testing.store import PrivateStore, wait_until
from tests.store.peers import PAGE, connect, dense, hybrid, prompt

pytestmark = pytest.mark.slow

A, B, C = (prompt(name, 8) for name in "abc")


@pytest.fixture
def host(local):
    def make(url=None, shard=None, pages=64, **settings):
        store = local(pages, remote_url=url, **({"tier_timeout": 30.0} | settings))
        store.settle()
        return store, store.rank(shard)

    return make


@pytest.fixture
def client(valkey):
    import glide_sync as glide

    address, credentials = glide.NodeAddress(HOST, valkey.port), glide.ServerCredentials(SECRET)
    options = {"credentials": credentials, "request_timeout": 60_000}
    client = glide.GlideClient.create(glide.GlideClientConfiguration([address], **options))
    yield client
    client.close()


def fill(host, *arguments, **options):
    store, rank = host(*arguments, **options)
    rank.save(A)
    assert store.settle().tiers[-1].problem is None


def name_of(key):
    name = ObjectSpec.of(dense(), dense().groups[0]).object_name(key)
    return f"{format.NAMESPACE}@00000000@0@{name.hex()}"


def problem(store):
    return store.wait_for(lambda status: status.tiers[-1].problem).tiers[-1].problem


def recover(store):
    store.wait_for(lambda status: not status.tiers[-1].problem)


def test_two_hosts_share_prefixes_with_objects_of_several_sizes(host, valkey):
    fill(host, valkey.url.replace("valkey:", "redis:"), hybrid())
    _, rank = host(valkey.url, hybrid())
    assert rank.load(A).tiers == ["remote"] * 8
    assert rank.hit(B, seconds=86400) == (0, "never_seen")
    assert host(valkey.url, dense())[1].hit(A) == (0, "layout_differs")


def test_a_decode_host_waits_for_what_prefill_is_still_saving(host, valkey):
    (decode_store, decode), (_, prefill) = host(valkey.url), host(valkey.url)
    decode.ask(A, expected=True)
    prefill.save(A[:3])
    decode_store.wait_for(lambda status: status.objects == 3)
    prefill.save(A)
    found = decode.expect(LookupReply)
    decode.verify(found, A)
    assert found.tiers == ["remote"] * 8


@pytest.mark.parametrize("damage", ["flipped", "truncated", "extended", "swapped"])
def test_a_damaged_value_is_a_miss_is_counted_and_heals(host, valkey, client, damage):
    fill(host, valkey.url)
    good = client.get(name_of(A[3]))
    bad = {
        "flipped": bytes([good[0] ^ 1]) + good[1:],
        "truncated": good[:-1],
        "extended": good + b"x",
        "swapped": client.get(name_of(A[0])),
    }
    client.set(name_of(A[3]), bad[damage])
    store, rank = host(valkey.url)
    assert rank.hit(A) == (3, "damaged")
    rank.save(A)
    assert store.settle().counts["damaged_objects"] == 1
    assert client.get(name_of(A[3])) == good


def test_the_remote_tier_makes_up_for_the_disk_and_refills_it(host, valkey, tmp_path):
    disk = {"local_disk": str(tmp_path / "disk"), "max_local_disk_size": 1.0}
    fill(host, valkey.url, **disk)
    name = name_of(A[5]).rpartition("@")[2]
    next(tmp_path.rglob(f"{name}.kv")).write_bytes(b"damaged")
    store, rank = host(valkey.url, **disk)
    found = rank.load(A)
    assert (found.tiers, found.miss_reason) == (["disk"] * 5 + ["remote", "disk", "disk"], None)
    store.settle()
    assert host(**disk)[1].hit(A) == (8, None)


def test_eviction_between_lookup_and_read_is_a_plain_miss(host, valkey, client, monkeypatch):
    fill(host, valkey.url)
    store, rank = host(valkey.url)
    adapter = store.store.lower.runners[0].tier._connection._adapter
    load = adapter.submit_load_task

    def evict_then_load(*arguments):
        client.delete([name_of(A[4])])
        return load(*arguments)

    monkeypatch.setattr(adapter, "submit_load_task", evict_then_load)
    assert rank.hit(A) == (4, "never_seen")
    assert rank.usage() == Usage(
        {"memory": 7 * PAGE}, {"memory": 64 * PAGE}, 0, {"remote": None}, 0
    )


def test_an_emptied_server_is_no_problem_and_a_full_one_is(host, valkey, client):
    store, rank = host(valkey.url)
    client.flushall()
    assert rank.hit(A) == (0, "never_seen")
    client.config_set({"maxmemory": "1"})
    rank.save(A)
    assert "full" in problem(store)
    assert rank.hit(A) == (8, None)


@pytest.mark.parametrize("use", ["load", "save"])
def test_a_prefix_that_the_server_has_lost_is_written_again_when_used(host, valkey, client, use):
    store, rank = host(valkey.url)
    rank.save(A)
    store.settle()
    client.flushall()
    store.advance(10)
    getattr(rank, use)(A)
    store.settle()
    assert host(valkey.url)[1].load(A).tiers == ["remote"] * 8


@pytest.mark.parametrize(("failures", "hit"), [(1, (8, None)), (2, (0, "tier_down"))])
def test_a_read_that_fails_deletes_nothing(host, valkey, monkeypatch, failures, hit):
    fill(host, valkey.url)
    store, rank = host(valkey.url)
    connection = store.store.lower.runners[0].tier._connection
    get, fails = connection.get, iter([True] * failures)

    def flaky(items):  # as LMCache's adapters report an error
        return [ReadResult.MISSING] * len(items) if next(fails, False) else get(items)

    monkeypatch.setattr(connection, "get", flaky)
    assert rank.hit(A) == hit
    assert "damaged_objects" not in store.settle().counts
    assert host(valkey.url)[1].hit(A) == (8, None)


def test_a_server_that_is_down_at_start_killed_or_frozen_costs_only_misses(host, tmp_path):
    with contextlib.closing(Valkey(tmp_path)) as server:
        store, rank = host(server.url, tier_timeout=1.0)
        rank.save(A)
        assert (rank.hit(A), rank.hit(B)) == ((8, None), (0, "tier_down"))
        for fail, mend in (
            (None, server.start),
            (server.kill, server.start),
            (server.freeze, server.thaw),
        ):
            if fail:
                fail()
                assert rank.hit(B, seconds=0.2) in [(0, "deadline"), (0, "tier_down")]
                assert rank.hit(A + C, seconds=0.2)[0] == 8
            assert SECRET not in problem(store)
            assert rank.hit(B, seconds=86400) == (0, "tier_down")
            mend()
            recover(store)
            keys = prompt(repr(fail), 4)
            rank.save(keys)
            store.settle()
            assert host(server.url)[1].hit(keys) == (4, None)


def test_a_wrong_password_is_reported_without_either_password(host, valkey, log):
    store, _ = host(valkey.url.replace(SECRET, "another-secret"))
    assert "WRONGPASS" in problem(store)
    assert "secret" not in repr(store.store.status()) + "".join(log)


def test_failed_attempts_to_connect_leave_no_descriptor_or_thread(valkey):
    def fail_to_open():
        with pytest.raises(Exception, match="WRONGPASS"):
            remote.open()

    def count():
        return len(os.listdir("/proc/self/fd")) + len(os.listdir("/proc/self/task"))

    (remote,) = make_tiers(Settings(remote_url=valkey.url.replace(SECRET, "x"), tier_timeout=30))
    fail_to_open()
    before = count()
    gc.disable()  # the store collects rarely
    try:
        for _ in range(20):
            fail_to_open()
        wait_until(lambda: count() < before + 20, "them to be freed", 20)
    finally:
        gc.enable()


def test_a_user_name_and_a_database_are_used(host, valkey, client):
    client.custom_command(["ACL", "SETUSER", "engine", "on", ">word", "~*", "+@all"])
    url = f"valkey://engine:word@{HOST}:{valkey.port}/3"
    fill(host, url)
    assert (host(url)[1].hit(A)[0], host(valkey.url)[1].hit(A)[0]) == (8, 0)


def test_tls_checks_the_certificate(host, tmp_path, monkeypatch):
    with contextlib.closing(Valkey(tmp_path, tls=True)) as server:
        server.start()
        assert "certificate" in problem(host(server.url, tier_timeout=1.0)[0]).lower()
        monkeypatch.setenv("SSL_CERT_FILE", server.env["SSL_CERT_FILE"])
        fill(host, server.url)
        assert host(server.url)[1].hit(A) == (8, None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # the adapter's
def test_s3_is_shared_checked_and_reconnected(host, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    shard = hybrid(size=5 << 20)  # the resume point is large enough to go in parts
    with contextlib.closing(S3(tmp_path)) as server:
        server.start()
        store, rank = host(server.url, shard, pages=8192)
        rank.save(A[:2])
        store.settle()
        assert host(server.url, shard, pages=8192)[1].load(A).tiers == ["remote"] * 2

        fill(host, server.url)
        remote = store.store.lower.runners[0].tier
        name = bytes.fromhex(name_of(A[3]).rpartition("@")[2])
        with monkeypatch.context() as patch:
            patch.setattr(format, "trailer", lambda *arguments: bytes(format.TRAILER_BYTES))
            remote._connection.put([Item(name, 0, memoryview(bytes(PAGE)))])
        store, rank = host(server.url, tier_timeout=2.0)
        assert rank.hit(A) == (3, "damaged")

        store.settle()
        server.freeze()
        assert rank.hit(B) == (0, "tier_down")
        server.thaw()
        recover(store)
        rank.save(A)
        store.settle()
        assert host(server.url)[1].hit(A) == (8, None)
        refused = problem(host(server.url.replace(SECRET, "another-secret"))[0])
        assert "refuses these keys" in refused


def test_mooncake_is_shared_between_hosts_and_survives_its_master(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(contextlib.closing(Mooncake(tmp_path)))
        for name, value in master.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys, "path", sys.path + master.env["PYTHONPATH"].split(":"))
        master.start()
        stores = [stack.enter_context(contextlib.closing(PrivateStore())) for _ in range(2)]
        ranks = []
        for store in stores:
            peer = connect(store.settings(remote_url=master.url, tier_timeout=10.0))
            ranks.append(stack.enter_context(contextlib.closing(peer)).attach(hybrid()))
            assert store.wait_until_idle().tiers[1].problem is None
        ranks[0].save(A)
        ranks[0].usage()
        stores[0].wait_until_idle()
        assert ranks[1].load(A).tiers == ["remote"] * 8
        master.kill()
        assert (ranks[1].hit(B), ranks[1].hit(A)) == ((0, "tier_down"), (8, None))
        master.start()
        stores[1].wait_for(lambda status: not status.tiers[1].problem, "a reconnection")


@pytest.mark.parametrize("kind", ["fs", "fs_native"])
def test_lmcache_s_own_specs_pass_through_with_checksums(host, tmp_path, kind):
    spec = {"type": kind, "base_path": str(tmp_path), "num_read_workers": 2}
    fill(host, l2_adapters=(spec,))
    (path,) = tmp_path.rglob(f"*{name_of(A[3]).rpartition('@')[2]}*")
    good = path.read_bytes()
    for bad in bytes([good[0] ^ 1]) + good[1:], good[:-1]:
        path.write_bytes(bad)
        store, rank = host(l2_adapters=(spec,))
        assert rank.hit(A) == (3, "damaged")
        rank.save(A)
        store.settle()
        assert path.read_bytes() == good


def test_a_spec_s_eviction_block_is_obeyed(host, tmp_path):
    spec = {"type": "fs_native", "base_path": str(tmp_path), "num_read_workers": 2}
    spec |= {"max_capacity_gb": 6 * PAGE / 2**30, "eviction": {"eviction_policy": "LRU"}}
    fill(host, l2_adapters=(spec,))
    wait_until(lambda: len(list(tmp_path.rglob("*.data"))) <= 8, "the adapter to evict")


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"type": "resp"}, 'use "valkey"'),
        ({"type": "fs", "serde": {"type": "fp8"}}, "serde is not supported"),
        ({"type": "valkey"}, "startup_nodes is required"),
    ],
)
def test_a_spec_that_cannot_be_used_says_why(host, spec, words):
    store, rank = host(l2_adapters=(spec,))
    assert words in problem(store)
    rank.save(A)
    assert rank.hit(A) == (8, None)
