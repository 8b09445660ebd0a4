"""Lets fetches into the pool in the order of their requests, within a bound on bytes.

What is fetched stays pinned until its request has run. Without the bound, a burst would fill the
pool with the heads of all its prompts, and leave room for no whole one and for no save.
"""

import itertools
from dataclasses import dataclass, field

from lmcache_ascend.store.engines import Engine
from lmcache_ascend.store.tiers.runner import TierRunner

_POOL_SHARE = 0.5


@dataclass(eq=False)
class QueueEntry:
    """A fetch's place in the queue, from its lookup to the end of its lease.

    It has that place before the tiers have answered, so that all hosts of an engine keep one order.
    Until then it counts as if its whole prompt were stored.
    """

    engine: Engine
    nbytes: int  # that its lease will pin
    worth_seconds: float  # that the engine would take to compute what is still to be read
    is_admitted: bool
    read_seconds: dict[TierRunner, float] = field(
        default_factory=dict
    )  # expected, and still to come


class PrefetchQueue:
    def __init__(self, pool_bytes: int) -> None:
        self.has_admitted = False  # some fetch may go on, since the caller last reset this
        self._max_bytes = _POOL_SHARE * pool_bytes
        self._entries: dict[QueueEntry, None] = {}  # oldest first

    def __len__(self) -> int:
        return len(self._entries)

    def ahead_of(self, entry: QueueEntry) -> tuple[float, float]:
        """Before this entry's turn: the seconds of reading, and of its own engine's computing.

        The engine's own reads count for no more than they spare it, since each is given up then.
        """
        read_seconds = worth_seconds = 0.0
        for other in itertools.takewhile(lambda other: other is not entry, self._entries):
            seconds = sum(other.read_seconds.get(runner, 0) for runner in entry.read_seconds)
            if other.engine is entry.engine:
                read_seconds += min(seconds, other.worth_seconds)
                worth_seconds += other.worth_seconds
            elif other.is_admitted:
                read_seconds += seconds
        return read_seconds, worth_seconds

    def resize(self, entry: QueueEntry, nbytes: int) -> None:
        entry.nbytes = nbytes
        self._admit()

    def join(self, entry: QueueEntry) -> None:
        self._entries[entry] = None
        self._admit()

    def leave(self, entry: QueueEntry) -> None:
        del self._entries[entry]
        self._admit()

    def _admit(self) -> None:
        """Each engine may always have one fetch, so that none waits for another's requests."""
        admitted = [entry for entry in self._entries if entry.is_admitted]
        nbytes = sum(entry.nbytes for entry in admitted)
        served, blocked = {entry.engine for entry in admitted}, set()
        for entry in self._entries:
            if entry.is_admitted or entry.engine in blocked:
                continue
            if entry.engine in served and nbytes + entry.nbytes > self._max_bytes:
                blocked.add(entry.engine)
            else:
                entry.is_admitted = self.has_admitted = True
                nbytes += entry.nbytes
                served.add(entry.engine)
