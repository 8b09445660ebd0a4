"""Estimates the hit rate that this store's traffic would have had with other sizes."""

from collections.abc import Sequence

from lmcache_ascend.config import StoreSettings
from lmcache_ascend.protocol.messages import Curve, Message
from lmcache_ascend.store.engines import Engines, Session
from lmcache_ascend.store.tiers import Tier


class Curves:
    def __init__(
        self, settings: StoreSettings, pool_bytes: int, tiers: Sequence[Tier], engines: Engines
    ) -> None: ...

    def observe(self, session: Session, message: Message) -> None: ...

    def status(self) -> list[Curve]:
        return []
