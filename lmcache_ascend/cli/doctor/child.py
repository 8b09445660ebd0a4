"""Runs a job of the doctor's in a process of its own, since the job may crash or hang."""

import ctypes
import faulthandler
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from lmcache_ascend.cli.doctor.findings import describe
from lmcache_ascend.testing.process import LoggedProcess

Answer = TypeVar("Answer")

_GRACE_SECONDS = 15  # for the child to start its own timer, and to write its stack
_END_SECONDS = 5
_STACK_LINES = 30
_PR_SET_PDEATHSIG = 1
_FOLDER_VARIABLE = "_LMCACHE_ASCEND_CHILD_FOLDER"


class Child:
    """The process has `seconds` for each answer. Its files go to `folder`, which must exist."""

    def __init__(self, folder: Path, seconds: float, env: Mapping[str, str], cwd: Path) -> None:
        self._folder, self._seconds, self._cwd = folder, seconds, cwd
        self._env = {**env, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.ending: str | None = None  # after `run`, what follows "it" if the job did not finish

    def run(self, job: Callable[[], Iterator[Answer]]) -> Generator[Answer, None, None]:
        """Yields each answer as it comes, so that a crash loses none. Both are pickled."""
        # Files, not pipes: a grandchild that outlives the child could hold a pipe open.
        (self._folder / "job").write_bytes(pickle.dumps(job))
        (self._folder / "answers").touch()
        code = f"from {__name__} import _main; _main()"
        command = [sys.executable, "-c", code, str(self._folder.resolve()), str(self._seconds)]
        process = LoggedProcess(command, self._folder / "log", self._env, cwd=self._cwd)
        try:
            yield from self._follow(process)
            self.ending = self._ending(process.returncode)
        finally:
            # A process in a driver call survives SIGKILL, and `end` would wait for it for ever.
            ender = threading.Thread(target=process.end, args=(0,), daemon=True)
            ender.start()
            ender.join(_END_SECONDS)

    def log_lines(self) -> list[str]:
        return [line for line in self._read("log").splitlines() if re.search(r"\w", line)]

    @property
    def timed_out(self) -> bool:
        return self._read("stacks").startswith("Timeout")

    def stack(self) -> list[str]:
        """Of the thread that crashed, or of the main thread if the time ran out."""
        last_thread = self._read("stacks").rpartition("(most recent call first):\n")[2]
        return re.findall(r"  File .*", last_thread)[:_STACK_LINES]

    def _follow(self, process: LoggedProcess) -> Iterator[Answer]:
        last_answer, is_running = time.monotonic(), True
        with open(self._folder / "answers", "rb") as answers:
            while is_running:
                time.sleep(0.05)
                is_late = time.monotonic() > last_answer + self._seconds + _GRACE_SECONDS
                is_running = process.is_running() and not is_late
                while True:
                    start = answers.tell()
                    try:
                        answer = pickle.load(answers)
                    except (EOFError, pickle.UnpicklingError):  # the next is not yet written whole
                        answers.seek(start)
                        break
                    yield answer
                    last_answer = time.monotonic()

    def _ending(self, status: int | None) -> str | None:
        if status is None or self.timed_out:
            return f"did not finish in {self._seconds:g} seconds"
        if status < 0:
            return f"was ended by signal {-status}: {signal.strsignal(-status)}"
        if error := self._read("error"):
            return f"raised {error}"
        return f"ended with status {status}" if status else None

    def _read(self, name: str) -> str:
        with suppress(OSError):
            return (self._folder / name).read_text(errors="replace")
        return ""


@contextmanager
def temporary_child(seconds: float) -> Iterator[Child]:
    """A child in the doctor's own environment and directory, so that relative paths hold."""
    # A child's own children get folders inside its folder, since it may be killed before them.
    parent = os.environ.get(_FOLDER_VARIABLE)
    with tempfile.TemporaryDirectory(
        prefix="lmcache-ascend-", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        yield Child(Path(folder), seconds, os.environ | {_FOLDER_VARIABLE: folder}, Path())


def _main() -> None:
    """The child's process. It keeps its own time, so as to say where it hung."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # an orphan would keep the device
    folder, seconds = Path(sys.argv[1]), float(sys.argv[2])
    with open(folder / "stacks", "w") as stacks, open(folder / "answers", "wb", 0) as answers:
        faulthandler.enable(stacks, all_threads=False)
        faulthandler.dump_traceback_later(seconds, exit=True, file=stacks)
        try:
            job = (folder / "job").read_bytes()
            (folder / "job").unlink()  # settings hold secrets
            for answer in pickle.loads(job)():
                answers.write(pickle.dumps(answer))
                faulthandler.dump_traceback_later(seconds, exit=True, file=stacks)
        except Exception as error:
            traceback.print_exc()
            (folder / "error").write_text(describe(error), errors="replace")
            os._exit(1)
        os._exit(0)  # a hung tier or the device's threads could hold up an orderly exit
