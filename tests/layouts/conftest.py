import ctypes
import gc
import multiprocessing
import os
import signal
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.layouts.families import since
from tests.releases.stores import Store

_PR_SET_PDEATHSIG = 1
# A busy machine must not turn hits into misses.
_SETTINGS = {"LMCACHE_ASCEND_STRICT": "1", "LMCACHE_ASCEND_LOOKUP_TIMEOUT": "20"}


def _die_with_parent():
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _import_vllm():
    _die_with_parent()
    import lmcache_ascend.testing.rig  # noqa: F401  (the oldest releases do not import without it)
    from tests.layouts import startup

    startup.import_runner()
    gc.freeze()


def _answer(pipe, folder, function, args):
    _die_with_parent()
    os.chdir(folder)
    try:
        pipe.send((None, function(*args)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def _fork(*call):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_answer, args=(theirs, *call))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(600) else ("no answer in ten minutes", None)
    finally:
        child.kill()
        child.join()


@pytest.fixture(scope="package")
def template_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_vllm) as pool:
        yield pool


@pytest.fixture(scope="package")
def in_child(template_process, tmp_path_factory):
    """`in_child(function, *args)` calls it in a process that has imported vLLM and done no more.

    vllm-ascend patches vLLM, and keeps its first configuration in globals.
    """

    def call(function, *args):
        folder = tmp_path_factory.mktemp("child")
        error, result = template_process.submit(_fork, folder, function, args).result()
        if error:
            pytest.fail(error, pytrace=False)
        return result

    return call


@pytest.fixture(scope="package")
def store():
    with closing(Store()) as running:
        yield running


@pytest.fixture
def start(store, npu):
    """`start(**options)` gives a rig on an empty store, which afterwards must hold nothing."""
    from lmcache_ascend.testing.rig import Rig

    store.clear()
    with ExitStack() as running:

        def start(*connector, **options):
            if not since("0.18"):
                options["swap_space"] = 0  # its default for eight ranks is 32 GiB
            if not since("0.11"):
                options["worker_cls"] = "lmcache_ascend.integration.vllm.ascend_0_9_2.Worker"
            return running.enter_context(Rig(*connector, environ=store.env | _SETTINGS, **options))

        yield start
    store.wait_until_idle()
    gc.collect()  # a rig's caches hang in cycles
