"""The checks that import torch, vLLM or LMCache, each of which runs in a process of its own.

A probe is a module with `check(settings, options)`, and a `CURE` to print if it does not finish.
"""

from collections.abc import Iterator
from functools import partial

from lmcache_ascend.cli.doctor import device, engine, model, store
from lmcache_ascend.cli.doctor.child import temporary_child
from lmcache_ascend.cli.doctor.findings import Finding, guarded, problem
from lmcache_ascend.cli.doctor.options import Options
from lmcache_ascend.config import Settings

_PROBES = {"engine": engine, "model": model, "device": device, "store": store}
_LAST_LINES = 5


def run(name: str, settings: Settings, options: Options) -> Iterator[Finding]:
    """Yields the probe's findings, and then how it ended if it did not finish."""
    with temporary_child(options.timeout_seconds) as child:
        yield from child.run(partial(_check, name, settings, options))
        if child.ending:
            lines = child.log_lines()[-_LAST_LINES:] + child.stack()[:_LAST_LINES]
            detail = "\n".join([f"the check {child.ending}", *lines])
            yield problem(name, detail, _PROBES[name].CURE)


def _check(name: str, settings: Settings, options: Options) -> Iterator[Finding]:
    return guarded(_PROBES[name].check(settings, options))
