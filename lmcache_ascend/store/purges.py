"""Removes KV on an operator's word: all of it for `Clear`, and some owners' for `Purge`.

Both first note the time, so that no earlier KV is saved or written from then on. They empty memory,
then the lower tiers, and then memory again, for what was read from those tiers meanwhile.
"""

from collections.abc import Callable, Hashable
from functools import partial

from lmcache_ascend.core.owners import Owners, model_of, tenant_of
from lmcache_ascend.core.transfers import Origin
from lmcache_ascend.protocol.messages import Message, Purge, Purged, Status, TierPurged
from lmcache_ascend.store.engines import Session
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.outbox import Outbox
from lmcache_ascend.store.pins import Pins
from lmcache_ascend.store.slices import Slices, Steps
from lmcache_ascend.store.tiers import purge
from lmcache_ascend.store.tiers.lower import LowerTiers
from lmcache_ascend.store.tiers.runner import TierRunner

_MAX_MODELS = 4096


class Purges:
    def __init__(
        self, memory: MemoryTier, lower: LowerTiers, pins: Pins, slices: Slices, outbox: Outbox
    ) -> None:
        self._memory, self._lower, self._pins = memory, lower, pins
        self._slices, self._outbox, self._cutoffs = slices, outbox, memory.cutoffs
        self._models: dict[purge.Model, None] = {}  # that engines have used, oldest first
        self.waiting: set[Hashable] = set()  # the open connections that have yet to be answered

    def note_model(self, session: Session, origin: Origin | None) -> None:
        """Engines that serve the same weights under different names share their KV."""
        if origin is not None:
            self._models[model_of(origin.owner), session.model] = None
            if len(self._models) > _MAX_MODELS:
                del self._models[next(iter(self._models))]

    def clear(self, connection: Hashable, status: Callable[[], Status]) -> None:
        """Sends the status once it is done."""

        def finish() -> Steps[None]:
            self._memory.clear()
            yield from self._memory.free_cleared()
            yield from self._memory.events.note_purged(lambda owner: True)
            self._answer(connection, status())

        self.waiting.add(connection)
        self._cutoffs.clears.add(Owners(), None, self._cutoffs.time_ns())
        self._memory.clear()
        self._slices.run(self._memory.free_cleared())
        self._slices.run(self._pins.remove_if(lambda owner, model: True))
        self._lower.clear(lambda: self._slices.run(finish()))

    def start(self, connection: Hashable, request: Purge) -> None:
        """Sends `Purged` once it is done."""
        self.waiting.add(connection)
        if request.model is None:
            return self._remove(connection, request, {})
        self._lower.ask_each(
            lambda runner: purge.find_models(runner.tier, request),
            lambda runner, problem: purge.Survey(set(), problem),
            partial(self._remove, connection, request),
        )

    def _remove(
        self, connection: Hashable, request: Purge, surveys: dict[TierRunner, purge.Survey]
    ) -> None:
        models = {*self._models, *(model for each in surveys.values() for model in each.models)}
        owners = purge.owners_of(request, models)
        names = purge.names_of(request, models)
        problems = {runner: survey.problem for runner, survey in surveys.items()}

        def finish(tiers: list[TierPurged]) -> Steps[None]:
            if self._lower.runners and not request.is_dry_run:
                yield from self._purge_memory(request, owners)
                yield from self._memory.events.note_purged(owners.includes)
            self._answer(connection, Purged(tiers, names))

        def start() -> Steps[None]:
            found = yield from self._purge_memory(request, owners)
            self._lower.ask_each(
                lambda runner: purge.purge_tier(runner.tier, request, owners, problems.get(runner)),
                lambda runner, problem: purge.left_alone(
                    runner.tier, problem if purge.is_asked(runner.tier, request) else None
                ),
                lambda tiers: self._slices.run(finish([found, *tiers.values()])),
            )

        if not request.is_dry_run:
            self._cutoffs.clears.add(owners, request.model, self._cutoffs.time_ns())
        self._slices.run(start())

    def _answer(self, connection: Hashable, message: Message) -> None:
        self.waiting.discard(connection)
        self._outbox.reply(connection, message)

    def _purge_memory(self, request: Purge, owners: Owners) -> Steps[TierPurged]:
        def matches(owner: bytes, model: str) -> bool:
            """An engine of the first release names no owner, but it does name its model."""
            is_named = model == request.model and owners.tenant in (None, tenant_of(owner))
            return is_named or owners.includes(owner)

        objects, nbytes, has_ownerless = 0, 0, False
        for nodes in self._memory.index.batches():
            chosen = [node for node in nodes if matches(node.owner, node.model)]
            has_ownerless |= owners.tenant is not None and not all(node.owner for node in nodes)
            count = sum(len(node.ready) for node in chosen)
            objects, nbytes = objects + count, nbytes + sum(node.size_bytes for node in chosen)
            if not request.is_dry_run:
                self._memory.discard(chosen)
            yield len(nodes) // 2 + 4 * count + 1
        if not request.is_dry_run:
            yield from self._pins.remove_if(matches)
        return TierPurged("host memory", objects, nbytes, has_ownerless)
