"""Stand-ins for an engine's scheduler and ranks, over a real store in or out of this process."""

import hashlib
import itertools
import mmap
import os
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import msgspec

from lmcache_ascend.client.store_client import StoreClient
from lmcache_ascend.config import Settings
from lmcache_ascend.core.groups import ObjectExtent
from lmcache_ascend.core.keys import owner_of
from lmcache_ascend.core.transfers import Origin
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import (
    Attach,
    CancelLease,
    Commit,
    GroupShape,
    Hello,
    Lookup,
    LookupReply,
    NewObject,
    Report,
    Reserve,
    Reserved,
    Shard,
    Share,
    Usage,
    Welcome,
)
from lmcache_ascend.store.process.environment import prepare_for_lmcache
from lmcache_ascend.store.process.pool import SharedPool
from lmcache_ascend.store.store import Store
from lmcache_ascend.store.tiers.factory import make_tiers
from lmcache_ascend.testing.store import PATIENCE_SECONDS

PAGE = 4096
OWNER = owner_of(b"model", None)
ids = itertools.count(1)


def dense(name="dense", size=PAGE):
    return Shard(name.encode(), (GroupShape(0, ObjectExtent(1), size),), f"layout {name}")


def hybrid(name="hybrid", size=PAGE):
    groups = GroupShape(0, ObjectExtent(1), size), GroupShape(1, ObjectExtent(1, 1), 2 * size)
    return Shard(name.encode(), groups, f"layout {name}")


def prompt(name, chunks):
    return [hashlib.sha256(f"{name} {index}".encode()).digest() for index in range(chunks)]


def content(shard, key, group, size):
    return hashlib.shake_128(shard.fingerprint + key + bytes([group])).digest(size)


class Peer:
    """One connection, which can play a scheduler, a rank or both."""

    owner = OWNER  # with None it names no request, as the first release does
    computed_at = None  # of what it saves. None is now

    def __init__(self, channel):
        self.channel, self.inbox, self.shard = channel, [], None
        self.rejoin()

    def rejoin(self):
        self.welcome = self.expect(Welcome)
        self.pool = mmap.mmap(self.welcome.pool_fd, self.welcome.pool_bytes)
        os.close(self.welcome.pool_fd)

    def send(self, message):
        self.channel.send(message)

    def take(self, kind, timeout=0.0):
        self.inbox += self.channel.receive(timeout)
        for message in self.inbox:
            if isinstance(message, kind):
                self.inbox.remove(message)
                return message
        return None

    def expect(self, kind):
        deadline = time.monotonic() + PATIENCE_SECONDS
        message = self.take(kind)
        while message is None:
            assert time.monotonic() < deadline, f"no {kind.__name__} among {self.inbox}"
            message = self.take(kind, 0.05)
        return message

    def ask_for(self, message, kind):
        self.send(message)
        return self.expect(kind)

    def of(self, salt, model="model"):
        """Its next requests have this owner."""
        self.owner = owner_of(model.encode(), salt)
        return self

    def attach(self, shard, rank=0):
        self.shard = shard
        self.send(Attach(self.welcome.generation, rank, shard))
        self.share = self.expect(Share)
        return self

    def usage(self):
        return self.ask_for(Report(0, {}, {}), Usage)

    def origin(self, request=None):
        return self.owner and Origin(next(ids) if request is None else request, self.owner)

    def reserve(self, keys, chunks=None, resume_points=None, request=None):
        """Fills what is granted, and returns the ticket and the offsets."""
        chunks = range(len(keys)) if chunks is None else chunks
        resume_points = [chunks[-1]] if resume_points is None else resume_points
        shapes = [
            (chunk, shape)
            for chunk in chunks
            for shape in self.shard.groups
            if shape.extent.tail_blocks is None or chunk in resume_points
        ]
        wanted = [
            NewObject(keys[c], c, s.group, keys[c - 1] if c else b"", self.computed_at)
            for c, s in shapes
        ]
        ticket = next(ids)
        self.send(Reserve(ticket, wanted, self.origin(request)))
        offsets = self.expect(Reserved).offsets
        for (chunk, shape), offset in zip(shapes, offsets, strict=True):
            if offset >= 0:
                data = content(self.shard, keys[chunk], shape.group, shape.object_bytes(chunk))
                self.pool[offset : offset + len(data)] = data
        return ticket, offsets

    def save(self, keys, chunks=None, resume_points=None, request=None):
        ticket, offsets = self.reserve(keys, chunks, resume_points, request)
        self.send(Commit(ticket, True))
        return offsets

    def ask(self, keys, ranks=(0,), first=0, seconds=60.0, expected=False, request=None, **more):
        lease, origin = next(ids), self.origin(request)
        self.send(
            Lookup(lease, ranks, first, keys[first:], seconds, expected, origin=origin, **more)
        )
        return lease

    def lease(self, keys, **options):
        self.ask(keys, **options)
        return self.expect(LookupReply)

    def verify(self, found, keys, first=0):
        for shape in self.shard.groups if found.end_chunk > first else ():
            start = first if shape.extent.tail_blocks is None else found.end_chunk - 1
            offsets = found.offsets[self.shard.fingerprint][shape.group]
            for chunk, offset in zip(range(start, found.end_chunk), offsets, strict=True):
                data = content(self.shard, keys[chunk], shape.group, shape.object_bytes(chunk))
                assert self.pool[offset : offset + len(data)] == data

    def load(self, keys, **options):
        """Looks up, checks every byte of the hit, and gives the lease back."""
        found = self.lease(keys, **options)
        self.verify(found, keys, options.get("first", 0))
        self.send(CancelLease(found.lease))
        return found

    def hit(self, keys, **options):
        found = self.load(keys, **options)
        return found.end_chunk, found.miss_reason

    def close(self):
        self.channel.close()
        self.pool.close()


def connect(settings, engine="engine", model="model", workers=1, **hello):
    return Peer(StoreClient(settings, Hello(engine, model, **hello), workers))


class LocalStore:
    """The store's logic in this process. Its clock stands still unless it has lower tiers."""

    threads = ThreadPoolExecutor

    def __init__(self, pages=64, clears=None, **settings):
        with mock.patch.dict(os.environ):  # engines that later tests start must not inherit it
            if settings.get("l2_adapters"):
                prepare_for_lmcache()
                import lmcache_ascend.store.tiers.remote.adapter  # noqa: F401

        settings = Settings(**settings)
        tiers = self.make_tiers(settings)
        self._offset, self._is_timed = 0.0, bool(tiers)
        self._places = tuple(tier.spec.place for tier in tiers)
        self._woken, self._is_closed = threading.Event(), False
        self.boxes = defaultdict(list)
        self.pool = SharedPool(pages * PAGE)
        self.store = Store(
            settings, self.pool, self.now, tiers, self.wake, self.threads, clears, self.time_ns
        )

    def make_tiers(self, settings):
        return make_tiers(settings)

    def wake(self):
        self._woken.set()

    def now(self):
        return self._offset + (time.monotonic() if self._is_timed else 0)

    def time_ns(self):
        return time.time_ns() + int(self._offset * 1e9)

    def advance(self, seconds):
        self._offset += seconds
        self.pump()

    def pump(self, timeout=0.0):
        self._woken.wait(min(timeout, 0.01))
        self._woken.clear()
        self.post(self.store.tick())

    def post(self, outgoing):
        for connection, message in map(msgspec.structs.astuple, outgoing):
            if isinstance(message, Welcome):
                message = msgspec.structs.replace(message, pool_fd=os.dup(self.pool.fd))
            self.boxes[connection] += wire.FrameReader(wire.MAX_ANSWER_BYTES).feed(
                wire.frame(message)
            )
        self.check()

    def check(self):
        self.store.check_integrity()

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition(status := self.store.status()):
            assert time.monotonic() < deadline, status
            self.pump(0.01)
        return status

    def settle(self):
        return self.wait_for(lambda status: not status.tier_jobs)

    def connect(self, engine="engine", model="model", **hello):
        line = Line(self)
        line.send(Hello(engine, model, **{"places": self._places} | hello))
        return Peer(line)

    def rank(self, shard=None, rank=0, **hello):
        return self.connect(**hello).attach(shard or dense(), rank)

    def close(self):
        if self._is_closed:
            return
        self._is_closed = True
        for connection in list(self.store.engines.sessions):
            self.post(self.store.disconnect(connection))
        status = self.store.status()
        self.store.close()
        self.pool.close()
        assert (status.leases, status.reservations, status.engines) == (0, 0, [])


class Line:
    def __init__(self, local):
        self.local = local

    def send(self, message):
        self.local.post(self.local.store.handle(self, message))

    def receive(self, timeout=0.0):
        if not self.local.boxes[self]:
            self.local.pump(timeout)
        return self.local.boxes.pop(self, [])

    def close(self):
        self.local.post(self.local.store.disconnect(self))
