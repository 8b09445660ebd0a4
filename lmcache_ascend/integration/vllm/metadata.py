"""What travels between the scheduler side and the workers, inside vLLM's own messages."""

from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from lmcache_ascend.core.transfers import Load, Save
from lmcache_ascend.store.protocol import Message, Welcome

# Older releases lack these, and never call the hooks that would carry them.
_HandshakeBase: Any = getattr(base, "KVConnectorHandshakeMetadata", object)
_WorkerMetadataBase: Any = getattr(base, "KVConnectorWorkerMetadata", object)


@dataclass
class StepPlan(base.KVConnectorMetadata):
    """One step's work. A worker deals with the fields in this order."""

    step: int
    runs_model: bool = False
    # Blocks about to be written for a new owner. A save that reads one must come first.
    fresh_blocks: list[int] = field(default_factory=list)
    # Blocks that another connector will fill, in no order with our streams. None: any at all.
    foreign_blocks: list[int] | None = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    loads_block: bool = False  # the model reads their blocks in this very step
    saves: list[Save] = field(default_factory=list)
    first_open_lease: int = 0  # no later plan loads from an earlier one
    # For the stores of other hosts, by the rank that passes it on.
    mail: dict[int, list[Message]] = field(default_factory=dict)


@dataclass
class Handshake(_HandshakeBase):
    rank: int
    host: tuple[str, str]  # the store's identity, and this engine's name there
    welcome: Welcome | None
    problem: str | None  # why this rank cannot cache


@dataclass
class WorkerMail(_WorkerMetadataBase):
    """What each rank's store has said, for a scheduler that may be on another host."""

    by_rank: dict[int, list[Message]]

    def aggregate(self, other: "WorkerMail") -> "WorkerMail":
        merged = dict(self.by_rank)
        for rank, messages in other.by_rank.items():
            merged[rank] = merged.get(rank, []) + messages
        return WorkerMail(merged)
