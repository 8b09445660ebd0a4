"""Describes an engine's KV cache in this package's terms: groups, planes and a shard.

`groups.py` says which blocks a prefix needs, `caches.py` where their bytes are on this rank,
`shards.py` which ranks hold the same bytes, `heads.py` how to store them for any TP size, and
`ranks.py` how many ranks there are.
"""

from lmcache_ascend.integration.vllm.compat.config import world_size
from lmcache_ascend.integration.vllm.layout.caches import (
    RankCaches,
    device_bytes,
    has_one_shard,
    read_caches,
    read_layers,
)
from lmcache_ascend.integration.vllm.layout.groups import read_groups
from lmcache_ascend.integration.vllm.layout.ranks import ranks_on_host, worker_rank, workers_on_host

__all__ = [
    "RankCaches",
    "device_bytes",
    "has_one_shard",
    "ranks_on_host",
    "read_caches",
    "read_groups",
    "read_layers",
    "worker_rank",
    "workers_on_host",
    "world_size",
]
