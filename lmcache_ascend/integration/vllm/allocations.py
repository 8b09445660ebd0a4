"""Which blocks get a new owner in a step. The workers keep their saves from reading those late."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.core.transfers import Load, blocks_after
from lmcache_ascend.integration.vllm.compat.scheduler_output import Step
from lmcache_ascend.integration.vllm.compat.types import KVCacheBlocks


class Allocation(NamedTuple):
    """The arguments of one call to `update_state_after_alloc`."""

    blocks: KVCacheBlocks | None
    local_tokens: int  # the device's own hit, whose blocks are shared and are not written
    external_tokens: int  # to be loaded by this connector


class Allocations:
    """Those of the step that is being scheduled."""

    def __init__(self, chunking: Chunking) -> None:
        self._chunking = chunking
        self._by_request: dict[str, Allocation] = {}

    def add(self, request_id: str, allocation: Allocation) -> None:
        self._by_request[request_id] = allocation

    def clear(self) -> None:
        self._by_request.clear()

    def reused_blocks(self, step: Step, local_tokens: Callable[[str], int | None]) -> list[int]:
        """The blocks that the model, or a load of ours, is about to write."""
        blocks = list(step.prepared_blocks)
        for tables in filter(None, step.new_blocks):
            for block_ids in tables:
                blocks += block_ids
        for request_id, computed, tables in step.admitted:
            local = local_tokens(request_id)
            shared_tokens = computed if local is None else min(computed, local)
            blocks += blocks_after(self._chunking, tables, shared_tokens)
        for request_id, allocation in self._by_request.items():
            if allocation.external_tokens and request_id not in step.scheduled_tokens:
                blocks += self._own_blocks(allocation)
        return blocks

    def foreign_blocks(
        self, step: Step, local_tokens: Callable[[str], int | None]
    ) -> list[int] | None:
        """The blocks that another connector is about to load into, or None if they are unknown.

        A request that has blocks, does not run and takes no load of ours waits for another's.
        One that runs at once, with more tokens than the device and we gave it, gets another's in
        this very step.
        """
        blocks: list[int] = []
        for request_id, computed, tables in step.admitted:
            if (local := local_tokens(request_id)) is not None:
                ours = self._by_request.get(request_id)
                if computed > local + (ours.external_tokens if ours else 0):
                    blocks += blocks_after(self._chunking, tables, local)
        for request_id, allocation in self._by_request.items():
            if not allocation.external_tokens and request_id not in step.scheduled_tokens:
                if not (own := self._own_blocks(allocation)):
                    return None  # some releases' MultiConnector shows them only to that connector
                blocks += own
        return blocks

    def failing_loads(self, planned: Collection[str]) -> list[Load]:
        """A failing load for each request that waits for a load and is not among `planned`."""
        return [
            Load.failing(request_id, self._own_blocks(allocation))
            for request_id, allocation in self._by_request.items()
            if allocation.external_tokens and request_id not in planned
        ]

    def _own_blocks(self, allocation: Allocation) -> list[int]:
        tables = () if allocation.blocks is None else allocation.blocks.get_block_ids()
        return blocks_after(self._chunking, tables, allocation.local_tokens)
