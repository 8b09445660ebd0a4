"""The calls that the store makes of a directory."""

import errno
import itertools
import os
import stat
import threading
import time
from collections.abc import Callable, Sequence

from lmcache_ascend.core.keys import OWNER_BYTES
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import (
    Item,
    NoRoom,
    ReadResult,
    Removed,
    Tier,
    TierCapabilities,
    Use,
)
from lmcache_ascend.store.tiers.disk import files
from lmcache_ascend.store.tiers.disk.full import FullDisk
from lmcache_ascend.store.tiers.disk.layout import File, Layout, create
from lmcache_ascend.store.tiers.disk.order import ANY_TIME
from lmcache_ascend.store.tiers.disk.space import Space

_WRITE_TRIES = 8
_SAMPLED_FILES = 256  # of each model, for its served names
_NAME_OF_EACH_FORMAT = (bytes(32), bytes(OWNER_BYTES + 32))


class DiskTier(Tier):
    capabilities = TierCapabilities(
        Medium.DISK,
        can_delete=True,
        can_list=True,
        tracks_use=True,
        max_writes=4,
        batch_bytes=4 << 20,
        can_purge=True,
        can_expire=True,
        can_compress=True,
    )
    limit_bytes: int

    def __init__(self, directory: str, limit_bytes: int, tenant_quota: float | None = None) -> None:
        self.limit_bytes = limit_bytes
        self._layout = Layout(directory)
        self._space = Space(self._layout, limit_bytes, tenant_quota, self._note_deleted)
        self._full_disk = FullDisk(self._layout, self._space)
        self._eviction_lock = threading.Lock()
        self._trial_bytes = files.BLOCK_BYTES

    @property
    def used_bytes(self) -> int | None:  # type: ignore[override]
        return self._space.used_bytes

    @property
    def eviction_age_seconds(self) -> float | None:  # type: ignore[override]
        return self._space.eviction_ages.median()

    def path(self, name: bytes) -> str:
        return self._layout.path(name)

    def open(self) -> None:
        self.has(_NAME_OF_EACH_FORMAT)

    def open_for_writes(self) -> None:
        if self.used_bytes is None:
            self._scan()
        self._space.trim()  # first, since a lower limit is a cure for a full disk
        if not self._persist(self._try_writing, self._trial_bytes, ANY_TIME):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def has(self, names: Sequence[bytes]) -> list[bool]:
        return [files.lstat(self.path(name)) is not None for name in names]

    def read(self, items: Sequence[Item]) -> list[ReadResult]:
        return [files.read(self.path(item.name), item) for item in items]

    def write(self, items: Sequence[Item]) -> None:
        for written, item in enumerate(items):
            if not self._write(item):
                raise NoRoom(written)

    def touch(self, uses: Sequence[Use]) -> list[bool]:
        return [files.stamp(self.path(name), used_at or time.time_ns()) for name, used_at in uses]

    def delete(self, names: Sequence[bytes]) -> None:
        for name in names:
            if status := files.lstat(self.path(name)):
                self._remove(name, status)

    def clear(self) -> None:
        self._space.clear()

    def purge(self, owners: Owners, is_dry_run: bool) -> Removed:
        found = self._layout.walk_owners(owners)
        count, size = 0, 0
        if is_dry_run:
            for file in found:
                count, size = count + 1, size + file.size
        else:
            count, size = self._space.remove(found)
        has_ownerless = not owners.is_everyone and any(self._layout.walk_ownerless())
        return Removed(count, size, has_ownerless)

    def models(self) -> set[tuple[bytes, str]]:
        found = set()
        for model in self._layout.models():
            sample = self._layout.walk_owners(Owners(frozenset([model])))
            for file in itertools.islice(sample, _SAMPLED_FILES):
                provenance = format.provenance(self._trailer(file) or b"")
                if provenance and provenance.model:
                    found.add((model, provenance.model))
        return found

    def expire(self, computed_before: int) -> int:
        """Reads every trailer. A file is gone after some twenty sweeps, which bounds the cost."""

        def is_expired(file: File) -> bool:
            if not format.has_owner(file.name):
                return True
            if (trailer := self._trailer(file)) is None:
                return False
            provenance = format.provenance(trailer)
            return provenance is None or provenance.computed_at < computed_before

        self._layout.remove_leftovers()
        return self._space.remove(filter(is_expired, self._layout.walk()))[0]

    def explain(self, error: BaseException) -> str:
        if not (isinstance(error, OSError) and error.errno):
            return repr(error)
        cause = os.strerror(error.errno)
        if error.errno in files.FULL:
            return f"{cause}; free some space, or lower LMCACHE_MAX_LOCAL_DISK_SIZE"
        return f"{cause}; make LMCACHE_LOCAL_DISK a writable directory"

    def _note_deleted(self, names: Sequence[bytes]) -> None:
        if self.on_deleted:
            self.on_deleted(names)

    def _trailer(self, file: File) -> bytes | None:
        return files.read_end(self.path(file.name), format.TRAILER_2_BYTES)

    def _scan(self) -> None:
        self._space.scan()

    def _write(self, item: Item) -> bool:
        """Returns False if there is no room."""
        path, size = self.path(item.name), len(item.data) + format.trailer_bytes(item.name)
        file = File(item.name, files.blocks(size), item.used_at or time.time_ns())
        status = files.lstat(path)
        if status and stat.S_ISREG(status.st_mode) and self._holds(item, status.st_size):
            # A write that has waited in a queue must not undo a later use.
            if files.stamp(path, max(file.used_at, File.of(item.name, status).used_at)):
                return True
        elif status and not self._remove(item.name, status):
            return True  # somebody's folder has the name, which is no reason to refuse other items
        return self._persist(lambda: self._add(item, file), file.size, file.used_at)

    def _holds(self, item: Item, file_size: int) -> bool:
        """Whether the item's file is whole. It may be in the other form, plain or compressed."""
        stored_size = file_size - format.trailer_bytes(item.name)
        if stored_size in (len(item.data), item.plain_size):
            return True
        trailer = files.read_end(self.path(item.name), format.TRAILER_2_BYTES)
        return format.is_stored_form(item, stored_size, trailer or b"")

    def _persist(self, write: Callable[[], bool], size: int, used_at: int) -> bool:
        """Calls `write`, and evicts for it if the file system is full."""
        with files.ignoring(files.FULL):
            return self._attempt(write)
        # One writer at a time, or each could take the room that another has just made.
        with self._eviction_lock:
            for evictions in range(_WRITE_TRIES):
                try:
                    return self._attempt(write)
                except OSError as error:
                    if error.errno not in files.FULL:
                        raise
                    if evictions:
                        self._full_disk.on_evicted_in_vain()
                    if not self._full_disk.can_help(size):
                        self._trial_bytes = size  # or the disk would seem to recover
                        raise
                    if not self._full_disk.evict(size, used_at):
                        break
        return False

    def _attempt(self, write: Callable[[], bool]) -> bool:
        """Calls `write`, and again if its file was deleted under it."""
        for tries_left in reversed(range(_WRITE_TRIES)):
            with files.ignoring(files.GONE if tries_left else ()):
                if has_room := write():
                    self._full_disk.on_written()
                break
        return has_room

    def _add(self, item: Item, file: File) -> bool:
        if not self._space.claim(file):
            return False
        is_new = False
        try:
            is_new = self._put(item, file.used_at)
        finally:
            if is_new:
                self._space.keep(file)
            else:
                self._space.release(file)
        return True

    def _put(self, item: Item, used_at: int) -> bool:
        """Returns False if another writer was faster, and has counted the file."""
        with self._layout.incoming() as path:
            with create(path) as fd:
                files.write(fd, item)
            files.stamp(path, used_at)  # after the close, when NFS has sent the last bytes
            return self._layout.move_in(path, item.name)

    def _try_writing(self) -> bool:
        with self._layout.incoming() as path, create(path) as fd:
            os.posix_fallocate(fd, 0, self._trial_bytes)
        return True

    def _remove(self, name: bytes, status: os.stat_result) -> bool:
        if stat.S_ISDIR(status.st_mode):
            return files.remove_if_empty(self.path(name))
        self._space.remove([File.of(name, status)])
        return True
