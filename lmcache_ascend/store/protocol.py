"""The messages between the host store and its clients.

One object is one chunk of one group of one shard. Clients name chunks by their keys; the store
knows each rank's shard from its `Attach`, and so which objects those are and how large.

    scheduler:  Lookup -> Found, then Cancel if no load follows
    worker:     Attach -> Turn;  Reserve -> Reserved, then Commit;  Leased, then Release

Clients choose the ids, so that they can take a request back without waiting for its answer.
An id that the store does not know is ignored: it may belong to the store before a restart.
"""

from typing import Annotated, Protocol

import msgspec

from lmcache_ascend.core.groups import Cut

# Names the socket, so that releases whose messages differ run their stores side by side.
VERSION = 1

Key = Annotated[bytes, msgspec.Meta(max_length=64)]
Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=86400)]


class ProtocolError(ValueError):
    """A message is malformed, too large or out of place. Its connection is closed."""


class Record(msgspec.Struct, frozen=True, array_like=True):
    pass


class Message(Record, tag=True, frozen=True):
    pass


class GroupShape(Record, frozen=True):
    group: int  # vLLM's index
    cut: Cut
    block_bytes: int

    def object_bytes(self, chunk: int) -> int:
        return len(self.cut.positions(chunk)) * self.block_bytes


class Shard(Record, frozen=True):
    """A distinct slice of the cache. Ranks that hold identical bytes have equal shards."""

    fingerprint: Key  # of the layout and of which slice this is; part of each object's key
    groups: tuple[GroupShape, ...]
    layout: str  # in words, for `status`


class Hello(Message, frozen=True):
    """A client's first message on every connection."""

    engine: str  # unique to one scheduler and its workers
    model: str  # a label for `status`, never part of a key
    role: str = "kv_both"
    watch: bool = False  # send me `Changed`
    # Filled in by the client, so that a store which was set up otherwise can say so.
    pool_bytes: int = 0
    tiers: tuple[str, ...] = ()


class Welcome(Message, frozen=True):
    generation: int  # random; names this pool
    pool_bytes: int
    has_lower_tiers: bool
    notes: tuple[str, ...] = ()  # for the engine's log, such as why the pool was shrunk
    pool_fd: int = -1  # filled in by the client; whoever receives this message closes it


class Lost(Message, frozen=True):
    """Made by the client when a connection ends. Nothing sent on it will be answered."""

    reason: str


class Attach(Message, frozen=True):
    """This rank has mapped the pool, and can load from it."""

    generation: int
    rank: int
    shard: Shard


class Detach(Message, frozen=True):
    """This rank can load no more. It keeps its holds on leases, and its reservations."""

    problem: str


class Turn(Message, frozen=True):
    """This rank's place among its engine's ranks on this host that have the same shard."""

    index: int
    count: int


class Lookup(Message, frozen=True):
    """Lease the longest prefix that every group of these ranks' shards can resume from."""

    lease: int  # unique within the engine
    ranks: tuple[int, ...]  # they hold the lease, each until it sends Release or has gone
    first_chunk: Index  # the index of keys[0]; the device holds the chunks before it
    keys: list[Key]
    tier_seconds: Seconds  # how long to wait for lower tiers before using what has arrived
    expected: bool = False  # a prefill engine has just computed these: retry until that time


class Found(Message, frozen=True):
    lease: int
    generation: int
    end_chunk: int  # chunks first_chunk..end_chunk-1 are leased; no lease if there are none
    known_chunk: int  # where the groups that keep all blocks end, resume point or not
    # By shard fingerprint, then by group: an offset for each chunk, or the resume point's alone.
    offsets: dict[bytes, dict[int, list[int]]]
    tiers: list[str]  # for each leased chunk, the slowest it came from: memory, disk or remote
    miss_reason: str | None  # why the hit ends before the last key, in snake_case


class Leased(Message, frozen=True):
    """Goes to each rank ahead of the `Found`, so that it keeps the pool if the store then dies."""

    lease: int


class Cancel(Message, frozen=True):
    """No rank will load from this lease, whether or not it has been answered."""

    lease: int


class Release(Message, frozen=True):
    """This rank has finished reading from the lease."""

    lease: int


class Wanted(Record, frozen=True):
    key: Key
    chunk: Index
    group: int
    previous: Key = b""  # the key of the chunk before, which is then evicted after this one


class Reserve(Message, frozen=True):
    """Make room for objects of this rank's shard, listed from a prefix's head to its tail."""

    ticket: int  # unique on this connection
    objects: list[Wanted]


PRESENT = -1  # stored already, or being written by someone
NO_ROOM = -2


class Reserved(Message, frozen=True):
    ticket: int
    offsets: list[int]  # for each object its pool offset, PRESENT or NO_ROOM


class Commit(Message, frozen=True):
    """The rank no longer touches the reservation. It is published only if it was written."""

    ticket: int
    written: bool


class Report(Message, frozen=True):
    """An engine's counts since its last report, for `status`."""

    asked_tokens: int
    hit_tokens: dict[str, int]  # by tier
    missed_tokens: dict[str, int]  # by reason


class Usage(Message, frozen=True):
    """The store's answer to a Report."""

    used_bytes: dict[str, int]  # by tier
    limit_bytes: dict[str, int]
    leases: int
    tier_problems: dict[str, str | None]  # by lower tier; None while it is healthy
    damaged_objects: int


class Changed(Message, frozen=True):
    """Keys of chunks that this engine's shards have gained or lost in host memory."""

    stored: list[bytes]
    evicted: list[bytes]


class AskStatus(Message, frozen=True):
    """Answered by `Status`. Like `Clear` and `StepDown`, it needs no `Hello`."""


class Clear(Message, frozen=True):
    """Empty host memory and the disk. Answered by `Status` when that is done."""


class StepDown(Message, frozen=True):
    """Asks a store that an engine started to make way for one that an operator runs."""


class EngineStatus(Record, frozen=True):
    engine: str
    model: str
    role: str
    problem: str | None
    ranks: list[int]
    layouts: list[str]


class TierStatus(Record, frozen=True):
    name: str  # memory, disk, remote, remote2, ...
    place: str  # in words, with no secret
    used_bytes: int | None  # None where the tier cannot tell
    limit_bytes: int | None
    model_bytes: dict[str, int]  # held in memory; for a lower tier, sent to it by this store
    problem: str | None


class Status(Message, frozen=True):
    pid: int
    foreground: bool
    uptime_seconds: float
    notes: tuple[str, ...]
    engines: list[EngineStatus]
    tiers: list[TierStatus]
    objects: int
    leases: int  # lookups that still wait included
    reservations: int
    tier_jobs: int  # reads and writes of lower tiers that have not finished
    counts: dict[str, int]  # of lookups and objects, since the store started
    missed_lookups: dict[str, int]  # by reason
    asked_tokens: int  # these three are the sums of the engines' reports
    hit_tokens: dict[str, int]
    missed_tokens: dict[str, int]


class Channel(Protocol):
    """A client's line to a store. It reconnects by itself: a `Welcome` follows a `Lost`."""

    def send(self, message: Message) -> None:
        """Never blocks or raises, from any thread. Between Lost and Welcome, drops the message."""

    def receive(self, timeout: float = 0.0) -> list[Message]:
        """What has arrived, waiting up to `timeout` seconds for the first or for `wake`."""

    def wake(self) -> None:
        """Ends the wait of a `receive`, the current or the next one, from another thread."""

    def close(self) -> None:
        """Bounded and repeatable. The store then drops what this client held."""
