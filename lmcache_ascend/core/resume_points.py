"""Where a request's windows and recurrent states are saved, and which blocks hold them.

A point is a count of chunks. These are kept:

- the wanted points: the prompt's end, and where the prompt parts from the stored prefixes;
- each that is at least twice as far as the last one kept;
- after the prompt, under a sliding window, each that is at least a window past the last one kept;
- the last one that the request reaches.

A block holds the recurrent state of its last token only if a step ended there, or if a decode step
crossed it: with drafts, the runner copies that state in after sampling. A prefill step leaves the
blocks that it runs past with other contents, unless vLLM offers one as a snapshot.
"""

import math
from collections.abc import Collection, Mapping, Sequence, Set
from itertools import chain
from typing import NamedTuple

from lmcache_ascend.core.groups import Chunking, Retention
from lmcache_ascend.core.transfers import NULL_BLOCK, BlockTables


class ResumePoint(NamedTuple):
    point: int
    blocks: Mapping[int, Sequence[int]]  # by group: those of its object for the chunk before


def inner_points(prompt_chunks: int) -> tuple[int, int]:
    """Where a recurrent model's prefill is worth an extra step, to leave a state.

    Any prompt that shares more than a quarter of this one can then resume from half of that.
    """
    return math.ceil(prompt_chunks / 4), math.ceil(prompt_chunks / 2)


class ResumePoints:
    """Those of one running request.

    A point may be known to be worth keeping only after vLLM has freed its blocks. So the newest
    points are set aside as spares, each until one of its blocks gets a new owner.
    """

    def __init__(
        self,
        chunking: Chunking,
        prompt_tokens: int,
        prompt_chunks: int,
        stored_chunks: int,
        wanted_points: Collection[int],
    ) -> None:
        self._chunking = chunking
        self._prompt_chunks = prompt_chunks
        self._wanted_points = {*wanted_points, prompt_chunks}
        if chunking.has_snapshots:
            # With a drafter, some releases leave the prompt's last state a block early.
            self._wanted_points.add(prompt_chunks - 1)
        window = max(group.window for group in chunking.groups)
        self._window_chunks = math.ceil(window / chunking.tokens)
        self._last_point = stored_chunks
        self._whole_from = prompt_tokens  # each block that ends here or later gets its own state
        self._snapshots: dict[int, dict[int, int]] = {}  # point -> group -> block id
        self._spares: dict[int, ResumePoint] = {}
        self.spare_blocks: frozenset[int] = frozenset()

    def offer_snapshot(self, point: int, group: int, block_id: int) -> None:
        """Holds for the next `collect` only."""
        self._snapshots.setdefault(point, {})[group] = block_id

    def note_prefill(self, step_end: int, has_drafts: bool) -> None:
        """Call it before `collect`, for a step that leaves no state but its last."""
        self._whole_from = step_end + 1 if has_drafts else step_end

    def collect(self, reached: range, end: int, tables: BlockTables) -> list[ResumePoint]:
        """The points to save behind this step, in order.

        The step may complete the points in `reached`. Those up to `end` are certain, and have keys.
        """
        due = []
        for point in sorted({*reached, *self._snapshots}):
            is_due = point <= end and self._is_worth_keeping(point)
            if is_due or point >= end:
                found = self._find(point, tables) or self._spares.get(point)
                if found and is_due:
                    due.append(found)
                    self._last_point = point
                elif found:
                    self._spares[point] = found
        self._snapshots.clear()
        newest = max((point for point in self._spares if point <= end), default=0)
        self._keep_spares([p for p in self._spares if p >= newest and p > self._last_point])
        return due

    def last(self, end: int) -> ResumePoint | None:
        """The furthest spare, of a request that has completed the points up to `end`."""
        return self._spares.get(max((point for point in self._spares if point <= end), default=0))

    def forget(self, reused: Set[int]) -> None:
        """Gives up the spares that have one of these blocks."""
        spares = self._spares.values()
        self._keep_spares([s.point for s in spares if reused.isdisjoint(chain(*s.blocks.values()))])

    def _keep_spares(self, points: list[int]) -> None:
        self._spares = {point: self._spares[point] for point in points}
        lists = (ids for spare in self._spares.values() for ids in spare.blocks.values())
        self.spare_blocks = frozenset(chain.from_iterable(lists))

    def _find(self, point: int, tables: BlockTables) -> ResumePoint | None:
        """None unless the request holds every group's blocks for the point."""
        chunking, offered = self._chunking, self._snapshots.get(point, {})
        blocks: dict[int, Sequence[int]] = {}
        for index, extent in chunking.extents.items():
            table, positions = tables[index], extent.positions(point - 1)
            if index in offered:
                # vLLM may offer a block and free it in the same step, so the table is checked.
                blocks[index] = [offered[index] if offered[index] in table else NULL_BLOCK]
            elif (
                chunking.groups[index].retention is Retention.SNAPSHOT
                and point * chunking.tokens < self._whole_from
            ):
                return None
            else:
                blocks[index] = table[positions.start : positions.stop]
            if NULL_BLOCK in blocks[index] or len(blocks[index]) < len(positions):
                return None
        return ResumePoint(point, blocks)

    def _is_worth_keeping(self, point: int) -> bool:
        if point <= self._last_point:
            return False
        if point in self._wanted_points or point >= 2 * self._last_point:
            return True
        return point > self._prompt_chunks and 0 < self._window_chunks <= point - self._last_point
