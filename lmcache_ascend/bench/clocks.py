"""Clocks that stand still while the fake NPU's code runs. On a real NPU they are the plain ones.

The fake checks and queues each copy on the thread that submits it. That time says nothing of a real
driver's, and it grows with the number of copies, so it would count against OffloadingConnector.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from lmcache_ascend.testing import is_simulated

# What the connectors, vLLM and the rig call. Our own calls of ACL and of the kernel's launcher go
# through ctypes, whose share cannot be told from the fake's, so they are charged to us whole.
_FUNCTIONS = "current_device", "current_stream", "set_device", "stream", "synchronize"
_STREAM_METHODS = (
    *("__init__", "__enter__", "__exit__", "query", "synchronize"),
    *("record_event", "wait_event", "wait_stream"),
)
_EVENT_METHODS = "__init__", "elapsed_time", "query", "record", "synchronize", "wait"


class _Thread(threading.local):
    is_in_fake = False
    fake_seconds = 0.0


class _Process:
    fake_seconds = 0.0


_thread, _process = _Thread(), _Process()


def wall() -> float:
    """Seconds, less the calling thread's CPU time in the fake."""
    return time.perf_counter() - _thread.fake_seconds


def thread_cpu() -> float:
    return time.thread_time() - _thread.fake_seconds


def process_cpu() -> float:
    return time.process_time() - _process.fake_seconds


@contextmanager
def leaving_out_the_fake() -> Iterator[None]:
    """The clocks leave out only the calls that are made inside this `with` block."""
    with ExitStack() as patches:
        if is_simulated():
            npu = torch.npu
            for owner, names in (
                (npu, _FUNCTIONS),
                (npu.Stream, _STREAM_METHODS),
                (npu.Event, _EVENT_METHODS),
                (torch.ops._C_ascend, ["swap_blocks_batch"]),
            ):
                for name in names:
                    timed = _left_out(getattr(owner, name))
                    patches.enter_context(mock.patch.object(owner, name, timed))
            handle = property(_left_out(npu.Stream.npu_stream.fget))
            patches.enter_context(mock.patch.object(npu.Stream, "npu_stream", handle))
        yield


@contextmanager
def leaving_out_copies_and_sharing() -> Iterator[None]:
    """Also leaves out what only LMCache's ways call: torch's copies, and shared events."""
    with ExitStack() as patches:
        if is_simulated():
            from lmcache_ascend.testing.fake import shared_events

            for owner, names in (
                (torch.Tensor, ["copy_", "cpu", "tolist"]),
                (shared_events.Imported, ["count_recordings", "query", "synchronize"]),
                (shared_events.Recordings, ["export"]),
                (shared_events.Exporter, ["_handle_request_noblock", "process_request_thread"]),
            ):
                for name in names:
                    timed = _left_out(getattr(owner, name))
                    patches.enter_context(mock.patch.object(owner, name, timed))
        yield


def _left_out(function: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        if _thread.is_in_fake:
            return function(*args, **kwargs)
        start = time.thread_time()
        _thread.is_in_fake = True
        try:
            return function(*args, **kwargs)
        finally:
            _thread.is_in_fake = False
            seconds = time.thread_time() - start
            _thread.fake_seconds += seconds
            _process.fake_seconds += seconds

    return timed
