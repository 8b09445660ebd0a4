"""What travels between the scheduler and the workers, inside vLLM's own messages."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from lmcache_ascend.core.transfers import Load, Save
from lmcache_ascend.integration.vllm.compat.connector_api import HandshakeBase, WorkerMetadataBase
from lmcache_ascend.protocol.messages import Message
from lmcache_ascend.transfer.links import RankLocation


@dataclass
class StepPlan(KVConnectorMetadata):
    """One step's work, from the scheduler. A worker deals with the fields in this order."""

    step: int
    problem: str | None = None  # why caching is off; the plan then holds only promised loads
    runs_model: bool = False
    # Of prompts that the device is about to drop. These come before all of this step's writes.
    second_saves: list[Save] = field(default_factory=list)
    # Blocks about to be written for a new owner. A save that reads one must come first.
    reused_blocks: list[int] = field(default_factory=list)
    # Blocks that another connector will fill, in no order with our streams. None: any at all.
    foreign_blocks: list[int] | None = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    blocking_loads: bool = False  # the model reads the loads' blocks in this very step
    saves: list[Save] = field(default_factory=list)
    first_open_lease: int = 0  # no later plan loads from an earlier lease
    # For the stores of other hosts, by the rank that passes them on.
    relayed: dict[int, list[Message]] = field(default_factory=dict)


@dataclass
class Handshake(HandshakeBase):
    """From each worker to the scheduler, once the worker has warmed up."""

    location: RankLocation
    problem: str | None  # why this rank cannot cache


@dataclass
class RelayedMessages(WorkerMetadataBase):
    """What each rank's store has said, for a scheduler that may be on another host."""

    by_rank: dict[int, list[Message]]

    def aggregate(self, other: "RelayedMessages") -> "RelayedMessages":
        merged = dict(self.by_rank)
        for rank, messages in other.by_rank.items():
            merged[rank] = merged.get(rank, []) + messages
        return RelayedMessages(merged)
