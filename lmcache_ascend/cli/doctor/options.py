"""What the doctor was asked to check, in a form that can be sent to a probe's process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

TransferConfig = dict[str, Any]  # the JSON object of vLLM's --kv-transfer-config


@dataclass(frozen=True)
class Options:
    device: int
    timeout_seconds: float  # for each probe
    transfer_config: TransferConfig = field(default_factory=dict)
    model: str = ""
    engine_options: Sequence[str] = ()
    tries_tiers: bool = True  # a write to a full tier evicts cached data
