"""The words that appear in messages, metrics and `status`. Their values are public."""

import enum


class StrEnum(str, enum.Enum):
    """As Python 3.11's: a member equals its value, and prints as its value."""

    def __str__(self) -> str:
        return str(self.value)


class Role(StrEnum):
    """vLLM's `kv_role`."""

    PRODUCER = "kv_producer"
    BOTH = "kv_both"
    CONSUMER = "kv_consumer"


class Medium(StrEnum):
    """Where a tier keeps its objects, fastest first. Hits are counted by it."""

    MEMORY = "memory"
    DISK = "disk"
    REMOTE = "remote"


class MissReason(StrEnum):
    """Why tokens were not loaded. docs/metrics.md explains each."""

    NEVER_SEEN = "never_seen"
    TOO_SHORT = "too_short"
    PARTIAL_CHUNK = "partial_chunk"
    EVICTED = "evicted"
    EXPIRED = "expired"
    NO_ROOM = "no_room"
    NO_RESUME_POINT = "no_resume_point"
    LAYOUT_DIFFERS = "layout_differs"
    BYPASSED = "bypassed"
    NOT_TAKEN = "not_taken"
    DEADLINE = "deadline"
    STORE_DOWN = "store_down"
    RANKS_NOT_READY = "ranks_not_ready"
    TIER_DOWN = "tier_down"
    TIER_TOO_SLOW = "tier_too_slow"
    DAMAGED = "damaged"


class DropReason(StrEnum):
    """Why a worker did not save objects. docs/metrics.md explains each."""

    POOL_FULL = "pool_full"
    BLOCKS_REUSED = "blocks_reused"
    QUEUE_FULL = "queue_full"
    STORE_DOWN = "store_down"
    COPY_FAILED = "copy_failed"
    SWITCHED_OFF = "switched_off"
