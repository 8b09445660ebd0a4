"""A connection to folders that hosts share, with a file for each object and no limit.

LMCache's `fs` adapter takes one folder, reports errors as misses, and gives all writers of an
object the same temporary file.
"""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import xxhash

from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, ReadResult
from lmcache_ascend.store.tiers.remote.connection import CANARY, Connection, Delete, Purger
from lmcache_ascend.store.tiers.remote.files_catalog import FilesCatalog
from lmcache_ascend.store.tiers.remote.keys import file_name


class FilesConnection(Connection):
    def __init__(self, folders: Sequence[str], temporary_subfolder: str | None = None) -> None:
        """An object's name chooses its folder, so all hosts must list them in the same order."""
        self._folders = [Path(folder) for folder in folders]
        self._temporary_subfolder = temporary_subfolder or "."

    def check(self) -> None:
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
            _length(folder / file_name(CANARY.name))

    def has(self, names: Sequence[bytes]) -> list[bool]:
        return [self.length(name) is not None for name in names]

    def length(self, name: bytes) -> int | None:
        """Of the stored object, with its trailer. None if it is not there."""
        return _length(self._path(name))

    def get(self, items: Sequence[Item]) -> list[ReadResult]:
        return [_read(self._path(item.name), item) for item in items]

    def put(self, items: Sequence[Item]) -> None:
        for item in items:
            path = self._path(item.name)
            partial = path.parent / self._temporary_subfolder / f"{uuid.uuid4().hex}.tmp"
            partial.parent.mkdir(exist_ok=True)
            try:
                with partial.open("xb") as file:
                    file.write(item.data)
                    file.write(format.trailer(item))
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def delete(self, names: Sequence[bytes]) -> None:
        for name in names:
            self._path(name).unlink(missing_ok=True)

    def purger(self, delete_first: Delete | None = None) -> Purger:
        return FilesCatalog(self._folders, delete_first)

    def close(self) -> None:
        """No file stays open between calls."""

    def _path(self, name: bytes) -> Path:
        return self._folders[int.from_bytes(name[-4:], "big") % len(self._folders)] / file_name(
            name
        )


def _length(path: Path) -> int | None:
    """Raises for every error but the file's absence."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def _read(path: Path, item: Item) -> ReadResult:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return ReadResult.MISSING
    with file:
        size = max(0, os.fstat(file.fileno()).st_size - format.trailer_bytes(item.name))
        into = item.data[:size]
        is_read = size == len(into) and file.readinto(into) == size
        checksum = xxhash.xxh3_64_intdigest(into) if is_read else None
        file.seek(size)
        return format.check(item, size, checksum, file.read())
