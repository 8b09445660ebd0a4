"""A worker's mapping of the store's pool, registered with the device segment by segment."""

import contextlib
import ctypes
import mmap
import threading

from lmcache_ascend.log import get_logger
from lmcache_ascend.npu import acl

logger = get_logger(__name__)

# Pinning takes a few tenths of a second for each GiB, and a copy is cut at every border.
SEGMENT_BYTES = 1 << 30
_CLOSE_SECONDS = 5.0


class Pool:
    """Usable at once: what is not registered yet, or was refused, is reached by bouncing."""

    def __init__(
        self,
        fd: int,
        size: int,
        device: int,
        register: bool,
        segment_bytes: int = SEGMENT_BYTES,
        warns: bool = True,
    ) -> None:
        if size <= 0:
            raise ValueError(f"a pool cannot have {size} bytes")
        self._map = mmap.mmap(fd, size)
        for advice in (mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE):
            with contextlib.suppress(OSError):
                self._map.madvise(advice)
        self.size = size
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self.segment_bytes = segment_bytes
        # Each segment's address for kernels, or None while it is not registered.
        self.mapped: list[int | None] = [None] * -(-size // segment_bytes)
        self.refusal: str | None = None  # why the first refused segment was
        self.closed = False
        self._warns = warns
        self._transfers = 0
        self._settled = threading.Event()
        self._unused = threading.Event()
        self._thread = threading.Thread(
            target=self._live, args=(device, register), name="lmcache-ascend-pool", daemon=True
        )
        self._thread.start()

    def wait_for_registration(self, timeout: float) -> bool:
        """Whether every segment has been either registered or refused in that time."""
        return self._settled.wait(timeout)

    def acquire(self) -> None:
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

    def _live(self, device: int, register: bool) -> None:
        ours: list[int] = []
        try:
            if register:
                with acl.OnDevice(device):
                    self._register(ours)
        except Exception as error:
            self.refusal = acl.describe(error)
        self._settled.set()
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
            self.mapped[index] = registration.mapped
            if registration.ours:
                ours.append(self.address + start)
        if self.refusal and self._warns:
            logger.warning(
                "The driver refused to register %d of the host pool's %d segments, so copies to "
                "them take the slower bounce route. Raise the locked-memory limit (ulimit -l) or "
                "shrink the pool. %s",
                self.mapped.count(None),
                len(self.mapped),
                self.refusal,
            )
