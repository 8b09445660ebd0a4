"""Where a store listens. Whoever shares its directory shares the store."""

import contextlib
import hashlib
import os
import socket
import stat
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lmcache_ascend.config import StoreSettings
from lmcache_ascend.protocol.messages import VERSION

_MAX_SOCKET_PATH_BYTES = 107
_CREDENTIALS = struct.Struct("iII")  # process, user, group


@dataclass(frozen=True)
class Address:
    directory: Path
    version: int = VERSION
    note: str | None = None  # why this is not the directory that the settings name

    @classmethod
    def of(cls, settings: StoreSettings) -> "Address":
        if "/" in settings.store or settings.store in ("", ".", ".."):
            raise OSError(f"LMCACHE_ASCEND_STORE={settings.store!r} is not a plain name")
        directory = Path(settings.store_dir or _default_base()).absolute() / settings.store
        if _is_private(directory):
            return cls(directory)
        beside = directory.with_name(f"{settings.store}.{os.geteuid()}")
        note = f"{directory} is not private to this user, so this store runs beside it, in {beside}"
        return cls(beside, note=note)

    def file(self, suffix: str) -> Path:
        return self.directory / f"v{self.version}.{suffix}"

    def create(self) -> None:
        self.directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory.mkdir(mode=0o700, exist_ok=True)
        self._require_private()

    def connect(self) -> socket.socket | None:
        """A non-blocking connection, or None if no store listens here."""
        self._require_private()
        with contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            try:
                with self._socket_path() as path:
                    connection.connect(path)
            except (FileNotFoundError, ConnectionRefusedError):
                return None
            # Whoever owns a directory above this one could have swapped it since it was checked.
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
                raise PermissionError(f"the store in {self.directory} is another user's")
            cleanup.pop_all()
        return connection

    def listen(self) -> socket.socket:
        """Only for the holder of the store's lock: it replaces a dead store's socket."""
        self.file("sock").unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        with self._socket_path() as path:
            listener.bind(path)
        self.file("sock").chmod(0o600)
        listener.listen(4096)
        listener.setblocking(False)
        return listener

    def other_versions(self) -> list[int]:
        """The protocol versions of other stores that listen in this directory."""
        names = (path.stem[1:] for path in self.directory.glob("v*.sock"))
        live = []
        for version in sorted({int(name) for name in names if name.isdecimal()} - {self.version}):
            with contextlib.suppress(OSError):
                if connection := Address(self.directory, version).connect():
                    connection.close()
                    live.append(version)
        return live

    def _require_private(self) -> None:
        if not _is_private(self.directory):
            raise PermissionError(
                f"{self.directory} is not private to this user: "
                "set LMCACHE_ASCEND_STORE_DIR to a directory of your own"
            )

    @contextlib.contextmanager
    def _socket_path(self) -> Iterator[str]:
        path = self.file("sock")
        if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
            yield str(path)
            return
        directory = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{directory}/{path.name}"
        finally:
            os.close(directory)


def store_identity(settings: StoreSettings) -> str:
    """Equal for exactly those processes that share a store, however they have mounted it."""
    try:
        address = Address.of(settings)
        address.create()
        directory = address.directory.stat()
        place = f"{directory.st_dev} {directory.st_ino}"
    except OSError:
        place = f"unreachable {settings.store_dir!a} {settings.store!a}"
    try:
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        host = socket.gethostname()
    return hashlib.sha256(f"{host} {place} {VERSION}".encode()).hexdigest()[:32]


def _default_base() -> str:
    # Not TMPDIR, which may differ between an engine and the shell that asks for its status.
    parent = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return f"{parent}/lmcache-ascend-{os.geteuid()}"


def _is_private(directory: Path) -> bool:
    """Whether nobody else can put a socket there. True of a directory that is yet to be made."""
    try:
        status = directory.stat()
    except FileNotFoundError:
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
