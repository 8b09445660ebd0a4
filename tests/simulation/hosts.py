"""A host's real store behind simulated sockets, which behave as `StoreClient` promises."""

import mmap
import os
from collections import deque
from functools import partial

import msgspec

from lmcache_ascend.config import Settings
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import Lost, Welcome
from lmcache_ascend.store.cutoffs import Clears
from lmcache_ascend.store.process.pool import SharedPool
from lmcache_ascend.store.store import Store
from tests.simulation.scenario import LOOKUP_SECONDS

LATENCY_SECONDS = 0.0003


class Host:
    def __init__(self, clock, random, scenario, threads, tiers):
        self.clock, self.random, self.tiers = clock, random, tiers
        self._threads = threads
        self._settings = Settings(
            lookup_timeout=LOOKUP_SECONDS,
            local_cpu=scenario.local_cpu,
            max_age=scenario.max_age,
            tenant_quota=scenario.tenant_quota,
        )
        self._clears = Clears()  # as their file does, they outlast a store
        self.latency = LATENCY_SECONDS
        self.store = None
        self.channels = []
        self._pool_bytes = scenario.pool_pages * mmap.PAGESIZE
        self._backlog = None  # what a stalled store has yet to do
        self._tick_at = None
        self.start()

    @property
    def is_running(self):
        return self.store is not None and self._backlog is None

    def start(self):
        self.pool = SharedPool(self._pool_bytes)
        self.store = Store(
            self._settings,
            self.pool,
            self.clock,
            self.tiers,
            self._wake,
            self._threads,
            self._clears,
            self.clock.time_ns,
        )
        for channel in self.channels:
            self.clock.after(self.random.expovariate(200), partial(channel.connect, self.store))

    def kill(self):
        store, self.store, self._backlog, self._tick_at = self.store, None, None, None
        store.close()
        self.pool.close()
        for channel in self.channels:
            channel.hang_up()

    def stall(self):
        self._backlog = deque()

    def resume(self):
        backlog, self._backlog = self._backlog or (), None
        for work in backlog:
            self.run(self.store, work)

    def run(self, store, work):
        """Has the store do something, unless it has died, and posts its answers."""
        if store is not self.store:
            return
        if self._backlog is not None:
            self._backlog.append(work)
            return
        for outgoing in work():
            outgoing.connection.post(outgoing.message)
        deadline = store.next_deadline()
        if deadline is not None and deadline != self._tick_at:
            self._tick_at = deadline
            self.clock.at(deadline, partial(self._tick, store))

    def _tick(self, store):
        self._tick_at = None
        self.run(store, store.tick)

    def close(self):
        if self.store is not None:
            self.kill()

    def _wake(self):
        if store := self.store:
            self.clock.after(0, partial(self.run, store, store.tick))


class _Pipe:
    """One direction of one connection: late, but in order."""

    def __init__(self, host):
        self._host = host
        self._busy_until = 0.0

    def carry(self, arrive):
        host = self._host
        due = host.clock.now + host.random.expovariate(1 / host.latency)
        self._busy_until = max(self._busy_until, due)
        host.clock.at(self._busy_until, arrive)


class Channel:
    def __init__(self, host, hello):
        self.on_news = lambda: None
        places = tuple(tier.spec.place for tier in host.tiers)
        self._host, self._hello = host, msgspec.structs.replace(hello, places=places)
        self._up, self._down = _Pipe(host), _Pipe(host)
        self._store = None
        self._inbox = []
        self._online = self._closed = False
        host.channels.append(self)
        self.connect(host.store)

    def send(self, message):
        if self._online and self._store is not None:
            self._send(message)

    def receive(self, timeout=0.0):
        if timeout > 0 and not self._inbox:
            # Rounding must not leave a wait that is too short to move the clock.
            self._host.clock.advance(max(timeout, 1e-6), until=lambda: self._inbox)
        messages, self._inbox = self._inbox, []
        self._online |= any(isinstance(message, Welcome) for message in messages)
        return messages

    def wake(self):
        self.on_news()

    def close(self):
        if not self._closed:
            self._closed = True
            self._go_offline()
            self._host.channels.remove(self)
            if store := self._store:
                self._up.carry(partial(self._host.run, store, partial(store.disconnect, self)))

    # The host's end.

    def connect(self, store):
        if store is not None and store is self._host.store and not self._closed:
            self._store = store
            self._send(self._hello)

    def post(self, message):
        message = _over_the_wire(message)
        if isinstance(message, Welcome):
            message = msgspec.structs.replace(message, pool_fd=os.dup(self._host.pool.fd))
        self._down.carry(partial(self._arrive, message))

    def hang_up(self):
        if self._store is not None:
            self._store = None
            self._down.carry(partial(self._arrive, Lost("the store has gone")))

    def _send(self, message):
        work = partial(self._store.handle, self, _over_the_wire(message))
        self._up.carry(partial(self._host.run, self._store, work))

    def _arrive(self, message):
        self._inbox.append(message)
        if isinstance(message, Lost) or self._closed:
            self._go_offline()
        self.on_news()

    def _go_offline(self):
        """The client withdraws a `Welcome` that nobody has collected."""
        self._online = False
        for welcome in [m for m in self._inbox if isinstance(m, Welcome)]:
            self._inbox.remove(welcome)
            os.close(welcome.pool_fd)


def _over_the_wire(message):
    return wire.FrameReader(wire.MAX_ANSWER_BYTES).feed(wire.frame(message))[0]
