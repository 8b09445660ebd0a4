"""Objects for the tests of a remote tier alone, with no store above it."""

import contextlib
import os

import pytest

from lmcache_ascend.config import Settings
from lmcache_ascend.config.tiers import tier_specs
from lmcache_ascend.core.keys import OWNER_BYTES
from lmcache_ascend.store.tiers import Item, ReadResult, Use
from lmcache_ascend.store.tiers.remote import RemoteTier

INTACT, MISSING, DAMAGED = ReadResult.INTACT, ReadResult.MISSING, ReadResult.DAMAGED
MIB = 1 << 20
OWNER = bytes(range(OWNER_BYTES))


def settings_of(server):
    return {"remote_url": server} if isinstance(server, str) else {"l2_adapters": (server,)}


def make_tier(server, seconds=60.0):
    (spec,) = tier_specs(Settings(**settings_of(server)))
    return RemoteTier(spec.arguments["server"], seconds)


def make_bucket(s3):
    """SeaweedFS takes longer over its first write than a store waits for a call."""
    with contextlib.closing(make_tier(s3.url)) as tier:
        tier.open()
        tier.open_for_writes()


def objects(count, size=4096, owner=OWNER):
    return [Item(owner + os.urandom(32), memoryview(os.urandom(size))) for _ in range(count)]


def names(items):
    return [item.name for item in items]


def uses(items):
    return [Use(item.name, 0) for item in items]


def blank(items):
    return [Item(item.name, memoryview(bytearray(len(item.data)))) for item in items]


def read(tier, items):
    """Also checks that whatever is called intact has the bytes of `items`."""
    copies = blank(items)
    results = tier.read(copies)
    for item, copy, result in zip(items, copies, results, strict=True):
        assert result is not INTACT or bytes(copy.data) == bytes(item.data)
    return results


def reason(tier, method, *arguments):
    """What `status` would show for a call that must fail."""
    with pytest.raises(OSError) as raised:
        getattr(tier, method)(*arguments)
    return tier.explain(raised.value)


def damaged(good):
    """Each way to spoil the stored bytes `good`."""
    return [bytes([good[0] ^ 1]) + good[1:], good[:-1], good + b"x", good[:10], b""]
