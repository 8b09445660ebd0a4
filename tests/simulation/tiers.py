"""A lower tier, and the threads that call it, on simulated time."""

from collections import Counter, deque
from concurrent.futures import Executor, Future

import xxhash

from lmcache_ascend.config.tiers import TierSpec
from lmcache_ascend.core.keys import OWNER_BYTES
from lmcache_ascend.core.owners import model_of
from lmcache_ascend.store.tiers import (
    Medium,
    NoRoom,
    ReadResult,
    Removed,
    Tier,
    TierCapabilities,
    format,
    trailer,
    unpack,
)


class Threads:
    """Makes a store's executors. A call runs at once, and returns when its tier says."""

    def __init__(self, clock):
        self.clock = clock
        self.call = None  # the one that is running

    def __call__(self, count, name):
        return _Executor(self, count)


class _Call:
    def __init__(self, now):
        self.ends_at, self.is_done = now, lambda: True


class _Executor(Executor):
    def __init__(self, threads, count):
        self._threads, self._free, self._queued = threads, count, deque()
        self._is_shut_down = False

    def submit(self, work):
        self._queued.append((future := Future(), work))
        self._threads.clock.after(0, self._start)
        return future

    def shutdown(self, wait=True, *, cancel_futures=False):
        self._is_shut_down = True

    def _start(self):
        while self._free and self._queued and not self._is_shut_down:
            future, work = self._queued.popleft()
            if future.set_running_or_notify_cancel():
                self._free -= 1
                self._run(future, work)

    def _run(self, future, work):
        clock = self._threads.clock
        call = self._threads.call = _Call(clock.now)
        try:
            outcome, settle = work(), future.set_result
        except OSError as error:
            outcome, settle = error, future.set_exception

        def finish():
            if self._is_shut_down:
                return
            if not call.is_done():
                clock.after(0.05, finish)
                return
            self._free += 1
            settle(outcome)
            self._start()

        clock.at(call.ends_at, finish)


class SimulatedTier(Tier):
    """Evicts by last use. Its reads share one link, and so do its writes.

    Tests change the public fields at any time. It outlives the stores that use it.
    """

    def __init__(self, threads, place="tier", medium=Medium.DISK, stripe=None, **can):
        usual = {"can_delete": True, "can_list": True, "tracks_use": True, "max_writes": 4}
        can = usual | {"can_purge": True, "can_expire": medium is Medium.DISK} | can
        self.capabilities = TierCapabilities(medium, **can)
        self.spec = TierSpec("simulated", {}, place, place, stripe)
        self.objects, self.used_at = {}, {}
        self.latency, self.read_rate, self.write_rate = 0.0001, 1e12, 1e12
        self.max_objects = None
        self.is_hung = False
        self.refusal = self.write_refusal = None
        self.calls, self.counts = Counter(), Counter()  # by method: calls, and objects
        self._threads, self._link_free_at = threads, Counter()

    def open(self):
        self._enter("open", ())

    def open_for_writes(self):
        self._enter("open_for_writes", (), self.write_refusal)

    def has(self, names):
        self._enter("has", names)
        return [name in self.objects for name in names]

    def touch(self, uses):
        self._enter("touch", uses)
        self.used_at.update(use for use in uses if use.name in self.objects)
        return [use.name in self.objects for use in uses]

    def read(self, items):
        self._enter("read", items)
        results = [
            unpack(memoryview(self.objects[item.name]), item)
            if item.name in self.objects
            else ReadResult.MISSING
            for item in items
        ]
        self._carry("read", items, self.read_rate)
        return results

    def write(self, items):
        self._enter("write", items, self.write_refusal)
        self._carry("write", items, self.write_rate)
        for count, item in enumerate(items):
            while self.max_objects is not None and len(self.objects) >= self.max_objects:
                oldest = min(self.objects, key=self.used_at.get, default=None)
                if oldest is None or self.used_at[oldest] > item.used_at:
                    raise NoRoom(count)
                del self.objects[oldest], self.used_at[oldest]
            self.objects[item.name] = bytes(item.data) + trailer(item)
            self.used_at[item.name] = item.used_at

    def delete(self, names):
        self.counts["delete"] += len(names)
        for name in names:
            self.objects.pop(name, None)

    def clear(self):
        self._enter("clear", ())
        self.objects.clear()

    def purge(self, owners, is_dry_run):
        self._enter("purge", ())
        names = [name for name in self.objects if owners.includes(self.owner(name))]
        for name in () if is_dry_run else names:
            del self.objects[name]
        return Removed(len(names))

    def models(self):
        self._enter("models", ())
        return {(model_of(name), each.model) for name, each in self.provenances().items()}

    def expire(self, computed_before):
        self._enter("expire", ())
        fresh = {n for n, each in self.provenances().items() if each.computed_at >= computed_before}
        expired = self.objects.keys() - fresh
        for name in expired:
            del self.objects[name]
        return len(expired)

    @staticmethod
    def owner(name):
        return name[:OWNER_BYTES] if format.has_owner(name) else b""

    def provenances(self):
        """By name, of the objects whose trailers are intact."""
        ends = ((name, data[-format.TRAILER_2_BYTES :]) for name, data in self.objects.items())
        return {name: found for name, end in ends if (found := format.provenance(end))}

    def _enter(self, method, objects, refusal=None):
        self.calls[method] += 1
        self.counts[method] += len(objects)
        self._threads.call.ends_at += self.latency
        self._threads.call.is_done = lambda: not self.is_hung
        if refusal := self.refusal or refusal:
            raise OSError(refusal)

    def _carry(self, link, items, rate):
        call, start = self._threads.call, max(self._threads.clock.now, self._link_free_at[link])
        self._link_free_at[link] = start + sum(len(item.data) for item in items) / rate
        call.ends_at = self._link_free_at[link] + self.latency
        before = _checksums(items)

        def is_done():
            assert _checksums(items) == before, f"the pool's memory was reused during a {link}"
            return not self.is_hung

        call.is_done = is_done


def _checksums(items):
    return [xxhash.xxh3_64_intdigest(item.data) for item in items]
