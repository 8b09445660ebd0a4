"""A worker's mapping of the host pool, the shared memory in which the store keeps KV.

The driver must be told of memory that the device is to reach: DMAs need it pinned, and kernels need
it mapped. That is slow, so a background thread registers the pool segment by segment while it is
already in use.
"""

import contextlib
import mmap
import os
import threading
from collections import Counter

from lmcache_ascend import linux
from lmcache_ascend.config import EngineSettings
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu import acl
from lmcache_ascend.npu.routes import Route, RuledOut

logger = get_logger(__name__)

# Mapping takes a few tenths of a second for each GiB. Smaller segments would be ready sooner, but a
# copy is split wherever it crosses from one segment to the next.
SEGMENT_BYTES = 1 << 30
MAX_MAPPED_BYTES = int(EngineSettings.max_mapped_size * 2**30)
_CLOSE_SECONDS = 5.0


class MappedPool:
    """Usable at once. `routes` says for each segment which route it can take by now."""

    def __init__(
        self,
        fd: int,
        size: int,
        device: int,
        route: Route,
        segment_bytes: int = SEGMENT_BYTES,
        max_mapped_bytes: int = MAX_MAPPED_BYTES,
        warns: bool = True,
    ) -> None:
        """Maps `fd`, which stays the caller's. Every segment is bounced until `register` is called.

        `route` is the one to register for. `warns` says whether to log refused segments.
        """
        if not 0 < size <= os.fstat(fd).st_size:
            raise ValueError(f"a pool in this file cannot have {size} bytes")
        # An A3 has been seen to read wrong bytes through a mapping that was not aligned to 64 KiB.
        self._mapping = linux.AlignedMapping(fd, 0, size)
        self.size = size
        self.address = self._mapping.address
        for advice in (mmap.MADV_DONTFORK, linux.MADV_HUGEPAGE):
            with contextlib.suppress(OSError):
                linux.advise(self.address, size, advice)
        self.segment_bytes = segment_bytes
        self.routes = [Route.BOUNCE] * -(-size // segment_bytes)
        self.device_addresses = [0] * len(self.routes)  # for kernels, of the mapped segments
        self.refusal: Exception | None = None  # of the first segment that was refused
        self.closed = False
        self._route = route
        self._mappable_bytes = max_mapped_bytes if route is Route.DIRECT else 0
        self._registered: list[int] = []  # the host addresses to unregister
        self._warns = warns
        self._transfers = 0
        self._may_register = threading.Event()
        self._registration_ended = threading.Event()
        self._unused = threading.Event()
        self._thread = threading.Thread(
            target=self._register_and_unmap, args=(device,), name="lmcache-ascend-pool", daemon=True
        )
        self._thread.start()

    def register(self) -> None:
        """Starts the registration in the background, unless it has started."""
        self._may_register.set()

    def wait_for_registration(self, timeout: float) -> bool:
        """Calls `register`, and returns whether it has ended within `timeout` seconds."""
        self.register()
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
        self._may_register.set()  # wakes the thread, which finds the pool closed
        if not self._transfers:
            self._unused.set()
            if wait:
                self._thread.join(_CLOSE_SECONDS)  # a huge pool finishes in the background

    def _register_and_unmap(self, device: int) -> None:
        """The background thread: registers, waits until the pool is closed, and undoes it all."""
        self._may_register.wait()
        try:
            if self._route is not Route.BOUNCE and not self.closed:
                with acl.OnDevice(device):
                    self._register_segments()
        except Exception as error:
            self.refusal = error
        self._registration_ended.set()
        self._unused.wait()
        try:
            for address in self._registered:
                with acl.OnDevice(device):
                    acl.unregister(address)
        except Exception as error:
            logger.warning("Could not unregister the host pool: %s", acl.describe(error))
        self._mapping.close()

    def _register_segments(self) -> None:
        whole_pages = linux.round_up(self.size, mmap.PAGESIZE)
        slowed: Counter[Route] = Counter()
        for index, start in enumerate(range(0, self.size, self.segment_bytes)):
            if self.closed:
                return
            nbytes = min(self.segment_bytes, whole_pages - start)
            attempts = [self._map, self._pin] if nbytes <= self._mappable_bytes else [self._pin]
            is_refused = False
            for attempt in attempts:
                try:
                    self.routes[index] = attempt(index, self.address + start, nbytes)
                    break
                except (RuledOut, acl.AclError) as error:
                    self.refusal, is_refused = self.refusal or error, True
            slowed[self.routes[index]] += is_refused
        for route, count in (+slowed).items() if self._warns else ():
            logger.warning(
                "%d of the host pool's %d segments take the %s route, and not the %s one: %s",
                *(count, len(self.routes), route, self._route, self.refusal),
            )

    def _map(self, index: int, address: int, nbytes: int) -> Route:
        if linux.version() < (5, 19):
            try:
                linux.lock_pages(address, nbytes)
            except OSError as error:
                raise RuledOut(
                    "Linux before 5.19 may swap out mapped pages unless they are locked, and mlock "
                    f"failed ({error.strerror}): raise `ulimit -l`, or grant CAP_IPC_LOCK"
                ) from None
        if not (mapped := acl.map_for_kernels(address, nbytes)):
            acl.unregister(address)
            raise RuledOut("the driver gives no address for memory that it has mapped")
        self.device_addresses[index] = mapped
        self._registered.append(address)
        self._mappable_bytes -= nbytes
        return Route.DIRECT

    def _pin(self, index: int, address: int, nbytes: int) -> Route:
        try:
            if acl.pin(address, nbytes):
                self._registered.append(address)
        except acl.AclError as error:
            if error.code == acl.NOT_SUPPORTED:
                raise RuledOut("pinning shared memory takes CANN 8.5 and driver 25.5") from None
            raise
        return Route.STAGED
