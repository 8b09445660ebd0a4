"""The options of `lmcache-ascend bench --trace`, and the parts that they ask for."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lmcache_ascend.bench.traces import plot, report
from lmcache_ascend.bench.traces.sizes import Size, Unit, sizes_for
from lmcache_ascend.bench.traces.trace import read_trace
from lmcache_ascend.bench.traces.workload import make_trace
from lmcache_ascend.config import Settings
from lmcache_ascend.config.classes import POLICIES

_USUAL_PARTS = "replay", "sweep"
PARTS = *_USUAL_PARTS, "curve"
_OWN_WORKLOAD = object()
_OWN_REQUESTS, _REPLAYED_REQUESTS, _QUICK_SHARE = 5000, 1000, 0.2


def add_options(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """Adds --trace, and returns the options that mean nothing without it."""
    add = parser.add_argument_group(
        "replaying a trace",
        "A SIZE is a share of the trace's unique tokens (5%), or tokens (400k, 2M).",
    ).add_argument
    add(
        "--trace",
        nargs="?",
        const=_OWN_WORKLOAD,
        metavar="FILE",
        help="count the tokens that each cache recomputes on a trace in Mooncake's format, or "
        "without a file on a made-up one",
    )
    return [
        add(
            "--pool",
            type=_pool,
            default=_pool("5%"),
            metavar="SIZE",
            help="in the replay and the curve (5%%)",
        ),
        add(
            "--pools",
            type=_pool,
            nargs="+",
            default=[_pool(f"{percent}%") for percent in (2, 5, 10, 20)],
            metavar="SIZE",
            help="in the sweep (2%% 5%% 10%% 20%%)",
        ),
        add(
            "--device",
            type=_size,
            default=_size("pool/3"),
            metavar="SIZE",
            help="each engine's own cache; also pool or pool/N (pool/3)",
        ),
        add("--disk", type=_pool, metavar="SIZE", help="below the pool, in the curve (none)"),
        add("--policy", type=_policy, nargs="+", help="our eviction policies (the default one)"),
        add("--requests", type=_count, metavar="N", help="replay the first N requests (1000)"),
        add("--concurrency", type=_count, default=1, metavar="N", help="in the replay (1)"),
        add("--decode", action="store_true", help="generate each request's output in the replay"),
        add(
            "--engines",
            type=_count,
            default=1,
            metavar="N",
            help="on one host, in the sweep and the curve (1)",
        ),
        add("--seed", type=int, default=0, help="of the routing, and of the made-up trace (0)"),
        add("--plot", type=Path, metavar="FILE.svg", help="draw the sweep"),
    ]


@dataclass
class Findings:
    """This benchmark's keys in the public JSON. Each is None unless its part has run."""

    replay: report.Replay | None = None
    sweep: report.Sweep | None = None
    curve: report.CurveCheck | None = None

    def describe(self) -> str:
        parts = [report.describe_replay(self.replay)] if self.replay else []
        parts += [report.describe_sweep(self.sweep)] if self.sweep else []
        parts += [report.describe_curve(self.curve)] if self.curve else []
        return "\n\n".join(parts)

    @property
    def sweep_disagrees(self) -> bool:
        return self.replay is not None and not all(check.agrees for check in self.replay.checks)


class TraceBench:
    """Its parts import vLLM, so call them only once the fake NPU, if any, is active."""

    def __init__(self, options: argparse.Namespace) -> None:
        """Raises TraceError if the file is not a trace."""
        self.findings, self._options = Findings(), options
        self._share = _QUICK_SHARE if options.quick else 1
        self._policies = options.policy or [Settings().eviction_policy]
        if options.trace is _OWN_WORKLOAD:
            count = max(int(self._share * _OWN_REQUESTS), options.requests or 0)
            self._trace = make_trace(count, options.seed)
        else:
            self._trace = read_trace(options.trace)

    def parts(self) -> dict[str, Callable[[], None]]:
        """In the order in which they must run."""
        parts = dict(zip(PARTS, (self._replay, self._sweep, self._curve), strict=True))
        return {name: parts[name] for name in PARTS if name in (self._options.only or _USUAL_PARTS)}

    def _replay(self) -> None:
        from lmcache_ascend.bench.traces import measure, replay

        options = self._options
        trace = self._trace.first(options.requests or int(self._share * _REPLAYED_REQUESTS))
        load = replay.Load(options.concurrency, options.decode)
        self.findings.replay = measure.replay(
            trace, options.pool, options.device, self._policies, load
        )

    def _sweep(self) -> None:
        from lmcache_ascend.bench.traces import measure

        options, policies = self._options, ["lru", *self._policies]
        self.findings.sweep = measure.sweep(
            self._trace, options.pools, options.device, policies, options.engines, options.seed
        )
        if options.plot:
            options.plot.write_text(plot.draw(self.findings.sweep), encoding="utf-8")

    def _curve(self) -> None:
        from lmcache_ascend.bench.traces import measure

        options = self._options
        sizes = sizes_for(self._trace, options.pool, options.device, options.disk)
        self.findings.curve = measure.curve(
            self._trace, sizes, self._policies, options.engines, options.seed
        )


def _size(text: str) -> Size:
    try:
        return Size.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _pool(text: str) -> Size:
    if (size := _size(text)).unit is Unit.POOLS:
        raise argparse.ArgumentTypeError("only --device can be given as a part of the pool")
    return size


def _policy(text: str) -> str:
    try:
        POLICIES.path_of(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)
