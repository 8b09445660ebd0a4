"""A connection to Valkey or Redis through Valkey's own client.

LMCache's adapter sends each command alone, and reports the server's refusals as misses.
"""

import contextlib
import mmap
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import glide_sync as glide

from lmcache_ascend import linux
from lmcache_ascend.config.remote_url import Spec
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, ReadResult
from lmcache_ascend.store.tiers.remote.connection import (
    CANARY,
    Connection,
    Delete,
    Purger,
    stored_bytes,
)
from lmcache_ascend.store.tiers.remote.keys import server_key
from lmcache_ascend.store.tiers.remote.tls import check_handshake
from lmcache_ascend.store.tiers.remote.valkey_catalog import ValkeyCatalog

_FEW_KEYS = 4  # up to here, a command for each key is better than a second round trip
_LARGE_BYTES = 1 << 20
_DENIED = ("noperm", "permissiondenied")
_READ_ONLY = ("readonly",)
_Cures = dict[tuple[str, ...], str]  # by the signs in the server's reason
_CURES: _Cures = {
    ("wrongpass", "noauth", "authentication"): "check the user name and the password",
    ("crossslot", "moved"): "the server is part of a cluster: set valkey_mode to cluster",
    ("no topology views",): "if the server is not part of a cluster, remove valkey_mode",
    _READ_ONLY: "the server is read-only: to save, name its primary",
    _DENIED: "grant the user EXISTS and GET, and SET and DEL to save",
    ("maxmemory",): "the server is full: set its maxmemory-policy to allkeys-lru",
}
_PURGE_CURES = _CURES | {
    _READ_ONLY: "the server is read-only: to purge, name its primary",
    _DENIED: "grant the user SCAN, GETRANGE and UNLINK to purge",
}


class ValkeyConnection(Connection):
    def __init__(self, spec: Spec, seconds: float) -> None:
        glide.Logger.set_logger_config(glide.LogLevel.OFF)  # or each retry writes lines
        self._is_cluster = bool(spec.get("cluster_mode"))
        self._prefix = f"{spec['key_prefix']}@" if spec.get("key_prefix") else ""
        ttl_seconds = spec.get("ttl_seconds")
        self._expiry = glide.ExpirySet(glide.ExpiryType.SEC, ttl_seconds) if ttl_seconds else None
        self._touch_command, self._may_bound_reads = "touch", True
        addresses = _addresses(spec)
        self._tls_node, self._seconds = addresses[0] if spec.get("tls_enable") else None, seconds
        # Separate sets, so that a refused write or purge does not cost the readers their clients.
        self._readers = _Clients(lambda: _connect(addresses, spec, seconds))
        self._writers = _Clients(lambda: _connect(addresses, spec, seconds))
        self._purgers = _Clients(lambda: _connect(addresses, spec, seconds), _PURGE_CURES)

    def check(self) -> None:
        """The two keys are in different slots, so any node of a cluster refuses a plain client."""
        keys = self._keys([CANARY.name, bytes(len(CANARY.name))])
        try:
            with self._readers.borrow() as client:
                client.exists(keys)
                client.get(keys[0])
                self._touch_command = "touch" if _is_allowed(client.touch, keys) else "exists"
                self._may_bound_reads = _is_allowed(client.getrange, keys[0], 0, 0)
        except ConnectionError:
            if node := self._tls_node:
                check_handshake(node.host, node.port, self._seconds / 4, "use valkey://")
            raise

    def has(self, names: Sequence[bytes]) -> list[bool]:
        return self._find("exists", self._keys(names))

    def touch(self, names: Sequence[bytes]) -> list[bool]:
        return self._find(self._touch_command, self._keys(names))

    def get(self, items: Sequence[Item]) -> list[ReadResult]:
        keys = self._keys([item.name for item in items])
        with self._readers.borrow() as client:
            if len(items) == 1 and len(items[0].data) >= _LARGE_BYTES:
                values = [self._get_large(client, keys[0], stored_bytes(items[0]))]
            elif self._may_bound_reads:
                values = self._get_bounded(client, keys, [stored_bytes(item) for item in items])
            else:
                pipeline = self._pipeline()
                for key in keys:
                    pipeline.get(key)
                values = client.exec(pipeline, raise_on_error=True)
        return [
            ReadResult.MISSING if value is None else format.unpack(memoryview(value), item)
            for value, item in zip(values, items, strict=True)
        ]

    def put(self, items: Sequence[Item]) -> None:
        pipeline = self._pipeline()
        for key, item in zip(self._keys([item.name for item in items]), items, strict=True):
            value = _buffer(stored_bytes(item))
            format.copy(item.data, value)
            value[len(item.data) :] = format.trailer(item)
            pipeline.set(key, value, expiry=self._expiry)
        with self._writers.borrow() as client:
            client.exec(pipeline, raise_on_error=True)

    def delete(self, names: Sequence[bytes]) -> None:
        with self._writers.borrow() as client:
            client.delete(self._keys(names))

    def purger(self, delete_first: Delete | None = None) -> Purger:
        return ValkeyCatalog(
            self._purgers.borrow, self._pipeline, self._prefix, self._is_cluster, delete_first
        )

    def close(self) -> None:
        self._readers.close()
        self._writers.close()
        self._purgers.close()

    def _get_bounded(self, client: Any, keys: list[str], sizes: list[int]) -> list[Any]:
        """At most a byte more than each size, since the client takes in a value of any length."""
        pipeline = self._pipeline()
        for key, size in zip(keys, sizes, strict=True):
            pipeline.getrange(key, 0, size)
        values = dict(zip(keys, client.exec(pipeline, raise_on_error=True), strict=True))
        if empty := [key for key in keys if not values[key]]:  # as a missing key's range is too
            found = zip(empty, self._find("exists", empty), strict=True)
            values |= {key: None for key, is_there in found if not is_there}
        return [values[key] for key in keys]

    def _get_large(self, client: Any, key: str, size: int) -> memoryview | bytes | None:
        """Into a buffer, which the client fills without the GIL. A longer value comes as empty."""
        if self._may_bound_reads and client.getrange(key, size, size):
            return b""
        buffer = _buffer(size)
        try:
            length = client.get(key, buffer)
        except glide.RequestError as error:
            if "buffer" not in str(error):
                raise
            return b""
        return None if length is None else buffer[: int(length)]

    def _find(self, command: str, keys: list[str]) -> list[bool]:
        """Which keys are there, by a command that only counts them.

        Those that are there are usually the first ones, which a second count confirms. A cluster
        gains nothing by that, since it takes a command for each slot.
        """
        with self._readers.borrow() as client:
            if len(keys) > _FEW_KEYS and not self._is_cluster:
                count = getattr(client, command)
                found = count(keys)
                if found in (0, len(keys)) or count(keys[:found]) == found:
                    return [index < found for index in range(len(keys))]
            pipeline = self._pipeline()
            for key in keys:
                getattr(pipeline, command)([key])
            return [found == 1 for found in client.exec(pipeline, raise_on_error=True)]

    def _pipeline(self) -> Any:
        return (glide.ClusterBatch if self._is_cluster else glide.Batch)(is_atomic=False)

    def _keys(self, names: Sequence[bytes]) -> list[str]:
        return [self._prefix + server_key(name) for name in names]


class _Clients:
    """Gives each call a client to itself, so that a lookup never queues behind a transfer."""

    def __init__(self, connect: Callable[[], Any], cures: _Cures = _CURES) -> None:
        self._connect, self._cures = connect, cures
        self._lock = threading.Lock()
        self._idle: list[Any] = []
        self._is_closed = False

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Any]:
        """A failure closes the idle clients too, since the address may now mean another server."""
        with self._lock:
            client = self._idle.pop() if self._idle else None
        has_failed = False
        try:
            client = client or self._connect()
            yield client
        except glide.GlideError as error:
            has_failed = True
            raise _in_words(error, self._cures) from None
        finally:
            if client:
                with self._lock:
                    self._idle.append(client)
            if has_failed or self._is_closed:
                self._close_idle()

    def close(self) -> None:
        """A client that is in use is closed when its call ends."""
        self._is_closed = True
        self._close_idle()

    def _close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for client in idle:
            client.close()


def _connect(addresses: list[glide.NodeAddress], spec: Spec, seconds: float) -> Any:
    username, password = str(spec.get("username") or ""), str(spec.get("password") or "")
    credentials = None
    if username or password:
        credentials = glide.ServerCredentials(password=password, username=username or None)
    options: dict[str, Any] = {
        "use_tls": bool(spec.get("tls_enable")),
        "credentials": credentials,
        "request_timeout": int(1000 * float(spec.get("request_timeout", seconds))),
    }
    connect_ms = int(1000 * float(spec.get("connection_timeout", seconds / 2)))
    if spec.get("cluster_mode"):
        options["advanced_config"] = glide.AdvancedGlideClusterClientConfiguration(connect_ms)
        config = glide.GlideClusterClientConfiguration(addresses, **options)
        return glide.GlideClusterClient.create(config)
    options["advanced_config"] = glide.AdvancedGlideClientConfiguration(connect_ms)
    if spec.get("database_id") is not None:
        options["database_id"] = int(spec["database_id"])
    return _connect_to_one(addresses[:1], options)


def _connect_to_one(addresses: list[glide.NodeAddress], options: dict[str, Any]) -> Any:
    """The client asks by INFO for a primary, which a replica or a limited user cannot satisfy.

    From 2.4 it can skip that, but then gives no reason for a failure. So that is tried second.
    """
    try:
        return glide.GlideClient.create(glide.GlideClientConfiguration(addresses, **options))
    except glide.ClosingError as error:
        if not (re.search("No primary|'info'", str(error)) and hasattr(glide, "NodeDiscoveryMode")):
            raise
    options = options | {"node_discovery_mode": glide.NodeDiscoveryMode.STATIC}
    return glide.GlideClient.create(glide.GlideClientConfiguration(addresses, **options))


def _addresses(spec: Spec) -> list[glide.NodeAddress]:
    nodes = str(spec.get("startup_nodes") or "").replace(",", " ").split()
    parts = [node.rpartition(":") for node in nodes]
    if not parts or not all(host and port.isdigit() for host, _, port in parts):
        raise ValueError("startup_nodes is required, as HOST:PORT with commas between nodes")
    return [glide.NodeAddress(host, int(port)) for host, _, port in parts]


def _in_words(error: glide.GlideError, cures: _Cures) -> OSError:
    if isinstance(error, glide.TimeoutError):
        return TimeoutError("the server did not answer in time")
    reason = str(error)
    for signs, cure in cures.items():
        if any(sign in reason.lower() for sign in signs):
            return ConnectionError(f"{reason.strip().rstrip('.')}; {cure}")
    return ConnectionError(reason)


def _is_allowed(command: Callable[..., object], *arguments: object) -> bool:
    """A user may have only the commands that the first release sent: not TOUCH or GETRANGE."""
    try:
        command(*arguments)
    except glide.RequestError:
        return False
    return True


def _buffer(size: int) -> memoryview:
    """A large one is mapped, since `bytearray` holds the GIL while it zeroes every page."""
    if size < _LARGE_BYTES:
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel may have no huge pages
        memory.madvise(linux.MADV_HUGEPAGE)
    return memoryview(memory)
