"""Reads a scheduler's output, which each release spells a little differently."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lmcache_ascend.core.transfers import BlockTables


class Step(NamedTuple):
    # Each with a whole table, being new or back from a preemption: id, computed tokens, table.
    admitted: list[tuple[str, int, BlockTables]]
    # The requests that go on from the last step, in three lists: a decode step has hundreds.
    request_ids: Sequence[str]
    computed_tokens: Sequence[int]
    new_blocks: Sequence[BlockTables | None]


def read_step(output: Any) -> Step:
    cached = output.scheduled_cached_reqs
    admitted = [(r.req_id, r.num_computed_tokens, r.block_ids) for r in output.scheduled_new_reqs]
    columns = cached.req_ids, cached.num_computed_tokens, cached.new_block_ids
    if not (resumed := _resumed(cached)):
        return Step(admitted, *columns)
    rows = list(zip(*columns, strict=True))
    admitted += [row for row in rows if row[0] in resumed]
    rows = [row for row in rows if row[0] not in resumed]
    return Step(admitted, [r[0] for r in rows], [r[1] for r in rows], [r[2] for r in rows])


def exits(output: Any) -> list[str]:
    """Requests that have left, some of them with no call to `request_finished`."""
    sent_away = getattr(output, "recomputed_reqs", None) or ()
    return [*output.finished_req_ids, *(request.request_id for request in sent_away)]


def prepared_blocks(output: Any) -> list[int]:
    """Blocks that the runner zeroes or copies into, which may be in no scheduled table."""
    copies = getattr(output, "kv_cache_block_copies", None) or ()
    zeroed = getattr(output, "new_block_ids_to_zero", None) or ()
    return [*zeroed, *(copy.dst_block_id for copy in copies)]


def _resumed(cached: Any) -> set[str]:
    if (request_ids := getattr(cached, "resumed_req_ids", None)) is not None:
        return set(request_ids)
    flags = getattr(cached, "resumed_from_preemption", ())
    if not any(flags):
        return set()
    return {request_id for request_id, flag in zip(cached.req_ids, flags, strict=True) if flag}
