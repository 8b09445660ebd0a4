"""Follows the scheduler's outputs as a model runner does, and samples the tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lmcache_ascend.testing.rig.requests import Request


@dataclass(frozen=True)
class Work:
    """One request's part of a step.

    The model reads the KV of tokens [0, start) and writes that of [start, scheduled_end). Of those
    written, [end, scheduled_end) are drafts that will be rejected.
    """

    request: Request
    tables: tuple[list[int], ...]  # the block ids of each group
    start: int
    end: int
    scheduled_end: int
    previous_end: int  # the last step's `scheduled_end`, whose block holds the recurrent state
    has_drafts: bool
    sampled: list[int]


@dataclass
class _Running:
    tables: tuple[list[int], ...]
    computed: int
    scheduled_end: int
    known: int  # tokens of the prompt and the output so far


class Batch:
    """The running requests. All ranks share one, since all get the same scheduler output."""

    def __init__(self, requests: Mapping[str, Request], num_drafts: int) -> None:
        self._requests = requests
        self._num_drafts = num_drafts
        self._running: dict[str, _Running] = {}

    def plan(self, output: Any) -> list[Work]:
        """Applies a step's scheduler output, and returns the work of each scheduled request."""
        for request_id in output.finished_req_ids:
            self._running.pop(request_id, None)
        for new in output.scheduled_new_reqs:
            tokens = getattr(new, "prefill_token_ids", None)
            known = len(self._requests[new.req_id].prompt if tokens is None else tokens)
            self._admit(new.req_id, new.block_ids, new.num_computed_tokens, known)
        for index in range(len(output.scheduled_cached_reqs.req_ids)):
            self._continue(output.scheduled_cached_reqs, index)
        for request_id, tables in (getattr(output, "block_table_updates", None) or {}).items():
            self._running[request_id].tables = tables
        drafts = output.scheduled_spec_decode_tokens
        return [
            self._run(request_id, count, len(drafts.get(request_id, ())))
            for request_id, count in output.num_scheduled_tokens.items()
        ]

    def propose(self, work: Work) -> list[int]:
        """The next drafts: as many right ones as will be accepted, then wrong ones."""
        if not work.sampled:
            return []
        right = work.request.text.tokens[work.end + 1 :][: self._accepted(work.request, work.end)]
        return right + [1] * (self._num_drafts - len(right))

    def _admit(self, request_id: str, tables: Sequence[list[int]], start: int, known: int) -> None:
        self._requests[request_id].admissions += 1
        self._running[request_id] = _Running(tuple(map(list, tables)), start, start, known)

    def _continue(self, cached: Any, index: int) -> None:
        request_id, added = cached.req_ids[index], cached.new_block_ids[index]
        running, start = self._running[request_id], cached.num_computed_tokens[index]
        if hasattr(cached, "resumed_from_preemption"):
            resumed = cached.resumed_from_preemption[index]
        else:
            resumed = request_id in getattr(cached, "resumed_req_ids", ())
        if resumed:
            known = running.known
            if hasattr(cached, "num_output_tokens"):
                known = len(self._requests[request_id].prompt) + cached.num_output_tokens[index]
            self._admit(request_id, added, start, known)
            return
        if added:
            running.tables = tuple(a + b for a, b in zip(running.tables, added, strict=True))
        # A scheduler that runs ahead counts drafts that have been rejected meanwhile.
        if start < running.computed:
            running.computed = running.scheduled_end = start
            request = self._requests[request_id]
            running.known = len(request.prompt) + len(request.output)

    def _run(self, request_id: str, count: int, num_drafts: int) -> Work:
        request, running = self._requests[request_id], self._running[request_id]
        start, previous_end = running.computed, running.scheduled_end
        end = start + count - num_drafts
        request.computed += end - start
        sampled = []
        if end >= running.known:
            accepted = min(num_drafts, self._accepted(request, end - 1))
            sampled = request.text.tokens[end : end + accepted + 1]
            end += accepted
            running.known = end + 1
        running.computed, running.scheduled_end = end, start + count
        return Work(
            request,
            running.tables,
            start,
            end,
            start + count,
            previous_end,
            num_drafts > 0,
            sampled,
        )

    def _accepted(self, request: Request, position: int) -> int:
        return int(request.text.hashes[position]) % (self._num_drafts + 1)
