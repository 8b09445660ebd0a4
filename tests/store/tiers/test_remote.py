"""Remote tiers against real servers. Each store here stands for a host."""

import contextlib
import gc
import itertools
import os
import sys

import pytest

from lmcache_ascend.config import Settings
from lmcache_ascend.protocol.messages import LookupReply, Usage
from lmcache_ascend.store.objects import ObjectSpec
from lmcache_ascend.store.tiers import Item, format
from lmcache_ascend.store.tiers.factory import make_tiers
from lmcache_ascend.store.tiers.remote.keys import server_key
from lmcache_ascend.testing.proxies import Refusal, S3Proxy, TcpProxy
from lmcache_ascend.testing.remotes import HOST, S3, SECRET, Mooncake, Valkey, passes_in_own_network
from lmcache_ascend.testing.store import PrivateStore, wait_until
from tests.store.peers import OWNER, PAGE, LocalStore, connect, dense, hybrid, prompt
from tests.store.tiers.remote.objects import make_bucket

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


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with contextlib.closing(S3(tmp_path_factory.mktemp("s3"))) as server:
        server.start()
        make_bucket(server)
        yield server


def fill(host, *arguments, **options):
    store, rank = host(*arguments, **options)
    rank.save(A)
    assert store.settle().tiers[-1].problem is None


def name_of(key):
    return OWNER + ObjectSpec.of(dense(), dense().groups[0]).object_name(key)


def key_of(key):
    return server_key(name_of(key))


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
    good = client.get(key_of(A[3]))
    bad = {
        "flipped": bytes([good[0] ^ 1]) + good[1:],
        "truncated": good[:-1],
        "extended": good + b"x",
        "swapped": client.get(key_of(A[0])),
    }
    client.set(key_of(A[3]), bad[damage])
    store, rank = host(valkey.url)
    assert rank.hit(A) == (3, "damaged")
    rank.save(A)
    assert store.settle().counts["damaged_objects"] == 1
    assert host(valkey.url)[1].hit(A) == (8, None)


def test_the_remote_tier_makes_up_for_the_disk_and_refills_it(host, valkey, tmp_path):
    disk = {"local_disk": str(tmp_path / "disk"), "max_local_disk_size": 1.0}
    fill(host, valkey.url, **disk)
    name = name_of(A[5])[-32:].hex()
    next(tmp_path.rglob(f"{name}.kv")).write_bytes(b"damaged")
    store, rank = host(valkey.url, **disk)
    found = rank.load(A)
    assert (found.tiers, found.miss_reason) == (["disk"] * 5 + ["remote", "disk", "disk"], None)
    store.settle()
    assert host(**disk)[1].hit(A) == (8, None)


def test_eviction_between_lookup_and_read_is_a_plain_miss(host, valkey, client, monkeypatch):
    fill(host, valkey.url)
    store, rank = host(valkey.url)
    tier = store.store.lower.runners[0].tier
    read = tier.read

    def evict_then_read(items):
        client.delete([key_of(A[4])])
        return read(items)

    monkeypatch.setattr(tier, "read", evict_then_read)
    assert rank.hit(A) == (4, "never_seen")
    assert rank.usage() == Usage(
        {"memory": 7 * PAGE}, {"memory": 64 * PAGE}, 0, {"remote": None}, 0, {"remote": 0}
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


@pytest.mark.parametrize(("refusals", "hit"), [(8, (8, None)), (10**9, (0, "tier_down"))])
def test_a_throttled_read_deletes_nothing(host, s3, refusals, hit):
    fill(host, s3.url)
    with contextlib.closing(S3Proxy(s3.port)) as proxy:
        store, rank = host(proxy.in_front_of(s3.url), tier_timeout=4.0)
        left = itertools.count(refusals, -1)

        def refuse(method, path):
            return Refusal(429, "TooManyRequests") if method == "GET" and next(left) > 0 else None

        proxy.refuse = refuse
        assert rank.hit(A) in (hit, (hit[0], "deadline"))
        if hit[1]:
            assert "429 TooManyRequests" in problem(store)
        proxy.refuse = lambda method, path: None
        assert "damaged_objects" not in store.settle().counts
        assert "DELETE" not in dict(proxy.requests)
    assert host(s3.url)[1].hit(A) == (8, None)


def test_a_refused_read_deletes_nothing(host, valkey):
    fill(host, valkey.url)
    store, rank = host(valkey.url)
    valkey.run("ACL", "SETUSER", "default", "-get", "-getrange")
    assert rank.hit(A) == (0, "tier_down")
    assert "damaged_objects" not in store.settle().counts
    valkey.run("ACL", "SETUSER", "default", "+get", "+getrange")
    assert host(valkey.url)[1].hit(A) == (8, None)


def test_four_long_prompts_at_8_shards_come_back_whole_in_few_commands(host, valkey, monkeypatch):
    monkeypatch.setattr(LocalStore, "check", lambda store: None)  # it visits every object
    shards, prompts = [dense(f"shard {n}") for n in range(8)], [prompt(n, 512) for n in range(4)]
    num_objects = 4 * 512 * 8

    def engine():
        store, first = host(valkey.url, shards[0], pages=2 * num_objects + 64)
        return store, [first, *(store.rank(shards[n], n) for n in range(1, 8))]

    store, ranks = engine()
    for request, keys in enumerate(prompts):
        for rank in ranks:
            rank.save(keys, request=request)
        store.settle()
    store, ranks = engine()
    valkey.take_command_counts()
    leases = {ranks[0].ask(keys, ranks=tuple(range(8))): keys for keys in prompts}
    for found in [ranks[0].expect(LookupReply) for _ in prompts]:
        assert found.tiers == ["remote"] * 512
        for rank in ranks:
            rank.verify(found, leases[found.lease])
    assert store.settle().tiers[-1].problem is None
    store.store.check_integrity()
    counts = valkey.take_command_counts()
    assert sum(counts.values()) <= 1.2 * num_objects


def test_a_plain_miss_takes_one_round_trip_and_a_hit_in_memory_none(host, valkey):
    with contextlib.closing(TcpProxy(valkey.port)) as proxy:
        store, rank = host(proxy.in_front_of(valkey.url))
        proxy.round_trips = 0
        assert (rank.hit(prompt("long", 512)), proxy.round_trips) == ((0, "never_seen"), 1)
        rank.save(A)
        store.settle()
        store.advance(10)
        valkey.take_command_counts()
        valkey.freeze()
        rank.ask(A)
        assert rank.take(LookupReply).tiers == ["memory"] * 8  # with no wait
        valkey.thaw()
        store.settle()
        assert set(valkey.take_command_counts()) <= {"touch"}


def test_expired_objects_are_written_again(host, valkey, s3):
    keys = prompt("expiring", 8)
    for url in f"{valkey.url}?valkey_ttl_sec=5000", s3.url:
        store, rank = host(url)
        rank.save(keys)
        store.settle()
        other, other_rank = host(url)
        other.store.lower.runners[0].tier.delete([name_of(key) for key in keys[2:]])
        assert other_rank.hit(keys)[0] == 2
        store.advance(10)
        assert rank.load(keys).tiers == ["memory"] * 8
        store.settle()
        assert host(url)[1].load(keys).tiers == ["remote"] * 8
    assert 0 < int(valkey.run("TTL", key_of(keys[-1]))) <= 5000


def test_a_tier_that_can_only_be_read_gives_hits_and_shows_why(host, valkey, s3):
    valkey.run("ACL", "SETUSER", "reader", "on", f">{SECRET}", "~*", "+@read", "+@connection")
    for url, read_only, words in (
        (valkey.url, valkey.url.replace("//:", "//reader:"), "no permissions"),
        (s3.url, s3.url.replace("test:", "reader:"), "403 AccessDenied"),
    ):
        fill(host, url)
        store, rank = host(read_only)
        assert words in problem(store)
        rank.save(C)
        assert rank.load(A).tiers == ["remote"] * 8
        assert store.settle().tiers[-1].is_readable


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


def test_s3_is_shared_checked_and_reconnected(host, s3, monkeypatch):
    url = s3.url.replace("/cache", "/cache/prefix")
    shard = hybrid(size=5 << 20)  # the resume point is large enough to go in parts
    store, rank = host(url, shard, pages=16384)
    rank.save(A[:2])
    store.settle()
    assert host(url, shard, pages=16384)[1].load(A).tiers == ["remote"] * 2

    fill(host, url)
    remote, name = store.store.lower.runners[0].tier, name_of(A[3])
    remote.delete([name])
    with monkeypatch.context() as patch:
        patch.setattr(format, "trailer", lambda item: bytes(format.trailer_bytes(name)))
        remote.write([Item(name, memoryview(bytes(PAGE)))])
    store, rank = host(url, tier_timeout=2.0)
    assert rank.hit(A) == (3, "damaged")

    store.settle()
    s3.freeze()
    assert rank.hit(B) in [(0, "deadline"), (0, "tier_down")]
    assert "did not answer" in problem(store)
    assert rank.hit(B) == (0, "tier_down")
    s3.thaw()
    recover(store)
    rank.save(A)
    store.settle()
    assert host(url)[1].hit(A) == (8, None)
    refused = problem(host(url.replace(SECRET, "another-secret"))[0])
    assert "403 SignatureDoesNotMatch" in refused


def test_mooncake_is_shared_between_hosts_and_survives_its_master(request, tmp_path, monkeypatch):
    if passes_in_own_network(request):
        return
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


def test_hosts_share_a_folder_by_lmcache_s_url(host, tmp_path):
    fill(host, f"fs://localhost:0{tmp_path}")
    assert host(f"fs://{tmp_path}")[1].load(A).tiers == ["remote"] * 8


@pytest.mark.parametrize("kind", ["fs", "fs_native"])
def test_lmcache_s_own_specs_pass_through_with_checksums(host, tmp_path, kind):
    spec = {"type": kind, "base_path": str(tmp_path), "num_read_workers": 2}
    fill(host, l2_adapters=(spec,))
    (path,) = tmp_path.rglob(f"*{name_of(A[3])[-32:].hex()}*")
    good = path.read_bytes()
    for bad in bytes([good[0] ^ 1]) + good[1:], good[:-1]:
        path.write_bytes(bad)
        store, rank = host(l2_adapters=(spec,))
        assert rank.hit(A) == (3, "damaged")
        rank.save(A)
        store.settle()
        assert host(l2_adapters=(spec,))[1].hit(A) == (8, None)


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
