"""A connection to Mooncake Store through its own client: LMCache's wheels lack their adapter."""

from collections.abc import Sequence

from lmcache_ascend.config.remote_url import Spec
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.install import pip_command
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, NoRoom, ReadResult, Removed
from lmcache_ascend.store.tiers.remote.connection import (
    CANARY,
    Connection,
    Delete,
    Purger,
    get_or_raise,
)
from lmcache_ascend.store.tiers.remote.keys import mooncake_key, mooncake_pattern

_NO_SPACE = -200  # the master's ordinary signal that it has begun to evict


class MooncakeConnection(Connection):
    def __init__(self, spec: Spec, seconds: float) -> None:
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError as error:
            cure = pip_command("mooncake-transfer-engine-non-cuda")
            raise ImportError(f"its client does not load ({error}). Run: {cure}") from None
        self._seconds = seconds
        self._client = MooncakeDistributedStore()
        status = self._client.setup(
            spec["local_hostname"],
            spec["metadata_server"],
            spec["global_segment_size"],
            spec["local_buffer_size"],
            spec["protocol"],
            spec["rdma_devices"],
            spec["master_server_addr"],
        )
        if status:
            raise ConnectionError(f"the master cannot be reached (error {status})")

    def check(self) -> None:
        self.has([CANARY.name])

    def has(self, names: Sequence[bytes]) -> list[bool]:
        answers = self._client.batch_is_exist([mooncake_key(name) for name in names])
        if len(answers) != len(names) or min(answers) < 0:
            raise ConnectionError("the master does not answer")
        return [answer == 1 for answer in answers]

    def get(self, items: Sequence[Item]) -> list[ReadResult]:
        return get_or_raise(
            lambda unread: [self._get(item) for item in unread], self.has, items, self._seconds / 2
        )

    def put(self, items: Sequence[Item]) -> None:
        for written, item in enumerate(items):
            status = self._client.put_parts(
                mooncake_key(item.name), item.data, format.trailer(item)
            )
            if status == _NO_SPACE:
                raise NoRoom(written)
            if status:
                raise ConnectionError(f"a write failed (error {status})")

    def delete(self, names: Sequence[bytes]) -> None:
        for name in names:
            self._client.remove(mooncake_key(name), True)  # despite the lease that a read took

    def purger(self, delete_first: Delete | None = None) -> Purger:
        return self

    def purge(self, owners: Owners, is_dry_run: bool) -> Removed:
        """The master matches the keys, and tells only how many it has removed."""
        if is_dry_run:
            raise OSError(
                "Mooncake's client cannot count objects without deleting them: leave out --dry-run"
            )
        if owners.models == frozenset():
            raise OSError(
                "Mooncake's client cannot find a model by its name: run this on a host that serves "
                "the model, or give --model the digest that follows lmcache-ascend-v2/ in its keys"
            )
        pattern = mooncake_pattern(owners, kept=CANARY.name)
        count = self._client.remove_by_regex(pattern, True)  # despite the leases that reads took
        if count < 0:
            raise ConnectionError(
                f"the purge failed (error {count}); check that the master runs, and try again"
            )
        return Removed(count, has_ownerless=False if owners.is_everyone else None)

    def models(self) -> set[tuple[bytes, str]]:
        """None can be found, since the client cannot list keys."""
        return set()

    def close(self) -> None:
        self._client.close()

    def _get(self, item: Item) -> ReadResult | None:
        buffer = self._client.get_buffer(mooncake_key(item.name))
        return None if buffer is None else format.unpack(memoryview(buffer).cast("B"), item)
