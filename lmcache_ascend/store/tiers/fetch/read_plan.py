"""What a fetch reads, in which order and from where."""

from collections import Counter
from typing import NamedTuple

from lmcache_ascend.store.match import Match
from lmcache_ascend.store.objects import NodeId, RequiredSpecs, aligned
from lmcache_ascend.store.tiers.fetch.locator import Locator
from lmcache_ascend.store.tiers.reader import Source
from lmcache_ascend.store.tiers.runner import TierRunner

# An earlier resume point is read, in case the read is cut short, if the chunks since the last one
# have this many times its bytes. Such points thus add at most half to a read.
_CHUNKS_PER_POINT = 2


class PlannedNode(NamedTuple):
    node_id: NodeId
    source: Source | None  # None if the node is in memory, or is being read for another lookup
    nbytes: int  # to read


class Sizes(NamedTuple):
    """The pool's bytes that a node takes, for all shards."""

    chunk: int
    point: int

    @classmethod
    def of(cls, required: RequiredSpecs, last_chunk: int) -> "Sizes":
        return cls(
            *(
                sum(aligned(spec.shape.object_bytes(last_chunk)) for spec in specs)
                for specs in (required.full, required.tail)
            )
        )

    def of_hit(self, chunks: int) -> int:
        return chunks * self.chunk + self.point


class ReadPlan:
    """Lengthens a match to the last resume point within `reach` chunks, head first."""

    def __init__(
        self, match: Match, locator: Locator, reach: int, sizes: Sizes, pool_bytes: int
    ) -> None:
        self.end = reach
        while match.required.tail and self.end > match.hits:
            if locator.can_get(match.node_id(self.end - 1, True)):
                break
            self.end -= 1
        self.nodes: list[PlannedNode] = []
        self.nbytes: Counter[TierRunner] = Counter()  # to read from each tier
        self.chunks: Counter[TierRunner] = Counter()  # that each tier spares the engine
        self._locator, self.sizes = locator, sizes
        if self.end > match.hits:
            self._add_nodes(match, sizes.of_hit(self.end) + sizes.point <= pool_bytes)

    def _add_nodes(self, match: Match, has_spare_room: bool) -> None:
        sizes, last_point = self.sizes, match.hits
        for end in range(match.hits + 1, self.end + 1):
            if end > match.known:
                self._add(match.node_id(end - 1, False), chunks=1)
            if not match.required.tail:
                continue
            point = match.node_id(end - 1, True)
            if end == self.end:
                self._add(point, chunks=min(match.known, end) - match.hits)
            elif (
                end >= match.known
                and (end - last_point) * sizes.chunk >= _CHUNKS_PER_POINT * sizes.point
                and has_spare_room
                and self._locator.can_get(point)
            ):
                self._add(point, chunks=0)
                last_point = end

    def _add(self, node_id: NodeId, chunks: int) -> None:
        source = self._locator.source_of(node_id) if self._locator.lacking(node_id) else None
        nbytes = self.sizes.point if node_id.is_resume_point else self.sizes.chunk
        self.nodes.append(PlannedNode(node_id, source, nbytes if source else 0))
        if source:
            self.nbytes[source.runner] += nbytes
            self.chunks[source.runner] += chunks
