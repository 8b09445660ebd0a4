"""Decides whether host memory should hold only what an engine's device does not.

An engine that is told so names the chunks that its device keeps, with `OnDevice`. The store evicts
those first, and the engine saves them again before the device drops them.
"""

from lmcache_ascend.config import StoreSettings
from lmcache_ascend.store.engines import Engines, Session
from lmcache_ascend.store.objects import aligned
from lmcache_ascend.store.stats import Counts

# Beside a pool this many times its size, a device's cache adds too little to pay for second saves.
MAX_POOL_TO_DEVICE = 8


class Exclusivity:
    def __init__(
        self, settings: StoreSettings, pool_bytes: int, engines: Engines, counts: Counts
    ) -> None:
        # With a lower tier, a second save would be a second write to that tier.
        self._is_allowed = settings.eviction_policy == "auto" and not settings.has_lower_tier
        self._pool_bytes, self._engines, self._counts = pool_bytes, engines, counts

    def applies_to(self, scheduler: Session) -> bool:
        """Only once the pool is full, and only to an engine that has the store to itself.

        Another engine could not hit on what this engine's device alone holds.
        """
        if not (
            self._is_allowed and self._counts.evicted_objects and self._engines.num_caching == 1
        ):
            return False
        chunk_bytes = sum(aligned(spec.chunk_bytes or 0) for spec in scheduler.engine.required.all)
        return self._pool_bytes < MAX_POOL_TO_DEVICE * scheduler.hello.device_chunks * chunk_bytes
