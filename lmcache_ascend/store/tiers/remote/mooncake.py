"""A connection to Mooncake Store through its own client: LMCache's wheels lack their adapter."""

import itertools
import math
from collections.abc import Iterator, Sequence

from lmcache_ascend.config.remote_url import Spec
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, NoRoom, ReadResult, Removed
from lmcache_ascend.store.tiers.items import BATCH_OBJECTS
from lmcache_ascend.store.tiers.remote.connection import (
    CANARY,
    Connection,
    Delete,
    Purger,
    attempts,
    get_or_raise,
    stored_bytes,
)
from lmcache_ascend.store.tiers.remote.keys import mooncake_key, mooncake_pattern
from lmcache_ascend.store.tiers.remote.mooncake_direct import (
    PEER_IS_SILENT,
    TRANSFER_FAILED,
    DirectTransfers,
)
from lmcache_ascend.store.tiers.remote.mooncake_setup import start_client

_NO_SPACE = -200  # the master's ordinary signal that it has begun to evict
_RETRY_SECONDS = 1.0  # the master looks every 10 ms whether it should evict


class MooncakeConnection(Connection):
    """What `DirectTransfers` cannot move goes through the client's own buffer."""

    # The client finds a restarted master and lends to it again. Closing it would take what this
    # host lends, and so other hosts' objects, out of the cluster.
    reconnects_itself = True

    def __init__(self, spec: Spec, seconds: float) -> None:
        silent_seconds = math.ceil(seconds / 2)
        self._client, self._device = start_client(spec, silent_seconds)
        from mooncake.store import ReplicateConfig

        self._spec = spec
        self._direct = DirectTransfers(self._client, spec["protocol"], silent_seconds)
        # Mooncake would scatter a prefix over all hosts, and each host's death would break it.
        self._placement = ReplicateConfig()
        self._placement.preferred_segment = self._client.get_hostname()

    def check(self) -> None:
        self.has([CANARY.name])

    def has(self, names: Sequence[bytes]) -> list[bool]:
        answers = self._client.batch_is_exist([mooncake_key(name) for name in names])
        if len(answers) != len(names) or min(answers) < 0:
            raise ConnectionError("the master does not answer")
        return [answer == 1 for answer in answers]

    def get(self, items: Sequence[Item]) -> list[ReadResult]:
        self._device.select()
        results: list[ReadResult | None] = []
        for is_direct, batch in self._batches(items):
            results += self._direct.read(batch) if is_direct else [None] * len(batch)
        unread = [item for item, result in zip(items, results, strict=True) if result is None]
        copied = iter(self._get_through_buffer(unread) if unread else ())
        return [result or next(copied) for result in results]

    def put(self, items: Sequence[Item]) -> None:
        """Waits for the master to evict, since a gap would waste the rest of a prefix."""
        self._device.select()
        unwritten = list(range(len(items)))
        for _ in attempts(_RETRY_SECONDS):
            statuses = self._put([items[index] for index in unwritten])
            if errors := set(statuses) - {0, _NO_SPACE}:
                cause = f": {PEER_IS_SILENT}" if TRANSFER_FAILED in errors else ""
                raise ConnectionError(f"a write failed (error {min(errors)}){cause}")
            if not (unwritten := list(itertools.compress(unwritten, statuses))):
                return
            if items[0] is CANARY:  # the store would take a tier that waits here for a hung one
                break
        if items[0] is CANARY and not self._spec["global_segment_size"]:
            raise OSError("no host lends it memory: set global_segment_size on some")
        raise NoRoom(unwritten[0])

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

    def _batches(self, items: Sequence[Item]) -> Iterator[tuple[bool, list[Item]]]:
        """The items in their order, each batch with whether it can be moved directly."""
        for is_direct, run in itertools.groupby(items, self._direct.reaches):
            while batch := list(itertools.islice(run, BATCH_OBJECTS)):
                yield is_direct, batch

    def _put(self, items: Sequence[Item]) -> list[int]:
        statuses: list[int] = []
        for is_direct, batch in self._batches(items):
            if is_direct:
                statuses += self._direct.write(batch, self._placement)
            else:
                statuses += map(self._put_through_buffer, batch)
        return statuses

    def _put_through_buffer(self, item: Item) -> int:
        self._check_fits(item)
        parts = item.data, format.trailer(item)
        return int(self._client.put_parts(mooncake_key(item.name), *parts, config=self._placement))

    def _get_through_buffer(self, items: Sequence[Item]) -> list[ReadResult]:
        """Lengths are asked for first, since the client allocates whatever is stored."""

        def get(unread: Sequence[Item]) -> list[ReadResult | None]:
            by_key = {mooncake_key(item.name): item for item in unread}
            results: dict[str, ReadResult | None] = dict.fromkeys(by_key, ReadResult.DAMAGED)
            keys = [k for k in by_key if self._client.get_size(k) <= stored_bytes(by_key[k])]
            buffers = self._client.batch_get_buffer(keys) if keys else []
            for key, buffer in zip(keys, buffers, strict=True):
                view = None if buffer is None else memoryview(buffer).cast("B")
                results[key] = None if view is None else format.unpack(view, by_key[key])
            return [results[mooncake_key(item.name)] for item in unread]

        for item in itertools.filterfalse(self._direct.reaches, items):
            self._check_fits(item)
        return get_or_raise(get, self.has, items, _RETRY_SECONDS, PEER_IS_SILENT)

    def _check_fits(self, item: Item) -> None:
        if (size := stored_bytes(item)) > self._spec["local_buffer_size"]:
            raise OSError(
                f"an object has {size} bytes: raise local_buffer_size to several times that"
            )
