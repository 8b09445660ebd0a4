"""The host store: the one process on a host that owns the cached KV.

store.py          takes each message to its owner; start reading there
engines.py        who is connected
leases.py         hits, from the lookup (lookup.py, match.py) until the last rank has loaded
reservations.py   saves, from the reservation until the commit
memory.py         the memory tier, made of index.py, eviction.py, allocator.py,
                  compactor.py and misses.py
cutoffs.py        which KV is too old; expiry.py and purges.py remove it
pins.py           the prefixes that requests have pinned
slices.py         does long jobs a little at a time; tables.py and chain.py keep pauses short too
stats.py, events.py   counts for `status`, and KV events
curve/            the hit rate that other sizes would have given
policy/           what is evicted first, and the tenants' quotas
tiers/            the disk and remote tiers
process/          the socket loop, the shared pool and Linux's memory
"""
