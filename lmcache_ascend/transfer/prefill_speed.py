"""Measures how fast the engine computes prompts, which is what a lower tier has to beat."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

_MIN_PREFILL_TOKENS = 64  # of one request. A step with fewer is decoding, or is all overhead
_SAMPLES = 15


class _Step(NamedTuple):
    planned_at: float
    tokens: int
    is_prefill: bool


class _Sample(NamedTuple):
    token_seconds: float
    tokens: int


class PrefillSpeed:
    """A step has ended by the time that `steps_in_flight` more have been planned."""

    def __init__(self, steps_in_flight: int) -> None:
        self._in_flight = steps_in_flight
        self._steps = deque([_Step(0.0, 0, False)] * (2 * steps_in_flight), 2 * steps_in_flight)
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)
        self._token_seconds = 0.0

    def seconds_for(self, tokens: int) -> float:
        """0 until the engine has computed a prompt."""
        return tokens * self._token_seconds

    def add_step(self, scheduled_tokens: Mapping[str, int], now: float) -> None:
        """Call it as each step is planned, with or without tokens."""
        counts = scheduled_tokens.values()
        self._steps.append(_Step(now, sum(counts), max(counts, default=0) >= _MIN_PREFILL_TOKENS))
        ended = self._steps[self._in_flight - 1]
        if ended.is_prefill:
            # The steps that were in flight when it was planned have ended in the same time.
            tokens = sum(self._steps[index].tokens for index in range(self._in_flight))
            self._samples.append(_Sample((now - ended.planned_at) / tokens, tokens))
            self._token_seconds = _median_token(self._samples).token_seconds


def _median_token(samples: deque[_Sample]) -> _Sample:
    """A median, since a step may include a compilation, or a pause of the engine."""
    left = sum(sample.tokens for sample in samples) / 2
    for sample in sorted(samples):
        if (left := left - sample.tokens) <= 0:
            break
    return sample
