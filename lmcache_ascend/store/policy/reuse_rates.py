"""Measures how soon chunks are used again, and so what it is worth to keep one.

Time counts requests. A chunk waits from one request that has it until the next, and its age is
how long it has waited. For each class of chunk and each range of ages, the rate of reuse is the
number of waits that ended there, divided by the time that chunks spent waiting there.
"""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

UPDATE_REQUESTS = 32  # between two estimates
WARM_UP_REQUESTS = 256  # before the first estimate
# What was measured at some age fades by half in this many times that age, or in the minimum.
HALF_LIFE_AGES, MIN_HALF_LIFE_REQUESTS = 4, 256
PRIOR_CHUNKS = 64  # a class's rate starts as that of all classes, as if seen in this many chunks

# Where each range of ages starts. Two ranges double the age, and the last one has no end.
_AGES = [0, *(round(4 * 2 ** (step / 2)) for step in range(39))]
_WIDTHS = np.diff([*_AGES, 2 * _AGES[-1]]).astype(float)
_HALF_LIVES = np.maximum(HALF_LIFE_AGES * np.array(_AGES), MIN_HALF_LIFE_REQUESTS)
_IS_HORIZON = np.triu(np.ones((len(_AGES), len(_AGES)), bool))  # a horizon follows its age
_PERIODS_PER_AGE = 8  # a period is at least this many times shorter than its age
# These keep the arithmetic finite where no chunk is reused, and where all are.
_MIN_RATE, _MAX_DECAY = 1e-12, 10

Table = NDArray[np.float64]  # by class, then by range of ages


class ReuseRates:
    def __init__(self, num_classes: int) -> None:
        self.now = 0
        self._reuses: Table = np.zeros((num_classes, len(_AGES)))
        self._waited: Table = np.zeros_like(self._reuses)
        self._worth: list[list[float]] = self._reuses.tolist()
        # The waiting chunks of each class, by the period in which their wait began. Old periods
        # are merged, so their number grows only with the logarithm of the time. The last rows are
        # for the requests until the next estimate, each of which starts a period.
        self._period_starts = [0]
        self._waiting: NDArray[np.int64] = np.zeros((1 + UPDATE_REQUESTS, num_classes), int)

    def tick(self) -> None:
        """Call it before each request."""
        self.now += 1
        if self.now % UPDATE_REQUESTS == 0:
            self._measure_waiting()
            if self.now >= WARM_UP_REQUESTS:
                self._worth = _best_ratios(self._rates()).tolist()
        self._period_starts.append(self.now)

    def add_waiting(self, chunk_class: int, since: int, count: int) -> None:
        """These chunks wait. A negative count takes back chunks that are no longer followed."""
        self._waiting[bisect_right(self._period_starts, since) - 1, chunk_class] += count

    def add_reused(self, chunk_class: int, since: int, count: int) -> None:
        """Ends the wait of these chunks, since the present request has them."""
        self.add_waiting(chunk_class, since, -count)
        self._reuses[chunk_class, bisect_right(_AGES, self.now - since) - 1] += count

    def worth(self, chunk_class: int, since: int) -> float:
        """The hits to expect of such a chunk for each request that it is kept. 0 at first."""
        return self._worth[chunk_class][bisect_right(_AGES, self.now - since) - 1]

    def _measure_waiting(self) -> None:
        """Takes the chunks that wait now as a sample of the time since the last call."""
        starts = np.array(self._period_starts)
        ends = np.append(starts[1:], self.now)
        waiting = self._waiting[: len(starts)]
        ranges = np.searchsorted(_AGES, self.now - (starts + ends - 1) / 2, side="right") - 1
        np.add.at(self._waited.T, ranges, waiting * float(UPDATE_REQUESTS))
        for table in self._reuses, self._waited:
            table *= 0.5 ** (UPDATE_REQUESTS / _HALF_LIVES)
        # Periods merge in aligned pairs, as their ages double.
        lengths = 2 ** np.log2(np.maximum((self.now - starts) // _PERIODS_PER_AGE, 1)).astype(int)
        kept = np.flatnonzero(starts % lengths == 0)
        self._period_starts = starts[kept].tolist()
        self._waiting = np.vstack(
            [np.add.reduceat(waiting, kept), np.zeros((UPDATE_REQUESTS, waiting.shape[1]), int)]
        )

    def _rates(self) -> Table:
        prior = PRIOR_CHUNKS * _WIDTHS
        overall = self._reuses.sum(axis=0) / (self._waited.sum(axis=0) + prior)
        rates: Table = (self._reuses + overall * prior) / (self._waited + prior)
        return rates


def _best_ratios(rates: Table) -> Table:
    """For each age, the best ratio of expected hits to expected time kept, over all horizons.

    A chunk whose reuse is unlikely now but likely later is thus worth keeping, at a discount.
    """
    decay = np.minimum(np.maximum(rates, _MIN_RATE) * _WIDTHS, _MAX_DECAY)
    # A chunk still waits at a range's start with a chance of exp(-the decay of all earlier ranges).
    hits = np.exp(decay - decay.cumsum(axis=1)) * -np.expm1(-decay)
    kept = hits * _WIDTHS / decay

    def up_to_each_horizon(table: Table) -> Table:
        sums: Table = (table[:, None, :] * _IS_HORIZON).cumsum(axis=2)
        return sums

    ratios = up_to_each_horizon(hits) / np.where(_IS_HORIZON, up_to_each_horizon(kept), 1)
    best: Table = ratios.max(axis=2)
    return best
