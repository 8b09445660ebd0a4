"""Runs the sampled traffic through a miniature of the pool and of the disk, at each size."""

from collections.abc import Sequence
from itertools import takewhile

from lmcache_ascend.core.labels import Medium
from lmcache_ascend.protocol.messages import Lookup, Reserve
from lmcache_ascend.store.curve.miniature import Miniature
from lmcache_ascend.store.curve.sample import Sample, Sampled, chunk_bytes_of
from lmcache_ascend.store.cutoffs import Cutoffs
from lmcache_ascend.store.engines import Session
from lmcache_ascend.store.exclusive import MAX_POOL_TO_DEVICE
from lmcache_ascend.store.policy.history import NUM_CLASSES, History
from lmcache_ascend.store.policy.learned import FollowerPolicy
from lmcache_ascend.store.policy.lru import LRUPolicy
from lmcache_ascend.store.policy.reuse_rates import ReuseRates

FACTORS = 0.5, 1.0, 2.0, 4.0, 8.0
MAX_ENTRIES = 16384  # of all miniatures together. Their history has as many chunks
MAX_MESSAGE_CHUNKS = 128  # that are simulated, since the store answers no lookup meanwhile
# An engine saves a prompt again when it is a sixteenth to an eighth from leaving the device.
_EXCLUSIVE_DEVICE_SHARE = 29 / 32

Variant = tuple[Medium, float]  # the store, with the size of this medium times this factor


class Simulation:
    def __init__(self, pool_bytes: int, disk_bytes: int, learns: bool, cutoffs: Cutoffs) -> None:
        """The pools evict as `learned` does if `learns`, and otherwise as `lru` does."""
        self.sample = sample = Sample()
        self._cutoffs = cutoffs
        # The real pool's history will not do: it forgets chunks that a larger pool learns to keep.
        rates = ReuseRates(NUM_CLASSES)
        self._history = history = History(rates) if learns else None
        self._pools = {
            f: Miniature(
                int(f * pool_bytes),
                LRUPolicy(0) if history is None else FollowerPolicy(history, rates),
                sample,
            )
            for f in FACTORS
        }
        self._disks = {
            f: Miniature(int(f * disk_bytes), LRUPolicy(0), sample) for f in FACTORS if disk_bytes
        }
        self._device = Miniature(0, LRUPolicy(0), sample)  # used only for exclusive caching
        self._device_bytes = 0
        self._all = [*self._pools.values(), *self._disks.values(), self._device]
        self._largest = max(self._all, key=lambda miniature: miniature.size_bytes)

    @property
    def num_entries(self) -> int:
        return sum([len(miniature.entries) for miniature in self._all])

    def set_exclusive_device(self, device_bytes: int) -> None:
        """The size of the device's cache that a pool may add to, or 0 if there is none."""
        if device_bytes != self._device_bytes:
            self._device_bytes = device_bytes
            self._device.size_bytes = int(_EXCLUSIVE_DEVICE_SHARE * device_bytes)
            self._device.drop_from(0)

    def look_up(self, session: Session, request: Lookup) -> dict[Variant, float]:
        """Estimates each variant's hit, in chunks. Then the whole prompt counts as saved."""
        sample, nbytes, now = self.sample, chunk_bytes_of(session), self._cutoffs.time_ns()
        on_device = sample.of_keys(request.device_keys, 0, nbytes, now)
        chunks = on_device + sample.of_keys(request.keys, request.first_chunk, nbytes, now)
        if self._history is not None:
            keys = [chunk.id.key for chunk in chunks[:MAX_MESSAGE_CHUNKS]]
            self._history.add_request(keys, sample.share)
        if not chunks:
            return {}
        ranks = [chunk.rank for chunk in chunks[:MAX_MESSAGE_CHUNKS]]
        owner = request.origin.owner if request.origin else b""
        if oldest_kept := self._cutoffs.oldest_kept(owner, session.model):
            for miniature in self._all:
                miniature.expire(ranks, oldest_kept)
        hits = self._estimate_hits(ranks[len(on_device) :])
        self._use(chunks)
        return hits

    def save(self, session: Session, request: Reserve) -> None:
        """Adds what no lookup has named: generated chunks, and resume points."""
        known, on_device = self._largest.entries, self._device.entries
        if unnamed := [
            chunk
            for chunk in self.sample.of_objects(request.objects, session, self._cutoffs.time_ns())
            if chunk.id.is_resume_point or not (chunk.rank in known or chunk.rank in on_device)
        ]:
            self._use(unnamed)

    def _estimate_hits(self, ranks: list[int]) -> dict[Variant, float]:
        if not ranks:
            return {}
        weight = 1 / self.sample.share

        def hit(*miniatures: Miniature) -> float:
            found = set[int]().union(*[each.entries.keys() & ranks for each in miniatures])
            return weight * len(list(takewhile(found.__contains__, ranks)))

        pools, disks = self._pools, self._disks
        hits = {(Medium.DISK, f): hit(pools[1], disk) for f, disk in disks.items()}
        for f, pool in pools.items():
            beside = self._device if self._is_exclusive(pool) else disks.get(1)
            hits[Medium.MEMORY, f] = hit(pool, beside) if beside else hit(pool)
        return hits

    def _use(self, chunks: Sequence[Sampled]) -> None:
        """Takes chunks head first. An exclusive pool gets each only as it leaves the device."""
        tail_first = chunks[:MAX_MESSAGE_CHUNKS][::-1]
        leaving = self._device.use(tail_first) if self._device_bytes else []
        for pool in self._pools.values():
            if not self._is_exclusive(pool):
                pool.use(tail_first)
                continue
            pool.pass_through(tail_first)
            if leaving:
                pool.use(leaving)
        for disk in self._disks.values():
            disk.use(tail_first)
        if self._history is not None:
            self._history.trim(MAX_ENTRIES)
        if len(chunks) > MAX_MESSAGE_CHUNKS:
            self._narrow()
        while self.num_entries > MAX_ENTRIES:
            self._narrow()

    def _is_exclusive(self, pool: Miniature) -> bool:
        return pool.has_evicted and pool.size_bytes < MAX_POOL_TO_DEVICE * self._device_bytes

    def _narrow(self) -> None:
        self.sample.narrow()
        for miniature in self._all:
            miniature.drop_from(self.sample.limit)
