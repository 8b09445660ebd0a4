"""Lists and deletes the objects in shared folders."""

import contextlib
import itertools
import os
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path

from lmcache_ascend.core.keys import OWNER_BYTES
from lmcache_ascend.core.owners import Owners, model_of
from lmcache_ascend.store.tiers.format import has_owner
from lmcache_ascend.store.tiers.remote.catalog import Catalog, Entry, Page
from lmcache_ascend.store.tiers.remote.connection import Delete
from lmcache_ascend.store.tiers.remote.keys import file_name, name_in

_PAGE_FILES = 256


class FilesCatalog(Catalog):
    def __init__(self, folders: Sequence[Path], delete_first: Delete | None) -> None:
        super().__init__(delete_first)
        self._folders = list(dict.fromkeys(folders))

    def list_owned(self, owners: Owners, skipped_models: Container[bytes] = ()) -> Iterator[Page]:
        return self._pages(
            lambda name: (
                has_owner(name)
                and owners.includes(name[:OWNER_BYTES])
                and model_of(name) not in skipped_models
            )
        )

    def list_ownerless(self) -> Iterator[Page]:
        return self._pages(lambda name: not has_owner(name))

    def remove(self, entries: Sequence[Entry]) -> None:
        with _naming_the_cure():
            for entry in entries:
                Path(entry.key).unlink(missing_ok=True)

    def read_tails(self, entries: Sequence[Entry], nbytes: int) -> list[bytes]:
        with _naming_the_cure():
            return [_read_tail(entry.key, nbytes) for entry in entries]

    def _pages(self, is_wanted: Callable[[bytes], bool]) -> Iterator[Page]:
        for folder in self._folders:
            entries = _entries(folder, is_wanted)
            while page := list(itertools.islice(entries, _PAGE_FILES)):
                yield page


def _entries(folder: Path, is_wanted: Callable[[bytes], bool]) -> Iterator[Entry]:
    """Asks for the size of the wanted files only, since on NFS each can take a round trip."""
    with _naming_the_cure(), os.scandir(folder) as files:
        for file in files:
            if (name := name_in(file.name, file_name)) and is_wanted(name):
                try:
                    nbytes = file.stat(follow_symlinks=False).st_size
                except FileNotFoundError:
                    continue
                yield Entry(file.path, name, nbytes)


def _read_tail(path: str, nbytes: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - nbytes))
            return file.read(nbytes)
    except FileNotFoundError:
        return b""


@contextlib.contextmanager
def _naming_the_cure() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        cure = "to purge, let this user list and write the folder, and read its files"
        raise PermissionError(f"{error}; {cure}") from None
