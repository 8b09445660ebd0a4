"""Simulated time. It passes only in `advance`, which runs the events that fall due."""

import heapq
import itertools

_START_NS = 1_700_000_000 * 10**9


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order, self._readings = itertools.count(), itertools.count()

    def __call__(self):
        return self.now

    def time_ns(self):
        """No two readings are equal, as no two events in a real host are at the same time."""
        return _START_NS + int(self.now * 1e9) + next(self._readings)

    def at(self, time, action):
        heapq.heappush(self._events, (time, next(self._order), action))

    def after(self, seconds, action):
        self.at(self.now + seconds, action)

    def advance(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            time, _, action = heapq.heappop(self._events)
            self.now = max(self.now, time)
            action()
            if until():
                return
        self.now = max(self.now, end)
