"""A worker's mapping of the host pool, the shared memory in which the store keeps KV.

Registering memory with the driver pins it and lets DMAs and kernels reach it. That is slow, so a
background thread registers the pool segment by segment while it is already in use.
"""

import contextlib
import ctypes
import mmap
import threading

from lmcache_ascend import linux
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu import acl

logger = get_logger(__name__)

# Pinning takes a few tenths of a second for each GiB. Smaller segments would be ready sooner, but a
# copy is split wherever it crosses from one segment to the next.
SEGMENT_BYTES = 1 << 30
_CLOSE_SECONDS = 5.0


class MappedPool:
    """Usable at once: a segment that is not registered yet, or was refused, is bounced."""

    def __init__(
        self,
        fd: int,
        size: int,
        device: int,
        register: bool,
        segment_bytes: int = SEGMENT_BYTES,
        warns: bool = True,
    ) -> None:
        """Maps `fd`, which stays the caller's. `warns` says whether to log refused segments."""
        if size <= 0:
            raise ValueError(f"a pool cannot have {size} bytes")
        self._map = mmap.mmap(fd, size)
        for advice in (mmap.MADV_DONTFORK, linux.MADV_HUGEPAGE):
            with contextlib.suppress(OSError):
                self._map.madvise(advice)
        self.size = size
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self.segment_bytes = segment_bytes
        # Each segment's address for kernels, or None while it is not registered.
        self.device_addresses: list[int | None] = [None] * -(-size // segment_bytes)
        self.refusal: str | None = None  # the driver's error for the first segment that it refused
        self.closed = False
        self._warns = warns
        self._transfers = 0
        self._registration_ended = threading.Event()
        self._unused = threading.Event()
        self._thread = threading.Thread(
            target=self._register_and_unmap,
            args=(device, register),
            name="lmcache-ascend-pool",
            daemon=True,
        )
        self._thread.start()

    def wait_for_registration(self, timeout: float) -> bool:
        """Returns whether every segment was registered or refused within `timeout` seconds."""
        return self._registration_ended.wait(timeout)

    def acquire(self) -> None:
        """Keeps the pool mapped for a transfer, which must call `release` when it ends."""
        self._transfers += 1

    def release(self) -> None:
        self._transfers -= 1
        if self.closed and not self._transfers:
            self._unused.set()

    def close(self, wait: bool = True) -> None:
        """Unregisters and unmaps the pool, as soon as no transfer can touch it."""
        self.closed = True
        if not self._transfers:
            self._unused.set()
            if wait:
                self._thread.join(_CLOSE_SECONDS)  # a huge pool finishes in the background

    def _register_and_unmap(self, device: int, register: bool) -> None:
        """The background thread: registers, waits until the pool is closed, and undoes it all."""
        ours: list[int] = []  # host addresses of the segments that this thread must unregister
        try:
            if register:
                with acl.OnDevice(device):
                    self._register(ours)
        except Exception as error:
            self.refusal = acl.describe(error)
        self._registration_ended.set()
        self._unused.wait()
        try:
            for address in ours:
                with acl.OnDevice(device):
                    acl.unregister(address)
        except Exception as error:
            logger.warning("Could not unregister the host pool: %s", acl.describe(error))
        self._map.close()

    def _register(self, ours: list[int]) -> None:
        whole_pages = -(-self.size // mmap.PAGESIZE) * mmap.PAGESIZE
        for index, start in enumerate(range(0, self.size, self.segment_bytes)):
            if self.closed:
                return
            nbytes = min(self.segment_bytes, whole_pages - start)
            try:
                registration = acl.register(self.address + start, nbytes)
            except acl.AclError as error:
                self.refusal = self.refusal or str(error)
                continue
            self.device_addresses[index] = registration.device_address
            if registration.ours:
                ours.append(self.address + start)
        if self.refusal and self._warns:
            logger.warning(
                "The driver refused to register %d of the host pool's %d segments, so copies to "
                "them take the slower bounce route. Raise the locked-memory limit (ulimit -l) or "
                "shrink the pool. %s",
                self.device_addresses.count(None),
                len(self.device_addresses),
                self.refusal,
            )
