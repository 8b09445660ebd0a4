"""System calls on one file, which another store may delete or replace at any time."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Collection, Iterator

import xxhash

from lmcache_ascend import linux
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, ReadResult

BLOCK_BYTES = 4096
PIECE_BYTES = 512 << 10
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)  # NFS gives the last for another host's delete
FULL = (errno.ENOSPC, errno.EDQUOT)

_DIRECT_BYTES = 4 << 20
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK  # a link or a pipe may have one of our names


@contextlib.contextmanager
def ignoring(numbers: Collection[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in numbers:
            raise


def blocks(size: int) -> int:
    """The bytes that a file of this size counts for."""
    return linux.round_up(size, BLOCK_BYTES)


def lstat(path: str) -> os.stat_result | None:
    with ignoring(GONE):
        return os.lstat(path)
    return None


def entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with ignoring(GONE), os.scandir(folder) as found:
        yield from found


def unlink(path: str) -> bool:
    """Returns whether this call was the one that deleted the file."""
    with ignoring(GONE):
        os.unlink(path)
        return True
    return False


def link(source: str, target: str) -> bool:
    """Gives a file its name and returns True, unless that name is taken.

    A rename would tell each of two writers that it had added the file. It serves only where the
    file system has no hard links.
    """
    try:
        with ignoring([errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS]):
            os.link(source, target)
            return True
    except FileExistsError:
        return False
    is_free = lstat(target) is None
    if is_free:
        os.rename(source, target)
    return is_free


def remove_if_empty(folder: str) -> bool:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
        return True
    return False


def stamp(path: str, used_at: int) -> bool:
    """Sets the time of last use, and returns whether the file is there."""
    with ignoring(GONE):
        with ignoring([errno.EPERM]):  # only its owner may choose a file's time
            os.utime(path, ns=(used_at, used_at), follow_symlinks=False)
        return True
    return False


def write(fd: int, item: Item) -> None:
    for data in item.data, memoryview(format.trailer(item)):
        while data:
            data = data[os.write(fd, data) :]


def read(path: str, item: Item) -> ReadResult:
    with ignoring(GONE):
        try:
            fd = os.open(path, os.O_RDONLY | _SAFELY)
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENXIO):  # a link or a socket
                return ReadResult.DAMAGED
            if error.errno == errno.EACCES:  # another user's file must not cost the other hits
                return ReadResult.MISSING
            raise
        try:
            return _read_and_check(fd, item)
        finally:
            os.close(fd)
    return ReadResult.MISSING


def read_end(path: str, size: int) -> bytes | None:
    """The file's last bytes. None if it has gone, is another user's or is no regular file."""
    with ignoring((*GONE, errno.EACCES, errno.ELOOP, errno.ENXIO, errno.ESPIPE, errno.EISDIR)):
        fd = os.open(path, os.O_RDONLY | _SAFELY)
        try:
            return os.pread(fd, size, max(0, os.fstat(fd).st_size - size))
        finally:
            os.close(fd)
    return None


def _read_and_check(fd: int, item: Item) -> ReadResult:
    status, trailer_bytes = os.fstat(fd), format.trailer_bytes(item.name)
    size = status.st_size - trailer_bytes
    if not stat.S_ISREG(status.st_mode) or size < 0:
        return ReadResult.DAMAGED
    checksum = _read_into(fd, item.data[:size]) if size <= len(item.data) else None
    return format.check(item, size, checksum, os.pread(fd, trailer_bytes, size))


def _read_into(fd: int, into: memoryview) -> int | None:
    """Returns the checksum, or None if the file ends early.

    It reads in pieces, so that each is hashed while the CPU's cache has it.
    """
    checksum = xxhash.xxh3_64()
    start = _read_past_the_page_cache(fd, into, checksum)
    while start < len(into):
        count = os.preadv(fd, [into[start : start + PIECE_BYTES]], start)
        if not count:
            return None
        checksum.update(into[start : start + count])
        start += count
    return checksum.intdigest()


def _read_past_the_page_cache(fd: int, into: memoryview, checksum: xxhash.xxh3_64) -> int:
    """Reads the whole blocks of a large file that is not cached, and returns how far it got.

    The disk then writes to the pool itself, which spares the CPU a copy and the kernel its pages.
    """
    start, end = 0, len(into) - len(into) % BLOCK_BYTES
    # The head is what Linux drops first of a file, and reading the trailer does not bring it back.
    if end < PIECE_BYTES or not linux.read_would_wait(fd, 0):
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
