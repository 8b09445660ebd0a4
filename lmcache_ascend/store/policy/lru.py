"""The policy `lru`: the least recently used node goes first."""

from collections import OrderedDict
from collections.abc import Sequence

from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.policy.base import EvictionPolicy


class LRUPolicy(EvictionPolicy):
    def __init__(self, pool_bytes: int) -> None:
        super().__init__(pool_bytes)
        self._candidates: OrderedDict[Node, None] = OrderedDict()  # oldest first

    def on_release(self, nodes: Sequence[Node]) -> None:
        candidates = self._candidates
        for node in nodes:
            candidates[node] = None
            candidates.move_to_end(node)

    def on_remove(self, node: Node) -> None:
        self._candidates.pop(node, None)

    def pop_candidate(self) -> Node | None:
        return self._candidates.popitem(last=False)[0] if self._candidates else None

    def on_last_child_removed(self, node: Node) -> None:
        """The node was the oldest when it was passed over, so it still is."""
        self._candidates[node] = None
        self._candidates.move_to_end(node, last=False)
