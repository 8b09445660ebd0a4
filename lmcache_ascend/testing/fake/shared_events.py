"""Lets another process wait for an event of this one.

Queued work runs only when something waits for it, so the importer asks the exporter over a Unix
socket, and a thread of the exporter's then runs the work. An importer that does not ask finds the
work undone.
"""

import ctypes
import functools
import itertools
import os
import socket
import socketserver
import struct
import threading
import uuid
import weakref

from lmcache_ascend.testing.fake import acl

_COUNT, _QUERY, _SYNCHRONIZE = range(3)
_HANDLE = struct.Struct("16sq")  # the exporter's name, and the event's number there
_QUESTION = struct.Struct("qqq")  # the event's number, what is asked, and about which recording


class Recordings:
    """Each recording of one event, as its device and an ACL event of its own."""

    def __init__(self) -> None:
        self._number = next(_numbers)
        self.made: list[tuple[int, int]] = []

    def export(self) -> bytes:
        """Returns a handle for `Imported`, which is valid while this object lives."""
        _exported[self._number] = self
        with _lock:
            return _HANDLE.pack(_listen(os.getpid()), self._number)

    def answer(self, question: int, recording: int) -> int:
        if question == _COUNT:
            return len(self.made)
        complete = ctypes.c_int(1)
        if self.made:
            device, event = self.made[recording]
            if question == _QUERY:
                acl.call(device, "aclrtQueryEventStatus", event, ctypes.byref(complete))
            else:
                acl.call(device, "aclrtSynchronizeEvent", event)
        return complete.value


class Imported:
    """Another process's event. Using it after that process has dropped it is an error."""

    def __init__(self, handle: bytes) -> None:
        if len(handle) != _HANDLE.size:
            raise RuntimeError("This is not the IPC handle of an event")
        self._exporter, self._number = _HANDLE.unpack(handle)

    def count_recordings(self) -> int:
        return self._ask(_COUNT, 0)

    def query(self) -> bool:
        return self._ask(_QUERY, -1) == 1

    def synchronize(self, recording: int = -1) -> None:
        self._ask(_SYNCHRONIZE, recording)

    def _ask(self, question: int, recording: int) -> int:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(_address(self._exporter))
                connection.sendall(_QUESTION.pack(self._number, question, recording))
                reply = connection.recv(4096).decode()
        except ConnectionError:
            reply = ""
        if not reply.isdigit():
            raise RuntimeError(reply or "The process that exported this event has ended")
        return int(reply)


class _Answer(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        number, question, recording = _QUESTION.unpack(self.request.recv(_QUESTION.size))
        try:
            reply = str(_exported[number].answer(question, recording))
        except KeyError:
            reply = "The process that exported this event has destroyed it"
        except RuntimeError as error:
            reply = str(error)
        self.request.sendall(reply.encode())


class Exporter(socketserver.ThreadingUnixStreamServer):
    """Answers each question on its own thread, since the work of one may wait for another."""

    daemon_threads = True


_numbers = itertools.count()
_exported: weakref.WeakValueDictionary[int, Recordings] = weakref.WeakValueDictionary()
_lock = threading.Lock()


@functools.cache  # by process, since a forked child has none of its parent's threads
def _listen(pid: int) -> bytes:
    name = uuid.uuid4().bytes
    server = Exporter(_address(name), _Answer)
    threading.Thread(target=server.serve_forever, name="fake-npu-events", daemon=True).start()
    return name


def _address(name: bytes) -> str:
    return f"\0fake-npu-{name.hex()}"  # an abstract address leaves no file behind
