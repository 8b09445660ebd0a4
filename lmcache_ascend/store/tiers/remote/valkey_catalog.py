"""Lists and deletes the objects in Valkey, with commands that never keep the server busy long."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import glide_sync as glide

from lmcache_ascend.core.owners import Owners
from lmcache_ascend.store.tiers.format import NAMESPACE_1, NAMESPACE_2
from lmcache_ascend.store.tiers.remote.catalog import Catalog, Entry, Page
from lmcache_ascend.store.tiers.remote.connection import Delete
from lmcache_ascend.store.tiers.remote.keys import name_in, server_key

_PAGE_KEYS = 1000  # that one SCAN looks at, matching or not


class ValkeyCatalog(Catalog):
    tells_sizes = False  # STRLEN counts as a use, so a dry run would change what is evicted

    def __init__(
        self,
        borrow: Callable[[], AbstractContextManager[Any]],
        new_pipeline: Callable[[], Any],
        prefix: str,
        is_cluster: bool,
        delete_first: Delete | None,
    ) -> None:
        super().__init__(delete_first)
        self._borrow, self._new_pipeline, self._prefix = borrow, new_pipeline, prefix
        self._is_cluster = is_cluster

    def list_owned(self, owners: Owners, skipped_models: Container[bytes] = ()) -> Iterator[Page]:
        """Several models take one pass for all models, since a pattern has no alternatives."""
        models = [model.hex() for model in owners.models or ()]
        model = models[0] if len(models) == 1 else "*"
        tenant = "*" if owners.tenant is None else owners.tenant.hex()
        return self._pages(f"{NAMESPACE_2}/{model}/{tenant}@*")

    def list_ownerless(self) -> Iterator[Page]:
        return self._pages(f"{NAMESPACE_1}@*")

    def remove(self, entries: Sequence[Entry]) -> None:
        with self._borrow() as client:
            client.unlink([entry.key for entry in entries])

    def read_tails(self, entries: Sequence[Entry], nbytes: int) -> list[bytes]:
        pipeline = self._new_pipeline()
        for entry in entries:
            pipeline.getrange(entry.key, -nbytes, -1)
        with self._borrow() as client:
            return [tail or b"" for tail in client.exec(pipeline, raise_on_error=True)]

    def _pages(self, pattern: str) -> Iterator[Page]:
        literal_prefix = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._prefix)
        for found in self._scan(literal_prefix + pattern):
            keys = {key.decode(errors="replace") for key in found}  # SCAN may repeat a key
            names = ((key, name_in(key.removeprefix(self._prefix), server_key)) for key in keys)
            yield [Entry(key, name) for key, name in names if name]

    def _scan(self, pattern: str) -> Iterator[list[bytes]]:
        """Goes through a cluster's primaries, since the client's scan hangs on a dead one."""
        if not self._is_cluster:
            yield from self._scan_node(pattern)
            return
        primaries = self._primaries()
        for slot in {node: first for first, _, node in primaries}.values():
            yield from self._scan_node(pattern, glide.SlotIdRoute(glide.SlotType.PRIMARY, slot))
        if self._primaries() != primaries:
            raise ConnectionError("slots have moved meanwhile, so keys may be left: try again")

    def _scan_node(self, pattern: str, *route: glide.Route) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != b"0":
            command = ["SCAN", cursor or b"0", "MATCH", pattern, "COUNT", str(_PAGE_KEYS)]
            with self._borrow() as client:
                cursor, keys = client.custom_command(command, *route)
            yield keys

    def _primaries(self) -> list[tuple[int, int, bytes]]:
        """The first and last slot of each range, and the ID of the node that has it."""
        with self._borrow() as client:
            ranges = client.custom_command(["CLUSTER", "SLOTS"])
        return sorted((first, last, primary[2]) for first, last, primary, *_ in ranges)
