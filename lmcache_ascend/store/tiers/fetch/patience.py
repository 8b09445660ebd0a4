"""How long one lookup waits for lower tiers: for a fixed time, or while reading beats computing.

Each method that ends in `deadline` gives a time on the store's clock.
"""

import math
from collections.abc import Callable

from lmcache_ascend.protocol.messages import Lookup
from lmcache_ascend.store.tiers.runner import TierRunner

# Of the fixed time: for a tier to show that it adds to a hit, and for a last resume point.
_FIXED_SHARE = 0.1
# A read that takes no longer than this is always made, since a model's step takes as long.
_FREE_SECONDS = 0.05
# Of the time to compute: how far a tier whose speed is in doubt may fall behind.
_TRIAL_SHARE, _MIN_TRIAL_SECONDS, _MIN_PROBE_SECONDS = 0.07, 0.1, 0.25
_MIN_STALL_SECONDS = 0.5


class Patience:
    """Waits `tier_seconds` in all, whatever the speeds."""

    def __init__(self, request: Lookup, start: float, clock: Callable[[], float]) -> None:
        self._seconds, self._is_expected = request.tier_seconds, request.expected
        self._end, self._clock = start + request.tier_seconds, clock

    def worth(self, chunks: int) -> float:
        """The longest that a read of this many chunks may take."""
        return math.inf

    def pays(self, runner: TierRunner, nbytes: int, chunks: int) -> bool | None:
        """Whether reading these bytes beats computing these chunks, or None if that is unknown."""
        return True

    def probe_deadline(self, runner: TierRunner, asked_at: float, is_optional: bool) -> float:
        """`is_optional` says that there is a hit already, and no sign that this tier has more."""
        if is_optional and not self._is_expected:
            return min(self._end, runner.silent_since + _FIXED_SHARE * self._seconds)
        return self._end

    def queue_deadline(self, seconds_ahead: float) -> float:
        """For a wait that begins now, for room or behind that much work of other fetches."""
        return self._end

    def start_reading(self, chunks: int, needs_last_point: bool) -> None:
        """With `needs_last_point`, a read that is cut short must still get a resume point."""
        self._read_end = self._end - (_FIXED_SHARE * self._seconds if needs_last_point else 0)

    def note_arrival(self, chunks: int) -> None:
        return

    def read_deadline(self, pays: bool | None, round_seconds: float) -> float:
        """For the next node to arrive. A round of reads should take `round_seconds`."""
        return self._read_end


class PacedPatience(Patience):
    """Waits while the chunks arrive faster than the engine would compute them.

    A tier that is known to pay may fall behind by the time to compute, up to `tier_seconds`.
    Any other may do so by a trial's share of that time.
    """

    def __init__(self, request: Lookup, start: float, clock: Callable[[], float]) -> None:
        super().__init__(request, start, clock)
        # An engine that has not computed anything yet waits for as long as reads make progress.
        self._is_measured = bool(request.chunk_seconds)
        self._chunk_seconds = request.chunk_seconds or request.tier_seconds
        self._probe_seconds = self._trial_of(len(request.keys), _MIN_PROBE_SECONDS)

    def worth(self, chunks: int) -> float:
        return max(_FREE_SECONDS, chunks * self._chunk_seconds)

    def pays(self, runner: TierRunner, nbytes: int, chunks: int) -> bool | None:
        pays = runner.speed.is_within(nbytes, self.worth(chunks), self._clock())
        if pays is False or (pays and self._is_measured and self.worth(chunks) > _FREE_SECONDS):
            runner.speed.note_verdict(nbytes, pays)
        return pays

    def probe_deadline(self, runner: TierRunner, asked_at: float, is_optional: bool) -> float:
        seconds = self._seconds if self._is_expected else self._probe_seconds
        if is_optional and not self._is_expected:
            seconds = min(seconds, _MIN_PROBE_SECONDS)
        return min(asked_at + self._seconds, runner.silent_since + seconds)

    def queue_deadline(self, seconds_ahead: float) -> float:
        return self._clock() + self._seconds + seconds_ahead

    def start_reading(self, chunks: int, needs_last_point: bool) -> None:
        self._trial_seconds = self._trial_of(chunks, _MIN_TRIAL_SECONDS)
        self._stall_seconds = min(self._seconds, max(_MIN_STALL_SECONDS, self.worth(chunks)))
        self._computed_at = self._clock()  # when the engine would have had what has arrived

    def note_arrival(self, chunks: int) -> None:
        # A lead is not kept, or a tier that stalls would be waited for until the lead is spent.
        self._computed_at = min(self._clock(), self._computed_at + chunks * self._chunk_seconds)

    def read_deadline(self, pays: bool | None, round_seconds: float) -> float:
        return self._computed_at + (
            self._stall_seconds + round_seconds if pays else self._trial_seconds
        )

    def _trial_of(self, chunks: int, least: float) -> float:
        if not self._is_measured:
            return self._seconds
        return min(self._seconds, max(least, _TRIAL_SHARE * self.worth(chunks)))


def patience_for(request: Lookup, start: float, clock: Callable[[], float]) -> Patience:
    return (Patience if request.chunk_seconds is None else PacedPatience)(request, start, clock)
