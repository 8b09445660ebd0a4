"""The rules of eviction that hold under every policy.

A pinned node is never evicted, since a copy may be using it. Nor is a node with children, so a
prefix loses its tail before its head however it was saved. Of the others, those that an engine's
device also holds go first. The policy chooses the order of the rest.
"""

from collections import OrderedDict
from collections.abc import Iterable

from lmcache_ascend.store.index import Index
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.policy import EvictionPolicy


class Evictor:
    """Takes nodes out of the index and of the policy's candidates together."""

    def __init__(self, policy: EvictionPolicy, index: Index) -> None:
        self._policy, self._index = policy, index
        self.on_device: set[Node] = set()  # an engine will save these again; see exclusive.py
        self._first: OrderedDict[Node, None] = OrderedDict()  # candidates among those, oldest first

    def offer_first(self, nodes: Iterable[Node]) -> None:
        """Queues those of these nodes that are `on_device`. The policy keeps them too."""
        for node in nodes:
            if node in self.on_device:
                self._first[node] = None
                self._first.move_to_end(node)

    def next_victim(self) -> Node | None:
        """A node that may be evicted now. The caller must `remove` it."""
        # A candidate that is passed over is offered again when it is unpinned or childless.
        while self._first:
            first = self._first.popitem(last=False)[0]
            if first in self.on_device and self._is_evictable(first):
                return first
        while (node := self._policy.pop_candidate()) is not None:
            if not node.is_candidate:  # or this loop might never end
                raise RuntimeError(
                    f"{type(self._policy).__name__}.pop_candidate returned a node that it had "
                    "returned already, or that has been removed"
                )
            node.is_candidate = False
            if self._is_evictable(node):
                return node
        return None

    def remove(self, node: Node) -> None:
        """Takes the node out of the index and out of the policy."""
        parent = self._index.remove(node)
        if self.on_device or self._first:
            self.on_device.discard(node)
            self._first.pop(node, None)
            if parent is not None and parent in self.on_device:
                self._first[parent] = None
                self._first.move_to_end(parent, last=False)
        if node.ready:
            node.is_candidate = False
            self._policy.on_remove(node)
        if parent is not None and not parent.pins and not parent.is_candidate:
            parent.is_candidate = True
            self._policy.on_last_child_removed(parent)

    def _is_evictable(self, node: Node) -> bool:
        return not node.pins and node.id not in self._index.child_counts
