"""The S3 connection against a real server, and a proxy for the replies that it does not give."""

import collections
import http.client
import os
import re
import socket
import subprocess
import sys
import threading

import pytest

from lmcache_ascend.store.tiers import Item, trailer
from lmcache_ascend.store.tiers.remote.connection import CANARY
from lmcache_ascend.store.tiers.remote.keys import server_key
from lmcache_ascend.testing.proxies import Refusal, S3Proxy, TcpProxy
from lmcache_ascend.testing.remotes import HOST, S3_DOMAIN, SECRET, unshare
from tests.store.tiers.remote.objects import (
    DAMAGED,
    INTACT,
    MIB,
    MISSING,
    blank,
    damaged,
    make_tier,
    names,
    objects,
    read,
    reason,
    uses,
)

pytestmark = pytest.mark.slow

THROTTLING = [Refusal(429, "TooManyRequests"), Refusal(503, "SlowDown")]
DENIED = Refusal(403, "AccessDenied")


@pytest.fixture
def proxy(closing, s3):
    return closing(S3Proxy(s3.port))


@pytest.fixture
def url(proxy, s3):
    return proxy.in_front_of(s3.url)


def replace_stored(s3, item, value):
    """Through the server's own file interface, which is beneath its S3."""
    filer = http.client.HTTPConnection(HOST, s3.filer_port)
    filer.request("PUT", f"/buckets/cache/{server_key(item.name)}", value)
    assert filer.getresponse().status == 201
    filer.close()


def test_objects_of_several_sizes_come_back(opened, s3):
    sizes = 1, 4096, 8 * MIB - 100, 8 * MIB, 18 * MIB  # the third's trailer spans two parts
    tier, items = opened(s3.url), [objects(1, size)[0] for size in sizes]
    assert (tier.has(names(items)), read(tier, items)) == ([False] * 5, [MISSING] * 5)
    tier.write(items)
    assert (tier.has(names(items)), read(tier, items)) == ([True] * 5, [INTACT] * 5)


def test_wrong_bytes_are_damage(opened, s3):
    tier, (item,) = opened(s3.url), objects(1)
    tier.write([item])
    for bad in damaged(bytes(item.data) + trailer(item)):
        replace_stored(s3, item, bad)
        assert read(tier, [item]) == [DAMAGED]


def test_only_what_the_bucket_lacks_is_written_even_if_it_was_there(opened, s3, proxy, url):
    tier, items = opened(url), objects(4)
    tier.write(items)
    assert tier.has(names(items)) == [True] * 4
    opened(s3.url).delete(names(items[:1]))  # as a lifecycle rule does
    assert tier.has(names(items)) == tier.touch(uses(items)) == [False, True, True, True]
    proxy.requests.clear()
    tier.write(items)
    assert [method for method, _ in proxy.requests].count("PUT") == 1
    assert read(tier, items) == [INTACT] * 4


def test_many_requests_run_at_once(opened, proxy, url):
    tier, items, all_arrived = opened(url), objects(48), threading.Barrier(48, timeout=30)
    tier.write(items)

    def wait_for_the_others(method, path):
        all_arrived.wait()

    proxy.refuse = wait_for_the_others
    assert (tier.has(names(items)), read(tier, items)) == ([True] * 48, [INTACT] * 48)


@pytest.mark.parametrize("refusal", THROTTLING)
def test_throttling_that_passes_is_waited_out(opened, proxy, url, refusal):
    tier, items, seen = opened(url), objects(4) + objects(1, 9 * MIB), collections.Counter()

    def refuse_at_first(method, path):
        seen[method, path.partition("?")[0]] += 1
        return refusal if seen[method, path.partition("?")[0]] <= 5 else None

    proxy.refuse = refuse_at_first
    tier.write(items)
    assert (tier.has(names(items)), read(tier, items)) == ([True] * 5, [INTACT] * 5)


@pytest.mark.parametrize("refusal", [*THROTTLING, DENIED, Refusal(500, "InternalError")])
def test_a_lasting_refusal_raises_with_its_code(opened, s3, proxy, url, refusal):
    items = objects(2)
    opened(s3.url).write(items)
    tier = opened(url, seconds=2.0)
    proxy.refuse = lambda method, path: refusal
    assert f"{refusal.status} {refusal.code}" in reason(tier, "read", blank(items))
    assert str(refusal.status) in reason(tier, "has", names(items))
    assert len(proxy.requests) < 200  # it backs off
    proxy.refuse = lambda method, path: None
    assert read(tier, items) == [INTACT] * 2


def test_a_key_that_can_only_read_gives_its_hits(opened, s3):
    items = objects(2)
    opened(s3.url).write(items[:1])
    tier = opened(s3.url.replace("test:", "reader:"))
    assert re.search("403 AccessDenied.*PutObject", reason(tier, "open_for_writes"))
    assert "403 AccessDenied" in reason(tier, "write", items)
    assert (tier.has(names(items)), read(tier, items)) == ([True, False], [INTACT, MISSING])


@pytest.mark.parametrize("key", ["test", "reader"])
def test_a_key_that_cannot_list_tells_a_miss_from_a_refusal(opened, s3, proxy, url, key):
    items, proxy.can_list = objects(2), False
    opened(s3.url).delete([CANARY.name])
    opened(url).write(items[:1])
    tier = opened(url.replace("test:", f"{key}:"))
    assert (tier.has(names(items)), read(tier, items)) == ([True, False], [INTACT, MISSING])
    assert (tier.has(names(items[1:])), read(tier, items[1:])) == ([False], [MISSING])
    proxy.refuse = lambda method, path: DENIED
    for call in ("has", names(items)), ("read", blank(items)), ("open",):
        assert "403 AccessDenied" in reason(tier, *call)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (SECRET, "another-secret", "403 SignatureDoesNotMatch.*check aws_secret_access_key"),
        ("test:", "nobody:", "403 InvalidAccessKeyId.*check aws_access_key_id"),
        ("/cache", "/absent", "404 NoSuchBucket.*create the bucket"),
    ],
)
def test_a_server_that_refuses_everything_says_why(s3, old, new, words):
    text = reason(make_tier(s3.url.replace(old, new).replace("test:", "reader:")), "open")
    assert re.search(words, text)
    assert "-secret" not in text


def test_a_closed_port_is_named(s3):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        url = s3.url.replace(str(s3.port), str(closed.getsockname()[1]))
        assert "CONNECTION_REFUSED" in reason(make_tier(url, seconds=2.0), "open")


def test_a_call_that_gives_up_lets_go_of_its_memory(opened, closing, s3):
    slow, items = closing(TcpProxy(s3.port)), objects(1, 18 * MIB)
    opened(s3.url).write(items)
    tier = opened(slow.in_front_of(s3.url), seconds=2.0)
    slow.to_client.bytes_per_second = slow.to_server.bytes_per_second = 2 * MIB
    for method, name in ("read", items[0].name), ("write", os.urandom(32)):
        memory = bytearray(18 * MIB)
        with memoryview(memory) as view:
            assert "did not answer" in reason(tier, method, [Item(name, view)])
        memory.clear()  # raises if any view of it is left
    slow.to_client.bytes_per_second = slow.to_server.bytes_per_second = None
    assert read(opened(s3.url), items) == [INTACT]


_WRITE_AND_READ = """
import sys
from tests.store.tiers.remote.objects import *

tier = make_tier(sys.argv[1])
items = [Item(bytes.fromhex(sys.argv[2]), memoryview(b"x" * 18 * MIB))]
tier.open()
tier.open_for_writes()
tier.write(items)
assert (tier.has(names(items)), read(tier, items)) == ([True], [INTACT])
"""


@pytest.mark.parametrize(
    "address",
    [
        "{port}?disable_tls=true",
        "{tls_port}",
        "{tls_port}/some/prefix?s3_prefer_http2=false&s3_num_io_threads=1",
    ],
)
def test_a_virtual_host_works_with_and_without_tls(opened, s3, tmp_path, address):
    """The bucket's name is in an /etc/hosts that only the client sees, and no DNS is asked."""
    (tmp_path / "hosts").write_text(f"{HOST} localhost cache.{S3_DOMAIN}\n")
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    script = (
        'for f in hosts nsswitch.conf; do mount --bind "$0/$f" /etc/$f || exit; done; exec "$@"'
    )
    address = address.format(port=s3.port, tls_port=s3.tls_port)
    url, name = f"s3://test:{SECRET}@cache.{S3_DOMAIN}:{address}", os.urandom(32)
    client = [sys.executable, "-c", _WRITE_AND_READ, url, name.hex()]
    subprocess.run(
        [*unshare("--mount"), "sh", "-c", script, tmp_path, *client],
        env=os.environ | s3.env,
        check=True,
    )
    by_path = s3.url.replace("/cache", "/cache/some/prefix" if "prefix" in address else "/cache")
    assert read(opened(by_path), [Item(name, memoryview(b"x" * 18 * MIB))]) == [INTACT]


def test_a_failed_handshake_says_why(s3):
    for port, words in (s3.tls_port, "self.signed.*SSL_CERT_FILE"), (s3.port, "set disable_tls"):
        tier = make_tier(f"s3://test:{SECRET}@{HOST}:{port}/cache", seconds=3.0)
        assert re.search(words, reason(tier, "open"))
