"""The contract between the store and a lower tier."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lmcache_ascend.config import hide_secrets
from lmcache_ascend.config.tiers import TierSpec
from lmcache_ascend.core.labels import Medium


class Item(NamedTuple):
    """An object to write, or to read into `data`. The memory is the tier's only during the call."""

    name: bytes  # 32 bytes. Equal names have equal content
    depth: int  # in its prefix. Of two objects that were used together, evict the deeper first
    data: memoryview


class Use(NamedTuple):
    """An object that was just used, which the tier may or may not have."""

    name: bytes
    depth: int


class ReadResult(enum.Enum):
    INTACT = enum.auto()
    MISSING = enum.auto()
    DAMAGED = enum.auto()  # the object is counted, and deleted if the tier can delete


@dataclass(frozen=True)
class TierCapabilities:
    """What a tier can do. The store goes by this, and never by the tier's class."""

    medium: Medium  # names the tier, counts its hits, and puts faster media first
    can_read: bool = True
    can_write: bool = True
    can_delete: bool = False
    can_list: bool = False  # it can find all of its objects, and so has `clear`
    is_shared: bool = False  # with other hosts, so one host's `clear` must leave it alone
    tracks_use: bool = False  # it evicts by last use, so `write` is told of hits too
    reads_when_unwritable: bool = False  # a failed write says nothing of reads, as on a full disk
    max_probes: int = 4  # calls of `has` at once
    max_reads: int = 8  # calls of `read` at once
    read_batch_bytes: int = 16 << 20  # for one `read`, unless a single object is larger

    @property
    def can_clear(self) -> bool:
        """Whether `lmcache-ascend clear` empties the tier."""
        return self.can_list and self.can_delete and not self.is_shared


class Tier(ABC):
    """Blocking access to one place where objects are kept.

    The constructor takes the tier's options by keyword, and should leave connecting to `open`.
    `has` and `read` are called from several threads at once. `open`, `write`, `delete` and `clear`
    are called from one, in order, so that a prefix's head is written before its tail.

    A call that raises or hangs takes the tier out of use until `open` succeeds again.
    """

    capabilities: TierCapabilities
    spec: TierSpec  # what the settings say of this tier. Set once the constructor has returned
    used_bytes: int | None = None  # these two are for `status`. None if the tier cannot tell
    limit_bytes: int | None = None

    @abstractmethod
    def has(self, names: Sequence[bytes]) -> list[bool]:
        """Whether each object is there. Lookups wait for this."""

    def read(self, items: Sequence[Item]) -> list[ReadResult]:
        """Fills each item's `data`. Engines load what is INTACT unchecked, so use `unpack`."""
        raise NotImplementedError

    def write(self, items: Sequence[Item], used: Sequence[Use]) -> None:
        """Stores each item's `data` and its `trailer`. `used` is empty unless `tracks_use`."""
        raise NotImplementedError

    def delete(self, names: Sequence[bytes]) -> None:
        """Some of these objects may have gone already."""
        raise NotImplementedError

    def clear(self) -> None:
        """Deletes every object."""
        raise NotImplementedError

    def open(self) -> None:
        """Connects, or connects anew, and raises unless the tier works.

        Lookups do not wait for the first call, so `has` may be called before it has returned.
        """
        return

    def close(self) -> None:
        """Called once, as the store stops. Other calls may still be running."""
        return

    def explain(self, error: BaseException) -> str:
        """An error of this tier in words, for logs and `status`, with the cure if there is one."""
        text = hide_secrets(f"{type(error).__name__}: {error}", self.spec.arguments)
        return " ".join(text.split())
