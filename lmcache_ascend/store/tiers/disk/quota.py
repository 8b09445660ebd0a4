"""The setting `tenant_quota` on a disk: an order of eviction that knows what each tenant holds."""

from functools import partial

from lmcache_ascend.core.keys import OWNER_BYTES
from lmcache_ascend.core.owners import tenant_of
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.disk.layout import File, Layout
from lmcache_ascend.store.tiers.disk.order import ANY_TIME, Order, Take


class _Tenant:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.nbytes = 0
        self.sizes: dict[bytes, int] = {}  # of its files, by name
        self.unseen: dict[bytes, int] = {}  # the same, for those that the scan has yet to find


class QuotaOrder(Order):
    """Takes from tenants that are over the quota first, and for a full tenant from no other.

    Another store's files are known only from the next scan. Until then they count against
    whichever tenant wants room, so that a flood through several stores passes the quota in none.
    """

    def __init__(self, layout: Layout, quota_bytes: int) -> None:
        super().__init__(layout, on_gone=self.forget)
        self._quota_bytes = quota_bytes
        self._tenants: dict[bytes, _Tenant] = {}
        self._over: dict[_Tenant, None] = {}
        self._known_bytes = 0

    def add(self, file: File) -> None:
        super().add(file)
        self.expect(file)
        self._tenants[_tenant_key(file.name)].order.add(file)

    def expect(self, file: File) -> None:
        self.forget(file.name)
        key = _tenant_key(file.name)
        if (tenant := self._tenants.get(key)) is None:
            tenant = self._tenants[key] = _Tenant(Order(self._layout, on_gone=self.forget))
        tenant.sizes[file.name] = file.size
        self._count(tenant, file.size)

    def forget(self, name: bytes) -> bool:
        if (tenant := self._tenants.get(_tenant_key(name))) is None:
            return False
        size = tenant.sizes.pop(name, None) or tenant.unseen.pop(name, 0)
        self._count(tenant, -size)
        return size > 0

    def unknown_bytes(self, used_bytes: int) -> int:
        return max(0, used_bytes - self._known_bytes)

    def taker(self, claim: File | None, used_bytes: int, used_before: int) -> Take:
        own = self._tenants.get(_tenant_key(claim.name)) if claim else None
        wanted_bytes = self.unknown_bytes(used_bytes) + (claim.size if claim else 0)
        is_full = own and own.nbytes and own.nbytes + wanted_bytes > self._quota_bytes
        return partial(self._take, own, bool(is_full), used_before)

    def begin_scan(self) -> None:
        super().begin_scan()
        for tenant in self._tenants.values():
            tenant.order.begin_scan()
            tenant.sizes.update(tenant.unseen)  # left by a scan that failed
            tenant.sizes, tenant.unseen = {}, tenant.sizes

    def end_scan(self) -> None:
        super().end_scan()
        for key, tenant in list(self._tenants.items()):
            tenant.order.end_scan()
            while tenant.unseen:
                self._count(tenant, -tenant.unseen.popitem()[1])
            if not tenant.sizes:
                del self._tenants[key]

    def _take(
        self, own: _Tenant | None, is_full: bool, used_before: int, deadline: float
    ) -> File | None:
        tenants = [*self._over, *([own] if own and is_full else [])]
        for tenant in sorted(tenants, key=lambda tenant: -tenant.nbytes):
            # Only a tenant's own newer files are spared, since one may be the head of the claim.
            before = used_before if tenant is own else ANY_TIME
            if file := self._take_known(tenant.order, before, deadline):
                return file
        return None if is_full else self._take_known(self, used_before, deadline)

    def _take_known(self, order: Order, used_before: int, deadline: float) -> File | None:
        """A file is in two orders, and may have been taken from the other one already."""
        while file := order.take(used_before, deadline):
            if self.forget(file.name):
                return file
        return None

    def _count(self, tenant: _Tenant, nbytes: int) -> None:
        tenant.nbytes += nbytes
        self._known_bytes += nbytes
        if tenant.nbytes > self._quota_bytes:
            self._over[tenant] = None
        else:
            self._over.pop(tenant, None)


def _tenant_key(name: bytes) -> bytes:
    return tenant_of(name[:OWNER_BYTES]) if format.has_owner(name) else b""
