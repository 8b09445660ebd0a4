"""The tiers below host memory. A user's own tier needs only the names that are exported here.

base.py                  what a tier is; factory.py makes those that the settings name
disk.py, remote.py       the built-in tiers; adapter.py and mooncake.py connect the second
format.py                an object's stored form
lower.py                 a store's tiers together, each on the threads of its runner.py
writer.py, reader.py     move objects out of the pool and into it
fetch.py                 decides what one lookup reads
"""

from lmcache_ascend.core.labels import Medium
from lmcache_ascend.store.tiers.base import Item, ReadResult, Tier, TierCapabilities, Use
from lmcache_ascend.store.tiers.format import trailer, unpack

__all__ = ["Item", "Medium", "ReadResult", "Tier", "TierCapabilities", "Use", "trailer", "unpack"]
