"""Runs a step of the checklist in a process of its own, and adds the logs if it fails."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from lmcache_ascend.cli.doctor.child import Child
from lmcache_ascend.cli.doctor.findings import Finding, Level, info
from lmcache_ascend.log import PREFIX

_CURE = "Send this report to the maintainers of lmcache-ascend."
_LOG_LINES, _CANN_LINES = 150, 30


@dataclass(frozen=True)
class Step:
    name: str
    folder: Path  # for its logs; the step creates it
    env: Mapping[str, str]
    timeout_seconds: float
    severity: Level = Level.PROBLEM  # of a crash or a hang

    def run(self, trial: Callable[[], Iterator[Finding]]) -> Generator[Finding, None, bool]:
        """Yields the trial's findings as they come, then its logs. Returns whether it passed."""
        yield info(self.name, f"running, with {self.timeout_seconds:g} seconds for each finding")
        self.folder.mkdir()
        env = {**self.env, "ASCEND_PROCESS_LOG_PATH": str(self.folder / "cann")}
        # vllm-ascend leaves files in its working directory.
        child = Child(self.folder, self.timeout_seconds, env, cwd=self.folder)
        passed = True
        try:
            with closing(child.run(trial)) as findings:
                for finding in findings:
                    passed &= finding.level is not Level.PROBLEM
                    yield finding
        except KeyboardInterrupt:
            yield from self._logs(child)
            raise
        if child.ending:
            yield Finding(self.name, self.severity, f"it {child.ending}", _CURE)
        if ours := [line for line in child.log_lines() if PREFIX in line]:
            yield info("the connector's log", "\n".join(ours[:_LOG_LINES]))
        if child.ending or not passed:
            yield from self._logs(child)
        return passed and not child.ending

    def _logs(self, child: Child) -> Iterator[Finding]:
        if stack := child.stack():
            yield info(f"where it {'hung' if child.timed_out else 'crashed'}", "\n".join(stack))
        yield info("end of its log", "\n".join(child.log_lines()[-_LOG_LINES:]) or "empty")
        # CANN's first error is the cause, and the rest follow from it.
        logs = sorted((self.folder / "cann").rglob("*.log"))
        lines = [line for log in logs for line in log.read_text(errors="replace").splitlines()]
        errors = [line for line in lines if line.startswith("[ERROR]")]
        if shown := errors[:_CANN_LINES] or lines[-_CANN_LINES:]:
            yield info("CANN's log", "\n".join(shown))
