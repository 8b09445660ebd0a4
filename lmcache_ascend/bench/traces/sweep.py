"""Counts a trace's hits with no engine: the real tracker and store, behind a model of the device.

Requests run one at a time, and only their prompts. Each block of the trace is one chunk.
"""

import itertools
import mmap
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from typing import cast

from lmcache_ascend.bench.traces.disk import PLACE, ModelDisk, NoThreads
from lmcache_ascend.bench.traces.prefix_cache import PrefixCache
from lmcache_ascend.bench.traces.sizes import Sizes
from lmcache_ascend.bench.traces.trace import TRACE_BLOCK_TOKENS, Trace
from lmcache_ascend.config import Settings
from lmcache_ascend.core.actions import (
    Action,
    CancelLookup,
    DeviceHit,
    LookupResult,
    StartLookup,
    TokenCounts,
    TrackedRequest,
)
from lmcache_ascend.core.groups import Chunking, Group
from lmcache_ascend.core.keys import Inputs, KeyChain, owner_of
from lmcache_ascend.core.tracker import Tracker
from lmcache_ascend.core.transfers import Load, ObjectToSave, Origin, Save
from lmcache_ascend.integration.vllm.compat.types import BlockPool
from lmcache_ascend.integration.vllm.device_cache import DeviceCache
from lmcache_ascend.protocol.messages import (
    Attach,
    Commit,
    GroupShape,
    Hello,
    Message,
    NewObject,
    OnDevice,
    ReleaseLease,
    Report,
    Reserve,
    Shard,
    Status,
)
from lmcache_ascend.store.store import Store
from lmcache_ascend.transfer.links import StoreId, StoreLinks
from lmcache_ascend.transfer.lookups import Lookups

CHUNK_BYTES = 16384  # as in the replay
STEP_BLOCKS = 16  # what one step computes: 8,192 tokens of the trace

# Two tokens stand for a block, so that one more can stand for the prompt's partial last block.
_CHUNKING = Chunking.of([Group(span=2)], 2)
_SHARD = Shard(b"sweep", (GroupShape(0, _CHUNKING.extents[0], CHUNK_BYTES),), "sweep")
_REQUEST_ID = "request"
_OWNER = owner_of(b"sweep", None)


# An engine: takes a prompt's whole blocks, and returns how many of them it did not compute.
Serve = Callable[[Sequence[int]], int]


def hit_tokens(
    trace: Trace, sizes: Sizes, policy: str | None, engines: int = 1, seed: int = 0
) -> int:
    """The prompt tokens found on a device or in the pool. A `policy` of None means no connector.

    The engines share one store. Raises ValueError if `policy` names none.
    """
    if policy is None:
        serves = [_BareEngine(PrefixCache(sizes.device)).serve for _ in range(engines)]
        return route(trace, sizes, serves, seed)
    return run_store(trace, sizes, policy, engines, seed)[0]


def run_store(
    trace: Trace, sizes: Sizes, policy: str, engines: int = 1, seed: int = 0
) -> tuple[int, Status]:
    """Returns what `hit_tokens` does, and the store's status after the last request."""
    devices = [PrefixCache(sizes.device) for _ in range(engines)]
    settings = Settings(eviction_policy=policy, local_disk=PLACE if sizes.disk else None)
    with closing(_store(settings, sizes)) as store:
        inboxes: dict[Hashable, list[Message]] = defaultdict(list)
        serves = [
            _OurEngine(f"engine {index}", device, settings, store, inboxes).serve
            for index, device in enumerate(devices)
        ]
        return route(trace, sizes, serves, seed), store.status()


def route(trace: Trace, sizes: Sizes, engines: Sequence[Serve], seed: int) -> int:
    """Gives each request to an engine drawn at random, and returns the tokens hit."""
    rng, requests = random.Random(seed), trace.cut_to(sizes.max_prompt_blocks).requests
    return TRACE_BLOCK_TOKENS * sum(rng.choice(engines)(request.blocks) for request in requests)


def steps(hit_blocks: int, num_blocks: int) -> list[tuple[int, int]]:
    """The half-open range of blocks that each step computes, the partial last block included."""
    end = num_blocks + 1
    return list(itertools.pairwise([*range(hit_blocks, end, STEP_BLOCKS), end]))


def _store(settings: Settings, sizes: Sizes) -> Store:
    tiers = [ModelDisk(sizes.disk, CHUNK_BYTES)] if sizes.disk else []
    pool = _UntouchedPool(sizes.pool * CHUNK_BYTES)
    return Store(settings, pool, _no_time, tiers, threads=NoThreads)


def _no_time() -> float:
    return 0.0


class _UntouchedPool:
    """Address space alone, since no KV is copied."""

    has_huge_pages = False

    def __init__(self, size: int) -> None:
        mapping = mmap.mmap(-1, size)
        self.size = self.wanted_bytes = size
        self.view = memoryview(mapping)


class _DirectChannel:
    """A connection to a store in this thread, which has answered by the time `send` returns."""

    def __init__(self, store: Store, inboxes: dict[Hashable, list[Message]], hello: Hello) -> None:
        self._store, self._inboxes = store, inboxes
        self.send(hello)

    def send(self, message: Message) -> None:
        store = self._store
        answers = store.handle(self, message)
        # A long save is done in slices, and a call of the disk ends in a tick.
        while store.next_deadline() == _no_time() or store.lower.num_tasks:
            answers += store.tick()
        for outgoing in answers:
            self._inboxes[outgoing.connection].append(outgoing.message)

    def receive(self, timeout: float = 0.0) -> list[Message]:
        return self._inboxes.pop(self, [])

    def wake(self) -> None: ...

    def close(self) -> None: ...


class _BareEngine:
    def __init__(self, device: PrefixCache) -> None:
        self._device = device

    def serve(self, blocks: Sequence[int]) -> int:
        hit = self._device.take_hit(blocks)
        self._device.compute(blocks)
        return hit


class _OurEngine:
    """Acts as `ConnectorScheduler` does in vLLM's hooks, and as one rank does."""

    def __init__(
        self,
        name: str,
        device: PrefixCache,
        settings: Settings,
        store: Store,
        inboxes: dict[Hashable, list[Message]],
    ) -> None:
        self._device, self._origin = device, Origin(0, _OWNER)
        self._tracker = Tracker(_CHUNKING)
        self._device_cache = DeviceCache(cast(BlockPool, device), _CHUNKING)
        hello = Hello(name, "sweep", places=(PLACE,), device_chunks=len(device.blocks))
        self._links = StoreLinks(_DirectChannel(store, inboxes, hello), StoreId("", name), 1, "")
        self._rank = _DirectChannel(store, inboxes, Hello(name, "sweep", places=(PLACE,)))
        self._rank.send(Attach(store.generation, 0, _SHARD))
        self._lookups = Lookups(
            self._links, _CHUNKING, settings, _no_time, can_defer=True, pipeline_stages=1
        )
        self._lookups.poll()  # takes the store's welcome

    def serve(self, blocks: Sequence[int]) -> int:
        tracker, device, size = self._tracker, self._device, _CHUNKING.tokens
        tokens = [*(block for block in blocks for _ in range(size)), 0]
        self._origin = origin = Origin(self._origin.request + 1, _OWNER)
        chain = KeyChain(b"", Inputs(), size)
        tracker.track(_REQUEST_ID, TrackedRequest(tokens, chain, origin=origin))
        local = device.find_hit(blocks)
        hit = local + self._look_up(local * size) // size
        self._save_leaving(len(blocks) + 1 - local)
        device.take_hit(blocks)
        if loaded := device.allocate(hit):
            self._save_leaving(len(loaded))
        self._carry_out(tracker.allocated(_REQUEST_ID, [device.table], len(loaded) * size))
        self._carry_out(tracker.admitted(_REQUEST_ID, [device.table], hit * size))
        for start, end in steps(hit, len(blocks)):
            running = _REQUEST_ID, start * size, [device.allocate(end)]
            scheduled = {_REQUEST_ID: min(end * size, len(tokens)) - start * size}
            self._save_leaving(end - start)
            self._carry_out(tracker.advance([running], scheduled))
        device.fill(blocks)
        self._finish()
        device.free()
        return hit

    def _look_up(self, local_tokens: int) -> int:
        self._carry_out(self._tracker.ask(_REQUEST_ID, local_tokens, _no_time()))
        for news in self._lookups.poll():
            if isinstance(news, LookupResult):
                self._tracker.found(news)
        return self._tracker.offer(_REQUEST_ID) or 0

    def _finish(self) -> None:
        if self._links.are_exclusive:
            saved = self._tracker.saved_keys(_REQUEST_ID)
            if keys := self._device_cache.add(saved, self._device.table):
                self._links.send_to_all(OnDevice(keys))
        self._carry_out(self._tracker.finish(_REQUEST_ID))

    def _save_leaving(self, new_blocks: int) -> None:
        for save in self._device_cache.take_leaving(new_blocks * _CHUNKING.tokens):
            self._save(save.objects)

    def _save(self, objects: list[ObjectToSave]) -> None:
        new = [NewObject(each.key, each.chunk, each.group, each.previous_key) for each in objects]
        self._rank.send(Reserve(0, new, self._origin))
        self._rank.send(Commit(0, written=True))
        self._rank.receive()  # no bytes move, so the rank has no use for the offsets

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, StartLookup):
                self._lookups.start(action)
            elif isinstance(action, DeviceHit):
                self._lookups.tell_of(action)
            elif isinstance(action, CancelLookup):
                self._lookups.cancel(action.lease)
            elif isinstance(action, Load) and action.lease is not None:
                self._rank.send(ReleaseLease(action.lease))
            elif isinstance(action, Save):
                self._save(action.objects)
            elif isinstance(action, TokenCounts):
                self._links.send_to_all(Report(action.asked, dict(action.hit), dict(action.missed)))
