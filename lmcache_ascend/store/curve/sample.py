"""Chooses the chunks that the miniatures see: all at first, and fewer as the traffic grows."""

from collections.abc import Sequence

import msgspec
from xxhash import xxh3_64_intdigest as rank_of

from lmcache_ascend.protocol.messages import NewObject
from lmcache_ascend.store.engines import Session
from lmcache_ascend.store.objects import ALIGN_BYTES, NodeId, aligned

_NUM_RANKS = 1 << 64


class Sampled(msgspec.Struct, gc=False):
    """A chunk or a resume point, for all shards."""

    rank: int  # a hash of its key, which also names it
    id: NodeId
    nbytes: int
    computed_at: int
    parent: NodeId | None = None  # given only for what no lookup has named


class Sample:
    """The chunks whose rank is below `limit`. So a chunk is in it at each of its uses."""

    def __init__(self) -> None:
        self.limit = _NUM_RANKS

    @property
    def share(self) -> float:
        return self.limit / _NUM_RANKS

    def narrow(self) -> None:
        """Drops an eighth. Larger steps would hold up the store for longer."""
        self.limit = self.limit * 7 // 8

    def of_keys(
        self, keys: Sequence[bytes], first_chunk: int, chunk_bytes: int, now: int
    ) -> list[Sampled]:
        limit = self.limit
        return [
            Sampled(rank, NodeId(keys[index], first_chunk + index, False), chunk_bytes, now)
            for index, rank in enumerate(map(rank_of, keys))
            if rank < limit
        ]

    def of_objects(self, objects: Sequence[NewObject], saver: Session, now: int) -> list[Sampled]:
        """Each chunk and each resume point comes once, however many groups it has."""
        limit, specs = self.limit, saver.specs
        by_rank = {
            rank ^ spec.is_resume_point: (new, spec.is_resume_point)
            for new in objects
            if (rank := rank_of(new.key)) < limit and (spec := specs.get(new.group))
        }
        chunk_bytes = chunk_bytes_of(saver) if by_rank else 0
        return [
            Sampled(
                rank,
                NodeId(new.key, new.chunk, is_point),
                _point_bytes_of(saver, new.chunk) if is_point else chunk_bytes,
                now,
                NodeId(new.previous, new.chunk - 1, False),
            )
            for rank, (new, is_point) in by_rank.items()
        ]


def chunk_bytes_of(session: Session) -> int:
    """The room that a chunk of this engine takes. It is never 0, or no miniature would fill."""
    sizes = [aligned(spec.chunk_bytes or 0) for spec in session.engine.required.full]
    return sum(sizes) or ALIGN_BYTES


def _point_bytes_of(session: Session, chunk: int) -> int:
    return sum(aligned(spec.shape.object_bytes(chunk)) for spec in session.engine.required.tail)
