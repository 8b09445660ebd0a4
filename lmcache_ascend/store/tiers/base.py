"""The contract between the store and a lower tier."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lmcache_ascend.config import hide_secrets
from lmcache_ascend.config.tiers import TierSpec
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.core.owners import Owners


@dataclass(slots=True)
class Item:
    """An object to write, or to read into `data`. The memory is the tier's only during the call."""

    name: bytes  # its owner, if it has one, and 32 bytes more. Equal names have equal content
    data: memoryview
    used_at: int = 0  # as in `Use`
    computed_at: int = 0  # nanoseconds since the epoch, or 0 if unknown. `unpack` sets it
    model: str = ""  # the label that `status` shows
    plain_size: int | None = None  # only in a write whose `data` is compressed, outside the pool


class Use(NamedTuple):
    """An object that a request has used, and that the tier is thought to have."""

    name: bytes
    used_at: int  # nanoseconds since the epoch. Evict the lowest: a tail is below its head


class ReadResult(enum.Enum):
    INTACT = enum.auto()
    MISSING = enum.auto()
    DAMAGED = enum.auto()  # wrong bytes were read. The object is counted, and deleted if it can be


class Removed(NamedTuple):
    """What `purge` has deleted, or would."""

    objects: int
    nbytes: int | None = None  # None if the tier cannot tell
    has_ownerless: bool | None = None  # whether objects of format 1 stay. None if unknown


class NoRoom(Exception):
    """From `write`: the tier works, but could make room only for the first `written` items."""

    def __init__(self, written: int) -> None:
        self.written = written


class StillInUse(OSError):
    """From `read`: it has failed, and cannot stop a transfer that may yet fill the items' `data`.

    The store never uses that memory again.
    """


@dataclass(frozen=True)
class TierCapabilities:
    """What a tier can do. The store goes by this, and never by the tier's class."""

    medium: Medium  # names the tier, counts its hits, and puts faster media first
    can_read: bool = True
    can_write: bool = True
    can_delete: bool = False
    can_list: bool = False  # it can find all of its objects, and so has `clear`
    is_shared: bool = False  # with other hosts, so one host's `clear` must leave it alone
    tracks_use: bool = False  # it evicts by `used_at`, so `touch` is called for every request
    max_probes: int = 4  # calls of `has` at once for lookups. KV events add one
    max_reads: int = 8  # calls of `read` at once
    max_writes: int = 1  # calls of `write` at once
    batch_bytes: int = 16 << 20  # for one `read` or `write`, unless a single object is larger
    can_purge: bool = False  # it can find an owner's objects, and so has `purge`
    can_expire: bool = False  # it has `expire`
    can_compress: bool = False  # its `read` copes with an object that is stored shorter than `data`
    read_seconds: float = 0.0  # a `read` may exceed `batch_bytes` if it should take no longer

    @property
    def can_clear(self) -> bool:
        """Whether `lmcache-ascend clear` empties the tier."""
        return self.can_list and self.can_delete and not self.is_shared


class Tier(ABC):
    """Blocking access to one place where objects are kept.

    The constructor takes the tier's options by keyword, and should leave connecting to `open`.
    Calls come from several threads at once, within the limits in `capabilities`.

    If `open`, `has` or `read` raises or hangs, the tier is out of use. If another call does, the
    tier is still read but not written. The store then calls `open` and `open_for_writes` at
    intervals, until both succeed.
    """

    capabilities: TierCapabilities
    spec: TierSpec  # what the settings say of this tier. Set once the constructor has returned
    used_bytes: int | None = None  # these three are for `status`. None if the tier cannot tell
    limit_bytes: int | None = None
    eviction_age_seconds: float | None = None
    # Set by a store. Call it, from any thread, with the names of objects that the tier has evicted
    # or let expire, so that routers hear of it.
    on_deleted: Callable[[Sequence[bytes]], None] | None = None

    @abstractmethod
    def has(self, names: Sequence[bytes]) -> list[bool]:
        """Whether each object is there. Lookups wait for this."""

    def read(self, items: Sequence[Item]) -> list[ReadResult]:
        """Fills each item's `data`. Engines load what is INTACT unchecked, so use `unpack`.

        A refusal, a time-out or throttling must raise. It is never DAMAGED.
        """
        raise NotImplementedError

    def write(self, items: Sequence[Item]) -> None:
        """Stores each item's `data` and its `trailer`. It may have some of them already."""
        raise NotImplementedError

    def touch(self, uses: Sequence[Use]) -> list[bool]:
        """Counts these objects as used, and says which are there. The others are written again."""
        return self.has([use.name for use in uses])

    def delete(self, names: Sequence[bytes]) -> None:
        """Some of these objects may have gone already."""
        raise NotImplementedError

    def clear(self) -> None:
        """Deletes every object."""
        raise NotImplementedError

    def purge(self, owners: Owners, is_dry_run: bool) -> Removed:
        """Deletes, or only counts, each object whose name begins with one of these owners.

        It may take long, and other calls go on meanwhile. If it raises, the tier stays in use.
        """
        raise NotImplementedError

    def models(self) -> set[tuple[bytes, str]]:
        """Each model's digest with the served names in its trailers, as a sample shows them."""
        return set()

    def expire(self, computed_before: int) -> int:
        """Deletes each object that is older than this or of unknown age. Returns how many."""
        raise NotImplementedError

    def open(self) -> None:
        """Connects, unless the connection works, and raises unless the tier can be read.

        Lookups do not wait for the first call, so `has` may be called before it has returned.
        """
        return

    def open_to_purge(self) -> None:
        """In place of `open` when no store runs. Only `models`, `purge` and `close` follow."""
        self.open()

    def open_for_writes(self) -> None:
        """Follows `open`, and raises unless the tier can be written. Writes wait for it."""
        return

    def close(self) -> None:
        """Called once, as the store stops. Other calls may still be running."""
        return

    def explain(self, error: BaseException) -> str:
        """An error of this tier in words, for logs and `status`, with the cure if there is one."""
        text = hide_secrets(f"{type(error).__name__}: {error}", self.spec.arguments)
        return " ".join(text.split())
