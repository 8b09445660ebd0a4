"""Policies and tiers such as a user might write, which tests choose by module path."""

from typing import ClassVar

from lmcache_ascend.store.policy.lru import LRUPolicy
from lmcache_ascend.store.tiers import Medium, Tier, TierCapabilities, trailer, unpack


class Recording(LRUPolicy):
    """Admits three nodes of each save, and notes each node's chunk and its parent's."""

    def __init__(self, pool_bytes):
        super().__init__(pool_bytes)
        self.calls = []

    def admit(self, nodes):
        return 3

    def on_insert(self, nodes):
        self._note("insert", nodes)

    def on_hit(self, nodes):
        self._note("hit", nodes)

    def on_remove(self, node):
        self._note("remove", [node])
        super().on_remove(node)

    def _note(self, call, nodes):
        self.calls += [(call, n.id.chunk, n.parent and n.parent.chunk, n.size_bytes) for n in nodes]


class HeadFirst(LRUPolicy):
    def on_release(self, nodes):
        super().on_release(nodes[::-1])


class Repeating(LRUPolicy):
    def pop_candidate(self):
        return next(iter(self._candidates))


class Table(Tier):
    """Keeps objects in a dictionary of this process. Its options are its capabilities."""

    tables: ClassVar[dict] = {}

    def __init__(self, table, medium="remote", password=None, **can):
        self.capabilities = TierCapabilities(Medium(medium), **can)
        self.objects = self.tables.setdefault(table, {})

    def has(self, names):
        return [name in self.objects for name in names]

    def read(self, items):
        return [unpack(memoryview(self.objects[item.name]), item) for item in items]

    def write(self, items):
        self.objects.update({item.name: bytes(item.data) + trailer(item) for item in items})

    def delete(self, names):
        for name in names:
            del self.objects[name]

    def clear(self):
        self.objects.clear()


class Miscounting(Table):
    def has(self, names):
        return []


class Refusing(Table):
    def open(self):
        raise OSError(f"bad password {self.spec.arguments['password']}")


class WithoutRead(Tier):
    capabilities = TierCapabilities(Medium.DISK)

    def has(self, names):
        return [False] * len(names)
