"""The process in which the doctor runs whatever may crash or hang."""

import os
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from lmcache_ascend.cli.doctor.child import temporary_child
from lmcache_ascend.testing.store import is_running, wait_until

pytestmark = pytest.mark.slow


def answer_and_raise():
    yield from (bytes(8 << 20), Path.cwd())
    raise ValueError("no")


def answer_slowly(count):
    for number in range(count):
        time.sleep(0.5)
        yield number


def hang():
    yield os.getpid()
    time.sleep(600)


def die_with_a_child():
    with temporary_child(600) as child:
        for pid in child.run(hang):
            yield pid
            os.kill(os.getpid(), signal.SIGKILL)


def test_answers_outlast_an_error_and_relative_paths_hold():
    with temporary_child(600) as child:
        assert list(child.run(answer_and_raise)) == [bytes(8 << 20), Path.cwd()]
    assert child.ending == "raised ValueError: no"


def test_each_answer_gets_the_whole_time():
    with temporary_child(4) as child:
        assert list(child.run(partial(answer_slowly, 9))) == list(range(9))
    assert child.ending is None


def test_neither_a_child_nor_its_files_outlive_its_parent(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with temporary_child(600) as child:
        (pid,) = child.run(die_with_a_child)
    assert child.ending == "was ended by signal 9: Killed"
    wait_until(lambda: not is_running(pid), "the end of the orphan")
    assert not list(tmp_path.iterdir())
