"""Proxies on loopback that make a real server slow or unwilling. They need no pytest."""

import contextlib
import http.client
import http.server
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

_HOST = "127.0.0.1"
_PIECE_BYTES = 256 << 10
_BURST_SECONDS = 0.01  # of idle time that a link makes up for, since a sleep always ends late


class _Proxy(socketserver.ThreadingTCPServer):
    """Listens on `port` from the first, until `close`."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, server_port: int, handler: type[socketserver.BaseRequestHandler]) -> None:
        super().__init__((_HOST, 0), handler)
        self.port, self.server_port = self.server_address[1], server_port
        self._sockets: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def in_front_of(self, url: str) -> str:
        """The server's `url`, with this proxy's port."""
        return url.replace(f"{_HOST}:{self.server_port}", f"{_HOST}:{self.port}")

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        _hang_up(*self._sockets.copy())

    def finish_request(self, request: Any, client_address: Any) -> None:
        self._sockets.add(request)
        with contextlib.suppress(OSError):  # either end may hang up
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            super().finish_request(request, client_address)
        self._sockets.discard(request)


class Link:
    """One direction of a `TcpProxy`, which all its connections share."""

    def __init__(self, bytes_per_second: float | None) -> None:
        self.bytes_per_second = bytes_per_second
        self.carried_bytes = 0
        self._free_at = 0.0
        self._lock = threading.Lock()

    def carry(self, size: int) -> None:
        """Returns when `size` more bytes have had their time on the link."""
        with self._lock:
            self.carried_bytes += size
            if not self.bytes_per_second:
                return
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _BURST_SECONDS) + size / self.bytes_per_second
            seconds = self._free_at - now
        time.sleep(max(0.0, seconds))


class TcpProxy(_Proxy):
    """Limits the bandwidth in each direction, delays each round trip, and counts both.

    A round trip begins when a client sends for the first time since the server did. So a long
    pipeline counts again if the server begins to answer before all of it has been sent.
    """

    def __init__(
        self, server_port: int, bytes_per_second: float | None = None, latency_seconds: float = 0.0
    ) -> None:
        self.to_server, self.to_client = Link(bytes_per_second), Link(bytes_per_second)
        self.latency_seconds = latency_seconds
        self.round_trips = 0
        self._lock = threading.Lock()
        super().__init__(server_port, _Relay)

    def begin_round_trip(self) -> None:
        with self._lock:
            self.round_trips += 1
        time.sleep(self.latency_seconds)


class _Relay(socketserver.BaseRequestHandler):
    server: TcpProxy

    def handle(self) -> None:
        self._is_awaiting_reply = False
        with socket.create_connection((_HOST, self.server.server_port)) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            arguments = upstream, self.request, self.server.to_client
            replies = threading.Thread(target=self._pump, args=arguments, daemon=True)
            replies.start()
            self._pump(self.request, upstream, self.server.to_server)
            replies.join()

    def _pump(self, source: socket.socket, target: socket.socket, link: Link) -> None:
        buffer, is_request = memoryview(bytearray(_PIECE_BYTES)), source is self.request
        with contextlib.suppress(OSError):
            while size := source.recv_into(buffer):
                if is_request and not self._is_awaiting_reply:
                    self.server.begin_round_trip()
                self._is_awaiting_reply = is_request
                link.carry(size)
                target.sendall(buffer[:size])
        _hang_up(source, target)


class Refusal(NamedTuple):
    status: int
    code: str  # S3's name for the error


class S3Proxy(_Proxy):
    """Passes plain HTTP on, except what `refuse` answers. Set its attributes at any time."""

    def __init__(self, server_port: int) -> None:
        self.refuse: Callable[[str, str], Refusal | None] = lambda method, path: None
        self.can_list = True  # if not, a missing object is a 403, as for a key without ListBucket
        self.requests: list[tuple[str, str]] = []  # the method and path of each, refused or not
        super().__init__(server_port, _S3Handler)


class _S3Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: S3Proxy

    def _answer(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionError("the client has gone")
        self.server.requests.append((self.command, self.path))
        if refusal := self.server.refuse(self.command, self.path):
            return self._refuse(refusal)
        upstream = http.client.HTTPConnection(_HOST, self.server.server_port)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            if reply.status == 404 and not self.server.can_list:
                return self._refuse(Refusal(403, "AccessDenied"))
            self._send(reply.status, dict(reply.getheaders()), reply.read())

    do_HEAD = do_GET = do_PUT = do_POST = do_DELETE = _answer

    def log_message(self, format: str, *arguments: Any) -> None:
        """`requests` is the log."""

    def _refuse(self, refusal: Refusal) -> None:
        self._send(refusal.status, {}, f"<Error><Code>{refusal.code}</Code></Error>".encode())

    def _send(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self.send_response_only(status)
        headers.pop("Transfer-Encoding", None)
        for name, value in ({"Content-Length": str(len(body))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _hang_up(*sockets: socket.socket) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
