"""The disk tier: a file for each object, in a directory that stores on several hosts may share.

There is no index to lose and no file lock. A file gets its name only once it is whole, and its
modification time is its last use.

tier.py       the calls of the store; start reading there
layout.py     where the files are, and who may open them
files.py      system calls on one file, which another store may delete at any time
space.py      keeps the limit, with ledger.py for the total and order.py for what goes first
quota.py      that order under `tenant_quota`
full.py       when to evict because the file system is full
"""

from lmcache_ascend.store.tiers.disk.tier import DiskTier

__all__ = ["DiskTier"]
