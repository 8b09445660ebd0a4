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
        self._samples: list[_Sample] = []  # oldest first
        self._token_seconds = 0.0

    def seconds_for(self, tokens: int) -> float:
        """0 until the engine has computed a prompt."""
        return tokens * self._token_seconds

    def add_step(
        self, scheduled_tokens: Mapping[str, int], now: float, has_loads: bool = False
    ) -> None:
        """Call it as each step is planned, even an empty one. `has_loads` means blocking ones."""
        counts = scheduled_tokens.values()
        is_prefill = max(counts, default=0) >= _MIN_PREFILL_TOKENS and not has_loads
        self._steps.append(_Step(now, sum(counts), is_prefill))
        ended = self._steps[self._in_flight - 1]
        if ended.is_prefill:
            # The steps that were in flight when it was planned have ended in the same time.
            tokens = sum(self._steps[index].tokens for index in range(self._in_flight))
            self._add_sample(_Sample((now - ended.planned_at) / tokens, tokens))

    def _add_sample(self, new: _Sample) -> None:
        """A short step never replaces a much longer one, since it is mostly overhead."""
        samples = self._samples
        samples.append(new)
        if len(samples) > _SAMPLES:
            samples.remove(next(sample for sample in samples if sample.tokens <= 2 * new.tokens))
        self._token_seconds = _median_token(samples).token_seconds


def _median_token(samples: list[_Sample]) -> _Sample:
    """A median, since a step may include a compilation, or a pause of the engine."""
    left = sum(sample.tokens for sample in samples) / 2
    for sample in sorted(samples):
        if (left := left - sample.tokens) <= 0:
            break
    return sample
