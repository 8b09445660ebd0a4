"""What `bench --trace` found. The records' fields are the keys of its public JSON."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmcache_ascend.bench.traces.sizes import Sizes
from lmcache_ascend.bench.traces.trace import TRACE_BLOCK_TOKENS, Trace

NO_CONNECTOR, BELADY = "No connector", "Belady's bound"
TOLERANCE = 0.005  # of the prompt tokens: how far the sweep's hits may be from an engine's
CURVE_TARGET_POINTS = 2  # how far a predicted hit rate should be from a run's, at most
_BAR_WIDTH = 50


@dataclass(frozen=True)
class Score:
    """One cache on one trace."""

    name: str
    hit_tokens: int
    hit_rate: float
    recomputed_tokens: int  # those that a cache with no limit would have hit, and this one did not
    model_steps: int | None  # None in the sweep

    @classmethod
    def of(cls, name: str, trace: Trace, hits: int, model_steps: int | None = None) -> "Score":
        rate = hits / trace.prompt_tokens
        return cls(name, hits, rate, trace.repeated_tokens - hits, model_steps)


@dataclass(frozen=True)
class Point:
    """Every cache's score at one size."""

    pool: str  # as it was given
    pool_tokens: int
    device_tokens: int
    cut_prompts: int  # those that are longer than the device's cache
    scores: list[Score]

    @classmethod
    def of(cls, pool: str, trace: Trace, sizes: Sizes, scores: list[Score]) -> "Point":
        cut = sum(len(request.blocks) > sizes.max_prompt_blocks for request in trace.requests)
        block = TRACE_BLOCK_TOKENS
        return cls(pool, sizes.pool * block, sizes.device * block, cut, scores)


@dataclass(frozen=True)
class Summary:
    requests: int
    prompt_tokens: int
    unique_tokens: int
    repeated_tokens: int

    @classmethod
    def of(cls, trace: Trace) -> "Summary":
        unique_tokens = trace.unique_blocks * TRACE_BLOCK_TOKENS
        return cls(len(trace.requests), trace.prompt_tokens, unique_tokens, trace.repeated_tokens)

    def __str__(self) -> str:
        return (
            f"{self.requests:,} requests, {self.prompt_tokens:,} prompt tokens, "
            f"{self.unique_tokens:,} unique. A cache with no limit would hit "
            f"{self.repeated_tokens / self.prompt_tokens:.1%}."
        )


@dataclass(frozen=True)
class Check:
    """An engine's hits with one request at a time, beside the sweep's on the same requests."""

    name: str
    engine_hit_tokens: int
    sweep_hit_tokens: int
    agrees: bool

    @classmethod
    def of(cls, name: str, trace: Trace, engine: int, sweep: int) -> "Check":
        return cls(name, engine, sweep, abs(engine - sweep) <= TOLERANCE * trace.prompt_tokens)


@dataclass(frozen=True)
class Replay:
    trace: Summary
    concurrency: int
    decodes: bool
    point: Point
    best_offloading: str  # the name of the score
    checks: list[Check]


@dataclass(frozen=True)
class Sweep:
    trace: Summary
    engines: int
    points: list[Point]


@dataclass(frozen=True)
class Prediction:
    """A point of a curve in `status`. Both rates are of the tokens that the devices lacked."""

    policy: str
    medium: str
    factor: float
    predicted_hit_rate: float
    measured_hit_rate: float  # in a run at that size

    @property
    def error_points(self) -> float:
        return 100 * (self.predicted_hit_rate - self.measured_hit_rate)


@dataclass(frozen=True)
class CurveCheck:
    trace: Summary
    engines: int
    pool_tokens: int
    device_tokens: int
    disk_tokens: int
    predictions: list[Prediction]

    @classmethod
    def of(cls, trace: Trace, engines: int, sizes: Sizes, found: list[Prediction]) -> "CurveCheck":
        pool, device, disk = (blocks * TRACE_BLOCK_TOKENS for blocks in sizes)
        return cls(Summary.of(trace), engines, pool, device, disk, found)


def describe_replay(replay: Replay) -> str:
    point, rows = replay.point, [("", "Hit", "Tokens recomputed", "Ratio", "Model steps")]
    best = next(score for score in point.scores if score.name == replay.best_offloading)
    for score in point.scores:
        recomputed, base = score.recomputed_tokens, best.recomputed_tokens
        ratio = f"{recomputed / base:.3f}" if base else ""
        steps = f"{score.model_steps:,}"
        rows.append((score.name, f"{score.hit_rate:.1%}", f"{recomputed:,}", ratio, steps))
    lines = [
        f"Replay through real engines: {replay.trace}",
        f"The pool holds {point.pool_tokens:,} tokens and the device {point.device_tokens:,}. "
        f"Requests run {replay.concurrency} at a time, in order, and generate "
        f"{'their outputs' if replay.decodes else 'one token each'}.",
        *_cut_notes([point]),
        "",
        _table(rows),
        f"The ratio is to the best baseline: {best.name}.",
        "",
        "The same requests in the sweep and in an engine, one at a time:",
    ]
    for check in replay.checks:
        engine, sweep = check.engine_hit_tokens, check.sweep_hit_tokens
        verdict = "The sweep agrees" if check.agrees else "THE SWEEP DISAGREES"
        lines.append(f"  {verdict} for {check.name}: {sweep:,} hit, the engine {engine:,}.")
    return "\n".join(lines)


def describe_sweep(sweep: Sweep) -> str:
    points = sweep.points
    rows = [
        ("Pool", *(point.pool for point in points)),
        ("Pool, tokens", *(f"{point.pool_tokens:,}" for point in points)),
        ("Device, tokens", *(f"{point.device_tokens:,}" for point in points)),
    ]
    for scores in zip(*(point.scores for point in points), strict=True):
        rows.append((scores[0].name, *(f"{score.hit_rate:.1%}" for score in scores)))
    lines = [
        f"Sweep: {sweep.trace}",
        f"The share of prompt tokens hit, with one request at a time on {_engines(sweep.engines)}.",
        *_cut_notes(points),
        "",
        _table(rows),
    ]
    most = max(score.hit_tokens for point in points for score in point.scores) or 1
    width = max(len(score.name) for score in points[0].scores)
    for point in points:
        lines += ["", f"Pool of {point.pool}"]
        for score in point.scores:
            bar = "#" * round(_BAR_WIDTH * score.hit_tokens / most)
            lines.append(f"  {score.name:{width}} |{bar} {score.hit_rate:.1%}")
    return "\n".join(lines)


def describe_curve(check: CurveCheck) -> str:
    disk = f", the disk {check.disk_tokens:,}" if check.disk_tokens else ""
    lines = [
        f"The curve: {check.trace}",
        f"The pool holds {check.pool_tokens:,} tokens{disk} and each device "
        f"{check.device_tokens:,}. Requests run one at a time on {_engines(check.engines)}.",
    ]
    if not check.predictions:
        return "\n".join([*lines, "The store gave no curve, since the trace is too short."])
    rows = [("Hits of what the devices lacked", "Predicted", "In a run", "Error, points")]
    for each in check.predictions:
        name = f"{each.policy}, {each.factor:g} times the {each.medium}"
        rates = f"{each.predicted_hit_rate:.1%}", f"{each.measured_hit_rate:.1%}"
        rows.append((name, *rates, f"{each.error_points:+.1f}"))
    worst = max(abs(each.error_points) for each in check.predictions)
    verdict = "met" if worst <= CURVE_TARGET_POINTS else "MISSED"
    summary = f"The largest error is {worst:.1f}. The target, {CURVE_TARGET_POINTS}, is {verdict}."
    return "\n".join([*lines, "", _table(rows), summary])


def _engines(count: int) -> str:
    return "one engine" if count == 1 else f"{count} engines, chosen at random"


def _cut_notes(points: Sequence[Point]) -> list[str]:
    return [
        f"With a pool of {point.pool}, {point.cut_prompts:,} of the prompts are longer than the "
        "device's cache. Their ends count as misses."
        for point in points
        if point.cut_prompts
    ]


def _table(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
