import contextlib

import pytest

from tests.simulation.clock import Clock
from tests.simulation.tiers import SimulatedTier, Threads
from tests.store.peers import LocalStore

_STEP_SECONDS = 1.0


class SimulatedStore(LocalStore):
    """A store on simulated time, which passes while a peer waits for an answer."""

    def __init__(self, threads, tiers, pages, **settings):
        self.threads, self.clock, self._tiers = threads, threads.clock, tiers
        self._is_due, self._ticks = False, 0
        super().__init__(pages, **settings)

    def make_tiers(self, settings):
        return self._tiers

    def now(self):
        return self.clock.now

    def time_ns(self):
        return self.clock.time_ns()

    def wake(self):
        self._is_due = True

    def advance(self, seconds):
        end = self.clock.now + seconds
        while self.clock.now < end:
            self._step(end)

    def pump(self, timeout=0.0):
        if timeout:
            self._step(self.clock.now + _STEP_SECONDS)

    def check(self):
        """Not after every message, since these stores hold thousands of objects."""
        self._ticks += 1
        if self._ticks % 97 == 0:
            super().check()

    def close(self):
        if not self._is_closed:
            super().check()
        super().close()

    def _step(self, until):
        deadline = self.store.next_deadline()
        until = until if deadline is None else min(until, deadline)
        if not self._is_due:
            self.clock.advance(max(until - self.clock.now, 1e-9), until=lambda: self._is_due)
        self._is_due = False
        self.post(self.store.tick())


class World:
    """Tiers and stores that share a clock."""

    def __init__(self, cleanup):
        self.clock = Clock()
        self._threads, self._cleanup = Threads(self.clock), cleanup

    def tier(self, *arguments, **options):
        return SimulatedTier(self._threads, *arguments, **options)

    def store(self, *tiers, pages=64, **settings):
        store = SimulatedStore(self._threads, tiers, pages, **settings)
        self._cleanup.callback(store.close)
        store.settle()
        return store


@pytest.fixture
def world():
    with contextlib.ExitStack() as cleanup:
        yield World(cleanup)
