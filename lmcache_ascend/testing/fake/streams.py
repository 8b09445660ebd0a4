"""Streams and events over the emulated runtime, which runs nothing until something waits for it.

As in torch_npu, what torch submits first sits in a task queue for its device. It reaches the
runtime when `Stream.npu_stream` is read, or when something waits or polls. A raw ACL call made
with a handle that was read earlier therefore overtakes it.
"""

import contextlib
import ctypes
import itertools
import os
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lmcache_ascend.testing import emulator
from lmcache_ascend.testing.fake import acl, shared_events

Work = Callable[[], object]

# Like torch_npu, `Stream()` hands out this many in rotation, so two may turn out to be one.
# Those with a negative priority are a second pool of the same size.
_POOL_SIZE = 32
_EVENT_FLAGS = 3  # can be waited for, polled and recorded again

_lib = acl.runtime.lib
_lock = threading.RLock()
counters: Counter[str] = Counter()


class _Device:
    def __init__(self) -> None:
        self.tasks: deque[Work] = deque()
        self.handles: dict[int, int] = {}  # by stream id; 0 is the default stream
        firsts = 1, 1 + _POOL_SIZE
        self.pools = [itertools.cycle(range(first, first + _POOL_SIZE)) for first in firsts]
        self.spare_events: list[int] = []

    def submit(self, task: Work) -> None:
        self.tasks.append(task)
        if not _TASK_QUEUE_ENABLED:
            self.flush()

    def flush(self) -> None:
        with _lock:
            while self.tasks:
                self.tasks.popleft()()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current: dict[int, Stream] = {}
        self.entered: list[tuple[int, Stream]] = []


_TASK_QUEUE_ENABLED = os.environ.get("TASK_QUEUE_ENABLE") != "0"
_devices: defaultdict[int, _Device] = defaultdict(_Device)
_thread = _Thread()
_queued: dict[int, tuple[int, Work]] = {}
_tickets = itertools.count(1)
_failures: dict[int, BaseException] = {}  # by stream handle


@emulator.Callback
def _run_queued(ticket: int) -> None:
    handle, work = _queued.pop(ticket)
    try:
        # The work runs on whichever thread waits, and must not inherit that thread's torch modes.
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            work()
    except BaseException as error:
        _failures.setdefault(handle, error)


def _raise_failure(handle: int | None) -> None:
    if _failures and handle is not None and (error := _failures.pop(handle, None)):
        if not isinstance(error, Exception):
            raise error
        raise RuntimeError(f"an operator queued earlier failed: {error}") from error


def _create(index: int, function: str, *args: int) -> int:
    handle = ctypes.c_void_p()
    acl.call(index, function, ctypes.byref(handle), *args)
    assert handle.value is not None
    return handle.value


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, stream_id: int | None = None) -> None:
        self.device_index = index = acl.device_index(device)
        self.device = torch.device("npu", index)
        self._probe: Event | None = None
        with _lock:
            self._device = _devices[index]
            pool = self._device.pools[priority < 0]
            self.stream_id = next(pool) if stream_id is None else stream_id
            if self.stream_id not in self._device.handles:
                self._device.handles[self.stream_id] = _create(index, "aclrtCreateStream")
        self._handle = self._device.handles[self.stream_id]

    @property
    def npu_stream(self) -> int:
        self._device.flush()
        return self._handle

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        acl.call(self.device_index, "aclrtSynchronizeStream", self.npu_stream)
        _raise_failure(self._handle)

    def query(self) -> bool:
        self._probe = self._probe or self.record_event()
        if not self._probe.query():
            return False
        self._probe = None
        self.drain()
        return True

    def __enter__(self) -> "Stream":
        _thread.entered.append((acl.current_device(), current_stream(self.device_index)))
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        device, previous = _thread.entered.pop()
        set_stream(previous)
        acl.set_device(device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self._handle == other._handle

    def __hash__(self) -> int:
        return self._handle

    # The rest is for the fake's own use; the real class does not have it.

    def submit(self, function: str, *args: Any) -> None:
        """Queues an ACL call whose last argument is the stream."""
        self._device.submit(partial(acl.call, self.device_index, function, *args, self._handle))

    def enqueue(self, work: Work) -> None:
        """Queues a function that works on host views. Its tensors stay alive until it has run."""
        ticket = next(_tickets)
        _queued[ticket] = self._handle, work
        self._device.submit(partial(_lib.emu_enqueue, self._handle, _run_queued, ticket))

    def drain(self) -> None:
        """Runs what is queued, for an operator that needs it. Not counted as a wait by the host."""
        acl.check("emu_drain", self.npu_stream)
        _raise_failure(self._handle)

    @property
    def moves_bytes(self) -> bool:
        return self.stream_id == 0 or not acl.runtime.get("no_bytes")


class Event:
    def __init__(
        self,
        *device: Any,
        enable_timing: bool = False,
        interprocess: bool = False,
        **unused: object,
    ) -> None:
        self._recordings = shared_events.Recordings() if interprocess else None
        self._stream: Stream | None = None
        self._handle = 0
        self._reached_at: list[float] | None = [0.0] if enable_timing else None

    def __del__(self) -> None:
        if self._stream is not None:
            self._stream._device.spare_events.append(self._handle)

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        index = stream.device_index
        if self._stream is not None and self._stream.device_index != index:
            raise RuntimeError("Event device does not match recording stream's device")
        # Another process may still wait for an earlier recording, so each has its own ACL event.
        if self._stream is None or self._recordings is not None:
            with _lock:
                spare = stream._device.spare_events
                create = partial(_create, index, "aclrtCreateEventExWithFlag", _EVENT_FLAGS)
                self._handle = spare.pop() if spare else create()
        self._stream = stream
        if (reached_at := self._reached_at) is not None:
            stream.enqueue(lambda: reached_at.__setitem__(0, time.perf_counter()))
        stream.submit("aclrtRecordEvent", self._handle)
        if self._recordings is not None:
            stream._device.flush()
            self._recordings.made.append((index, self._handle))

    def ipc_handle(self) -> bytes:
        if self._recordings is None:
            raise RuntimeError("Only an event created with interprocess=True has an IPC handle")
        return self._recordings.export()

    @classmethod
    def from_ipc_handle(cls, device: Any, handle: bytes) -> "Event":
        return _ImportedEvent(handle)

    def wait(self, stream: Stream | None = None) -> None:
        if self._stream is None:
            return
        stream = stream or current_stream()
        wait = partial(
            acl.call, stream.device_index, "aclrtStreamWaitEvent", stream._handle, self._handle
        )
        if stream._device is self._stream._device:
            stream._device.submit(wait)
        else:
            stream._device.flush()
            self._stream._device.flush()
            wait()

    def synchronize(self) -> None:
        self._ask("aclrtSynchronizeEvent")

    def query(self) -> bool:
        complete = ctypes.c_int(1)
        self._ask("aclrtQueryEventStatus", ctypes.byref(complete))
        return complete.value == 1

    def elapsed_time(self, end_event: "Event") -> float:
        if self._reached_at is None or end_event._reached_at is None:
            raise RuntimeError("Both events must be created with enable_timing=True")
        self.synchronize()
        end_event.synchronize()
        return (end_event._reached_at[0] - self._reached_at[0]) * 1e3

    def _ask(self, function: str, *args: Any) -> None:
        if self._stream is not None:
            self._stream._device.flush()
            acl.call(self._stream.device_index, function, self._handle, *args)
            _raise_failure(self._stream._handle)


class _ImportedEvent(Event):
    def __init__(self, handle: bytes) -> None:
        super().__init__()
        self._theirs = shared_events.Imported(handle)

    def record(self, stream: Stream | None = None) -> None:
        raise NotImplementedError("the fake NPU cannot record another process's event")

    def wait(self, stream: Stream | None = None) -> None:
        if count := self._theirs.count_recordings():
            (stream or current_stream()).enqueue(partial(self._theirs.synchronize, count - 1))

    def synchronize(self) -> None:
        self._theirs.synchronize()

    def query(self) -> bool:
        return self._theirs.query()


def default_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def current_stream(device: Any = None) -> Stream:
    index = acl.device_index(device)
    if index not in _thread.current:
        _thread.current[index] = default_stream(index)
    return _thread.current[index]


def set_stream(stream: Stream) -> None:
    acl.set_device(stream.device_index)
    _thread.current[stream.device_index] = stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
    return stream or contextlib.nullcontext()


def synchronize(device: Any = None) -> None:
    index = acl.device_index(device)
    _devices[index].flush()
    acl.call(index, "aclrtSynchronizeDevice")
    for handle in list(_devices[index].handles.values()):
        _raise_failure(handle)


def flush() -> None:
    for device in list(_devices.values()):
        device.flush()


def reset() -> None:
    """Runs all that is queued, forgets its failures, and returns to the default streams."""
    for index, device in list(_devices.items()):
        while device.tasks:
            with contextlib.suppress(RuntimeError):
                device.flush()
        for handle in list(device.handles.values()):
            with contextlib.suppress(RuntimeError):
                acl.call(index, "aclrtSynchronizeStream", handle)
    _lib.emu_recover()
    _failures.clear()
    _thread.current.clear()
