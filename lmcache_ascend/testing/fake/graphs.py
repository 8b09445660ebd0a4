"""The fake's graphs. A capture records the work that its thread submits; a replay queues it again.

As on hardware, a replay runs none of the model's Python, and uses the memory and the host values of
the capture. Unlike hardware, the work also runs during the capture, since only that gives shapes.
"""

import contextlib
import threading
from collections.abc import Iterator

from lmcache_ascend.testing.fake import acl, streams
from lmcache_ascend.testing.fake.streams import Event, Stream, Work


class Tasks(list[Work]):
    """Work in the order in which it was submitted, on whichever stream."""

    def __call__(self) -> None:
        for task in self:
            task()


class _Recording(Tasks):
    """A whole graph's work."""

    def __init__(self) -> None:
        self.events: list[ExternalEvent] = []  # a replay waits for these
        self.has_collective = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recording: _Recording | None = None
        self.group: Tasks | None = None  # the task group being captured within it
        self.updating: Tasks | None = None
        self.awaited: tuple[Stream, _Recording] | None = None  # a replay that other ranks wait for


_thread = _Thread()


def is_capturing() -> bool:
    return _thread.recording is not None


def record(work: Work) -> None:
    (_recording() if _thread.group is None else _thread.group).append(work)


def record_collective(work: Work) -> None:
    record(work)
    _recording().has_collective = True


def _recording() -> _Recording:
    if _thread.recording is None:
        raise RuntimeError("no graph is being captured")
    return _thread.recording


def _run_awaited_replay() -> None:
    """Runs a replay with a collective as soon as it can run, and not when something waits for it.

    An idle rank never waits for its dummy batch, so the other ranks would wait for ever.
    """
    if _thread.awaited is not None:
        stream, recording = _thread.awaited
        if all(event.is_recorded for event in recording.events):
            _thread.awaited = None
            stream.drain()


def submit(stream: Stream, work: Work) -> None:
    """Queues work, which a capture records too. During an update, it only goes into the graph."""
    if _thread.updating is not None:
        _thread.updating.append(work)
        return
    if is_capturing():
        record(work)
    stream.enqueue(work)


def refuse_to_capture(what: str) -> None:
    """Raises during a capture. Call it for work that a replay would otherwise silently omit."""
    if is_capturing():
        raise NotImplementedError(f"the fake NPU cannot capture {what} in a graph")


class NPUGraph:
    def __init__(self) -> None:
        self._recorded: _Recording | None = None

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        assert capture_error_mode == "global", capture_error_mode
        if is_capturing():
            raise RuntimeError("a graph is being captured already")
        if not streams.current_stream().stream_id:
            raise RuntimeError("NPU graphs must be captured on a non-default stream")
        _thread.recording = _Recording()
        acl.runtime.set(capturing=1)

    def capture_end(self) -> None:
        acl.runtime.set(capturing=0)
        self._recorded, _thread.recording, _thread.group = _recording(), None, None
        streams.synchronize()  # runs the capture's own work now, and not at some later wait

    def replay(self) -> None:
        if self._recorded is None:
            raise RuntimeError("Called NPUGraph::replay without a preceding successful capture")
        submit(streams.current_stream(), self._recorded)
        if self._recorded.has_collective:
            _thread.awaited = streams.current_stream(), self._recorded
            _run_awaited_replay()

    def reset(self) -> None:
        self._recorded = None


@contextlib.contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: object = None,
    stream: Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    streams.synchronize()
    with stream or Stream():
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            npu_graph.capture_end()


# A task group is a part of a graph that can be replaced later. That is how attention, which takes
# its sequence lengths from the host, gets new lengths for each replay.


def graph_task_group_begin(stream: Stream) -> None:
    group = Tasks()
    record(group)
    _thread.group = group


def graph_task_group_end(stream: Stream) -> Tasks:
    group, _thread.group = _thread.group, None
    assert group is not None, "no task group was begun"
    return group


def graph_task_update_begin(stream: Stream, handle: Tasks) -> None:
    stream.drain()  # an earlier replay that this stream waits for must run with the old tasks
    handle.clear()
    _thread.updating = handle


def graph_task_update_end(stream: Stream) -> None:
    _thread.updating = None


class ExternalEvent(Event):
    """Holds a replay back until the host has updated a task group, and recorded this event."""

    is_recorded = False

    def record(self, stream: Stream | None = None) -> None:
        refuse_to_capture("the record of an ExternalEvent")
        self.is_recorded = True
        super().record(stream)
        _run_awaited_replay()

    def wait(self, stream: Stream | None = None) -> None:
        if is_capturing():
            record(self._require_a_record)
            _recording().events.append(self)
        else:
            super().wait(stream)

    def reset(self, stream: Stream | None = None) -> None:
        submit(stream or streams.current_stream(), lambda: setattr(self, "is_recorded", False))

    def _require_a_record(self) -> None:
        if not self.is_recorded:
            raise RuntimeError("the graph would wait for ever: nothing recorded its ExternalEvent")
