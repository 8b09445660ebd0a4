"""`lmcache-ascend bench`: measures the connector beside vLLM's OffloadingConnector."""

import argparse
import contextlib
import dataclasses
import gc
import importlib
import json
import logging
import os
import platform
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import IO, TypedDict

from lmcache_ascend import __version__, install
from lmcache_ascend.bench.results import Result, table
from lmcache_ascend.bench.traces.trace import TraceError
from lmcache_ascend.cli import bench_trace
from lmcache_ascend.config import settings
from lmcache_ascend.testing import simulation

# Each part is a function of that name in the module of bench/ given here. The modules import vLLM,
# so they are imported only once the fake NPU, if any, is active.
PARTS = {
    "miss": "host_costs",
    "decode": "host_costs",
    "calls": "store_calls",
    "hit": "host_costs",
    "ways_in": "ways_in",
    "submissions": "copies",
    "routes": "copies",
    "sharing": "capacity",
    "chat": "capacity",
    "disk": "disk",
    "disk_io": "disk_io",
    "compression": "compression",
    "tiers": "tiers",
    "valkey": "valkey",
    "mooncake": "mooncake",
    "store_scale": "store_scale",
    "scaling": "scaling",
    "engine": "engine",
}
_OLDEST_VLLM = (0, 35)
_ON_ANY_RELEASE = {"ways_in"}  # the parts that need no OffloadingConnector
COPY_SETTINGS = ("route", "copier", "copy_cores")  # a trial takes no other of the operator's
_KEPT_VARIABLES = ("LMCACHE_ASCEND_KERNEL_LIBRARY", *map(settings.variable, COPY_SETTINGS))

_Part = Callable[[], Iterable[Result | str] | None]  # a string is a note


class _Report(TypedDict):
    """The public JSON."""

    simulated: bool
    quick: bool
    machine: str
    versions: dict[str, str | None]
    results: list[Result]
    notes: list[str]  # on what cannot run on this release
    errors: dict[str, str]  # by part


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lmcache-ascend bench",
        description=__doc__,
        epilog="Exits with 1 if a part could not be measured, or if a trace's sweep disagrees with "
        "its replay. A missed target is only reported.",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--quick", action="store_true", help="take fewer samples, of one model")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*PARTS, *bench_trace.PARTS],
        help="run these; the last three are the parts of --trace",
    )
    trace_options = bench_trace.add_options(parser)
    arguments = parser.parse_args(argv)
    _check_combination(parser, arguments, trace_options)
    try:
        traced = None if arguments.trace is None else bench_trace.TraceBench(arguments)
    except TraceError as error:
        print(error, file=sys.stderr)
        return 1
    if problem := _problem(arguments.only or PARTS):
        print(problem, file=sys.stderr)
        return 1
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that files are removed
    parts: Mapping[str, _Part] = {
        name: partial(_measure, name, arguments.quick) for name in arguments.only or PARTS
    }
    try:
        with tempfile.TemporaryFile("w+", errors="replace") as log, _stdout_to(log):
            report = _run(traced.parts() if traced else parts, arguments.quick)
            if report["errors"]:
                log.seek(0)
                troubles = [line for line in log if "WARNING" in line or "ERROR" in line]
                print("The last warnings were:\n", *troubles[-10:], sep="", file=sys.stderr)
    except simulation.SimulationError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if arguments.json:
        findings = dataclasses.asdict(traced.findings) if traced else {}
        print(json.dumps({**report, **findings}, default=Result.as_json, indent=2))
    else:
        print(_describe(report, traced.findings.describe() if traced else table(report["results"])))
    return 1 if report["errors"] or (traced and traced.findings.sweep_disagrees) else 0


def _check_combination(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    trace_options: list[argparse.Action],
) -> None:
    """Exits at an option that would have no effect."""
    has_trace = arguments.trace is not None
    for name in arguments.only or ():
        if (name in bench_trace.PARTS) != has_trace:
            parser.error(f"--only {name} {'does not go with' if has_trace else 'needs'} --trace")
    for option in () if has_trace else trace_options:
        if getattr(arguments, option.dest) != option.default:
            parser.error(f"{option.option_strings[0]} needs --trace")
    if arguments.disk and "curve" not in (arguments.only or ()):
        parser.error("--disk needs --only curve")


def _problem(parts: Iterable[str]) -> str | None:
    version = install.installed_version("vllm")
    if version is None:
        return "vLLM is not installed here. Run: lmcache-ascend prepare"
    is_old = tuple(int(number) for number in version.split(".")[:2]) < _OLDEST_VLLM
    if is_old and not _ON_ANY_RELEASE.issuperset(parts):
        return f"The benchmark needs OffloadingConnector of vLLM 0.35 or later. This is {version}."
    return install.lmcache_problem()


def _measure(part: str, quick: bool) -> Iterator[Result | str]:
    yield from getattr(importlib.import_module(f"lmcache_ascend.bench.{PARTS[part]}"), part)(quick)


def is_operators_setting(variable: str) -> bool:
    """Whether the variable could send a trial's KV to the operator's store, disk or remote tier."""
    return variable.startswith(("LMCACHE_", "MOONCAKE_")) and variable not in _KEPT_VARIABLES


def _run(parts: Mapping[str, _Part], quick: bool) -> _Report:
    for name in list(filter(is_operators_setting, os.environ)):
        del os.environ[name]
    os.environ.update(simulation.NO_USAGE_REPORTS)
    logging.basicConfig(stream=sys.stdout)  # for warnings that come before vLLM's own handler
    is_simulated = not simulation.has_real_torch_npu()
    if is_simulated:
        simulation.activate()
    found: list[Result | str] = []
    errors: dict[str, str] = {}
    for number, (part, measure) in enumerate(parts.items(), 1):
        print(f"[{number}/{len(parts)}] {part} ", end="", file=sys.stderr, flush=True)
        start = time.monotonic()
        try:
            found += measure() or ()
        except Exception as error:
            traceback.print_exc()
            errors[part] = f"{type(error).__name__}: {error}".splitlines()[0]
        gc.collect()
        print(f" {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    versions = {name: install.installed_version(name) for name in ("vllm", "vllm-ascend")}
    return {
        "simulated": is_simulated,
        "quick": quick,
        "machine": f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "versions": {"lmcache-ascend": __version__, **versions},
        "results": [each for each in found if isinstance(each, Result)],
        "notes": [each for each in found if isinstance(each, str)],
        "errors": errors,
    }


def _describe(report: _Report, figures: str) -> str:
    device = "fake NPU: host costs and counts, not an NPU's speed" if report["simulated"] else "NPU"
    lines = [f"Measured on {report['machine']}, on the {device}.", "", figures]
    lines += report["notes"]
    lines += [f"NOT MEASURED: {part}: {error}" for part, error in report["errors"].items()]
    return "\n".join(lines)


@contextlib.contextmanager
def _stdout_to(log: IO[str]) -> Iterator[None]:
    """Keeps standard output for the results: vLLM and the device's libraries log to it."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(log.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
