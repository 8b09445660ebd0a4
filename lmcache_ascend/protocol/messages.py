"""The messages between the host store and its clients.

One object is one chunk of one group of one shard. Clients name chunks by their keys; the store
knows each rank's shard from its `Attach`, and so which objects those are and how large.

    scheduler:  Lookup -> LookupReply, then CancelLease if no load follows;  OnDevice;
                Pin, Unpin and Prefetch, for what a request asks;  Watch -> Changed, for KV events
    worker:     Attach -> Share;  Reserve -> Reserved, then Commit;  Leased, then ReleaseLease

Clients choose the ids, so that they can take a request back without waiting for its answer.
An id that the store does not know is ignored: it may belong to the store before a restart.

A message's tag (its class name, unless one is given) and the order of its fields are part of the
protocol. Labels travel as plain strings, since another release may know more of them.
"""

import enum
from typing import Annotated, Protocol

import msgspec

from lmcache_ascend.core.groups import ObjectExtent
from lmcache_ascend.core.labels import Role
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.core.transfers import Origin

# Names the socket, so that releases whose messages differ run their stores side by side. A field
# with a default can be added at a message's end within a version, since older readers ignore it.
VERSION = 1
NO_FD = -1
NO_LEASE = -1  # the id of a `Lookup` that has no keys to lease
MAX_SECONDS = 86400
MAX_PIN_SECONDS = 30 * 86400

Key = Annotated[bytes, msgspec.Meta(max_length=64)]
Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]
Nanoseconds = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]  # since the epoch


class ProtocolError(ValueError):
    """A message is malformed, too large or out of place. Its connection is closed."""


class Record(msgspec.Struct, frozen=True, array_like=True):
    pass


class Message(Record, tag=True, frozen=True):
    pass


class GroupShape(Record, frozen=True):
    group: int  # vLLM's index, or a `head_group`
    extent: ObjectExtent
    block_bytes: int

    def object_bytes(self, chunk: int) -> int:
        return len(self.extent.positions(chunk)) * self.block_bytes


class Shard(Record, frozen=True):
    """A distinct slice of the cache. Ranks that hold identical bytes have equal shards.

    Where each KV head is a group, ranks have one fingerprint and differ in their groups.
    """

    fingerprint: Key  # of the layout and of which slice this is; part of each object's key
    groups: tuple[GroupShape, ...]
    layout: str  # in words, for `status`


class Hello(Message, frozen=True):
    """A client's first message on every connection."""

    engine: str  # unique to one scheduler and its workers
    model: str  # a label for `status`, never part of a key
    role: str = Role.BOTH.value
    watch: bool = False  # send me `Changed`
    # These three are filled in by the client, from the engine's settings.
    pool_bytes: int = 0  # only a store of the first release reads it
    tiers: tuple[str, ...] = ()  # in words
    places: tuple[str, ...] = ()  # of the only lower tiers that this engine's KV may go to
    problem: str | None = None  # as a `SwitchOff`, from a client that connects only to give one
    device_chunks: int = 0  # the size of the device's cache, from a scheduler that can save again
    device_bytes: int = 0  # from a worker: the distinct KV that its host's devices can hold
    pid: int | None = None  # in the client's own PID namespace. None from an earlier release


class Welcome(Message, frozen=True):
    generation: int  # random; names this pool
    pool_bytes: int
    has_lower_tiers: bool
    notes: tuple[str, ...] = ()  # for the engine's log, such as why the pool was shrunk
    pool_fd: int = NO_FD  # filled in by the client; whoever receives this message closes it
    recipe: str | None = None  # holds secrets, so the client takes it out; see `Recipe`
    takes_hints: bool = False  # it knows `Pin`, `Unpin` and `Prefetch`, as earlier stores do not
    takes_watches: bool = False  # it knows `Watch`


class Lost(Message, frozen=True):
    """Made by the client when a connection ends. Nothing sent on it will be answered."""

    reason: str


class Attach(Message, frozen=True):
    """This rank has mapped the pool, and can load from it."""

    generation: int
    rank: int
    shard: Shard


class SwitchOff(Message, tag="Detach", frozen=True):
    """Caching is off in this engine, for good. The store passes it on to all the engine's clients.

    Their holds on leases and their reservations stay, since copies may be under way.
    """

    problem: str


class Share(Message, tag="Turn", frozen=True):
    """This rank saves the `index`th part of `count`: that many ranks here have its shard."""

    index: int
    count: int

    def owns(self, key: bytes) -> bool:
        """Whether this rank, of those with its shard, is the one that saves this chunk."""
        return key[0] % self.count == self.index


class Lookup(Message, frozen=True):
    """Lease the longest prefix that every group of these ranks' shards can resume from.

    With `NO_LEASE` it only tells of a hit on the device. Only the first release answers that.
    """

    lease: int  # unique within the engine
    ranks: tuple[int, ...]  # they hold the lease, each until it sends ReleaseLease or has gone
    first_chunk: Index  # the index of keys[0]; the device holds the chunks before it
    keys: list[Key]
    tier_seconds: Seconds  # how long to wait for lower tiers before using what has arrived
    expected: bool = False  # a prefill engine has just computed these: retry until that time
    device_keys: list[Key] = []  # of the chunks before `first_chunk`, which count as used
    is_repeat: bool = False  # the store has been told of this request before
    origin: Origin | None = None
    # How long the engine takes to compute a chunk. With it, the store reads for as long as that is
    # faster, and `tier_seconds` is only how far it may fall behind.
    chunk_seconds: Seconds | None = None
    can_defer: bool = False  # the engine runs meanwhile, so its other leases will end and free room


class Fetching(Message, frozen=True):
    """A lookup with `chunk_seconds` still waits for lower tiers. Sent every `tier_seconds`."""

    lease: int


class LookupReply(Message, tag="Found", frozen=True):
    lease: int
    generation: int
    end_chunk: int  # chunks first_chunk..end_chunk-1 are leased; no lease if there are none
    known_chunk: int  # where the groups that keep all blocks end, resume point or not
    # By shard fingerprint, then by group: an offset for each chunk, or the resume point's alone.
    offsets: dict[bytes, dict[int, list[int]]]
    tiers: list[str]  # for each leased chunk, the slowest `Medium` that it came from
    miss_reason: str | None  # a `MissReason`: why the hit ends before the last key
    is_exclusive: bool = False  # the store asks for `OnDevice`
    computed_at: int = 0  # of the oldest leased KV, in nanoseconds since the epoch. 0 if unknown
    fresh_seconds: float | None = None  # until that KV is older than `max_age`


class OnDevice(Message, frozen=True):
    """The engine's device keeps these chunks, and they will be saved again before it drops them.

    Sent only after a `LookupReply` that `is_exclusive`, since earlier stores do not know it.
    """

    keys: list[Key]  # from a prompt's first chunk on


class Pin(Message, frozen=True):
    """Keep these chunks in memory for this long, stored already or not. It adds to a live pin."""

    name: Key  # unique within the owner
    owner: Key
    keys: list[Key]  # from a prompt's first chunk on
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MAX_PIN_SECONDS)]


class Unpin(Message, frozen=True):
    name: Key
    owner: Key


class Prefetch(Message, frozen=True):
    """Read this prefix from the lower tiers into memory. Nothing is leased, and nobody waits."""

    keys: list[Key]  # from a prompt's first chunk on
    origin: Origin


class Leased(Message, frozen=True):
    """Precedes the `LookupReply` to each rank, which then keeps the pool if the store dies."""

    lease: int


class CancelLease(Message, tag="Cancel", frozen=True):
    """No rank will load from this lease, whether or not it has been answered."""

    lease: int


class ReleaseLease(Message, tag="Release", frozen=True):
    """This rank has finished reading from the lease."""

    lease: int


class NewObject(Record, frozen=True):
    key: Key
    chunk: Index
    group: int
    previous: Key = b""  # the key of the chunk before, which is then evicted after this one
    computed_at: Nanoseconds | None = None  # 0 if unknown. An earlier release's None means now


class Reserve(Message, frozen=True):
    """Make room for objects of this rank's shard, listed from a prefix's head to its tail."""

    ticket: int  # unique on this connection
    objects: list[NewObject]
    origin: Origin | None = None


class NoOffset(enum.IntEnum):
    """Stands in `Reserved` for an object that the rank must not write."""

    PRESENT = -1  # stored already, or being written by someone
    NO_ROOM = -2


class Reserved(Message, frozen=True):
    ticket: int
    offsets: list[int]  # for each object its pool offset, or a `NoOffset`


class Commit(Message, frozen=True):
    """The rank no longer touches the reservation. It is published only if it was written."""

    ticket: int
    written: bool


class Report(Message, frozen=True):
    """An engine's counts since its last report, for `status`. See `TokenCounts`."""

    asked_tokens: int
    hit_tokens: dict[str, int]  # by `Medium`
    missed_tokens: dict[str, int]  # by reason
    device_tokens: int = 0
    resumed_tokens: int = 0
    near_miss_tokens: int = 0


class Usage(Message, frozen=True):
    """The store's answer to a Report."""

    used_bytes: dict[str, int]  # by tier
    limit_bytes: dict[str, int]
    leases: int
    tier_problems: dict[str, str | None]  # by lower tier; None while it is healthy
    damaged_objects: int
    unwritten_objects: dict[str, int] = {}  # by lower tier


class Watched(Record, frozen=True, gc=False):
    key: Key
    chunk: Index
    is_resume_point: bool  # the resume point at the chunk's end, and not the chunk itself
    owner: Key
    asks_tiers: bool = False  # it has been in a lower tier, so ask them even if memory has no sign


class Watch(Message, frozen=True):
    """Send me `Changed` for these chunks: now, and whenever one comes or goes."""

    added: list[Watched]  # some may be watched already
    dropped: list[Watched]


class Held(Record, frozen=True, gc=False):
    """Where a watched chunk is whole, for all of the engine's shards on this host."""

    key: bytes
    is_resume_point: bool
    in_memory: bool
    in_storage: bool  # in some lower tier


class Changed(Message, frozen=True):
    """News for KV events. The store drops it if the client is far behind."""

    # Until the first `Watch`: the keys that the engine's shards have gained or lost in memory.
    stored: list[bytes]
    evicted: list[bytes]
    held: list[Held] = []  # from then on
    serial: int = 0  # counts the messages with `held` from 1, so that a dropped one is noticed


class AskStatus(Message, frozen=True):
    """Answered by `Status`. Like `Clear` and `StepDown`, it needs no `Hello`."""


class Clear(Message, frozen=True):
    """Empty host memory and the tiers that allow it. Answered by `Status` when that is done."""


class Purge(Message, frozen=True):
    """Remove some owners' KV from memory and the tiers. Answered by `Purged` when that is done."""

    model: str | None = None  # a served name, or a model's digest in hex
    owners: Owners = Owners()  # narrows that down
    is_remote: bool = False  # also from the tiers that other hosts use
    is_dry_run: bool = False


class TierPurged(Record, frozen=True):
    place: str
    objects: int | None = None  # removed, or found by a dry run. None if the tier was left alone
    nbytes: int | None = None  # None where the tier cannot tell
    has_ownerless: bool | None = None  # some objects that name no owner stay. None if unknown
    is_shared: bool = False
    problem: str | None = None  # why some or all of the owners' objects may still be there


class Purged(Message, frozen=True):
    tiers: list[TierPurged]
    models: list[str]  # the served names of all that was found, if a model was asked for


class StepDown(Message, frozen=True):
    """Asks a store that an engine started to make way for one that an operator runs."""


class EngineStatus(Record, frozen=True):
    engine: str
    model: str
    role: str
    problem: str | None
    ranks: list[int]
    layouts: list[str]
    pid: int | None = None  # of its scheduler, or of a worker if the scheduler is on another host


class TierStatus(Record, frozen=True):
    name: str  # memory, disk, remote, remote2, ...
    place: str  # in words, with no secret
    used_bytes: int | None  # None where the tier cannot tell
    limit_bytes: int | None
    model_bytes: dict[str, int]  # held in memory; for a lower tier, sent to it by this store
    problem: str | None
    can_clear: bool | None = None  # whether `Clear` empties it. None from an earlier release
    unwritten_objects: int = 0  # did not reach this lower tier
    read_bytes_per_second: float | None = None  # as last measured
    is_too_slow: bool = False  # computing was faster than reading, when the two were last compared
    is_readable: bool | None = None  # whether it gives hits, despite any `problem`
    eviction_age_seconds: float | None = None  # how long its latest victims had gone unused


class Traffic(Record, frozen=True):
    """The sum of some `Report`s."""

    asked_tokens: int
    hit_tokens: dict[str, int]
    missed_tokens: dict[str, int]
    device_tokens: int
    resumed_tokens: int
    near_miss_tokens: int


class PinStatus(Record, frozen=True):
    count: int
    used_bytes: int
    limit_bytes: int
    cut_short: int  # pins that did not fit whole, since the store started


class CurvePoint(Record, frozen=True):
    factor: float  # of the tier's present size
    size_bytes: int
    hit_rate: float  # as the store's own: of the tokens that the devices lacked, from any tier


class Curve(Record, frozen=True):
    """The hit rates that the traffic would have had with other sizes of one medium."""

    medium: str  # memory or disk
    points: list[CurvePoint]  # smallest first, the present size among them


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
    # An earlier release's store leaves out the rest.
    models: dict[str, Traffic] = {}  # by served name, since the store started
    recent: dict[str, Traffic] = {}  # the same, for the last `recent_seconds`
    recent_seconds: float = 0.0
    pins: PinStatus | None = None
    curves: list[Curve] = []
    max_age: float | None = None
    tenant_quota: float | None = None


class Channel(Protocol):
    """A client's connection to a store. It reconnects by itself: a `Welcome` follows a `Lost`."""

    def send(self, message: Message) -> None:
        """Never blocks or raises, from any thread. Between Lost and Welcome, drops the message."""

    def receive(self, timeout: float = 0.0) -> list[Message]:
        """What has arrived, waiting up to `timeout` seconds for the first or for `wake`."""

    def wake(self) -> None:
        """Ends the wait of a `receive`, the current or the next one, from another thread."""

    def close(self) -> None:
        """Bounded and repeatable. The store then drops what this client held."""
