"""Moves objects between the pool and the lower tiers, behind the store's back-pressure."""

from collections.abc import Callable, Iterator, Sequence

from lmcache_ascend.core.keys import digest
from lmcache_ascend.store.memory import REMEMBERED_PLACES, Absence, Memory
from lmcache_ascend.store.objects import Kind, Node, Place, Recent, Stored, object_name
from lmcache_ascend.store.protocol import Hello
from lmcache_ascend.store.tiers.tier import Backend, Item, Job, Lane, Outcome, Tier

_WRITE_BATCH_BYTES = 64 << 20
_BATCH_OBJECTS = 64
_MAX_JOBS = 4096
_TRUST_SECONDS = 5.0
_MARK = memoryview(b"\0")


def mark_name(key: bytes, kind: Kind | None) -> bytes:
    """A tiny object beside a first chunk: this kind, or with None any kind, has saved it.

    An engine that finds the second mark but not the first knows that layouts differ.
    """
    return digest(b"mark", key, kind.name if kind else b"")


class LowerTiers:
    def __init__(
        self,
        memory: Memory,
        backends: Sequence[Backend],
        timeout: float,
        clock: Callable[[], float],
        wake: Callable[[], None],
        on_stored: Callable[[Sequence[Stored]], None],
    ) -> None:
        self.memory, self.clock = memory, clock
        self.is_closing = False
        self.tiers: list[Tier] = []
        for index, backend in enumerate(backends):
            count = sum(other.kind == backend.kind for other in backends[: index + 1])
            name = backend.kind + (str(count) if count > 1 else "")
            self.tiers.append(Tier(name, 1 << index, backend, timeout, clock, wake, memory.forget))
        self._on_stored = on_stored
        self._previous: Recent[bytes, bytes] = Recent(REMEMBERED_PLACES)
        # A slow tier may pin half of the pool, or all of one that only stages.
        self._max_backlog_bytes = memory.manager.size // (2 if memory.keeps else 1)

    @property
    def is_writing(self) -> bool:
        healthy = (tier for tier in self.tiers if not tier.problem)
        return any(job.lane is Lane.WRITE for tier in healthy for job in tier.jobs)

    def pinned(self) -> Iterator[Node]:
        return (node for tier in self.tiers for job in tier.jobs for node in job.pinned)

    def deadlines(self) -> list[float]:
        return [time for tier in self.tiers if (time := tier.next_deadline()) is not None]

    def tick(self) -> None:
        for tier in self.tiers:
            tier.tick()

    def remember(self, keys: Sequence[bytes]) -> None:
        """Notes that these chunks follow one another, for as long as a tail may be saved."""
        for previous, key in zip(keys, keys[1:], strict=False):  # noqa: RUF007
            if previous:
                self._previous.put(key, previous)

    def keep(self, nodes: Sequence[Node], kinds: Sequence[Kind], hello: Hello) -> None:
        """Writes to each tier what it lacks of these nodes, and marks the rest as used."""
        if self.is_closing or not self.tiers:
            return
        nodes = [node for node in dict.fromkeys(nodes) if not node.is_cleared]
        objects = [node.ready[k.name] for node in nodes for k in kinds if k.name in node.ready]
        now = self.clock()
        doubted = [stored for stored in objects if now - stored.checked_at > _TRUST_SECONDS]
        for stored in doubted:
            stored.checked_at = now
        for tier in self.tiers:
            if tier.problem or len(tier.jobs) >= _MAX_JOBS or not objects:
                continue
            if written := [stored for stored in doubted if stored.tiers & tier.bit]:
                self._write_again_if_lost(tier, written, kinds, hello)
            is_disk = tier.backend.kind == "disk"
            marks = not is_disk or hello.role == "kv_producer"
            lacking = [stored for stored in objects if not stored.tiers & tier.bit]
            batches = list(_batches(self._within_backlog(tier, lacking), _WRITE_BATCH_BYTES))
            for batch in batches[:-1]:
                used = self._heads([stored.node for stored in batch], kinds) if is_disk else []
                self._write(tier, batch, used, marks)
            used = self._heads(nodes, kinds) if is_disk else []
            if batches or used:
                self._write(tier, batches[-1] if batches else [], used, marks)

    def read(self, tier: Tier, objects: Sequence[Stored]) -> None:
        """Fills these reserved objects, and then publishes those that prove intact."""
        for batch in _batches(objects, tier.backend.read_batch_bytes):
            self._read(tier, batch)

    def clear(self, then: Callable[[], None]) -> None:
        """Empties the disk. A remote tier belongs to the whole fleet, so is left alone."""
        for tier in self.tiers:
            if tier.backend.kind == "disk" and not (tier.problem and tier.jobs):
                tier.cancel_queued(Lane.READ)
                tier.submit(Lane.WRITE, tier.backend.clear, lambda job: then())
                return
        then()

    def close(self) -> None:
        for tier in self.tiers:
            tier.close()

    def _write_again_if_lost(
        self, tier: Tier, objects: list[Stored], kinds: Sequence[Kind], hello: Hello
    ) -> None:
        """A tier may be emptied, or evict a prefix that is hot here and so is never read there."""
        names = [object_name(stored.node.place[0], stored.kind) for stored in objects]

        def end(job: Job) -> None:
            lost = []
            for stored, has in zip(objects, job.result or (), strict=False):
                if not has and stored.node.ready.get(stored.kind.name) is stored:
                    stored.tiers &= ~tier.bit
                    lost.append(stored.node)
            self.keep(lost, kinds, hello)

        # Behind their own writes, and with no pins, since that queue may be long.
        tier.submit(Lane.WRITE, lambda: tier.backend.has(names), end)

    def _within_backlog(self, tier: Tier, objects: list[Stored]) -> list[Stored]:
        backlog = tier.backlog_bytes
        for count, stored in enumerate(objects):
            if backlog >= self._max_backlog_bytes:
                self.memory.counts["unwritten_objects"] += len(objects) - count
                return objects[:count]
            backlog += stored.space.size
        return objects

    def _heads(self, nodes: Sequence[Node], kinds: Sequence[Kind]) -> list[tuple[Place, Kind]]:
        """These nodes' objects and those of all chunks before them, in memory or not."""
        places: dict[Place, None] = {}
        for node in nodes:
            key, chunk, is_resume_point = node.place
            if is_resume_point:
                places[node.place] = None
            while key and chunk >= 0 and (key, chunk, False) not in places:
                places[key, chunk, False] = None
                key, chunk = self._previous.get(key) or b"", chunk - 1
        return [(place, k) for place in places for k in kinds if k.is_resume_point == place[2]]

    def _item(self, stored: Stored) -> Item:
        place = stored.node.place
        view = self.memory.manager.view(stored.space)
        return Item(object_name(place[0], stored.kind), _depth(place), view)

    def _write(
        self, tier: Tier, batch: list[Stored], used: list[tuple[Place, Kind]], marks: bool
    ) -> None:
        items = [self._item(stored) for stored in batch]
        size = sum(stored.space.size for stored in batch)
        for stored in batch:
            stored.tiers |= tier.bit
            key, chunk, _ = stored.node.place
            if marks and chunk == 0:
                items += (Item(mark_name(key, kind), 0, _MARK) for kind in (stored.kind, None))

        def write() -> None:
            names = [(object_name(place[0], kind), _depth(place)) for place, kind in used]
            tier.backend.write(items, names)

        def end(job: Job) -> None:
            tier.backlog_bytes -= size
            for stored in batch:
                if job.succeeded:
                    tier.model_bytes[stored.node.model] += stored.space.size
                else:  # its next hit or save tries again
                    stored.tiers &= ~tier.bit
                    self.memory.counts["unwritten_objects"] += 1
            self.memory.unpin(job.pinned)

        tier.backlog_bytes += size
        job = tier.submit(Lane.WRITE, write, end, [stored.node for stored in batch])
        self.memory.pin(job.pinned)

    def _read(self, tier: Tier, batch: list[Stored]) -> None:
        items, memory = [self._item(stored) for stored in batch], self.memory

        def end(job: Job) -> None:
            outcomes = job.result if job.succeeded else [Outcome.MISSING] * len(batch)
            intact: list[Stored] = []
            failed: list[Stored] = []
            damaged = []
            for stored, item, outcome in zip(batch, items, outcomes, strict=True):
                stored.read, stored.tiers, stored.checked_at = None, tier.bit, self.clock()
                (intact if outcome is Outcome.READ else failed).append(stored)
                if outcome is Outcome.DAMAGED:
                    damaged.append(item.name)
                    memory.absences.put(stored.node.place, Absence("damaged", (stored.kind.name,)))
            memory.abandon(failed)
            memory.publish(intact)
            self._on_stored(intact)
            memory.unpin(job.pinned)
            memory.counts["fetched_objects"] += len(intact)
            memory.counts["damaged_objects"] += len(damaged)
            if damaged and not tier.problem:
                tier.submit(Lane.WRITE, lambda: tier.backend.discard(damaged))

        nodes = [stored.node for stored in batch]
        job = tier.submit(Lane.READ, lambda: tier.backend.read(items), end, nodes)
        memory.pin(job.pinned)
        for stored in batch:
            stored.read = job


def _depth(place: Place) -> int:
    _, chunk, is_resume_point = place
    return 2 * chunk + is_resume_point


def _batches(objects: Sequence[Stored], max_bytes: int) -> Iterator[list[Stored]]:
    batch: list[Stored] = []
    size = 0
    for stored in objects:
        if batch and (size + stored.space.size > max_bytes or len(batch) == _BATCH_OBJECTS):
            yield batch
            batch, size = [], 0
        batch.append(stored)
        size += stored.space.size
    if batch:
        yield batch
