"""Bytes that compress as KV does, where random ones would be stored plain."""

import os

import numpy as np

from lmcache_ascend.store.tiers import Item, format
from tests.store.peers import content as random_content
from tests.store.tiers.remote.objects import OWNER


def values(dtype, size, seed=0):
    normal = np.random.default_rng(seed).standard_normal(size, np.float32)
    if dtype == "bfloat16":
        return normal.view(np.uint16)[1::2].tobytes()[:size]
    return (normal * 20 if dtype == "int8" else normal).astype(dtype).tobytes()[:size]


def content(shard, key, group, size):
    """In place of the peers' own."""
    return values("bfloat16", size, list(random_content(shard, key, group, 8)))


def kv(size, dtype="bfloat16", owner=OWNER):
    name = owner + os.urandom(32)
    return Item(name, memoryview(values(dtype, size)), computed_at=7, model="served")


def stored(item):
    return bytes(item.data) + format.trailer(item)
