"""Which objects a running request yields, and in which step."""

from collections.abc import Sequence

from lmcache_ascend.core.ages import Ages
from lmcache_ascend.core.groups import Chunking, Retention
from lmcache_ascend.core.keys import KeyChain
from lmcache_ascend.core.resume_points import ResumePoint, ResumePoints
from lmcache_ascend.core.transfers import NULL_BLOCK, BlockTables, ObjectToSave


class Saver:
    """Follows one request from its admission until it finishes or is preempted.

    Groups that keep all blocks yield an object for every chunk. Window and state groups yield one
    only at the points that `resume_points` picks.
    """

    def __init__(
        self,
        chunking: Chunking,
        chain: KeyChain,
        tokens: Sequence[int],
        tables: BlockTables,
        stored_chunks: int,
        wanted_points: Sequence[int],
        ages: Ages | None = None,
    ) -> None:
        self._ages = ages
        self._chunking = chunking
        self._chain = chain
        self._tokens = tokens
        self._saved_chunks = stored_chunks
        self._most_computed = 0
        self.resume_points: ResumePoints | None = None
        if chunking.tail_groups:
            self.resume_points = ResumePoints(
                chunking, len(tokens), chain.num_chunks(len(tokens)), stored_chunks, wanted_points
            )
        self._tables = [list(table) for table in tables]
        self.next_save_at = 0  # tokens; `collect` has nothing to give before a step gets this far

    def append_blocks(self, new_blocks: BlockTables) -> None:
        for table, block_ids in zip(self._tables, new_blocks, strict=True):
            table += block_ids

    def saved_keys(self) -> list[bytes]:
        """The keys of the chunks that are stored, or that `collect` has given."""
        return self._chain.keys(self._tokens, 0, self._saved_chunks)

    def offer_snapshot(self, group: int, block_id: int, boundary_tokens: int) -> None:
        """The block holds the state after that many tokens, once this step has run."""
        point, remainder = divmod(boundary_tokens, self._chunking.tokens)
        if self.resume_points and not remainder:
            self.resume_points.offer_snapshot(point, group, block_id)
            self.next_save_at = 0

    def collect(
        self, computed: int, scheduled: int, live_tables: BlockTables | None
    ) -> list[ObjectToSave]:
        """The objects that are whole once this step has run, and were not given before.

        Some releases of vLLM give `live_tables`. On the others, the tables are inferred from the
        token counts.
        """
        chunking, step_end, known = self._chunking, computed + scheduled, len(self._tokens)
        self._most_computed = max(self._most_computed, computed)
        tables = live_tables or self._infer_tables()
        start, reached = self._saved_chunks, step_end // chunking.tokens
        # Scheduled tokens may be drafts or placeholders. Only confirmed ones have keys.
        end = min(reached, self._chain.num_chunks(known))
        if self.resume_points and chunking.has_snapshots:
            if computed + 1 < known or scheduled > chunking.tokens:
                self.resume_points.note_prefill(step_end, has_drafts=step_end > known)
            elif step_end > known:
                # A step with drafts puts a state in its block after sampling, which is too late
                # for a save behind that step.
                end = min(end, computed // chunking.tokens)
        keys, ages = [b"", *self._chain.keys(self._tokens, 0, end)], self._ages
        objects: list[ObjectToSave] = []
        for group in chunking.full_groups:
            size, table = chunking.extents[group].blocks_per_chunk, tables[group]
            for chunk in range(start, end):
                block_ids = table[chunk * size : (chunk + 1) * size]
                if NULL_BLOCK not in block_ids:
                    time = ages.of(chunk) if ages else None
                    objects.append(
                        ObjectToSave(keys[chunk + 1], chunk, group, keys[chunk], block_ids, time)
                    )
        if self.resume_points:
            points = range(start + 1, min(reached, end + 1) + 1)
            for found in self.resume_points.collect(points, end, tables):
                objects += self._objects_at(found, chunking.tail_groups)
        if len(chunking.extents) > 1:
            objects.sort(key=lambda each: each.chunk)
        self._saved_chunks = max(start, end)
        self.next_save_at = (self._saved_chunks + 1) * chunking.tokens
        return objects

    def collect_last(self) -> list[ObjectToSave]:
        """The last resume point of a request that has finished, unless it was given before.

        vLLM is freeing the blocks. The caller must drop these objects if the next step reuses one.
        """
        chunking, known = self._chunking, len(self._tokens)
        # The last token was only sampled, so it has no KV.
        end = min((known - 1) // chunking.tokens, self._chain.num_chunks(known))
        found = self.resume_points.last(end) if self.resume_points else None
        if found is None:
            return []
        unsaved = chunking.full_groups if found.point > self._saved_chunks else ()
        return self._objects_at(found, unsaved + chunking.tail_groups)

    def _objects_at(self, found: ResumePoint, groups: Sequence[int]) -> list[ObjectToSave]:
        chunk = found.point - 1
        *_, previous, key = b"", *self._chain.keys(self._tokens, max(0, chunk - 1), found.point)
        time = self._ages.of(chunk) if self._ages else None
        return [
            ObjectToSave(key, chunk, group, previous, found.blocks[group], time) for group in groups
        ]

    def _infer_tables(self) -> BlockTables:
        """Nulls the blocks that vLLM may have taken back."""
        for index in self._chunking.tail_groups:
            group, table = self._chunking.groups[index], self._tables[index]
            needed = group.window - 1 if group.retention is Retention.WINDOW else 1
            released = max(0, self._most_computed - needed) // group.span
            table[:released] = [NULL_BLOCK] * released
        return self._tables
