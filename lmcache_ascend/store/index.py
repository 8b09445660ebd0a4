"""Finds the nodes that are in memory. They form trees, each chunk a child of the one before."""

from collections import Counter

from lmcache_ascend.store.objects import Node, NodeId


class Index:
    def __init__(self) -> None:
        self.nodes: dict[NodeId, Node] = {}
        self.child_counts: dict[NodeId, int] = {}  # no entry is 0. The parent may be absent

    def add(self, node: Node) -> None:
        self.nodes[node.id] = node
        if node.parent is not None:
            self.child_counts[node.parent] = self.child_counts.get(node.parent, 0) + 1

    def remove(self, node: Node) -> Node | None:
        """Returns the node's parent, if that is in memory and has just lost its last child."""
        del self.nodes[node.id]
        if node.parent is None:
            return None
        if others := self.child_counts.pop(node.parent) - 1:
            self.child_counts[node.parent] = others
            return None
        return self.nodes.get(node.parent)

    def check_integrity(self) -> None:
        parents = Counter(node.parent for node in self.nodes.values() if node.parent)
        assert self.child_counts == parents, "children are miscounted"
