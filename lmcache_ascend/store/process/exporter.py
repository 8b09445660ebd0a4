"""Serves a store's `/metrics` and `/health` over HTTP, from a child process.

The child asks the store for its status as any client does. So an answer proves that the store's
main loop runs, and no HTTP client can take the store's interpreter lock or its file descriptors.
"""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

from cachetools.func import ttl_cache
from prometheus_client import CollectorRegistry, Metric, MetricsHandler

from lmcache_ascend.client import admin
from lmcache_ascend.config import StoreSettings
from lmcache_ascend.protocol.messages import Status
from lmcache_ascend.store.process import metrics

_ANSWER_SECONDS = 3.0  # a store that takes longer counts as stuck
_FRESH_SECONDS = 1.0
_SILENT_CLIENT_SECONDS = 10.0


def start(settings: StoreSettings, host: str, port: int) -> None:
    """Serves until the calling process ends. Raises OSError if it cannot listen.

    Call it before the store has threads, its lock or its pool, since the child inherits them.
    """
    with _Server(host, port, _Watcher(settings, os.getpid())) as server:
        multiprocessing.get_context("fork").Process(target=server.run, daemon=True).start()


class _Watcher:
    """Asks one store for its status, at most once in `_FRESH_SECONDS` however many want it."""

    def __init__(self, settings: StoreSettings, pid: int) -> None:
        self._settings, self._pid = settings, pid
        self._lock = threading.Lock()
        self._latest = ttl_cache(ttl=_FRESH_SECONDS)(self._ask)

    def status(self) -> Status | None:
        with self._lock:
            return self._latest()

    def collect(self) -> Iterator[Metric]:
        return metrics.families(self.status())

    def _ask(self) -> Status | None:
        try:
            status = admin.read_status(self._settings, _ANSWER_SECONDS)
        except OSError:
            return None
        # While this store starts or stops, one that an engine started may have the address.
        return status if status and status.foreground and status.pid == self._pid else None


class _Server(ThreadingTCPServer):
    """Not an `HTTPServer`, whose start waits for DNS to give the host's name."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, watcher: _Watcher) -> None:
        self.watcher = watcher
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        registry = CollectorRegistry()
        registry.register(watcher)
        super().__init__((host, port), _Handler.factory(registry))

    def run(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the store too
        threading.Thread(target=self.serve_forever, daemon=True).start()
        store = multiprocessing.parent_process()
        assert store is not None
        store.join()

    def handle_error(self, request: object, client_address: object) -> None:
        """Logs nothing for a client that has hung up, as a probe does when it times out."""
        if not isinstance(sys.exc_info()[1], ConnectionError):
            traceback.print_exc()


class _Handler(MetricsHandler):
    server: _Server
    timeout = _SILENT_CLIENT_SECONDS

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if path == "/metrics":
            super().do_GET()
        elif path != "/health":
            self._reply(HTTPStatus.NOT_FOUND, "there are only /metrics and /health")
        elif self.server.watcher.status():
            self._reply(HTTPStatus.OK, "ok")
        else:
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, "the store is starting, stopping or stuck")

    def _reply(self, code: HTTPStatus, text: str) -> None:
        self.send_response(code)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
