"""Does long jobs a slice at a time, so that the store answers other messages in between.

A job is a generator that yields the work of each step. The unit is the work of saving or evicting
one object, a few microseconds. Slices are measured in work and not in time, so runs repeat exactly.
"""

from collections import deque
from collections.abc import Generator
from typing import TypeVar

SLICE_WORK = 1024

Result = TypeVar("Result")
Steps = Generator[int, None, Result]


class Slices:
    def __init__(self) -> None:
        self._jobs: deque[Steps[None]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def run(self, job: Steps[None]) -> None:
        """Does one slice now, which ends most jobs, and leaves the rest to `tick`."""
        done = 0
        for work in job:
            done += work
            if done >= SLICE_WORK:
                self._jobs.append(job)
                return

    def tick(self) -> None:
        """Does one slice of the job that has waited longest."""
        if self._jobs:
            self.run(self._jobs.popleft())
