"""A cache that holds only the sampled chunks, in the same share of its bytes."""

from collections.abc import Sequence
from typing import cast

from lmcache_ascend.store.curve.sample import Sample, Sampled
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.policy import EvictionPolicy


class Entry(Node):
    """A node that has no objects."""

    sampled: Sampled = cast(Sampled, None)  # a field must have a default after those of `Node`


class Miniature:
    def __init__(self, size_bytes: int, policy: EvictionPolicy, sample: Sample) -> None:
        self.size_bytes = size_bytes  # of the cache that it stands for
        self.entries: dict[int, Entry] = {}  # by rank
        self.has_evicted = False
        self._policy, self._sample = policy, sample
        self._used_bytes = 0

    def use(self, chunks: Sequence[Sampled]) -> list[Sampled]:
        """Takes chunks tail first, and adds those that it lacks. Returns what it has evicted."""
        entries, used = self.entries, []
        for chunk in chunks:
            if (entry := entries.get(chunk.rank)) is None:
                entry = entries[chunk.rank] = Entry(chunk.id, chunk.parent, "", sampled=chunk)
                self._used_bytes += chunk.nbytes
            used.append(entry)
        self._policy.on_release(used)
        return self._make_room(0)

    def pass_through(self, chunks: Sequence[Sampled]) -> None:
        """These chunks need room while their request runs, and are the first to go after it."""
        for chunk in chunks:
            if entry := self.entries.get(chunk.rank):
                self._remove(entry)
        self._make_room(sum(chunk.nbytes for chunk in chunks))

    def expire(self, ranks: Sequence[int], oldest_kept: int) -> None:
        """Forgets those of these chunks that were computed before that time."""
        for rank in self.entries.keys() & ranks:
            if (entry := self.entries[rank]).sampled.computed_at < oldest_kept:
                self._remove(entry)

    def drop_from(self, limit: int) -> None:
        """Forgets the chunks of this rank and above."""
        for rank in [rank for rank in self.entries if rank >= limit]:
            self._remove(self.entries[rank])

    def _make_room(self, nbytes: int) -> list[Sampled]:
        """Returns what it has evicted, in that order."""
        most_bytes, evicted = self.size_bytes * self._sample.share - nbytes, []
        while self._used_bytes > most_bytes and self.entries:
            entry = cast(Entry, self._policy.pop_candidate())
            self._remove(entry)
            evicted.append(entry.sampled)
            self.has_evicted = True
        return evicted

    def _remove(self, entry: Entry) -> None:
        self._policy.on_remove(entry)
        del self.entries[entry.sampled.rank]
        self._used_bytes -= entry.sampled.nbytes
