"""Carries messages between sockets and the store's logic, on one thread that never blocks."""

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from lmcache_ascend.log import get_logger
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import Changed, Lost, ProtocolError, StepDown, Welcome
from lmcache_ascend.store.outbox import Outgoing
from lmcache_ascend.store.process.acceptor import Acceptor
from lmcache_ascend.store.store import Store

logger = get_logger(__name__)

_FIRST_CLIENT_SECONDS = 5.0
_LINGER_SECONDS = 0.2
_PINNED_LINGER_SECONDS = 1800.0  # for a large model's engine to start again
_MAX_UNSENT_BYTES = 16 << 20


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    reader: wire.FrameReader
    unsent: bytearray = field(default_factory=bytearray)
    events: int = select.EPOLLIN
    is_open: bool = True


class Server:
    def __init__(self, store: Store, pool_fd: int, listener: socket.socket, wake_fd: int) -> None:
        """Each client gets `pool_fd` with its `Welcome`. A write to `wake_fd` causes a tick."""
        self._pool_fd = pool_fd
        self._should_step_down = False
        self._store, self._wake_fd = store, wake_fd
        self._connections: dict[int, _Connection] = {}
        self._poller = select.epoll()
        self._acceptor = Acceptor(listener, self._poller)
        self._poller.register(wake_fd, select.EPOLLIN)

    def serve(self, until: Callable[[], bool]) -> None:
        """Returns once `until()` is true, or, unless in the foreground, after the last client.

        While some prefix is pinned, it first waits for an engine to come back.
        """
        leave_time = time.monotonic() + _FIRST_CLIENT_SECONDS
        while not (until() or self._should_step_down):
            is_wanted = self._store.is_wanted
            deadline = leave_time + (_PINNED_LINGER_SECONDS if self._store.pins else 0)
            if not is_wanted and time.monotonic() >= deadline:
                return
            self._step(None if is_wanted else deadline)
            if is_wanted:
                leave_time = time.monotonic() + _LINGER_SECONDS

    def finish_writes(self, seconds: float) -> None:
        """Takes no new client, and waits up to `seconds` for the writes to lower tiers.

        The clients that are connected are still answered, since they hold leases and reservations.
        """
        self._acceptor.close()
        self._store.lower.writer.stop()
        deadline = time.monotonic() + seconds
        while self._store.lower.is_writing and time.monotonic() < deadline:
            self._step(deadline)

    def _step(self, until: float | None) -> None:
        self._acceptor.resume_if_due()
        deadline = self._store.next_deadline()
        until = min(filter(None, (until, deadline, self._acceptor.resume_time)), default=None)
        events = self._poller.poll(None if until is None else max(0, until - time.monotonic()))
        if len(events) > 1:
            # Ranks go first: a lookup should see the Reserve or Commit that was sent before it.
            events.sort(key=lambda event: not self._is_rank(event[0]))
        is_due = deadline is not None and time.monotonic() >= deadline
        for fd, event in events:
            if connection := self._connections.get(fd):
                if event & select.EPOLLOUT:
                    self._flush(connection)
                if event & ~select.EPOLLOUT:
                    self._read(connection)
            elif fd == self._wake_fd:
                os.eventfd_read(fd)
                is_due = True
            elif fd == self._acceptor.fd:
                self._accept()
        if is_due:
            self._send(self._store.tick())

    def _is_rank(self, fd: int) -> bool:
        session = self._store.engines.sessions.get(self._connections.get(fd))
        return session is not None and session.rank is not None

    def _accept(self) -> None:
        if (accepted := self._acceptor.accept()) is None:
            return
        with contextlib.suppress(OSError):
            accepted.setblocking(False)
            reader = wire.FrameReader(wire.MAX_REQUEST_BYTES)
            self._connections[accepted.fileno()] = _Connection(accepted, reader)
            self._poller.register(accepted, select.EPOLLIN)

    def _read(self, connection: _Connection) -> None:
        try:
            data = connection.socket.recv(wire.READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        try:
            for message in connection.reader.feed(data):
                if isinstance(message, StepDown):
                    self._should_step_down |= not self._store.foreground
                else:
                    self._send(self._store.handle(connection, message))
        except ProtocolError as error:
            logger.warning("closing a connection: %s", error)
            self._send([Outgoing(connection, Lost(f"the store refused a message: {error}"))])
            data = b""
        if not data:
            connection.is_open = False
            del self._connections[connection.socket.fileno()]
            self._poller.unregister(connection.socket)
            connection.socket.close()
            self._send(self._store.disconnect(connection))

    def _send(self, outgoing: list[Outgoing]) -> None:
        for each in outgoing:
            connection, message = each.connection, each.message
            assert isinstance(connection, _Connection)
            is_behind = len(connection.unsent) > _MAX_UNSENT_BYTES
            if not connection.is_open or (is_behind and isinstance(message, Changed)):
                continue
            data = wire.frame(message)
            if isinstance(message, Welcome) and not connection.unsent:
                with contextlib.suppress(OSError):
                    data = data[socket.send_fds(connection.socket, [data], [self._pool_fd]) :]
            connection.unsent += data
            self._flush(connection)

    def _flush(self, connection: _Connection) -> None:
        unsent = connection.unsent
        try:
            del unsent[: connection.socket.send(unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            unsent.clear()  # the client has gone, but what it sent is still to be read
        # A client that does not read its answers is not heard until it does.
        events = select.EPOLLIN if len(unsent) <= 2 * _MAX_UNSENT_BYTES else 0
        events |= select.EPOLLOUT if unsent else 0
        if events != connection.events:
            connection.events = events
            self._poller.modify(connection.socket, events)
