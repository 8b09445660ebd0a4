"""Finds the nodes that are in memory. They form trees, each chunk a child of the one before."""

from collections import Counter
from collections.abc import Iterator

from lmcache_ascend.store.objects import Epoch, Node, NodeId
from lmcache_ascend.store.tables import NodeTable, each_part

_BATCH_NODES = 64


class Index:
    def __init__(self) -> None:
        self.nodes: NodeTable[Node] = NodeTable()
        self.child_counts: NodeTable[int] = NodeTable()  # no entry is 0. The parent may be absent
        # The former parts of both tables. Even dropping them all at once would take too long.
        self._cleared: list[tuple[dict[NodeId, Node], dict[NodeId, int]]] = []
        self._epoch = Epoch()

    @property
    def has_cleared(self) -> bool:
        return bool(self._cleared)

    def add(self, node: Node) -> None:
        node.epoch = self._epoch
        self.nodes.parts[node.id.key[-1:]][node.id] = node
        if (parent := node.parent) is not None:
            counts = self.child_counts.parts[parent.key[-1:]]
            counts[parent] = counts.get(parent, 0) + 1

    def remove(self, node: Node) -> Node | None:
        """Returns the node's parent, if that is in memory and has just lost its last child."""
        del self.nodes.parts[node.id.key[-1:]][node.id]
        if (parent := node.parent) is None:
            return None
        last_byte = parent.key[-1:]
        counts = self.child_counts.parts[last_byte]
        if others := counts.pop(parent) - 1:
            counts[parent] = others
            return None
        return self.nodes.parts[last_byte].get(parent)

    def clear(self) -> None:
        """Makes every node invalid at once. The caller must take them all from `pop_cleared`."""
        self._epoch.is_over = True
        self._epoch = Epoch()
        self._cleared += zip(self.nodes.take_parts(), self.child_counts.take_parts(), strict=True)

    def pop_cleared(self) -> Node | None:
        while self._cleared:
            nodes, child_counts = self._cleared[-1]
            if child_counts:
                child_counts.popitem()
            if nodes:
                return nodes.popitem()[1]
            self._cleared.pop()
        return None

    def batches(self) -> Iterator[list[Node]]:
        """Each node that is here from the first batch to the last. The index may change between."""
        for part in each_part(self.nodes.parts):
            nodes = list(part.values())
            while nodes:
                batch = nodes[-_BATCH_NODES:]
                del nodes[-_BATCH_NODES:]
                yield [node for node in batch if (node.ready or node.pins) and not node.is_invalid]

    def all_nodes(self) -> Iterator[Node]:
        """Those that can be found, and those that wait for `pop_cleared`."""
        for part in (*each_part(self.nodes.parts), *(nodes for nodes, _ in self._cleared)):
            yield from part.values()

    def check_integrity(self) -> None:
        parents = Counter(node.parent for node in self.nodes.values() if node.parent)
        assert dict(self.child_counts) == parents, "children are miscounted"
