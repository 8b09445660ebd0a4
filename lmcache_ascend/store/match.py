"""What host memory has of a lookup's prefix."""

from lmcache_ascend.protocol.messages import Lookup
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import Node, NodeId, RequiredSpecs


class Match:
    """Chunks are counted from the request's first key. The caller must `release` it."""

    def __init__(self, memory: MemoryTier, request: Lookup, required: RequiredSpecs) -> None:
        self.request, self.required = request, required
        self.known = 0  # chunks that the groups which keep all blocks have
        self.hits = 0  # chunks up to the last resume point among those
        self.nodes: list[Node] = []  # the known chunks, then that resume point; all pinned
        self._memory = memory

    @property
    def is_complete(self) -> bool:
        return self.hits == len(self.request.keys)

    def node_id(self, index: int, is_resume_point: bool) -> NodeId:
        return NodeId(self.request.keys[index], self.request.first_chunk + index, is_resume_point)

    def scan(self, limit: int | None = None) -> None:
        """Finds and pins what memory has now of the first `limit` chunks."""
        get, required, keys = self._memory.index.nodes.get, self.required, self.request.keys[:limit]
        nodes, expired, expired_before = [], [], self._memory.cutoffs.expired_before
        if names := required.full_names:
            for chunk, key in enumerate(keys, self.request.first_chunk):
                node = get(NodeId(key, chunk, False))
                if node is None or not node.ready.keys() >= names:
                    break
                if node.computed_at < expired_before:
                    expired.append(node)
                    break
                nodes.append(node)
        self.known = self.hits = len(nodes) if required.full else len(keys)
        while required.tail and self.hits:
            node = get(self.node_id(self.hits - 1, True))
            if node is not None and node.computed_at < expired_before:
                expired.append(node)
            elif node is not None and node.ready.keys() >= required.tail_names:
                nodes.append(node)
                break
            self.hits -= 1
        self._memory.pin(nodes)
        self.release()
        self.nodes = nodes
        if expired:
            self._memory.expire([node for node in expired if node.ready and not node.is_invalid])

    def release(self) -> None:
        """Unpins the nodes. The counts mean nothing until the next `scan`."""
        if self.nodes:
            self._memory.unpin(self.nodes)
            self.nodes = []

    def frontier(self) -> list[NodeId]:
        """The nodes that would each lengthen the hit."""
        ids = [self.node_id(index, True) for index in range(self.hits, self.known)]
        if self.known < len(self.request.keys):
            ids.append(self.node_id(self.known, False))
        return ids
