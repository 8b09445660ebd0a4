"""Which objects a running request yields, and in which step."""

import math
from collections.abc import Sequence

from lmcache_ascend.core.groups import Chunking, Retention
from lmcache_ascend.core.keys import KeyChain
from lmcache_ascend.core.transfers import NULL_BLOCK, BlockTables, Save


class Saver:
    """Follows one request from its admission until it finishes or is preempted.

    Groups that keep all blocks yield an object for every chunk. Window and state groups yield one
    only at a resume point, and the points kept, counted in chunks, are:

    - the marks: the prompt's end, and where the prompt leaves the prefixes known so far;
    - inside the prompt, each that is at least twice as far as the last one kept;
    - after the prompt, each that is at least a window past the last one kept.
    """

    def __init__(
        self,
        chunking: Chunking,
        chain: KeyChain,
        tokens: Sequence[int],
        tables: BlockTables,
        stored_chunks: int,
        marks: Sequence[int],
    ) -> None:
        self._chunking = chunking
        self._chain = chain
        self._tokens = tokens
        self._prompt_chunks = chain.num_chunks(len(tokens))
        self._marks = {*marks, self._prompt_chunks}
        self._saved_chunks = self._last_point = stored_chunks
        self._most_computed = 0
        self._snapshots: dict[int, dict[int, int]] = {}  # resume point -> group -> block id
        self.tables = [list(table) for table in tables]  # the caller appends to them
        self.next_save_at = 0  # tokens; `collect` has nothing to give before a step gets this far

    def offer_snapshot(self, group: int, block_id: int, boundary_tokens: int) -> None:
        """The block holds the state after that many tokens, once this step has run."""
        point, remainder = divmod(boundary_tokens, self._chunking.tokens)
        if not remainder:
            self._snapshots.setdefault(point, {})[group] = block_id
            self.next_save_at = 0

    def collect(self, computed: int, scheduled: int, live_tables: BlockTables | None) -> Save:
        """The objects that are whole once this step has run, and were not given before.

        Some releases show their tables as they are now, and offer snapshots. On the others, both
        follow from the token counts.
        """
        chunking = self._chunking
        self._most_computed = max(self._most_computed, computed)
        tables = live_tables or self._infer_tables(computed + scheduled)
        start = self._saved_chunks
        # Scheduled tokens may be drafts or placeholders. Only confirmed ones have keys.
        end = min(
            (computed + scheduled) // chunking.tokens, self._chain.num_chunks(len(self._tokens))
        )
        keys = [b"", *self._chain.keys(self._tokens, 0, end)]
        save: Save = []
        for group in chunking.full_groups:
            size, table = chunking.cuts[group].blocks_per_chunk, tables[group]
            for chunk in range(start, end):
                block_ids = table[chunk * size : (chunk + 1) * size]
                if NULL_BLOCK not in block_ids:
                    save.append((keys[chunk + 1], chunk, group, keys[chunk], block_ids))
        if chunking.tail_groups:
            offered = [point for point in self._snapshots if point <= end]
            for point in sorted({*range(start + 1, end + 1), *offered}):
                for group, block_ids in self._resume_point(point, tables).items():
                    save.append((keys[point], point - 1, group, keys[point - 1], block_ids))
            self._snapshots.clear()
        if len(chunking.cuts) > 1:
            save.sort(key=lambda item: item[1])
        self._saved_chunks = max(start, end)
        self.next_save_at = (self._saved_chunks + 1) * chunking.tokens
        return save

    def _infer_tables(self, step_end: int) -> BlockTables:
        """Nulls the blocks that vLLM has taken back, and finds the state that this step leaves."""
        for index in self._chunking.tail_groups:
            group, table = self._chunking.groups[index], self.tables[index]
            if group.retention is Retention.WINDOW:
                released = max(0, self._most_computed - group.window + 1) // group.span
                table[:released] = [NULL_BLOCK] * released
            elif step_end <= len(self._tokens) and step_end % group.span == 0:
                self.offer_snapshot(index, table[step_end // group.span - 1], step_end)
        return self.tables

    def _resume_point(self, point: int, tables: BlockTables) -> dict[int, Sequence[int]]:
        """Each window and state group's blocks, if the point is worth keeping and all are there."""
        if not self._is_worth_keeping(point):
            return {}
        tails: dict[int, Sequence[int]] = {}
        for index in self._chunking.tail_groups:
            if self._chunking.groups[index].retention is Retention.SNAPSHOT:
                block_id = self._snapshots.get(point, {}).get(index, NULL_BLOCK)
                # An offer outlives its block if that is released in the same pass.
                tails[index] = [block_id if block_id in tables[index] else NULL_BLOCK]
            else:
                positions = self._chunking.cuts[index].positions(point - 1)
                tails[index] = tables[index][positions.start : positions.stop]
            if NULL_BLOCK in tails[index]:
                return {}
        self._last_point = point
        return tails

    def _is_worth_keeping(self, point: int) -> bool:
        if point <= self._last_point:
            return False
        if point <= self._prompt_chunks:
            return point in self._marks or point >= 2 * self._last_point
        window = max(group.window for group in self._chunking.groups)
        return point - self._last_point >= math.ceil(window / self._chunking.tokens)
