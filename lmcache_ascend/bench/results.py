"""Takes samples in turns, compares them with a baseline, and prints the results."""

import gc
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

T = TypeVar("T")

# OffloadingConnector, in a row's name that readers of the JSON match on. It is never printed.
OFFLOADING_IN_JSON = "the rival"


class Invalid(Exception):
    """A connector did not do the work that was to be measured, so there is no figure."""


@dataclass(frozen=True)
class Result:
    """One row of the report. Its fields are keys of the public JSON."""

    name: str
    unit: str
    ours: float
    baseline: float
    baseline_name: str
    target: float | None  # for the ratio
    at_least: bool  # whether more is better
    ours_spread: float  # half the interquartile range, as a share of the median
    baseline_spread: float

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.ratio >= self.target if self.at_least else self.ratio <= self.target

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratio": self.ratio, "met": self.met}


def compare(
    name: str,
    unit: str,
    ours: Sequence[float],
    baselines: Mapping[str, Sequence[float]],
    *,
    at_most: float | None = None,
    at_least: float | None = None,
) -> Result:
    """Our median beside the best of the baselines' medians. Rates are better when higher."""
    more_is_better = at_least is not None or unit.endswith("/s")
    choose = max if more_is_better else min
    best = choose(baselines, key=lambda baseline: statistics.median(baselines[baseline]))
    if not statistics.median(baselines[best]) > 0:
        raise Invalid(f"{name}: {best} measured nothing")
    return Result(
        name,
        unit,
        statistics.median(ours),
        statistics.median(baselines[best]),
        best,
        at_most if at_least is None else at_least,
        more_is_better,
        _spread(ours),
        _spread(baselines[best]),
    )


def interleave(
    trials: Mapping[str, Callable[[int], T]], rounds: int, warm_up: int = 1
) -> dict[str, list[T]]:
    """Calls each trial once a round, with the round's number, and returns what each gave.

    A different trial goes first in each round. The rounds of the warm-up are left out.
    """
    samples: dict[str, list[T]] = {name: [] for name in trials}
    names = list(trials)
    gc.freeze()  # as an engine does; else a collection could walk all of vLLM inside a timed hook
    try:
        for number in range(warm_up + rounds):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                samples[name].append(trials[name](number))
            print(".", end="", file=sys.stderr, flush=True)
    finally:
        gc.unfreeze()
    return {name: taken[warm_up:] for name, taken in samples.items()}


def table(results: Sequence[Result]) -> str:
    rows = [("Measure", "Unit", "Ours", "Baseline", "Ratio", "Target", "", "The baseline is")]
    for result in results:
        bound = ">=" if result.at_least else "<="
        rows.append(
            (
                result.name.replace(OFFLOADING_IN_JSON, "OffloadingConnector"),
                result.unit,
                _figure(result.ours, result.ours_spread),
                _figure(result.baseline, result.baseline_spread),
                f"{result.ratio:.3f}",
                "" if result.target is None else f"{bound} {result.target:g}",
                {True: "met", False: "MISSED", None: ""}[result.met],
                result.baseline_name,
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _spread(samples: Sequence[float]) -> float:
    if len(samples) < 2 or not statistics.median(samples):
        return 0.0
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / 2 / median


def _figure(value: float, spread: float) -> str:
    text = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{text} ±{spread:.0%}" if spread else text
