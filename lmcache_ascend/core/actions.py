"""What the tracker takes and returns. Its caller carries out each action, in order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lmcache_ascend.core.keys import KeyChain
from lmcache_ascend.core.transfers import Load, Origin, PoolOffsets, Save


@dataclass(slots=True)
class TrackedRequest:
    """What the tracker must know of a request. The engine appends to `tokens`."""

    tokens: Sequence[int]
    chain: KeyChain
    saves: bool = True
    hit_limit: int | None = None  # a hit may cover no more tokens than this
    expected: bool = False  # a prefill engine has just computed this prompt, so wait for its save
    origin: Origin | None = None
    is_transferred: bool = False  # another connector will load its prompt; false once it has blocks


class StartLookup(NamedTuple):
    """Ask the stores to lease these chunks. Exactly one `LookupResult` follows, or a cancel."""

    lease: int
    first_chunk: int  # the index of keys[0]
    keys: list[bytes]
    expected: bool
    device_keys: list[bytes]  # of the chunks before `first_chunk`
    is_repeat: bool  # the request has been looked up before
    origin: Origin | None = None


class DeviceHit(NamedTuple):
    """Tell the stores of a request that needs nothing from them. No result follows."""

    keys: list[bytes]


class LookupResult(NamedTuple):
    """The stores' answer. The chunks from the first one asked for up to `end_chunk` are leased."""

    lease: int | None  # None if the stores were not asked
    end_chunk: int
    known_chunk: int = 0  # where the prompt parts from the stored prefixes, resume point or not
    offsets: PoolOffsets = {}  # noqa: RUF012
    media: Sequence[str] = ()  # the `Medium` that each leased chunk came from
    miss_reason: str | None = None  # a `MissReason`, or a word that a newer store has added
    is_final: bool = True  # if not, a lower tier lacked room or time, and may yet give more
    computed_at: int = 0  # of the oldest leased KV, in nanoseconds since the epoch. 0 if unknown
    expires_at: float = math.inf  # when that KV passes `max_age`, on the clock that `ask` is given


class CancelLookup(NamedTuple):
    """No load will follow, so the stores may drop the lease, answered or not."""

    lease: int


class TokenCounts(NamedTuple):
    """A new request's tokens that the device lacked. Each is a hit or a miss.

    As in vLLM, a preempted request is not counted again, since it would hit on its own saves.
    """

    asked: int
    hit: Mapping[str, int]  # by `Medium`
    missed: Mapping[str, int]  # by `MissReason`
    device: int = 0  # the device's own hit
    near_misses: int = 0  # of the missed tokens, those that a smaller chunk would have hit
    resumed: int = 0  # loaded for a preempted request


Action = StartLookup | DeviceHit | CancelLookup | Load | Save | TokenCounts
