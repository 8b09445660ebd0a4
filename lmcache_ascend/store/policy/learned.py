"""The policy `learned`: LRU, except where this store's own traffic has shown a better order.

`History` gives each chunk a class, and `ReuseRates` measures what a chunk of each class and age is
worth. Each class has an LRU queue here, and the victim comes from the end that is worth least.
"""

import itertools
from collections.abc import Sequence

import msgspec

from lmcache_ascend.store.chain import Chain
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


class _Batch(msgspec.Struct, eq=False, gc=False):
    """Candidates that were released together with the same last use. They stand tail first."""

    serial: int  # in the order of release
    use: Use


class LearnedPolicy(EvictionPolicy):
    def __init__(self, pool_bytes: int) -> None:
        super().__init__(pool_bytes)
        self._rates = ReuseRates(NUM_CLASSES)
        self._history = History(self._rates)
        self._serials = itertools.count()
        # A candidate either has a `batch` and is in its class's queue, or is among the victims.
        self._queues: list[Chain[Node]] = [Chain() for _ in range(NUM_CLASSES)]
        self._victims: Chain[Node] = Chain()  # the first goes next
        self._num_queued = self._most_nodes = 0
        self._fruitless_batches = 0  # chosen since a node was last removed

    def on_request(self, keys: Sequence[bytes]) -> None:
        self._history.add_request(keys)
        self._trim_history()

    def on_release(self, nodes: Sequence[Node]) -> None:
        start = 0
        for use, run in itertools.groupby(reversed(self._history.last_uses(nodes[::-1]))):
            batch, members = _Batch(next(self._serials), use), nodes[start : start + len(list(run))]
            for node in members:
                self._num_queued += node.batch is None
                node.batch = batch
            self._queues[use.chunk_class].extend(members)
            start += len(members)
        self._most_nodes = max(self._most_nodes, self._num_queued)
        self._trim_history()

    def on_remove(self, node: Node) -> None:
        self._fruitless_batches = 0
        if node.after is not None:
            node.unlink()
            self._num_queued -= node.batch is not None
            node.batch = None

    def pop_candidate(self) -> Node | None:
        node = self._victims.pop_first()
        if node is None and self._num_queued:
            self._make_victims(self._choose_batch())
            self._fruitless_batches += 1
            return self._victims.pop_first()
        return node

    def on_last_child_removed(self, node: Node) -> None:
        """The node was chosen when it was passed over, so it goes next."""
        self._victims.prepend(node)

    def _make_victims(self, batch: _Batch) -> None:
        """Takes a batch from either end of its queue."""
        end = self._queues[batch.use.chunk_class].end
        is_oldest = end.after.batch is batch
        node, members = end.after if is_oldest else end.before, []
        while node is not end and node.batch is batch:
            node.batch = None
            members.append(node)
            node = node.after if is_oldest else node.before
        self._num_queued -= len(members)
        first, last = (members[0], members[-1]) if is_oldest else (members[-1], members[0])
        self._victims.splice(first, last)

    def _choose_batch(self) -> _Batch:
        ends = [queue.end for queue in self._queues if queue.end.after is not queue.end]
        oldest: list[_Batch] = sorted((end.after.batch for end in ends), key=lambda b: b.serial)
        newest: list[_Batch] = [end.before.batch for end in ends]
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


class FollowerPolicy(LearnedPolicy):
    """One of several that share a history. Its owner adds the requests to that, and trims it."""

    def __init__(self, history: History, rates: ReuseRates) -> None:
        super().__init__(0)
        self._history, self._rates = history, rates

    def _trim_history(self) -> None:
        return
