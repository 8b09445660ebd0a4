"""Remembers the last use of each chunk, stored or not, and sorts chunks into classes by it."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import groupby

import msgspec

from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.policy.reuse_rates import ReuseRates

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


class History:
    def __init__(self, rates: ReuseRates) -> None:
        self._rates = rates
        self._uses: OrderedDict[bytes, Use] = OrderedDict()  # by key, oldest first
        self._forks: set[bytes] = set()  # the known chunks after which a request had new ones

    def __len__(self) -> int:
        return len(self._uses)

    def add_request(self, keys: Sequence[bytes]) -> None:
        """Counts a reuse of each known chunk, and makes this request the last use of all."""
        rates = self._rates
        rates.tick()
        keys = list(dict.fromkeys(keys))  # only a faulty client repeats a key
        runs = [(use, len(list(run))) for use, run in groupby(map(self._uses.get, keys))]
        num_new = sum(count for use, count in runs if use is None)
        kind = sum(num_new > limit for limit in _NEW_CHUNKS)
        start, use = 0, None
        for last, count in runs:
            if last is not None:
                rates.add_reused(last.chunk_class, last.time, count)
                uses = min(last.uses + 1, _MAX_USES)
            elif use is None or keys[start - 1] in self._forks:
                uses = 1  # many prompts go on from a system prompt, and each starts afresh
            else:
                uses = use.uses  # the next turn of a conversation
                self._forks.add(keys[start - 1])
            if use is None or use.uses != uses:
                use = Use(rates.now, uses, _class_of(uses, kind))
            self._record(keys[start : start + count], use)
            start += count

    def last_uses(self, nodes: Sequence[Node]) -> list[Use]:
        """Takes nodes head first. A resume point has the last use of its chunk."""
        get = self._uses.get
        return [get(node.id.key) or self._add_generated(node) for node in nodes]

    def trim(self, max_chunks: int) -> None:
        """Forgets the chunks that were used longest ago."""
        excess = len(self._uses) - max_chunks
        if excess <= 0:
            return
        keys, uses = zip(*[self._uses.popitem(last=False) for _ in range(excess)], strict=True)
        self._forks.difference_update(keys)
        for use, run in groupby(uses):
            self._rates.add_waiting(use.chunk_class, use.time, -len(list(run)))

    def _add_generated(self, node: Node) -> Use:
        """A chunk that was saved while decoding belongs to the request of the chunk before it."""
        before = self._uses.get(node.parent.key) if node.parent else None
        time, uses = (before.time, before.uses) if before else (self._rates.now, 1)
        use = Use(time, uses, _class_of(uses, _GENERATED))
        if before and before.chunk_class == use.chunk_class:
            use = before
        self._record([node.id.key], use)
        return use

    def _record(self, keys: Sequence[bytes], use: Use) -> None:
        self._rates.add_waiting(use.chunk_class, use.time, len(keys))
        uses, move_to_end = self._uses, self._uses.move_to_end
        for key in keys:
            uses[key] = use
            move_to_end(key)
