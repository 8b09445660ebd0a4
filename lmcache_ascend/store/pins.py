"""The pins that requests ask for. Each keeps a prefix from eviction until its time is over.

A pin names nodes whether or not they are in memory, since a request's last saves end after it does.
Each node counts against the limit once, at the size that it has when all ranks have saved it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from sortedcontainers import SortedKeyList

from lmcache_ascend.config import StoreSettings
from lmcache_ascend.core.owners import tenant_of
from lmcache_ascend.protocol.messages import Pin, PinStatus, Unpin
from lmcache_ascend.store.engines import Session
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import NodeId, RequiredSpecs
from lmcache_ascend.store.slices import Slices, Steps
from lmcache_ascend.store.tiers.fetch.read_plan import Sizes

# Pins that share a prefix cost no room in the pool, so these bound the store's own memory.
MAX_PINS, MAX_ENTRIES = 1 << 16, 1 << 20
_UNSAVED_POINTS = 2  # the prompt's last resume point and the answer's may still be on their way
_RELEASED_AT_ONCE = 256


@dataclass(eq=False)
class _Pin:
    owner: bytes
    name: bytes
    model: str
    ends_at: float
    node_ids: dict[NodeId, None] = field(default_factory=dict)  # heads first

    @property
    def key(self) -> tuple[bytes, bytes]:
        return self.owner, self.name


class Pins:
    def __init__(
        self,
        settings: StoreSettings,
        memory: MemoryTier,
        slices: Slices,
        clock: Callable[[], float],
    ) -> None:
        self._memory, self._slices, self._clock = memory, slices, clock
        pool_bytes = memory.allocator.size if settings.local_cpu else 0
        self._limit_bytes = int(settings.max_pinned * pool_bytes)
        self._tenant_limit_bytes = int((settings.tenant_quota or 1) * pool_bytes)
        self._pins: dict[tuple[bytes, bytes], _Pin] = {}
        self._by_end = SortedKeyList(key=lambda pin: pin.ends_at)
        self._sizes: dict[NodeId, int] = {}  # of each node in `memory.retained`
        self._tenant_bytes = Counter[bytes]()
        self._used_bytes = self._num_entries = self._cut_short = 0

    def __len__(self) -> int:
        return len(self._pins)

    def add(self, session: Session, request: Pin) -> None:
        """Pins as much of the prefix as fits, from its head. A live pin's time is never cut."""
        key, ends_at = (request.owner, request.name), self._clock() + request.seconds
        if pin := self._pins.pop(key, None):
            self._by_end.remove(pin)
            pin.ends_at = max(pin.ends_at, ends_at)
        else:
            pin = _Pin(request.owner, request.name, session.model, ends_at)
        is_whole = len(self._pins) < MAX_PINS and self._extend(
            pin, request.keys, session.engine.required
        )
        self._cut_short += not is_whole
        if pin.node_ids:
            self._pins[key] = pin
            self._by_end.add(pin)

    def remove(self, request: Unpin) -> None:
        if pin := self._pins.get((request.owner, request.name)):
            self._slices.run(self._release([pin]))

    def remove_if(self, matches: Callable[[bytes, str], bool]) -> Steps[None]:
        """Ends each pin whose owner and served name match."""
        return self._release([pin for pin in self._pins.values() if matches(pin.owner, pin.model)])

    def deadlines(self) -> list[float]:
        return [self._by_end[0].ends_at] if self._pins else []

    def tick(self) -> None:
        if self._pins and self._by_end[0].ends_at <= self._clock():
            self._slices.run(self._release([self._by_end[0]]))

    def status(self) -> PinStatus:
        return PinStatus(len(self._pins), self._used_bytes, self._limit_bytes, self._cut_short)

    def _extend(self, pin: _Pin, keys: list[bytes], required: RequiredSpecs) -> bool:
        """Returns whether all the chunks fitted. They leave room for a resume point."""
        sizes, count = Sizes.of(required, len(keys)), 0
        for chunk, key in enumerate(keys if required.all else ()):
            if not self._take(pin, NodeId(key, chunk, False), sizes.chunk, sizes.point):
                break
            count += 1
        for chunk in reversed(range(count)) if required.tail else ():
            point = NodeId(keys[chunk], chunk, True)
            if chunk >= len(keys) - _UNSAVED_POINTS or point in self._memory.index.nodes:
                self._take(pin, point, sizes.point, 0)
        return count == len(keys)

    def _take(self, pin: _Pin, node_id: NodeId, size: int, spare_bytes: int) -> bool:
        if node_id in pin.node_ids:
            return True
        if self._num_entries >= MAX_ENTRIES:
            return False
        if node_id not in self._sizes:
            tenant = tenant_of(pin.owner)
            room = min(
                self._limit_bytes - self._used_bytes,
                self._tenant_limit_bytes - self._tenant_bytes[tenant],
            )
            if size + spare_bytes > room:
                return False
            self._sizes[node_id] = size
            self._count(tenant, size)
        pin.node_ids[node_id] = None
        self._num_entries += 1
        self._memory.retained[node_id] += 1
        return True

    def _release(self, pins: list[_Pin]) -> Steps[None]:
        for pin in pins:
            if self._pins.get(pin.key) is not pin:
                continue
            del self._pins[pin.key]
            self._by_end.remove(pin)
            while pin.node_ids:  # tails first, which is the order in which they are then evicted
                count = min(len(pin.node_ids), _RELEASED_AT_ONCE)
                self._drop([pin.node_ids.popitem()[0] for _ in range(count)], tenant_of(pin.owner))
                yield count

    def _drop(self, node_ids: list[NodeId], tenant: bytes) -> None:
        memory, freed = self._memory, []
        self._num_entries -= len(node_ids)
        for node_id in reversed(node_ids):
            memory.retained[node_id] -= 1
            if not memory.retained[node_id]:
                del memory.retained[node_id]
                self._count(tenant, -self._sizes.pop(node_id))
                if (node := memory.index.nodes.get(node_id)) is not None:
                    freed.append(node)
        memory.pin(freed)  # eviction may have passed them over, and `unpin` offers them again
        memory.unpin(freed)

    def _count(self, tenant: bytes, nbytes: int) -> None:
        self._used_bytes += nbytes
        self._tenant_bytes[tenant] += nbytes
        if not self._tenant_bytes[tenant]:
            del self._tenant_bytes[tenant]
