"""The policy `learned`: LRU, except where this store's own traffic has shown a better order.

`History` gives each chunk a class, and `ReuseRates` measures what a chunk of each class and age is
worth. Each class has an LRU queue here, and the victim comes from the end that is worth least.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

import msgspec

from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.policy.base import EvictionPolicy
from lmcache_ascend.store.policy.history import NUM_CLASSES, History, Use
from lmcache_ascend.store.policy.reuse_rates import ReuseRates

# LRU's victim is spared only if it is worth this many times as much as another queue's oldest,
OLDEST_MARGIN = 1.1
# and a queue's newest goes only if the best other victim is worth this many times as much.
NEWEST_MARGIN = 1.2
# A whole queue may hold only nodes with children. Passing over it at once would stall the store.
MAX_FRUITLESS_BATCHES = 64

# Chunks that are remembered beyond those in the pool: this many for each node, within the limits.
HISTORY_PER_NODE = 7
MIN_HISTORY, MAX_HISTORY = 1 << 12, 1 << 19


class _Batch(msgspec.Struct, eq=False):
    """Candidates that were released together, and have the same last use."""

    serial: int  # in the order of release
    use: Use
    nodes: dict[Node, None]  # tail first


class LearnedPolicy(EvictionPolicy):
    def __init__(self, pool_bytes: int) -> None:
        super().__init__(pool_bytes)
        self._rates = ReuseRates(NUM_CLASSES)
        self._history = History(self._rates)
        self._serials = itertools.count()
        # A candidate is either in a batch, which is in its class's queue, or among the victims.
        self._queues: list[OrderedDict[_Batch, None]] = [OrderedDict() for _ in range(NUM_CLASSES)]
        self._batches: dict[Node, _Batch] = {}
        self._victims: OrderedDict[Node, None] = OrderedDict()  # the first goes next
        self._most_nodes = 0
        self._fruitless_batches = 0  # chosen since a node was last removed

    def on_request(self, keys: Sequence[bytes]) -> None:
        self._history.add_request(keys)
        self._trim_history()

    def on_release(self, nodes: Sequence[Node]) -> None:
        batches, victims, batch = self._batches, self._victims, None
        for node, use in zip(nodes, reversed(self._history.last_uses(nodes[::-1])), strict=True):
            if node in batches or node in victims:
                self._withdraw(node)
            if batch is None or batch.use is not use:
                batch = _Batch(next(self._serials), use, {})
                self._queues[use.chunk_class][batch] = None
            batch.nodes[node] = None
            batches[node] = batch
        self._most_nodes = max(self._most_nodes, len(batches))
        self._trim_history()

    def on_remove(self, node: Node) -> None:
        self._fruitless_batches = 0
        self._withdraw(node)

    def pop_candidate(self) -> Node | None:
        if not self._victims:
            if not self._batches:
                return None
            batch = self._choose_batch()
            self._fruitless_batches += 1
            del self._queues[batch.use.chunk_class][batch]
            for node in batch.nodes:
                del self._batches[node]
                self._victims[node] = None
        return self._victims.popitem(last=False)[0]

    def on_last_child_removed(self, node: Node) -> None:
        """The node was chosen when it was passed over, so it goes next."""
        self._victims[node] = None
        self._victims.move_to_end(node, last=False)

    def _withdraw(self, node: Node) -> None:
        if (batch := self._batches.pop(node, None)) is None:
            self._victims.pop(node, None)
            return
        del batch.nodes[node]
        if not batch.nodes:
            del self._queues[batch.use.chunk_class][batch]

    def _choose_batch(self) -> _Batch:
        queues = [queue for queue in self._queues if queue]
        oldest = sorted((next(iter(queue)) for queue in queues), key=lambda batch: batch.serial)
        newest = [next(reversed(queue)) for queue in queues]
        chosen = oldest[0]
        if self._fruitless_batches >= MAX_FRUITLESS_BATCHES:
            return chosen
        for batches, margin in (oldest, OLDEST_MARGIN), (newest, NEWEST_MARGIN):
            other = min(batches, key=self._worth)
            if margin * self._worth(other) < self._worth(chosen):
                chosen = other
        return chosen

    def _worth(self, batch: _Batch) -> float:
        return self._rates.worth(batch.use.chunk_class, batch.use.time)

    def _trim_history(self) -> None:
        beyond = min(max(HISTORY_PER_NODE * self._most_nodes, MIN_HISTORY), MAX_HISTORY)
        self._history.trim(self._most_nodes + beyond)
