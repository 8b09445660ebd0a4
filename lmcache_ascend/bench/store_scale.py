"""Measures the store's logic at a million objects, and when a second model joins an aged pool.

The store runs in this thread. A hold-up is the thread's CPU time for one message, from its bytes to
those of its answers, or for one tick. Wall time would count whatever else the machine does.
"""

import gc
import itertools
import mmap
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from lmcache_ascend.bench.results import Invalid, Result, compare
from lmcache_ascend.config import Settings
from lmcache_ascend.core.groups import ObjectExtent
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import (
    Attach,
    CancelLease,
    Clear,
    Commit,
    GroupShape,
    Hello,
    Lookup,
    Message,
    NewObject,
    OnDevice,
    Reserve,
    Shard,
)
from lmcache_ascend.store.objects import ALIGN_BYTES
from lmcache_ascend.store.outbox import Outgoing
from lmcache_ascend.store.store import Store

_LIMIT_MS = 50
_STEP_CHUNKS = 32  # that one `Reserve` has in an ordinary prefill
_LONG_CHUNKS = 4096  # a prompt of a million tokens
_SMALL_BYTES = 2 << 20  # of the first model's objects in the aged pool


def store_scale(quick: bool) -> Iterator[Result]:
    objects = 100_000 if quick else 1_000_000
    for shards in 1, 8:
        name = f"Longest hold-up of the store's thread: {objects:,} objects, {shards} a chunk"
        longest = max(hold_ups(objects, shards).values())
        yield compare(name, "ms", [1000 * longest], {"the limit": [_LIMIT_MS]}, at_most=1)
    for times in 4, 8, 16:
        name = f"Evicted for a second model's first object, {times} times larger"
        evicted = _evicted_bytes(times, objects=256 if quick else 1024)
        size = times * _SMALL_BYTES
        yield compare(name, "MiB", [evicted / 2**20], {"its size": [size / 2**20]}, at_most=4)


def hold_ups(objects: int, shards: int, policy: str = "auto") -> dict[str, float]:
    """The longest seconds for each kind of work, as a pool fills, turns over and is cleared."""
    with closing(_Host(objects * ALIGN_BYTES, policy)) as host:
        engine = _Engine(host, "engine", shards, ALIGN_BYTES)
        while host.store.status().counts.get("evicted_objects", 0) < objects:
            keys = engine.new_prompt(engine.random.randint(1, 256))
            engine.serve(keys)
            host.send(engine.name, OnDevice(keys))
        if host.store.status().objects < 0.99 * objects:
            raise Invalid(f"the store holds {host.store.status().objects} objects, not {objects}")
        host.measure("garbage collection", gc.collect)
        long_prompt = engine.new_prompt(_LONG_CHUNKS)
        engine.serve(long_prompt, step_chunks=_LONG_CHUNKS)
        engine.serve(long_prompt)
        leaving = _Engine(host, "leaving", 1, ALIGN_BYTES)
        for _ in range(1024):
            leaving.reserve(leaving.new_prompt(_STEP_CHUNKS), range(_STEP_CHUNKS))
        host.measure("disconnect", lambda: host.answer(host.store.disconnect(leaving.ranks[0])))
        host.send(engine.name, Clear())
        if host.store.status().objects:
            raise Invalid("the store is not empty after a clear")
        return host.longest


def _evicted_bytes(times: int, objects: int) -> int:
    """The pool is aged by chats of many lengths. Some of them are being loaded at the end."""
    with closing(_Host(objects * _SMALL_BYTES, "auto")) as host:
        small = _Engine(host, "small", 1, _SMALL_BYTES)
        chats: list[list[bytes]] = [[] for _ in range(objects // 8)]
        for _ in range(2 * objects):
            chat = small.random.choice(chats)
            chat[:] = (chat if len(chat) < 24 else []) + small.new_prompt(1 + len(chat) % 5)
            small.serve(chat)
        for chat in chats[::16]:
            small.look_up(chat)
        large = _Engine(host, "large", 1, times * _SMALL_BYTES)
        before = host.store.status().tiers[0].model_bytes
        large.serve(large.new_prompt(1))
        after = host.store.status().tiers[0].model_bytes
        if large.name not in after:
            raise Invalid("the larger object got no room")
        return before[small.name] - after[small.name]


class _Pool:
    """Takes memory only where the store moves an object, since no KV is saved."""

    has_huge_pages = False

    def __init__(self, size: int) -> None:
        self.size = self.wanted_bytes = size
        self.view = memoryview(mmap.mmap(-1, size))


class _Host:
    """Calls a store as its server would, and keeps the longest time of each kind of call."""

    def __init__(self, pool_bytes: int, policy: str) -> None:
        self.store = Store(Settings(eviction_policy=policy), _Pool(pool_bytes), lambda: 0.0)
        self.longest: dict[str, float] = defaultdict(float)
        self._reader = wire.FrameReader(wire.MAX_REQUEST_BYTES)
        gc.freeze()  # as the store's process does

    def send(self, connection: str, message: Message) -> None:
        data, feed, handle = wire.frame(message), self._reader.feed, self.store.handle
        self.measure(type(message).__name__, lambda: self.answer(handle(connection, *feed(data))))

    def measure(self, kind: str, call: Callable[[], object]) -> None:
        """Also runs the slices that the call leaves."""
        self._time(kind, call)
        while self.store.next_deadline() == 0:
            self._time(f"tick after {kind}", lambda: self.answer(self.store.tick()))

    def answer(self, outgoing: list[Outgoing]) -> None:
        for each in outgoing:
            wire.frame(each.message)

    def close(self) -> None:
        self.store.close()
        gc.unfreeze()

    def _time(self, kind: str, call: Callable[[], object]) -> None:
        start = time.thread_time()
        call()
        self.longest[kind] = max(self.longest[kind], time.thread_time() - start)


class _Engine:
    """A scheduler that takes KV events and can cache exclusively, and a rank for each shard."""

    def __init__(self, host: _Host, name: str, shards: int, object_bytes: int) -> None:
        self.name, self.random = name, random.Random(name)
        self.ranks = [f"{name} {rank}" for rank in range(shards)]
        self._host, self._ids = host, itertools.count()
        host.send(name, Hello(name, name, watch=True, device_chunks=2**30))
        for rank, connection in enumerate(self.ranks):
            shard = Shard(connection.encode(), (GroupShape(0, ObjectExtent(1), object_bytes),), "")
            host.send(connection, Hello(name, name))
            host.send(connection, Attach(host.store.generation, rank, shard))

    def new_prompt(self, chunks: int) -> list[bytes]:
        return [self.random.randbytes(32) for _ in range(chunks)]

    def serve(self, keys: list[bytes], step_chunks: int = _STEP_CHUNKS) -> None:
        self._host.send(self.name, CancelLease(self.look_up(keys)))
        for start in range(0, len(keys), step_chunks):
            ticket = self.reserve(keys, range(start, min(start + step_chunks, len(keys))))
            for rank in self.ranks:
                self._host.send(rank, Commit(ticket, True))

    def look_up(self, keys: list[bytes]) -> int:
        lease = next(self._ids)
        self._host.send(self.name, Lookup(lease, tuple(range(len(self.ranks))), 0, keys, 0))
        return lease

    def reserve(self, keys: Sequence[bytes], chunks: range) -> int:
        ticket = next(self._ids)
        objects = [NewObject(keys[c], c, 0, keys[c - 1] if c else b"") for c in chunks]
        for rank in self.ranks:
            self._host.send(rank, Reserve(ticket, objects))
        return ticket
