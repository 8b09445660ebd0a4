"""What the scheduler tells the workers in each step."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from lmcache_ascend.core.transfers import Load, Save


@dataclass
class EnginePlan(KVConnectorMetadata):
    step: int
    loads: list[Load] = field(default_factory=list)  # the model reads their blocks in this step
    saves: list[Save] = field(default_factory=list)
    # Once the loads are done, no lease before `next_lease` is needed unless it is open.
    open_leases: frozenset[int] = frozenset()
    next_lease: int = 0
