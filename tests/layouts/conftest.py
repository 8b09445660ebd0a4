import gc
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest


def _import_vllm():
    import lmcache_ascend.testing.rig  # noqa: F401  (the oldest releases do not import without it)
    from tests.layouts import startup

    startup.import_runner()
    gc.freeze()


def _answer(pipe, folder, function, args):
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
