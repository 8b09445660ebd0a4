"""A remote tier: checksums, health checks and reconnection around a connection that has none."""

import contextlib
import gc
import itertools
import threading
import traceback
from collections.abc import Sequence
from typing import Protocol

from lmcache_ascend.config import hide_secrets
from lmcache_ascend.config.remote_url import Spec
from lmcache_ascend.core.keys import digest
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.store.tiers.base import Item, ReadResult, Tier, TierCapabilities, Use

# Connections report an error as a miss. This object is always there, so a miss of it is an error.
_CANARY = Item(digest(b"canary"), 0, memoryview(b"\0"))


class Connection(Protocol):
    """A client of one server. However a call ends, it leaves nothing using the caller's memory."""

    def has(self, names: Sequence[bytes]) -> list[bool]: ...

    def get(self, items: Sequence[Item]) -> list[ReadResult]: ...

    def put(self, items: Sequence[Item]) -> None: ...

    def delete(self, names: Sequence[bytes]) -> None: ...

    def close(self) -> None: ...


class RemoteTier(Tier):
    capabilities = TierCapabilities(Medium.REMOTE, can_delete=True, is_shared=True)

    def __init__(self, server: Spec, seconds: float) -> None:
        """`server` has the form of LMCache's adapter specs. A call gives up after `seconds`."""
        self._server, self._seconds = server, seconds
        self._connection: Connection | None = None
        self._has_tried = threading.Event()

    def open(self) -> None:
        if old := self._connection:
            self._connection = None
            _close_in_background(old)
        try:
            self._connection = self._connect()
        except Exception as error:
            # Its frames hold a half-built client, whose threads end only when that is freed.
            traceback.clear_frames(error.__traceback__)
            gc.collect(1)
            raise
        finally:
            self._has_tried.set()
        self._connection.put([_CANARY])

    def has(self, names: Sequence[bytes]) -> list[bool]:
        connection = self._connected()
        *answers, has_canary = connection.has([*names, _CANARY.name])
        if not has_canary:  # the server was emptied, or else this raises
            connection.put([_CANARY])
        return answers

    def read(self, items: Sequence[Item]) -> list[ReadResult]:
        """A connection reports a failed read and a value of another size alike, as missing.

        Only the second is damage, which gets the object deleted for every host. So an object that
        is missing but present is read again beside the canary, which shows whether reads work.
        """
        results = self._connected().get(items)
        missing = [i for i, result in enumerate(results) if result is ReadResult.MISSING]
        present = self.has([items[i].name for i in missing]) if missing else []
        if doubtful := list(itertools.compress(missing, present)):
            canary = _CANARY._replace(data=memoryview(bytearray(1)))
            *again, of_canary = self._connected().get([*(items[i] for i in doubtful), canary])
            if of_canary is ReadResult.MISSING:
                raise ConnectionError("the server has objects that it fails to return")
            for index, result in zip(doubtful, again, strict=True):
                results[index] = (
                    ReadResult.INTACT if result is ReadResult.INTACT else ReadResult.DAMAGED
                )
        return results

    def write(self, items: Sequence[Item], used: Sequence[Use]) -> None:
        present = self.has([item.name for item in items])
        lacking = {item.name: item for item, has in zip(items, present, strict=True) if not has}
        if lacking:
            self._connected().put(list(lacking.values()))

    def delete(self, names: Sequence[bytes]) -> None:
        self._connected().delete(names)

    def explain(self, error: BaseException) -> str:
        text = " ".join(str(error).split()) or type(error).__name__
        if self._server.get("tls_enable") and self._connection is None:
            text += "; if its certificate is from an authority of your own, set SSL_CERT_FILE"
        return hide_secrets(text, self._server)[:500]

    def close(self) -> None:
        if self._connection:
            _close_in_background(self._connection).join(1.0)

    def _connect(self) -> Connection:
        if self._server.get("type") == "mooncake":
            from lmcache_ascend.store.tiers.mooncake import MooncakeConnection

            return MooncakeConnection(self._server)
        from lmcache_ascend.store.tiers.adapter import AdapterConnection

        return AdapterConnection(self._server, self._seconds)

    def _connected(self) -> Connection:
        self._has_tried.wait(self._seconds)
        if connection := self._connection:
            return connection
        raise ConnectionError("not connected")


def _close_in_background(connection: Connection) -> threading.Thread:
    """On a thread of its own, since closing waits for a server that may be frozen."""

    def close() -> None:
        with contextlib.suppress(Exception):
            connection.close()

    thread = threading.Thread(target=close, name="remote-close", daemon=True)
    thread.start()
    return thread
