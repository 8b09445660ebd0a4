"""Reads a `SchedulerOutput`, whose fields differ between releases, into one record."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

from lmcache_ascend.core.tracker import Tracker
from lmcache_ascend.core.transfers import BlockTables


class Admission(NamedTuple):
    """A request that is new or back from a preemption, and so comes with whole block tables."""

    request_id: str
    computed_tokens: int
    tables: BlockTables


class Snapshot(NamedTuple):
    """A block that holds a request's recurrent state after `tokens`, once this step has run."""

    request_id: str
    group: int
    block_id: int
    tokens: int


class Step(NamedTuple):
    scheduled_tokens: Mapping[str, int]  # by request id
    exits: list[str]  # requests that have left, some with no call to `request_finished`
    admitted: list[Admission]
    # The requests that go on from the last step, in three lists, since a decode step has hundreds.
    request_ids: Sequence[str]
    computed_tokens: Sequence[int]
    new_blocks: Sequence[BlockTables | None]
    prepared_blocks: list[int]  # the runner zeroes or copies into these; some are in no table
    snapshots: Sequence[Snapshot]
    live_tables: Callable[[str], BlockTables | None] | None  # a request's tables as they are now

    def running(self) -> Iterator[tuple[str, int, BlockTables | None]]:
        """Every scheduled request, as `Tracker.advance` takes them."""
        return chain(
            zip(self.request_ids, self.computed_tokens, self.new_blocks, strict=True),
            [(each.request_id, each.computed_tokens, None) for each in self.admitted],
        )

    def has_left(self, request: Any, tracker: Tracker) -> bool:
        """For a request whose id is in `exits`, which a new request may have taken since."""
        request_id = request.request_id
        was_asked = tracker.local_tokens(request_id) is not None
        return request.is_finished() or not (was_asked or request_id in self.scheduled_tokens)


def read_step(output: Any) -> Step:
    cached = output.scheduled_cached_reqs
    admitted = [
        Admission(new.req_id, new.num_computed_tokens, new.block_ids)
        for new in output.scheduled_new_reqs
    ]
    columns = [cached.req_ids, cached.num_computed_tokens, cached.new_block_ids]
    if resumed := _resumed(cached):
        is_resumed = [request_id in resumed for request_id in cached.req_ids]
        admitted += [Admission(*row) for row in compress(zip(*columns, strict=True), is_resumed)]
        goes_on = [not flag for flag in is_resumed]
        columns = [list(compress(column, goes_on)) for column in columns]
    request_ids, computed_tokens, new_blocks = columns
    block_state = getattr(output, "kv_connector_block_state", None)  # from 0.30
    return Step(
        output.num_scheduled_tokens,
        _exits(output),
        admitted,
        request_ids,
        computed_tokens,
        new_blocks,
        _prepared_blocks(output),
        () if block_state is None else _snapshots(block_state),
        None if block_state is None else block_state.get_block_ids,
    )


def prefill_stop(request: Any) -> int | None:
    """Where vLLM will end a prefill step and keep the recurrent state, or 0. None before 0.30."""
    return getattr(request, "shared_prefix_boundary", None)


def set_prefill_stop(request: Any, tokens: int) -> None:
    """Has vLLM keep the request's window and state here, in place of any earlier stop."""
    if prefill_stop(request) is not None:
        request.shared_prefix_boundary = tokens


def _resumed(cached: Any) -> set[str]:
    """Up to 0.30. Later releases list a request that is back from a preemption among the new."""
    if (request_ids := getattr(cached, "resumed_req_ids", None)) is not None:  # from 0.18
        return set(request_ids)
    flags = getattr(cached, "resumed_from_preemption", ())
    return set(compress(cached.req_ids, flags))


def _exits(output: Any) -> list[str]:
    # From 0.11, Ascend's RecomputeScheduler sends its victims back to the prefill engine.
    sent_away = getattr(output, "recomputed_reqs", None) or ()
    return [*output.finished_req_ids, *(request.request_id for request in sent_away)]


def _prepared_blocks(output: Any) -> list[int]:
    zeroed = getattr(output, "new_block_ids_to_zero", None) or ()  # from 0.18
    copies = getattr(output, "kv_cache_block_copies", None) or ()  # from 0.30
    return [*zeroed, *(copy.dst_block_id for copy in copies)]


def _snapshots(block_state: Any) -> list[Snapshot]:
    offers = block_state.boundary_state_offloads
    return [Snapshot(request_id, *offer) for request_id in offers for offer in offers[request_id]]
