"""The Valkey connection against real servers."""

import re
import socket

import pytest

from lmcache_ascend.store.tiers.remote.keys import server_key
from lmcache_ascend.testing.proxies import TcpProxy
from lmcache_ascend.testing.remotes import HOST, SECRET, Valkey, ValkeyCluster
from lmcache_ascend.testing.store import wait_until
from tests.store.tiers.remote.objects import (
    DAMAGED,
    INTACT,
    MIB,
    MISSING,
    blank,
    make_tier,
    names,
    objects,
    read,
    reason,
    uses,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("stored", "commands"),
    [(range(0), 1), (range(256), 1), (range(100), 2), (range(0, 256, 2), 258), ([255], 258)],
)
def test_a_lookup_is_exact_and_takes_few_commands(opened, valkey, stored, commands):
    tier, items = opened(valkey.url), objects(256)
    tier.write([items[index] for index in stored])
    valkey.take_command_counts()
    expected = [index in stored for index in range(256)]
    assert (tier.has(names(items)), tier.touch(uses(items))) == (expected, expected)
    assert valkey.take_command_counts() == {"exists": commands, "touch": commands}
    assert read(tier, items) == [INTACT if is_there else MISSING for is_there in expected]


@pytest.mark.parametrize("count", [1, 3, 256])
def test_a_miss_or_a_read_takes_one_round_trip(opened, closing, valkey, count):
    proxy, items = closing(TcpProxy(valkey.port)), objects(count)
    tier = opened(proxy.in_front_of(valkey.url))
    proxy.round_trips = 0
    assert (tier.has(names(items)), proxy.round_trips) == ([False] * count, 1)
    opened(valkey.url).write(items)
    assert (read(tier, items), proxy.round_trips) == ([INTACT] * count, 2)


def test_bytes_that_the_server_has_are_not_sent_again(opened, closing, valkey):
    proxy, items = closing(TcpProxy(valkey.port)), objects(8, MIB)
    opened(valkey.url).write(items[1:])
    tier = opened(proxy.in_front_of(valkey.url))
    tier.write(items)
    assert MIB < proxy.to_server.carried_bytes < 2 * MIB
    assert read(tier, items) == [INTACT] * 8


@pytest.mark.parametrize("size", [1, 18 * MIB, 64 * MIB])
def test_an_object_of_any_size_is_checked(opened, valkey, size):
    tier, items = opened(valkey.url), objects(1, size)
    key = server_key(items[0].name)
    assert read(tier, items) == [MISSING]
    for damage in ("APPEND", key, "x"), ("SETRANGE", key, size, "x"), ("SET", key, "short"):
        tier.write(items)
        assert read(tier, items) == [INTACT]
        valkey.run(*damage)
        assert read(tier, items) == [DAMAGED]
        tier.delete(names(items))


@pytest.mark.parametrize(("count", "size"), [(3, 4096), (1, 2 * MIB)])
def test_a_value_that_is_too_long_is_damaged_and_not_fetched(opened, closing, valkey, count, size):
    proxy, items = closing(TcpProxy(valkey.port)), objects(count, size)
    opened(valkey.url).write(items)
    valkey.run("SETRANGE", server_key(items[0].name), 64 * MIB, "x")
    tier = opened(proxy.in_front_of(valkey.url))
    assert read(tier, items) == [DAMAGED, INTACT, INTACT][:count]
    assert proxy.to_client.carried_bytes < MIB


def test_a_touch_counts_as_a_use_and_a_lookup_does_not(opened, valkey):
    valkey.run("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    tier, (touched, probed) = opened(valkey.url), objects(2)

    def idle_seconds(item):
        return int(valkey.run("OBJECT", "IDLETIME", server_key(item.name)))

    tier.write([touched, probed])
    wait_until(lambda: idle_seconds(touched) >= 2, "the objects to age")
    tier.touch(uses([touched]))
    tier.has([probed.name])
    assert idle_seconds(touched) < idle_seconds(probed)


def test_an_object_expires_and_is_written_again(opened, valkey):
    tier, items = opened(f"{valkey.url}?valkey_ttl_sec=5000"), objects(1)
    tier.write(items)
    assert 0 < int(valkey.run("TTL", server_key(items[0].name))) <= 5000
    valkey.run("EXPIRE", server_key(items[0].name), 0)
    assert tier.has(names(items)) == tier.touch(uses(items)) == [False]
    tier.write(items)
    assert read(tier, items) == [INTACT]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("ACL SETUSER engine -@all +@read +@connection", "no permissions.*'set'.*grant"),
        ("CONFIG SET maxmemory 1", "not allowed when used memory.*allkeys-lru"),
        ("REPLICAOF {host} {closed}", "read only replica.*name its primary"),
    ],
)
def test_a_server_that_refuses_writes_gives_its_hits(opened, closing, valkey, command, words):
    valkey.run("ACL", "SETUSER", "engine", "on", f">{SECRET}", "~*", "+@all")
    items, nobody = objects(8), closing(socket.socket())
    nobody.bind((HOST, 0))
    opened(valkey.url).write(items)
    valkey.run(*command.format(host=HOST, closed=nobody.getsockname()[1]).split())
    proxy = closing(TcpProxy(valkey.port))
    tier = opened(proxy.in_front_of(valkey.url).replace("//:", "//engine:"))
    assert re.search(words, reason(tier, "open_for_writes"))
    assert re.search(words, reason(tier, "write", objects(2)))
    proxy.round_trips = 0
    tier.open()
    assert (tier.touch(uses(items)), read(tier, items)) == ([True] * 8, [INTACT] * 8)
    assert proxy.round_trips == 6  # none of them is for a new connection


def test_a_user_with_only_the_first_release_s_commands_works(opened, valkey):
    commands = ["+@connection", "+info", "+exists", "+get", "+set", "+del"]
    valkey.run("ACL", "SETUSER", "engine", "on", f">{SECRET}", "~*", *commands)
    tier, items = opened(valkey.url.replace("//:", "//engine:")), objects(8)
    tier.write(items)
    assert (tier.touch(uses(items)), read(tier, items)) == ([True] * 8, [INTACT] * 8)


def test_a_refused_read_raises(opened, valkey):
    tier, items = opened(valkey.url), [*objects(2), *objects(1, 2 * MIB)]
    tier.write(items)
    valkey.run("ACL", "SETUSER", "default", "-get", "-getrange", "-exists")
    for call in (
        ("read", blank(items)),
        ("read", blank(items[2:])),
        ("has", names(items)),
        ("open",),
    ):
        assert "no permissions" in reason(tier, *call)


@pytest.mark.parametrize(
    ("password", "query", "words"),
    [
        ("another-secret", "", "WRONGPASS.*check the user name and the password"),
        ("", "", "NOAUTH.*check the user name and the password"),
        (SECRET, "?valkey_mode=cluster", "No topology.*remove valkey_mode"),
    ],
)
def test_a_server_that_refuses_everything_says_why(valkey, password, query, words):
    tier = make_tier(valkey.url.replace(SECRET, password) + query, seconds=5.0)
    for text in reason(tier, "open"), reason(tier, "has", names(objects(1))):
        assert re.search(words, text)
        assert "secret" not in text


def test_a_frozen_server_times_out_and_is_used_again(opened, valkey):
    tier, items = opened(valkey.url, seconds=2.0), objects(1, 2 * MIB)
    tier.write(items)
    valkey.freeze()
    copies = blank(items)
    assert "did not answer" in reason(tier, "read", copies)
    valkey.thaw()
    tier.open()
    assert read(tier, items) == [INTACT]
    assert not any(copies[0].data)


def test_a_cluster_works_from_lmcache_s_list_of_nodes(opened, closing, tmp_path):
    cluster, items = closing(ValkeyCluster(tmp_path)), objects(256)
    cluster.start()
    assert "set valkey_mode to cluster" in reason(make_tier(cluster.url), "open")
    tier, large = opened(f"{cluster.url}?valkey_mode=cluster"), objects(1, 18 * MIB)
    tier.open_for_writes()
    tier.write(items[:200] + large)
    assert all(int(node.run("DBSIZE")) > 0 for node in cluster.nodes)
    assert tier.touch(uses(items)) == [True] * 200 + [False] * 56
    assert read(tier, large) == [INTACT]
    for node in cluster.nodes:
        node.take_command_counts()
    assert tier.has(names(items[::8])) == [True] * 25 + [False] * 7  # one of 8 shards
    assert read(tier, items[:200]) == [INTACT] * 200
    counts = [node.take_command_counts() for node in cluster.nodes]
    assert sum(sum(count.values()) for count in counts) <= 1.2 * 200
    tier.delete(names(items))
    assert read(tier, items) == [MISSING] * 256


def test_tls_carries_large_objects(opened, closing, tmp_path, monkeypatch):
    server, items = closing(Valkey(tmp_path, tls=True)), objects(1, 18 * MIB)
    server.start()
    assert "set SSL_CERT_FILE" in reason(make_tier(server.url, seconds=5.0), "open")
    monkeypatch.setenv("SSL_CERT_FILE", server.env["SSL_CERT_FILE"])
    opened(server.url).write(items)
    assert read(opened(server.url), items) == [INTACT]


def test_a_resp_url_reaches_the_same_objects(opened, valkey, monkeypatch):
    items = objects(2)
    opened(valkey.url).write(items)
    monkeypatch.setenv("LMCACHE_RESP_PASSWORD", SECRET)
    assert read(opened(f"resp://{HOST}:{valkey.port}"), items) == [INTACT] * 2
