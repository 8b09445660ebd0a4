"""What a rank does between and inside its hooks: its transfer thread, and its device."""

import contextlib
import threading
from unittest import mock

from lmcache_ascend.integration.vllm.worker import POLL_SECONDS
from lmcache_ascend.npu.connector import NpuConnector
from lmcache_ascend.testing import emulator
from lmcache_ascend.testing.fake import streams


def run_devices():
    """They run all that is queued. Otherwise they run only what something waits for."""
    streams.flush()
    emulator.load().lib.emu_drain(None)


@contextlib.contextmanager
def watch_for_other_threads():
    """Gives a set that gains the name of any other thread that waits for a device or polls it.

    Such a thread runs queued work at a moment that no seed decides.
    """
    names, ours, flush = set(), threading.get_ident(), streams._Device.flush

    def watched(device):
        if threading.get_ident() != ours:
            names.add(threading.current_thread().name)
        flush(device)

    with mock.patch.object(streams._Device, "flush", watched):
        yield names


class PromptNpuConnector(NpuConnector):
    """Waits for the one real thread, whose speed would decide which route a copy takes."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, buffer_bytes=2**20)

    def map_pool(self, fd, size):
        pool = super().map_pool(fd, size)
        assert pool.wait_for_registration(60)
        return pool


class Rank:
    def __init__(self, worker, clock, random, patience):
        self.worker, self.connector = worker, worker.connector
        self.patience = patience
        self.is_asleep = False  # its transfer thread gets no turn
        self._clock, self._random = clock, random
        self._due = None
        self._set_switch = emulator.load().lib.emu_set
        if side := self.connector.worker:  # there is none if a bug has spoilt its start
            side._channel.on_news = self.wake
            self.wake()
        enter = worker.process

        @contextlib.contextmanager
        def process():
            self._set_pace()
            with enter():
                yield

        worker.process = process

    def wake(self):
        self._pump_in(self._random.expovariate(5000))

    def _pump_in(self, seconds):
        due = self._clock.now + seconds
        if self._due is None or due < self._due:
            self._due = due
            self._clock.at(due, lambda: self._due == due and self._pump())

    def _pump(self):
        """One turn of the transfer thread, which sleeps until it is woken unless copies move."""
        self._due, side = None, self.connector.worker
        if not self.is_asleep:
            self._set_pace()
            with self.connector.guard:
                side.pump()
        if self.is_asleep or side.loads or side.saves.progress:
            self._pump_in(POLL_SECONDS)

    def _set_pace(self):
        self._set_switch(b"patience", self.patience)
