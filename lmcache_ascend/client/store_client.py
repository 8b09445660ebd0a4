"""An engine's connection to the host store. Light to import: no torch and no LMCache."""

import contextlib
import os
import select
import socket
import threading
import time
import weakref

import msgspec

from lmcache_ascend.client.address import Address, store_identity
from lmcache_ascend.client.launcher import connect_or_start
from lmcache_ascend.client.recipe import Recipe
from lmcache_ascend.config import StoreSettings
from lmcache_ascend.config.tiers import tier_specs
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import (
    NO_FD,
    Hello,
    Lookup,
    Lost,
    Message,
    NoOffset,
    ProtocolError,
    Report,
    Reserve,
    Reserved,
    Welcome,
)

__all__ = ["StoreClient", "store_identity"]

_FIRST_RETRY_SECONDS = 0.05
_LAST_RETRY_SECONDS = 30.0
_MAX_UNSENT_BYTES = 16 << 20


class _Wakeup:
    """A descriptor that one thread makes readable to end another's wait."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self.fd).atexit = False

    def set(self) -> None:
        os.eventfd_write(self.fd, 1)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.fd)


class StoreClient:
    """A `Channel` over the store's socket.

    `send` and `receive` do their own I/O. A thread does the rest: it connects, starts a store if
    there is none, sends what a full socket did not take, and notices when the store has gone.
    """

    def __init__(self, settings: StoreSettings, hello: Hello, workers: int) -> None:
        """Returns at once. A store that it starts has a pool for this many workers."""
        self._settings = settings
        self._wanted = Recipe.of(settings, settings.pool_bytes(workers), hello.device_bytes)
        self._recipe = self._wanted  # of the last store that answered, once one has
        tiers = tier_specs(settings)
        self._hello = msgspec.structs.replace(
            hello,
            pool_bytes=self._wanted.pool_bytes or 0,
            tiers=tuple(tier.description for tier in tiers),
            places=tuple(tier.place for tier in tiers),
        )
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._reader = wire.FrameReader(wire.MAX_ANSWER_BYTES)
        self._unsent = bytearray()
        self._inbox: list[Message] = []
        self._welcome: Welcome | None = None  # in the inbox, with a descriptor that is still ours
        # Set once the caller has the Welcome, and so knows which store answers.
        self._online = False
        self._closed = False
        self._receiver_wakeup, self._thread_wakeup = _Wakeup(), _Wakeup()
        self._arrivals = select.epoll()
        self._arrivals.register(self._receiver_wakeup.fd, select.EPOLLIN)
        _clients.add(self)
        threading.Thread(target=self._keep_connected, name="lmcache-store", daemon=True).start()

    def send(self, message: Message) -> None:
        data = wire.frame(message)
        with self._lock:
            if not self._online:
                return
            is_behind = len(self._unsent) > _MAX_UNSENT_BYTES
            # Messages that give memory back are small, and are never dropped.
            if len(data) > wire.MAX_REQUEST_BYTES or (
                is_behind and isinstance(message, Lookup | Reserve | Report)
            ):
                if isinstance(message, Reserve):
                    self._deliver(
                        Reserved(message.ticket, [NoOffset.NO_ROOM] * len(message.objects))
                    )
                return
            was_empty = not self._unsent
            self._unsent += data
            if was_empty:
                self._flush()
                if self._unsent:
                    self._thread_wakeup.set()

    def receive(self, timeout: float = 0.0) -> list[Message]:
        events = self._arrivals.poll(max(timeout, 0), 2)
        if not events:
            return []
        deadline = time.monotonic() + timeout
        while True:
            was_woken = any(fd == self._receiver_wakeup.fd for fd, _ in events)
            with self._lock:
                if was_woken:
                    self._receiver_wakeup.clear()
                if self._online:
                    self._read()
                messages, self._inbox = self._inbox, []
                if self._welcome and self._socket:
                    self._welcome, self._online = None, True
                    self._arrivals.register(self._socket, select.EPOLLIN)
            if messages or was_woken or not events:
                return messages
            events = self._arrivals.poll(max(deadline - time.monotonic(), 0), 2)

    def wake(self) -> None:
        self._receiver_wakeup.set()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._flush()
            self._hang_up()
        self._thread_wakeup.set()
        self._receiver_wakeup.set()

    # The caller of these methods holds the lock.

    def _deliver(self, message: Message) -> None:
        self._inbox.append(message)
        self._receiver_wakeup.set()

    def _flush(self) -> None:
        if self._socket and self._unsent:
            with contextlib.suppress(OSError):  # full; or broken, which the thread will see
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]

    def _read(self) -> None:
        """Moves what has arrived to the inbox, and ends the connection if the store has."""
        while self._socket:
            try:
                data = self._socket.recv(wire.READ_BYTES)
                messages = self._reader.feed(data) if data else [Lost("the store has gone")]
            except BlockingIOError:
                return
            except (OSError, ProtocolError) as error:
                data, messages = b"", [Lost(f"the store has gone: {error}")]
            self._inbox += messages
            if messages and isinstance(messages[-1], Lost):
                self._hang_up()
                self._receiver_wakeup.set()
                self._thread_wakeup.set()
            if len(data) < wire.READ_BYTES:
                return

    def _hang_up(self) -> None:
        if self._welcome:
            self._inbox.remove(self._welcome)
            os.close(self._welcome.pool_fd)
        if self._socket:
            if self._online:
                self._arrivals.unregister(self._socket)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # the thread's poll would keep it open
            self._socket.close()
        self._socket, self._welcome, self._online = None, None, False
        self._unsent.clear()

    # The rest runs on the client's thread.

    def _keep_connected(self) -> None:
        pause, last_reason = _FIRST_RETRY_SECONDS, None
        while not self._closed:
            try:
                if self._join():
                    self._watch()
                    pause, last_reason = _FIRST_RETRY_SECONDS, None
                else:
                    pause = min(2 * pause, 1.0)
            except Exception as error:
                with self._lock:
                    self._hang_up()
                    # A store that was just leaving resets the connection, which is no news.
                    is_news = pause > _FIRST_RETRY_SECONDS or not isinstance(error, ConnectionError)
                    if is_news and str(error) != last_reason and not self._closed:
                        last_reason = str(error)
                        self._deliver(Lost(f"no store: {error}"))
                pause = min(4 * pause, _LAST_RETRY_SECONDS)
            self._thread_wakeup.clear()
            if not self._closed:
                self._wait(timeout=pause)

    def _join(self) -> bool:
        """Connects and waits for the Welcome, however long the store takes."""
        address = Address.of(self._settings)
        connection = connect_or_start(self._recipe)
        if connection is None:
            return False
        with self._lock:
            self._socket, self._reader = connection, wire.FrameReader(wire.MAX_ANSWER_BYTES)
            self._unsent += wire.frame(self._hello)
            self._flush()
            if self._closed:
                self._hang_up()
        fds: list[int] = []
        try:
            messages: list[Message] = []
            while not messages:
                if self._closed:
                    return False
                self._wait(connection.fileno(), select.POLLIN)
                with contextlib.suppress(BlockingIOError):
                    data, new_fds, _, _ = socket.recv_fds(connection, wire.READ_BYTES, 1)
                    fds += new_fds
                    if not data:
                        raise ConnectionResetError
                    messages = self._reader.feed(data)
            self._accept(messages, fds)
            return True
        except ConnectionResetError:
            log = address.file("log")
            raise ConnectionError(f"the store ended before it was ready: see {log}") from None
        finally:
            for fd in fds:
                os.close(fd)

    def _accept(self, messages: list[Message], fds: list[int]) -> None:
        answer, *following = messages
        if not isinstance(answer, Welcome) or not fds:
            raise OSError(answer.reason if isinstance(answer, Lost) else "the store sent no pool")
        notes = answer.notes
        if answer.recipe is not None:
            self._recipe = Recipe.loads(answer.recipe, self._settings)
            notes += tuple(self._recipe.differences(self._wanted))
        elif answer.has_lower_tiers and not self._hello.tiers:
            raise OSError(
                "the running store is an earlier release's, and would write this engine's KV to "
                "lower tiers that its settings do not name. Restart that store from this release, "
                "or set LMCACHE_ASCEND_STORE to another name"
            )
        with self._lock:
            if not self._closed:
                os.set_inheritable(fds[0], False)
                self._welcome = msgspec.structs.replace(
                    answer, notes=notes, pool_fd=fds.pop(0), recipe=None
                )
                self._deliver(self._welcome)
                self._inbox += following

    def _watch(self) -> None:
        """Returns when the connection has ended."""
        while True:
            with self._lock:
                if not self._socket:
                    return
                self._flush()
                fd = self._socket.fileno()
                events = select.POLLRDHUP | (select.POLLOUT if self._unsent else 0)
            if self._wait(fd, events) & ~select.POLLOUT:
                with self._lock:
                    self._read()

    def _wait(self, fd: int = NO_FD, events: int = 0, timeout: float | None = None) -> int:
        """Waits for a wake-up or for these events, and returns those that came."""
        poller = select.poll()
        poller.register(self._thread_wakeup.fd, select.POLLIN)
        if fd != NO_FD:
            poller.register(fd, events)
        ready = dict(poller.poll(None if timeout is None else timeout * 1000))
        self._thread_wakeup.clear()
        return ready.get(fd, 0)

    def _close_after_fork(self) -> None:
        """In a forked child, whose copy of the socket would keep a dead parent's leases alive."""
        if self._socket:
            self._socket.close()
        if self._welcome:
            os.close(self._welcome.pool_fd)
        self._lock, self._arrivals = threading.Lock(), select.epoll()
        self._receiver_wakeup, self._thread_wakeup = _Wakeup(), _Wakeup()
        self._socket, self._welcome, self._online, self._closed = None, None, False, True
        self._inbox = []


def _close_all_after_fork() -> None:
    for client in _clients:
        client._close_after_fork()


_clients: "weakref.WeakSet[StoreClient]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_all_after_fork)
