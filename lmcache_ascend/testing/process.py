"""A child process with its log in a file, which ends together with all that it started."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_LOG_TAIL_CHARACTERS = 12_000


class ProcessError(RuntimeError):
    """A child failed, died or did not answer. The message ends with the tail of its log."""


class LoggedProcess:
    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        env: Mapping[str, str],
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=log.parent,  # vllm-ascend leaves files in its working directory
                env={**env, "PYTHONUNBUFFERED": "1"},
                pass_fds=pass_fds,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self._ended = False

    def is_running(self) -> bool:
        return self._child.poll() is None

    def read_log(self) -> str:
        return self.log.read_text(errors="replace")

    def error(self, what: str) -> ProcessError:
        return ProcessError(
            f"{what}\n--- {self.log} ---\n{self.read_log()[-_LOG_TAIL_CHARACTERS:]}"
        )

    def terminate(self) -> None:
        self._child.terminate()

    def end(self, grace_s: float) -> None:
        """Gives the child that long to leave by itself, then kills what remains of its group."""
        if self._ended:
            return
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(grace_s)
        finally:
            self._ended = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._child.wait()
