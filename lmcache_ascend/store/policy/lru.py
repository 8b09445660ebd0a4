"""The policy `lru`: the least recently used node goes first."""

from collections.abc import Sequence

from lmcache_ascend.store.chain import Chain
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.policy.base import EvictionPolicy


class LRUPolicy(EvictionPolicy):
    def __init__(self, pool_bytes: int) -> None:
        super().__init__(pool_bytes)
        self._candidates: Chain[Node] = Chain()  # oldest first

    def on_release(self, nodes: Sequence[Node]) -> None:
        self._candidates.extend(nodes)

    def on_remove(self, node: Node) -> None:
        if node.after is not None:  # as it seldom is, and a call would cost more
            node.unlink()

    def pop_candidate(self) -> Node | None:
        return self._candidates.pop_first()

    def on_last_child_removed(self, node: Node) -> None:
        """The node was the oldest when it was passed over, so it still is."""
        self._candidates.prepend(node)
