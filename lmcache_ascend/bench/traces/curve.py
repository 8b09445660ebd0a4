"""Holds the curves in the store's status to runs of the store at each of their sizes."""

from collections.abc import Iterator

from lmcache_ascend.bench.traces.report import Prediction
from lmcache_ascend.bench.traces.sizes import Sizes
from lmcache_ascend.bench.traces.sweep import run_store
from lmcache_ascend.bench.traces.trace import Trace
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.protocol.messages import Status


def predictions(
    trace: Trace, sizes: Sizes, policy: str, engines: int = 1, seed: int = 0
) -> Iterator[Prediction]:
    """One for each point of each curve. There is none if the trace is too short for a curve."""

    def status_with(sizes: Sizes) -> Status:
        return run_store(trace, sizes, policy, engines, seed)[1]

    present = status_with(sizes)
    for curve in present.curves:
        for point in curve.points:
            other = _scaled(sizes, curve.medium, point.factor)
            status = present if other == sizes else status_with(other)
            measured = sum(status.hit_tokens.values()) / status.asked_tokens
            yield Prediction(policy, curve.medium, point.factor, point.hit_rate, measured)


def _scaled(sizes: Sizes, medium: str, factor: float) -> Sizes:
    if medium == Medium.DISK:
        return sizes._replace(disk=int(factor * sizes.disk))
    return sizes._replace(pool=int(factor * sizes.pool))
