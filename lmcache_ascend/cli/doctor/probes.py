"""Runs each check that imports torch, vLLM or LMCache in a subprocess, as it may crash or hang.

A probe is a module with `check(settings, options)`, and a `CURE` to print if it does not finish.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from tempfile import TemporaryFile

from lmcache_ascend.cli.doctor import device, engine, model, store
from lmcache_ascend.cli.doctor.findings import Finding, Level, guarded, problem
from lmcache_ascend.cli.doctor.options import Options
from lmcache_ascend.config import Settings

_PROBES = {"engine": engine, "model": model, "device": device, "store": store}


def run(name: str, settings: Settings, options: Options) -> Iterator[Finding]:
    """Yields the probe's findings, and then how it ended if it did not finish."""
    code = f"from {__name__} import _probe_main; _probe_main()"
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    # Files, not pipes: a grandchild that outlives the probe could hold a pipe open.
    with TemporaryFile() as question, TemporaryFile() as answers, TemporaryFile() as log:
        pickle.dump((name, settings, options), question)
        question.seek(0)
        probe = subprocess.Popen(
            [sys.executable, "-c", code],
            stdin=question,
            stdout=answers,
            stderr=log,
            env={**os.environ, "PYTHONPATH": path},
            start_new_session=True,
        )
        try:
            _wait(probe, answers.fileno(), options.timeout_seconds)
            ending = probe.returncode and f"ended with status {probe.returncode}"
        except subprocess.TimeoutExpired:
            ending = f"did not finish in {options.timeout_seconds:g} seconds"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(probe.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a process in a driver call survives SIGKILL
                probe.wait(5)
        answers.seek(0)
        for what, level, detail, cure in map(json.loads, answers):
            yield Finding(what, Level(level), detail, cure)
        if ending:
            log.seek(0)
            last_lines = log.read().decode(errors="replace").splitlines()[-5:]
            detail = "\n".join([f"the check {ending}", *last_lines])
            yield problem(name, detail, _PROBES[name].CURE)


def _wait(probe: subprocess.Popen[bytes], answers_fd: int, seconds: float) -> None:
    """Raises TimeoutExpired once a whole period of `seconds` has brought no new finding."""
    size = 0
    while True:
        try:
            probe.wait(seconds)
            return
        except subprocess.TimeoutExpired:
            if size == (size := os.fstat(answers_fd).st_size):
                raise


def _probe_main() -> None:
    """The probe's process. It prints each finding at once, so that a crash loses none."""
    name, settings, options = pickle.load(sys.stdin.buffer)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print to stdout, which must hold only findings
    for finding in guarded(_PROBES[name].check(settings, options)):
        print(json.dumps(finding), file=answers, flush=True)
    os._exit(0)  # a hung tier or device would hold up an orderly exit
