"""A real host store that outlives the rigs which use it."""

import contextlib
import os
import signal
import time

from lmcache_ascend.config import load_settings
from lmcache_ascend.store import protocol, wire
from lmcache_ascend.store.address import Address
from lmcache_ascend.store.client import StoreClient


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


class Store:
    def __init__(self, folder):
        self.environ = {
            "LMCACHE_ASCEND_STORE_DIR": str(folder),
            "LMCACHE_MAX_LOCAL_CPU_SIZE": "0.125",
            "LMCACHE_ASCEND_STRICT": "1",
            "LMCACHE_ASCEND_LOOKUP_TIMEOUT": "20",  # a busy machine must not turn hits into misses
            "LMCACHE_ASCEND_TIER_TIMEOUT": "0.01",
            "LMCACHE_ASCEND_CONSUMER_SAVES": "1",
        }
        self._settings = load_settings(environ=self.environ)

    def __enter__(self):
        self._client = StoreClient(self._settings, protocol.Hello("tests", "none"), 1)
        (welcome,) = wait_until(self._client.receive, 120)
        assert isinstance(welcome, protocol.Welcome), welcome
        os.close(welcome.pool_fd)
        return self

    def __exit__(self, *exception):
        self._client.close()
        wait_until(lambda: not Address.of(self._settings).file("sock").exists())

    def ask(self, question):
        with wait_until(Address.of(self._settings).connect, 120) as connection:
            connection.settimeout(120)
            connection.sendall(wire.frame(question))
            reader = wire.FrameReader(wire.MAX_ANSWER_BYTES)
            return wait_until(lambda: reader.feed(connection.recv(wire.READ_BYTES)))[0]

    def status(self):
        return self.ask(protocol.AskStatus())

    def clear(self):
        self.ask(protocol.Clear())

    def wait_until_nothing_is_held(self):
        wait_until(lambda: not ((status := self.status()).leases or status.reservations), 20)

    @contextlib.contextmanager
    def stopped(self):
        pid = self.status().pid
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)
