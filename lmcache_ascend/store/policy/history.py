"""Remembers the last use of each chunk, stored or not, and sorts chunks into classes by it."""

from collections.abc import Sequence
from itertools import groupby

import msgspec

from lmcache_ascend.store.chain import Chain, Link
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.policy.reuse_rates import ReuseRates
from lmcache_ascend.store.tables import Parts, empty_parts

# A class is a range of uses (1, 2, 3-4, 5-8, more) and a kind. The kind is how many chunks were
# new in the last request (up to 4, 16, 64, more), or else that no request has had the chunk.
_MAX_USES = 9
_NEW_CHUNKS = (4, 16, 64)
_GENERATED = len(_NEW_CHUNKS) + 1
_NUM_KINDS = _GENERATED + 1


def _class_of(uses: int, kind: int) -> int:
    return (uses - 1).bit_length() * _NUM_KINDS + kind


NUM_CLASSES = _class_of(_MAX_USES, _GENERATED) + 1


class Use(msgspec.Struct, frozen=True, eq=False, gc=False):
    """The last use of some chunks. Neighbours share one, so most work is done once for a run."""

    time: int
    uses: int  # the requests that have had these chunks, or the conversation that they continue
    chunk_class: int


class _Chunk(Link):
    key: bytes
    use: Use
    is_fork: bool = False  # a request has had new chunks after this one


class History:
    def __init__(self, rates: ReuseRates) -> None:
        self._rates = rates
        self._chunks: Parts[bytes, _Chunk] = empty_parts()  # by key
        self._order: Chain[_Chunk] = Chain()  # oldest first
        self._num_chunks = 0

    def __len__(self) -> int:
        return self._num_chunks

    def add_request(self, keys: Sequence[bytes], share: float = 1) -> None:
        """Counts a reuse of each known chunk, and makes this request the last use of all.

        `keys` may come from a sample, which has this share of all chunks.
        """
        rates, parts = self._rates, self._chunks
        rates.tick()
        keys = list(dict.fromkeys(keys))  # only a faulty client repeats a key
        chunks = [parts[key[-1:]].get(key) for key in keys]
        last_uses = [None if chunk is None else chunk.use for chunk in chunks]
        runs = [(use, len(list(run))) for use, run in groupby(last_uses)]
        num_new = sum(count for use, count in runs if use is None)
        kind = sum(num_new > share * limit for limit in _NEW_CHUNKS)
        start, use = 0, None
        for last, count in runs:
            before = chunks[start - 1] if start else None
            if last is not None:
                rates.add_reused(last.chunk_class, last.time, count)
                uses = min(last.uses + 1, _MAX_USES)
            elif before is None or before.is_fork:
                uses = 1  # many prompts go on from a system prompt, and each starts afresh
            else:
                uses = before.use.uses  # the next turn of a conversation
                before.is_fork = True
            if use is None or use.uses != uses:
                use = Use(rates.now, uses, _class_of(uses, kind))
            self._record(keys[start : start + count], chunks[start : start + count], use)
            start += count

    def last_uses(self, nodes: Sequence[Node]) -> list[Use]:
        """Takes nodes head first. A resume point has the last use of its chunk."""
        parts, uses = self._chunks, []
        for node in nodes:
            key = node.id.key
            chunk = parts[key[-1:]].get(key)
            uses.append(self._add_generated(node) if chunk is None else chunk.use)
        return uses

    def trim(self, max_chunks: int) -> None:
        """Forgets the chunks that were used longest ago."""
        if self._num_chunks <= max_chunks:
            return
        parts, chunks = self._chunks, self._order.pop_many(self._num_chunks - max_chunks)
        self._num_chunks = max_chunks
        for chunk in chunks:
            del parts[chunk.key[-1:]][chunk.key]
        for use, run in groupby([chunk.use for chunk in chunks]):
            self._rates.add_waiting(use.chunk_class, use.time, -len(list(run)))

    def _add_generated(self, node: Node) -> Use:
        """A chunk that was saved while decoding belongs to the request of the chunk before it."""
        parent = node.parent and self._chunks[node.parent.key[-1:]].get(node.parent.key)
        before = parent.use if parent else None
        time, uses = (before.time, before.uses) if before else (self._rates.now, 1)
        use = Use(time, uses, _class_of(uses, _GENERATED))
        if before and before.chunk_class == use.chunk_class:
            use = before
        self._record([node.id.key], [None], use)
        return use

    def _record(self, keys: Sequence[bytes], known: Sequence[_Chunk | None], use: Use) -> None:
        self._rates.add_waiting(use.chunk_class, use.time, len(keys))
        parts, chunks = self._chunks, []
        for key, chunk in zip(keys, known, strict=True):
            if chunk is None:
                chunk = parts[key[-1:]][key] = _Chunk(key, use)
            else:
                chunk.use = use
            chunks.append(chunk)
        self._order.extend(chunks)
        self._num_chunks += known.count(None)
