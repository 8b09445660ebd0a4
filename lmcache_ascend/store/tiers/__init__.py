"""The tiers below host memory. A user's own tier needs only the names that are exported here.

base.py                  what a tier is; factory.py makes those that the settings name
disk/, remote/           the built-in tiers
format.py, codec.py      an object's stored form, and its compression
lower.py                 a store's tiers together, each on the threads of its runner.py
writer.py, backlog.py    which prefixes a tier takes, and their way out of the pool
fetch/                   what one lookup reads
purge.py                 removing one owner's objects
checks.py                whether a tier has the chunks that routers are told of
prefetch.py, reader.py   whose turn it is to read, and the way into the pool, timed by speed.py
"""

from lmcache_ascend.core.labels import Medium
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.store.tiers.base import (
    Item,
    NoRoom,
    ReadResult,
    Removed,
    StillInUse,
    Tier,
    TierCapabilities,
    Use,
)
from lmcache_ascend.store.tiers.format import trailer, unpack

__all__ = [
    "Item",
    "Medium",
    "NoRoom",
    "Owners",
    "ReadResult",
    "Removed",
    "StillInUse",
    "Tier",
    "TierCapabilities",
    "Use",
    "trailer",
    "unpack",
]
