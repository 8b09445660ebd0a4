"""`lmcache-ascend bench`: measures the connector beside vLLM's OffloadingConnector."""

import argparse
import contextlib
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
from collections.abc import Iterator, Sequence
from typing import IO, Any

from lmcache_ascend import __version__, install
from lmcache_ascend.cli.bench.results import Result, table
from lmcache_ascend.testing import simulation

# Each is a function, `quick -> results`, in the module named here. They import vLLM.
PARTS = {
    "miss": "host_costs",
    "decode": "host_costs",
    "calls": "store_calls",
    "hit": "host_costs",
    "submissions": "copies",
    "routes": "copies",
    "sharing": "capacity",
    "chat": "capacity",
    "disk": "disk",
    "scaling": "scaling",
    "engine": "engine",
}
_OLDEST_VLLM = (0, 35)
_KEPT_VARIABLES = ("LMCACHE_ASCEND_KERNEL_LIBRARY", "LMCACHE_ASCEND_ROUTE", "LMCACHE_ASCEND_COPIER")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lmcache-ascend bench",
        description=__doc__,
        epilog="Exits with 1 if a part could not be measured. A missed target is only reported.",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--quick", action="store_true", help="take fewer samples, of one model")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="run these")
    arguments = parser.parse_args(argv)
    if problem := _problem():
        print(problem, file=sys.stderr)
        return 1
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that files are removed
    try:
        with tempfile.TemporaryFile("w+", errors="replace") as log, _stdout_to(log):
            report = _run(list(dict.fromkeys(arguments.only)), arguments.quick)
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
        print(json.dumps(report, default=Result.as_json, indent=2))
    else:
        print(_describe(report))
    return 1 if report["errors"] else 0


def _problem() -> str | None:
    version = install.installed_version("vllm")
    if version is None:
        return "vLLM is not installed here. Run: lmcache-ascend prepare"
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_VLLM:
        return f"The rival, as set up here, needs vLLM 0.35 or later. This is {version}."
    return install.lmcache_problem()


def _run(parts: list[str], quick: bool) -> dict[str, Any]:
    # The operator's settings would send the benchmark's KV to their store, disk and remote tiers.
    for name in list(os.environ):
        if name.startswith("LMCACHE_") and name not in _KEPT_VARIABLES:
            del os.environ[name]
    os.environ.update(VLLM_NO_USAGE_STATS="1", LMCACHE_TRACK_USAGE="false")
    logging.basicConfig(stream=sys.stdout)  # for warnings that come before vLLM's own handler
    is_simulated = not simulation.has_real_torch_npu()
    if is_simulated:
        simulation.activate()
    results: list[Result] = []
    errors: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        print(f"[{number}/{len(parts)}] {part} ", end="", file=sys.stderr, flush=True)
        start = time.monotonic()
        try:
            module = importlib.import_module(f"{__name__}.{PARTS[part]}")
            results += getattr(module, part)(quick)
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
        "results": results,
        "errors": errors,
    }


def _describe(report: dict[str, Any]) -> str:
    device = "fake NPU: host costs and counts, not an NPU's speed" if report["simulated"] else "NPU"
    lines = [f"Measured on {report['machine']}, on the {device}.", "", table(report["results"])]
    lines += [f"NOT MEASURED: {part}: {error}" for part, error in report["errors"].items()]
    return "\n".join(lines)


@contextlib.contextmanager
def _stdout_to(log: IO[str]) -> Iterator[None]:
    """vLLM and the device's libraries log to standard output, where the results belong."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(log.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
