"""Where the files are, and who may open them.

    NA/NAME.kv                      an object with no owner
    v2/MODEL/TENANT/DI/DIGEST.kv    an object with one
    v2/ledgers/                     see ledger.py
    incoming.RANDOM                 a file that is being written

All are under one root, whose name is the first release's: operators have mounted it, opened it to a
group, or written it into their scripts. Nothing with another name is ever counted or deleted.
"""

import contextlib
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lmcache_ascend.core.keys import MODEL_BYTES, TENANT_BYTES
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.disk import files

MAX_SKEW_NANOSECONDS = 3600 * 10**9  # between the clocks of hosts and of their file server

_FOLDERS_1 = [re.compile(r"[0-9a-f]{2}")]
_FOLDERS_2 = [re.compile(f"[0-9a-f]{{{2 * size}}}") for size in (MODEL_BYTES, TENANT_BYTES, 1)]
_FILE = re.compile(r"[0-9a-f]{64}\.kv")
_INCOMING = re.compile(r"incoming(\.[0-9a-f]{32})?")  # the first release has no suffix
_LINK_TRIES = 8


class File(NamedTuple):
    name: bytes
    size: int  # in whole blocks
    used_at: int

    @classmethod
    def of(cls, name: bytes, status: os.stat_result) -> "File":
        # A time in the future would keep its file for ever.
        is_credible = 0 <= status.st_mtime_ns < time.time_ns() + MAX_SKEW_NANOSECONDS
        return cls(name, files.blocks(status.st_size), status.st_mtime_ns if is_credible else 0)


class Layout:
    def __init__(self, directory: str) -> None:
        self._root = os.path.join(directory, format.NAMESPACE_1)
        self._root_2 = f"{self._root}/v2"
        self.ledgers = f"{self._root_2}/ledgers"

    def path(self, name: bytes) -> str:
        model, tenant, digest = format.NameParts.of(name)
        folder = f"{self._root_2}/{model}/{tenant}" if model else self._root
        return f"{folder}/{digest[:2]}/{digest}.kv"

    def find(self, name: bytes) -> File | None:
        status = files.lstat(self.path(name))
        return File.of(name, status) if status and not stat.S_ISDIR(status.st_mode) else None

    def walk(self) -> Iterator[File]:
        """Yields every object's file, and removes the owners' folders that it finds empty."""
        yield from self.walk_ownerless()
        yield from _walk(self._root_2, _FOLDERS_2, "", prunes=True)

    def walk_ownerless(self) -> Iterator[File]:
        return _walk(self._root, _FOLDERS_1, "", prunes=False)

    def walk_owners(self, owners: Owners) -> Iterator[File]:
        """Opens no other owner's folder."""
        if owners.is_everyone:
            yield from self.walk()
            return
        for model in self.models() if owners.models is None else owners.models:
            parts = [part.hex() for part in (model, owners.tenant) if part]
            folder = "/".join([self._root_2, *parts])
            yield from _walk(folder, _FOLDERS_2[len(parts) :], "".join(parts), prunes=True)

    def models(self) -> list[bytes]:
        names = (entry.name for entry in files.entries(self._root_2))
        return [bytes.fromhex(name) for name in names if _FOLDERS_2[0].fullmatch(name)]

    def free_bytes(self) -> int:
        """On the file system. A user's quota may allow less."""
        status = os.statvfs(
            self._root if os.path.isdir(self._root) else os.path.dirname(self._root)
        )
        return status.f_bavail * status.f_frsize

    def remove(self, name: bytes) -> bool:
        """Returns whether this call deleted the file. An owner's folders go with their last file.

        The folders of format 1 stay, because the first release does not expect them to vanish.
        """
        path = self.path(name)
        if not files.unlink(path):
            return False
        for _ in _FOLDERS_2 if format.has_owner(name) else ():
            path = os.path.dirname(path)
            if not files.remove_if_empty(path):
                break
        return True

    def remove_leftovers(self) -> None:
        remove_abandoned(self._root, _INCOMING)

    @contextlib.contextmanager
    def incoming(self) -> Iterator[str]:
        """A path that no other writer has. What is still there afterwards is deleted."""
        os.makedirs(self._root, 0o700, exist_ok=True)
        path = f"{self._root}/incoming.{secrets.token_hex(16)}"
        try:
            yield path
        finally:
            files.unlink(path)

    def move_in(self, incoming: str, name: bytes) -> bool:
        """Returns False if the object is there already.

        Another writer may remove an empty folder before the file is in it, so this repeats.
        """
        path = self.path(name)
        for _ in range(_LINK_TRIES):
            with files.ignoring(files.GONE):
                return files.link(incoming, path)
            with files.ignoring(files.GONE):
                _make_folders(self._root, os.path.dirname(path))
        return files.link(incoming, path)

    def make_ledgers(self) -> None:
        os.makedirs(self._root, 0o700, exist_ok=True)
        _make_folders(self._root, self.ledgers)


@contextlib.contextmanager
def create(path: str) -> Iterator[int]:
    """Opens a new file that is as private as its folder."""
    mode = os.stat(os.path.dirname(path)).st_mode
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        if mode & 0o077:
            with contextlib.suppress(PermissionError):
                os.fchmod(fd, mode & 0o666)
        yield fd
    finally:
        os.close(fd)


def remove_abandoned(folder: str, pattern: re.Pattern[str]) -> None:
    """Deletes the matching files that are long unchanged.

    Only age can tell, because there is no way to ask whether a store on another host is alive.
    """
    changed_before = time.time_ns() - MAX_SKEW_NANOSECONDS
    for entry in files.entries(folder):
        status = files.lstat(entry.path) if pattern.fullmatch(entry.name) else None
        if status and status.st_ctime_ns < changed_before:
            with contextlib.suppress(OSError):
                os.unlink(entry.path)


def _walk(
    folder: str, levels: Sequence[re.Pattern[str]], above: str, prunes: bool
) -> Iterator[File]:
    """`above` joins the names of the folders so far: the owner, then the digest's first digits."""
    for entry in files.entries(folder):
        if levels:
            if levels[0].fullmatch(entry.name) and entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path, levels[1:], above + entry.name, prunes)
                if prunes:
                    files.remove_if_empty(entry.path)
        elif _FILE.fullmatch(entry.name) and entry.name[:2] == above[-2:]:
            status = files.lstat(entry.path)
            if status and not stat.S_ISDIR(status.st_mode):
                yield File.of(bytes.fromhex(above[:-2] + entry.name.removesuffix(".kv")), status)


def _make_folders(root: str, folder: str) -> None:
    """Makes the folders from `root` down to `folder`, with the mode of `root`."""
    mode, path = stat.S_IMODE(os.stat(root).st_mode), root
    for part in folder.removeprefix(root).split("/")[1:]:
        path = f"{path}/{part}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, mode)
            os.chmod(path, mode)  # the umask may have taken bits away
