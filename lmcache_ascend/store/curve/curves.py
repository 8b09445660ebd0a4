"""Takes the store's messages to the simulation, and makes the curves of what it finds."""

from collections import Counter
from collections.abc import Sequence

from lmcache_ascend.config import StoreSettings
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.protocol.messages import Curve, CurvePoint, Lookup, Message, Report, Reserve
from lmcache_ascend.store.curve.sample import chunk_bytes_of
from lmcache_ascend.store.curve.simulation import FACTORS, Simulation
from lmcache_ascend.store.curve.tally import Tally
from lmcache_ascend.store.cutoffs import Cutoffs
from lmcache_ascend.store.engines import Engines, Session
from lmcache_ascend.store.tiers import Tier

MIN_REQUESTS = 100  # before the first curve
MAX_MODELS = 64  # with a tally of their own. Any others share one


class Curves:
    def __init__(
        self,
        settings: StoreSettings,
        pool_bytes: int,
        tiers: Sequence[Tier],
        engines: Engines,
        cutoffs: Cutoffs,
    ) -> None:
        self._engines = engines
        self._may_be_exclusive = settings.eviction_policy == "auto" and not settings.has_lower_tier
        kept_bytes, disk_bytes = pool_bytes if settings.local_cpu else 0, _disk_bytes(tiers)
        self._sizes = {Medium.MEMORY: kept_bytes, Medium.DISK: disk_bytes}
        learns = settings.eviction_policy in ("auto", "learned")
        self.simulation = Simulation(kept_bytes, disk_bytes, learns, cutoffs)
        self._tallies: dict[str | None, Tally] = {}  # by model
        self._num_requests = 0

    def observe(self, session: Session, message: Message) -> None:
        """Call it after the store has handled the message."""
        if isinstance(message, Reserve):
            self.simulation.save(session, message)
        elif isinstance(message, Report):
            self._tally_of(session).add_report(message)
        elif isinstance(message, Lookup) and session.engine.ranks and not message.is_repeat:
            self._num_requests += 1
            self.simulation.set_exclusive_device(self._exclusive_device_bytes(session))
            hit_chunks = self.simulation.look_up(session, message)
            self._tally_of(session).add_simulated(len(message.keys), hit_chunks)

    def status(self) -> list[Curve]:
        asked_tokens = sum(tally.asked_tokens for tally in self._tallies.values())
        if self._num_requests < MIN_REQUESTS or not asked_tokens:
            return []
        return [self._curve(medium, asked_tokens) for medium, size in self._sizes.items() if size]

    def _curve(self, medium: Medium, asked_tokens: int) -> Curve:
        """A larger miniature can lose by chance, so each point is held to those nearer 1."""
        hits = {f: sum(t.hit_tokens(medium, f) for t in self._tallies.values()) for f in FACTORS}
        points = []
        for factor in FACTORS:
            nearer = [hits[f] for f in FACTORS if min(factor, 1) <= f <= max(factor, 1)]
            rate = (max(nearer) if factor > 1 else min(nearer)) / asked_tokens
            points.append(CurvePoint(factor, int(factor * self._sizes[medium]), rate))
        return Curve(medium.value, points)

    def _exclusive_device_bytes(self, scheduler: Session) -> int:
        """Has the conditions of `Exclusivity` that do not depend on the pool's size."""
        if not (self._may_be_exclusive and self._engines.num_caching == 1):
            return 0
        return max(0, scheduler.hello.device_chunks) * chunk_bytes_of(scheduler)

    def _tally_of(self, session: Session) -> Tally:
        has_own = session.model in self._tallies or len(self._tallies) < MAX_MODELS
        model = session.model if has_own else None
        if model not in self._tallies:
            self._tallies[model] = Tally()
        return self._tallies[model]


def _disk_bytes(tiers: Sequence[Tier]) -> int:
    """The directories of a stripe add up. Other disks hold copies, so the largest counts."""
    stripes: Counter[str | Tier] = Counter()
    for tier in tiers:
        if tier.capabilities.medium is Medium.DISK and tier.capabilities.can_read:
            stripes[tier.spec.stripe or tier] += tier.limit_bytes or 0
    return max(stripes.values(), default=0)
