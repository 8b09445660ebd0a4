"""Has vLLM end a recurrent model's prefill steps where a state is to be saved.

A state exists only where a step has ended. vLLM takes one such position for each request, so the
position is moved on after every step that reaches it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lmcache_ascend.integration.vllm.compat.scheduler_output import (
    Step,
    prefill_stop,
    set_prefill_stop,
)
from lmcache_ascend.integration.vllm.compat.types import Request


class _Stops(NamedTuple):
    request: Request
    ahead: list[int]  # in tokens, ascending
    original: int  # vLLM's own, which it reads again when the request finishes


class PrefillStops:
    def __init__(self) -> None:
        self._by_request: dict[str, _Stops] = {}

    def ask(self, request: Request, hit_tokens: int, stops: Sequence[int]) -> None:
        """Call it each time that vLLM asks for the request's hit, since it has reset its stop."""
        self.forget(request.request_id)
        original = prefill_stop(request)
        if original is not None and any(stop > hit_tokens for stop in stops):
            ahead = sorted(stop for stop in {*stops, original} if stop > hit_tokens)
            self._by_request[request.request_id] = _Stops(request, ahead, original)
            set_prefill_stop(request, ahead[0])

    def advance(self, step: Step) -> None:
        """Call it once for each step that has been scheduled."""
        if not self._by_request:
            return
        for request_id, computed, _ in step.running():
            if stops := self._by_request.get(request_id):
                step_end = computed + step.scheduled_tokens[request_id]
                stop = next((stop for stop in stops.ahead if stop > step_end), None)
                set_prefill_stop(stops.request, stop or stops.original)
                if stop is None:
                    self.forget(request_id)

    def forget(self, request_id: str) -> None:
        self._by_request.pop(request_id, None)

    def clear(self) -> None:
        self._by_request.clear()
