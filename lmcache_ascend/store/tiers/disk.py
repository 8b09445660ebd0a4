"""The disk tier: a file for each object, in a folder that several stores may share.

There is no index to lose. A file's modification time is its last use, and the folder's `usage`
file holds its total size and is the lock that every change is made under. Reading takes no lock,
since a file appears whole, by rename, and is checked anyway.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence

from lmcache_ascend import linux
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, ReadResult, Tier, TierCapabilities, Use

_BLOCK_BYTES = 4096
_DIRECT_BYTES = 4 << 20
_DEPTH_NANOSECONDS = 100
_MAX_SKEW_NANOSECONDS = 3600 * 10**9
_FOLDER_NAME = re.compile(r"[0-9a-f]{2}")
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.kv")
_ABSENT = (FileNotFoundError, NotADirectoryError)
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK  # a link or a pipe may have one of our names
_CURES = {
    errno.ENOSPC: "free some space, or lower LMCACHE_MAX_LOCAL_DISK_SIZE",
    errno.EDQUOT: "free some space, or lower LMCACHE_MAX_LOCAL_DISK_SIZE",
}


class DiskTier(Tier):
    capabilities = TierCapabilities(
        Medium.DISK,
        can_delete=True,
        can_list=True,
        tracks_use=True,
        reads_when_unwritable=True,
        read_batch_bytes=4 << 20,
    )
    limit_bytes: int

    def __init__(self, directory: str, limit_bytes: int) -> None:
        self._root = os.path.join(directory, format.NAMESPACE)
        self.limit_bytes = limit_bytes
        self._used = 0  # exact while the lock is held
        self._mode = 0o700
        self._incoming = os.path.join(self._root, "incoming")
        self._trial_bytes = _BLOCK_BYTES
        self._has_scanned = False
        # As of the last scan, newest first. Whatever was written or used since is newer still.
        self._victims: list[tuple[int, str]] = []

    def path(self, name: bytes) -> str:
        text = name.hex()
        return f"{self._root}/{text[:2]}/{text}.kv"

    def open(self) -> None:
        with self._locked():
            if not self._has_scanned:
                self._scan()
            self._make_room(0, range(0))  # first, since a lower limit is the cure for a full disk
            # The trial is as large as the last failed write, or a full disk would seem to recover.
            try:
                with self._create_incoming() as fd:
                    os.posix_fallocate(fd, 0, self._trial_bytes)
            finally:
                _unlink(self._incoming)

    def has(self, names: Sequence[bytes]) -> list[bool]:
        return [_lstat(self.path(name)) is not None for name in names]

    def read(self, items: Sequence[Item]) -> list[ReadResult]:
        return [self._read(item) for item in items]

    def write(self, items: Sequence[Item], used: Sequence[Use]) -> None:
        with self._locked() as usage_fd:
            now = time.time_ns()
            for name, depth in used:
                with contextlib.suppress(*_ABSENT, PermissionError):
                    _stamp(self.path(name), now - depth * _DEPTH_NANOSECONDS)
            for item in items:
                stamp = now - item.depth * _DEPTH_NANOSECONDS
                size, path = len(item.data) + format.TRAILER_BYTES, self.path(item.name)
                status = _lstat(path)
                if status and stat.S_ISREG(status.st_mode) and status.st_size == size:
                    continue
                if status and not self._remove(path, status):
                    continue
                if self._make_room(_blocks(size), range(stamp, now + 1)):
                    self._used += _blocks(size)
                    _write_usage(usage_fd, self._used)  # first, so that a kill never hides a file
                    self._write(item, path, stamp)

    def delete(self, names: Sequence[bytes]) -> None:
        with self._locked():
            for path in map(self.path, names):
                if status := _lstat(path):
                    self._remove(path, status)

    def clear(self) -> None:
        with self._locked():
            for path, status in self._files():
                self._remove(path, status)
            self._scan()

    def explain(self, error: BaseException) -> str:
        if isinstance(error, OSError) and error.errno:
            cure = _CURES.get(error.errno, "make LMCACHE_LOCAL_DISK a writable directory")
            return f"{os.strerror(error.errno)}; {cure}"
        return repr(error)

    def _read(self, item: Item) -> ReadResult:
        try:
            fd = os.open(self.path(item.name), os.O_RDONLY | _SAFELY)
        except _ABSENT:
            return ReadResult.MISSING
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENXIO, errno.EACCES):
                return ReadResult.DAMAGED
            raise
        try:
            size, status, checksum = len(item.data), os.fstat(fd), format.Checksum()
            if not stat.S_ISREG(status.st_mode) or status.st_size != size + format.TRAILER_BYTES:
                return ReadResult.DAMAGED
            start = _read_past_the_page_cache(fd, item.data, checksum)
            while start < size:
                count = os.preadv(fd, [item.data[start : start + format.PIECE_BYTES]], start)
                if not count:
                    return ReadResult.DAMAGED
                checksum.update(item.data[start : start + count])
                start += count
            is_intact = os.pread(fd, format.TRAILER_BYTES, size) == checksum.trailer(item.name)
            return ReadResult.INTACT if is_intact else ReadResult.DAMAGED
        finally:
            os.close(fd)

    def _write(self, item: Item, path: str, stamp: int) -> None:
        try:
            with self._create_incoming() as fd:
                for data in item.data, memoryview(format.trailer(item.name, item.data)):
                    while data:
                        data = data[os.write(fd, data) :]
            _stamp(self._incoming, stamp)
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.dirname(path), self._mode)
                os.chmod(os.path.dirname(path), self._mode)
            os.rename(self._incoming, path)
        except OSError:
            self._used -= _blocks(len(item.data) + format.TRAILER_BYTES)
            self._trial_bytes = len(item.data) + format.TRAILER_BYTES
            _unlink(self._incoming)
            raise

    @contextlib.contextmanager
    def _create_incoming(self) -> Iterator[int]:
        _unlink(self._incoming)  # a killed store may have left one
        fd = os.open(self._incoming, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            self._share(fd)
            yield fd
        finally:
            os.close(fd)

    def _share(self, fd: int) -> None:
        """Files are as private as the folder, which an operator may have opened to a group."""
        if self._mode & 0o077:
            with contextlib.suppress(PermissionError):
                os.fchmod(fd, self._mode & 0o666)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        os.makedirs(self._root, 0o700, exist_ok=True)
        self._mode = stat.S_IMODE(os.stat(self._root).st_mode)
        fd = os.open(os.path.join(self._root, "usage"), os.O_RDWR | os.O_CREAT | _SAFELY, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            if re.fullmatch(rb"\d{20}\n", text := os.pread(fd, 21, 0)):
                self._used = min(int(text), 2**62)
            else:
                self._share(fd)
                self._scan()
            try:
                yield fd
            finally:
                self.used_bytes = self._used
                _write_usage(fd, self._used)
        finally:
            os.close(fd)

    def _make_room(self, size: int, own_stamps: range) -> bool:
        """Evicts, but not a file with one of `own_stamps`: that is the head of this prefix."""
        has_rescanned = False
        while self._used + size > self.limit_bytes >= size:
            if not self._victims:
                if has_rescanned:
                    return False
                self._scan()
                has_rescanned = True
                continue
            stamp, path = self._victims[-1]
            status = _lstat(path)
            if status and status.st_mtime_ns == stamp:
                if stamp in own_stamps:
                    return False
                self._remove(path, status)
            self._victims.pop()
        return size <= self.limit_bytes

    def _scan(self) -> None:
        files = [(status.st_mtime_ns, path, status.st_size) for path, status in self._files()]
        self._used = sum(_blocks(size) for _, _, size in files)
        # A time in the future would keep its file for ever.
        latest = time.time_ns() + _MAX_SKEW_NANOSECONDS
        files.sort(key=lambda file: file[0] if file[0] < latest else 0, reverse=True)
        self._victims = [(stamp, path) for stamp, path, _ in files]
        self._has_scanned = True

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        """The files whose names have our pattern. Nothing else is ever counted or deleted."""
        for folder in _list(self._root):
            if _FOLDER_NAME.fullmatch(folder.name) and folder.is_dir(follow_symlinks=False):
                for entry in _list(folder.path):
                    is_ours = _FILE_NAME.fullmatch(entry.name) and entry.name[:2] == folder.name
                    if is_ours and (status := _lstat(entry.path)):
                        yield entry.path, status

    def _remove(self, path: str, status: os.stat_result) -> bool:
        if stat.S_ISDIR(status.st_mode):
            try:
                os.rmdir(path)
            except OSError:  # it holds somebody's files
                return False
        else:
            _unlink(path)
        self._used = max(0, self._used - _blocks(status.st_size))
        return True


def _read_past_the_page_cache(fd: int, into: memoryview, checksum: format.Checksum) -> int:
    """Reads the whole blocks of a large file that is not cached, and returns how far it got.

    The disk then writes to the pool itself, which spares the CPU a copy and the kernel its pages.
    """
    start, end = 0, len(into) - len(into) % _BLOCK_BYTES
    if end < format.PIECE_BYTES or not linux.read_would_wait(fd, end - 1):
        return 0
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        with contextlib.suppress(OSError):  # the plain read that follows reports real faults
            fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
            while start < end and (
                count := os.preadv(fd, [into[start : min(end, start + _DIRECT_BYTES)]], start)
            ):
                checksum.update(into[start : start + count])
                start += count
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)
    return start


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except _ABSENT:
        return None


def _list(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return list(entries)


def _unlink(path: str) -> None:
    with contextlib.suppress(*_ABSENT):
        os.unlink(path)


def _stamp(path: str, nanoseconds: int) -> None:
    os.utime(path, ns=(nanoseconds, nanoseconds), follow_symlinks=False)


def _write_usage(fd: int, used_bytes: int) -> None:
    os.pwrite(fd, b"%020d\n" % used_bytes, 0)
