"""A real host store that outlives the rigs which use it."""

import contextlib
import os
import signal

from lmcache_ascend.client import admin
from lmcache_ascend.client.store_client import StoreClient
from lmcache_ascend.protocol.messages import Hello, Welcome
from lmcache_ascend.testing.store import PrivateStore, wait_until


class Store(PrivateStore):
    def __init__(self):
        super().__init__()
        self._client = StoreClient(self.settings(), Hello("tests", "none"), 1)
        (welcome,) = wait_until(self._client.receive, "the store")
        assert isinstance(welcome, Welcome), welcome
        os.close(welcome.pool_fd)

    def close(self):
        self._client.close()
        super().close()

    def wait_until_idle(self):
        wait_until(lambda: not ((now := self.status()).leases or now.reservations), "releases", 20)

    def clear(self):
        admin.clear(self.settings())

    @contextlib.contextmanager
    def stopped(self):
        pid = self.status().pid
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)
