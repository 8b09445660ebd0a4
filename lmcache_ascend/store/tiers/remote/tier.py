"""A remote tier: one connection, which is replaced only when it can no longer read."""

import contextlib
import gc
import threading
import time
import traceback
from collections.abc import Sequence

from lmcache_ascend.config import hide_secrets
from lmcache_ascend.config.remote_url import Spec
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.store.tiers.base import (
    Item,
    NoRoom,
    ReadResult,
    Removed,
    Tier,
    TierCapabilities,
    Use,
)
from lmcache_ascend.store.tiers.remote.connection import CANARY, Connection, require_client
from lmcache_ascend.store.tiers.remote.files import FilesConnection

_FILE_ADAPTERS = ("fs", "fs_native")
_DIRECT_TYPES = ("valkey", "s3", "mooncake", "files", *_FILE_ADAPTERS)


class RemoteTier(Tier):
    def __init__(self, server: Spec, seconds: float) -> None:
        """`server` has the form of LMCache's adapter specs. A call gives up after `seconds`."""
        self.capabilities = _capabilities(server)
        self._server, self._seconds = server, seconds
        self._connection: Connection | None = None
        self._has_tried = threading.Event()
        self._failure = "not connected"
        self._only_purges = False

    def open(self) -> None:
        try:
            if not self._is_connected():
                self._connection = self._connect()
        except Exception as error:
            self._failure = str(error)
            # Its frames hold a half-built client, whose threads end only when that is freed.
            traceback.clear_frames(error.__traceback__)
            gc.collect(1)
            raise
        finally:
            self._has_tried.set()

    def open_to_purge(self) -> None:
        """Lends Mooncake no memory, since what other hosts put there would end with this process.

        It starts no LMCache adapter either, since one may evict.
        """
        self._only_purges = True
        self.open()

    def open_for_writes(self) -> None:
        with contextlib.suppress(NoRoom):
            self._connected().put([CANARY])

    def has(self, names: Sequence[bytes]) -> list[bool]:
        return self._connected().has(names) if names else []

    def touch(self, uses: Sequence[Use]) -> list[bool]:
        return self._connected().touch([use.name for use in uses]) if uses else []

    def read(self, items: Sequence[Item]) -> list[ReadResult]:
        return self._connected().get(items) if items else []

    def write(self, items: Sequence[Item]) -> None:
        """Sends only what the server lacks, since other hosts save the same prefixes."""
        present = self.touch([Use(item.name, item.used_at) for item in items])
        if lacking := [index for index, is_there in enumerate(present) if not is_there]:
            try:
                self._connected().put([items[index] for index in lacking])
            except NoRoom as no_room:
                raise NoRoom(lacking[no_room.written]) from None

    def delete(self, names: Sequence[bytes]) -> None:
        if names:
            self._connected().delete(names)

    def purge(self, owners: Owners, is_dry_run: bool) -> Removed:
        return self._connected().purger().purge(owners, is_dry_run)

    def models(self) -> set[tuple[bytes, str]]:
        return self._connected().purger().models() if self.capabilities.can_purge else set()

    def explain(self, error: BaseException) -> str:
        text = " ".join(str(error).split()) or type(error).__name__
        return hide_secrets(text, self._server)[:500]

    def close(self) -> None:
        if self._connection:
            _close_in_background(self._connection).join(1.0)

    def _is_connected(self) -> bool:
        """Drops a connection that cannot read. Raises if that leaves no time to make another."""
        if (connection := self._connection) is None:
            return False
        if connection.reconnects_itself:
            connection.check()
            return True
        started_at = time.monotonic()
        try:
            connection.check()
        except Exception as error:
            self._connection, self._failure = None, str(error)
            _close_in_background(connection)
            if time.monotonic() - started_at > self._seconds / 2:
                raise
        return self._connection is not None

    def _connect(self) -> Connection:
        make = _make_purging_connection if self._only_purges else _make_connection
        connection = make(self._server, self._seconds)
        try:
            connection.check()
        except Exception:
            if connection.reconnects_itself:
                self._connection = connection
            else:
                _close_in_background(connection)
            raise
        return connection

    def _connected(self) -> Connection:
        self._has_tried.wait(self._seconds)
        if connection := self._connection:
            return connection
        raise ConnectionError(self._failure)


def _capabilities(server: Spec) -> TierCapabilities:
    max_reads, batch_bytes = 8, 16 << 20
    if server.get("type") == "s3":  # each request waits long, so many must run at once
        batch_bytes = 32 << 20
    elif server.get("type") == "valkey":  # the client holds the GIL while it copies a whole batch
        workers, batch_bytes = server.get("num_workers"), 8 << 20
        max_reads = workers if isinstance(workers, int) and workers > 0 else max_reads
    elif server.get("type") == "mooncake":  # a call spins as it waits, and TCP has one thread
        max_reads, batch_bytes = 2 if server.get("protocol") == "tcp" else 4, 64 << 20
    return TierCapabilities(
        Medium.REMOTE,
        can_delete=True,
        is_shared=True,
        max_reads=max_reads,
        max_writes=min(4, max_reads),
        batch_bytes=batch_bytes,
        # Mooncake's link idles at the end of each call, so few long calls beat many short ones.
        read_seconds=0.06 if server.get("type") == "mooncake" else 0.0,
        can_purge=server.get("type") in _DIRECT_TYPES,
        # An adapter must be told an object's length to load it, and only a file's is at hand.
        can_compress=server.get("type") in _FILE_ADAPTERS or not _needs_adapter(server),
    )


def _needs_adapter(server: Spec) -> bool:
    """LMCache's adapter serves where there is no direct connection, or where it has work to do."""
    kind = server.get("type")
    return kind not in _DIRECT_TYPES or kind in _FILE_ADAPTERS or bool(server.get("eviction"))


def _make_connection(server: Spec, seconds: float) -> Connection:
    if server.get("type") == "resp":
        raise ValueError('the resp adapter loses writes and never reconnects: use "valkey"')
    if server.get("serde"):
        raise ValueError("serde is not supported, since a hit must give back the bytes saved")
    direct = _make_direct_connection(server, seconds)
    if direct and not _needs_adapter(server):
        return direct
    from lmcache_ascend.store.tiers.remote.adapter import AdapterConnection

    return AdapterConnection(server, seconds, witness=direct)


def _make_purging_connection(server: Spec, seconds: float) -> Connection:
    lending_nothing = {**server, "global_segment_size": 0, "local_buffer_size": 0}
    # Only the master is called, but an older build for Ascend starts with no other transport.
    lending_nothing["protocol"] = "ascend" if server.get("protocol") == "ascend" else "tcp"
    return _make_direct_connection(lending_nothing, seconds) or _make_connection(server, seconds)


def _make_direct_connection(server: Spec, seconds: float) -> Connection | None:
    match server:
        case {"type": "valkey"}:
            require_client("glide_sync", "valkey-glide-sync")
            from lmcache_ascend.store.tiers.remote.valkey import ValkeyConnection

            return ValkeyConnection(server, seconds)
        case {"type": "s3"}:
            require_client("awscrt", "awscrt")
            from lmcache_ascend.store.tiers.remote.s3 import S3Connection

            return S3Connection(server, seconds)
        case {"type": "mooncake"}:
            from lmcache_ascend.store.tiers.remote.mooncake import MooncakeConnection

            return MooncakeConnection(server, seconds)
        case {"type": "files", "base_path": str(paths)}:
            return FilesConnection(paths.split(","), server.get("relative_tmp_dir"))
        case {"type": "fs" | "fs_native", "base_path": str(path)} if path:
            return FilesConnection([path])
    return None


def _close_in_background(connection: Connection) -> threading.Thread:
    """On a thread of its own, since closing waits for a server that may be frozen."""

    def close() -> None:
        with contextlib.suppress(Exception):
            connection.close()

    thread = threading.Thread(target=close, name="remote-close", daemon=True)
    thread.start()
    return thread
