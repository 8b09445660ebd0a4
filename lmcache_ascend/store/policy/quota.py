"""The setting `tenant_quota` in memory: what each tenant holds, and the order in which it goes.

Free room is anyone's. Once something has to be evicted, it is taken from a tenant that is over its
quota, least recently used first. A tenant that has reached its quota evicts from nobody under it.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from lmcache_ascend.core.owners import tenant_of
from lmcache_ascend.store.chain import Chain
from lmcache_ascend.store.objects import Mark, Node, StoredObject, aligned


@dataclass(eq=False)
class _Tenant:
    nbytes: int = 0  # reservations included
    candidates: Chain[Mark] = field(default_factory=Chain)  # oldest first


class Quota:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._tenants: dict[bytes, _Tenant] = {}  # those that hold something
        self._over: dict[_Tenant, None] = {}

    def is_contested(self, full_owner: bytes | None) -> bool:
        """A tenant that has the pool to itself is left to the eviction policy.

        One that wants room counts even when it has just evicted all that it held.
        """
        is_absent = full_owner is not None and tenant_of(full_owner) not in self._tenants
        return len(self._tenants) + is_absent > 1

    def room(self, owner: bytes, size: int) -> int:
        """How many more objects of this size fit the quota. A tenant's first always does."""
        tenant = self._tenants.get(tenant_of(owner))
        if tenant is None:
            return max(1, self._limit_bytes // size)
        return max(0, self._limit_bytes - tenant.nbytes) // size

    def count(self, objects: Iterable[StoredObject], sign: int) -> None:
        """These objects have taken room, or with a sign of -1 have given it back."""
        for stored in objects:
            key = tenant_of(stored.node.owner)
            if (tenant := self._tenants.get(key)) is None:
                tenant = self._tenants[key] = _Tenant()
            tenant.nbytes += sign * aligned(stored.allocation.size)
            if tenant.nbytes > self._limit_bytes:
                self._over[tenant] = None
            else:
                self._over.pop(tenant, None)
            if not tenant.nbytes:
                del self._tenants[key]

    def offer(self, nodes: Iterable[Node]) -> None:
        """These nodes, tail first, are no longer in use."""
        for node in nodes:
            if node.quota_mark is None:
                node.quota_mark = Mark(node, self._tenants[tenant_of(node.owner)].candidates)
            node.quota_mark.queue.extend([node.quota_mark])

    def victims(self, full_owner: bytes | None) -> Chain[Mark] | None:
        """The candidates of the largest tenant that has some and is over its quota, or is full."""
        full = [] if full_owner is None else [self._tenants.get(tenant_of(full_owner))]
        tenants = (each for each in (*self._over, *full) if each and not each.candidates.is_empty)
        largest = max(tenants, key=lambda tenant: tenant.nbytes, default=None)
        return largest.candidates if largest else None

    def check_integrity(self, objects: Iterable[StoredObject]) -> None:
        held = Counter[bytes]()
        for stored in objects:
            held[tenant_of(stored.node.owner)] += aligned(stored.allocation.size)
        counted = {key: tenant.nbytes for key, tenant in self._tenants.items()}
        assert counted == held, "a tenant's bytes are miscounted"
