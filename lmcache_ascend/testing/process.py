"""Runs a child process with its output in a log file, and ends it with all its descendants."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

_LOG_TAIL_CHARACTERS = 12_000
_CLEAN_UP_S = 10.0


class ProcessError(RuntimeError):
    """A child failed, died or did not answer. The message ends with the tail of its log."""


class LoggedProcess:
    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        env: Mapping[str, str],
        pass_fds: Sequence[int] = (),
        cwd: Path | None = None,
    ) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=cwd or log.parent,  # vllm-ascend leaves files in its working directory
                env={**env, "PYTHONUNBUFFERED": "1"},
                pass_fds=pass_fds,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self._ended = False

    @property
    def returncode(self) -> int | None:
        return self._child.poll()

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
        """Gives the child `grace_s` seconds to exit, then kills what remains of its group."""
        if self._ended:
            return
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(grace_s)
        finally:
            self._ended = True
            self._kill_all_but_the_resource_tracker()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._child.wait()

    def _kill_all_but_the_resource_tracker(self) -> None:
        """Spares Python's resource tracker, which then removes the others' shared memory."""
        deadline = time.monotonic() + _CLEAN_UP_S
        while (members := self._group()) and time.monotonic() < deadline:
            for member in members:
                with contextlib.suppress(psutil.Error):
                    if "multiprocessing.resource_tracker" not in " ".join(member.cmdline()):
                        member.kill()
            time.sleep(0.02)

    def _group(self) -> list[psutil.Process]:
        members = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self.pid:
                    member = psutil.Process(pid)
                    members += [member] if member.status() != psutil.STATUS_ZOMBIE else []
        return members
