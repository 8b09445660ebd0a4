"""Runs a step of the checklist in a process of its own, and says how it failed if it did."""

import faulthandler
import json
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lmcache_ascend.cli.doctor.findings import Finding, Level, describe, info
from lmcache_ascend.log import PREFIX
from lmcache_ascend.testing.process import LoggedProcess

Trial = Callable[[], Iterator[Finding]]  # must be picklable

_CURE = "Send this report to the maintainers of lmcache-ascend."
_LOG_LINES, _CANN_LINES, _STACK_LINES = 150, 30, 30
_GRACE_SECONDS = 15


@dataclass(frozen=True)
class Step:
    name: str
    folder: Path  # for its logs; the step creates it
    env: Mapping[str, str]
    timeout_seconds: float
    severity: Level = Level.PROBLEM  # of a crash or a hang

    def run(self, trial: Trial) -> Generator[Finding, None, bool]:
        """Yields the trial's findings as they come, then its logs. Returns whether it passed."""
        yield info(self.name, f"running, for at most {self.timeout_seconds:g} seconds")
        self.folder.mkdir()
        (self.folder / "trial").write_bytes(pickle.dumps((trial, self.timeout_seconds)))
        (self.folder / "findings").touch()
        command = [sys.executable, "-c", f"from {__name__} import _step_main; _step_main()"]
        env = {**self.env, "ASCEND_PROCESS_LOG_PATH": str(self.folder / "cann")}
        process = LoggedProcess(command, self.folder / "log", env)
        passed = True
        try:
            for finding in self._follow(process):
                passed &= finding.level is not Level.PROBLEM
                yield finding
            ending = self._ending(process.returncode)
        except KeyboardInterrupt:
            yield from self._logs(process)
            raise
        finally:
            # A process in a driver call survives SIGKILL, and `end` would wait for it for ever.
            ender = threading.Thread(target=process.end, args=(0,), daemon=True)
            ender.start()
            ender.join(_GRACE_SECONDS)
        if ending:
            yield Finding(self.name, self.severity, ending, _CURE)
        if ours := [line for line in process.read_log().splitlines() if PREFIX in line]:
            yield info("the connector's log", "\n".join(ours[:_LOG_LINES]))
        if ending or not passed:
            yield from self._logs(process)
        return passed and not ending

    def _follow(self, process: LoggedProcess) -> Iterator[Finding]:
        deadline = time.monotonic() + self.timeout_seconds + _GRACE_SECONDS
        seen, is_running = 0, True
        while is_running:
            time.sleep(0.1)
            is_running = process.is_running() and time.monotonic() < deadline
            *lines, _unfinished = self._read("findings").split("\n")
            for name, level, detail, cure in map(json.loads, lines[seen:]):
                yield Finding(name, Level(level), detail, cure)
            seen = len(lines)

    def _ending(self, status: int | None) -> str | None:
        if status is None or self._read("stacks"):
            return f"it did not finish in {self.timeout_seconds:g} seconds"
        if status < 0:
            return f"it was ended by signal {-status}: {signal.strsignal(-status)}"
        return (self._read("error") or f"it ended with status {status}") if status else None

    def _logs(self, process: LoggedProcess) -> Iterator[Finding]:
        if stacks := self._read("stacks"):
            main_thread = stacks.rpartition("\nThread ")[2].splitlines()[1:]
            yield info("where it hung", "\n".join(main_thread[:_STACK_LINES]))
        lines = [line for line in process.read_log().splitlines() if re.search(r"\w", line)]
        yield info("end of its log", "\n".join(lines[-_LOG_LINES:]) or "empty")
        # CANN's first error is the cause, and the rest follow from it.
        logs = sorted((self.folder / "cann").rglob("*.log"))
        lines = [line for log in logs for line in self._read(log).splitlines()]
        errors = [line for line in lines if line.startswith("[ERROR]")]
        if shown := errors[:_CANN_LINES] or lines[-_CANN_LINES:]:
            yield info("CANN's log", "\n".join(shown))

    def _read(self, name: str | Path) -> str:
        with suppress(OSError):
            return (self.folder / name).read_text(errors="replace")
        return ""


def _step_main() -> None:
    """The step's process, in the step's folder. It keeps its own time, in case the doctor dies."""
    trial_file, error_file = Path("trial").resolve(), Path("error").resolve()
    with open("stacks", "w") as stacks, open("findings", "w") as findings:
        faulthandler.enable(all_threads=False)
        try:
            trial, seconds = pickle.loads(trial_file.read_bytes())
            faulthandler.dump_traceback_later(seconds, exit=True, file=stacks)
            for finding in trial():
                print(json.dumps(finding), file=findings, flush=True)
        except Exception as error:
            traceback.print_exc()
            error_file.write_text(describe(error), errors="replace")
            os._exit(1)
        os._exit(0)  # the device's threads could hold up an orderly exit
