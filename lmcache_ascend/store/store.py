"""The store's logic: messages in, messages out, with no socket and no clock of its own."""

import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import msgspec

from lmcache_ascend.client.recipe import Recipe
from lmcache_ascend.config import StoreSettings
from lmcache_ascend.config.tiers import is_described
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.protocol.messages import (
    AskStatus,
    Attach,
    CancelLease,
    Clear,
    Commit,
    Hello,
    Lookup,
    Message,
    OnDevice,
    Pin,
    Prefetch,
    ProtocolError,
    Purge,
    ReleaseLease,
    Report,
    Reserve,
    Status,
    SwitchOff,
    TierStatus,
    Unpin,
    Usage,
    Watch,
    Welcome,
)
from lmcache_ascend.store.allocator import Allocator, Pool
from lmcache_ascend.store.curve import Curves
from lmcache_ascend.store.cutoffs import Clears, Cutoffs
from lmcache_ascend.store.engines import Engine, Engines, Session
from lmcache_ascend.store.events import KVEvents
from lmcache_ascend.store.exclusive import Exclusivity
from lmcache_ascend.store.expiry import Expiry
from lmcache_ascend.store.leases import Leases
from lmcache_ascend.store.lookup import LookupContext
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.outbox import Outbox, Outgoing
from lmcache_ascend.store.pins import Pins
from lmcache_ascend.store.policy import make_policy
from lmcache_ascend.store.purges import Purges
from lmcache_ascend.store.reservations import Reservations
from lmcache_ascend.store.slices import Slices
from lmcache_ascend.store.stats import RECENT_SECONDS, StoreStats
from lmcache_ascend.store.tiers import Tier
from lmcache_ascend.store.tiers.checks import TierCheck
from lmcache_ascend.store.tiers.lower import LowerTiers

_COMMIT_SHARE = 0.25  # of `lookup_timeout`: how long a lookup waits for a save that is under way


class Store:
    """Takes each message to the part of the store that it concerns.

    A connection is any hashable value, and begins with its `Hello`. `handle`, `disconnect` and
    `tick` return the messages that the caller must send. Call `tick` at `next_deadline`, and
    after `wake`, which a lower tier's thread calls. A long job is done in slices, one in each
    `tick`, and until it ends `next_deadline` is now.
    """

    def __init__(
        self,
        settings: StoreSettings,
        pool: Pool,
        clock: Callable[[], float] = time.monotonic,
        tiers: Sequence[Tier] = (),
        wake: Callable[[], None] = lambda: None,
        threads: Callable[[int, str], Executor] = ThreadPoolExecutor,
        clears: Clears | None = None,
        time_ns: Callable[[], int] = time.time_ns,
    ) -> None:
        """Raises ValueError if `eviction_policy` gives no policy. The pool stays the caller's."""
        policy = make_policy(settings.eviction_policy, pool.size)
        self.generation = secrets.randbits(62) + 1
        self.notes: list[str] = []  # for every engine's log, and for `status`
        self.foreground = False
        self._settings, self._pool = settings, pool
        self._clock, self._start_time = clock, clock()
        self._outbox, self._stats, self._slices = Outbox(), StoreStats(clock), Slices()
        self.engines = Engines()
        self._cutoffs = Cutoffs(settings.max_age, clears or Clears(), time_ns)
        self._events = KVEvents(self._outbox, self._cutoffs, settings.local_cpu)
        counts = self._stats.counts
        self.memory = MemoryTier(
            settings, Allocator(pool), policy, self._cutoffs, self._events, counts, clock
        )
        timeout = settings.tier_timeout
        self.lower = LowerTiers(self.memory, tiers, counts, timeout, clock, wake, threads)
        self._checks = [
            TierCheck(runner, self._events, self._slices, wake) for runner in self.lower.readable
        ]
        commit_seconds = _COMMIT_SHARE * settings.lookup_timeout
        context = LookupContext(self.memory, self.lower, clock, self.generation, commit_seconds)
        self._curves = Curves(settings, pool.size, tiers, self.engines, self._cutoffs)
        self._exclusivity = Exclusivity(settings, pool.size, self.engines, counts)
        self._leases = Leases(context, self._outbox, self._stats, self._exclusivity)
        self._reservations = Reservations(
            self.memory, self.lower, self._outbox, self._slices, counts, clock, self._leases.resume
        )
        self.pins = Pins(settings, self.memory, self._slices, clock)
        self._expiry = Expiry(self.memory, self.lower, self._slices, counts, clock)
        self._purges = Purges(self.memory, self.lower, self.pins, self._slices, self._outbox)

    @property
    def is_wanted(self) -> bool:
        """By the operator who runs it, by an engine, or by a `clear` that waits for its answer."""
        return self.foreground or bool(self.engines.sessions or self._purges.waiting)

    def handle(self, connection: Hashable, message: Message) -> list[Outgoing]:
        """Raises ProtocolError, having changed nothing, at a message that is out of place."""
        self._cutoffs.advance()
        sender = self.engines.sessions.get(connection)
        match message, sender:
            case Lookup() as request, Session() as session:
                self._purges.note_model(session, request.origin)
                self._leases.look_up(session, request)
            case ReleaseLease(lease), Session() as session:
                self._leases.release(session, lease)
            case CancelLease(lease), Session() as session:
                self._leases.cancel(session, lease)
            case Reserve() as reserve, Session() as session:
                self._purges.note_model(session, reserve.origin)
                self._reservations.reserve(session, reserve)
            case Commit(ticket, written), Session() as session:
                self._reservations.commit(session, ticket, written)
            case OnDevice(keys), Session() as session:
                if self._exclusivity.applies_to(session):
                    self.memory.mark_on_device(keys)
            case Pin() as pin, Session() as session:
                self.pins.add(session, pin)
            case Unpin() as unpin, Session():
                self.pins.remove(unpin)
            case Prefetch() as prefetch, Session() as session:
                self._leases.prefetch(session, prefetch)
            case Watch() as watch, Session() as session:
                self._events.watch(session, watch, self.memory.index)
            case Attach(generation, rank, shard), Session() as session:
                if generation == self.generation and session.engine.problem is None:
                    self._send_shares(session.engine.attach(session, rank, shard))
                    self._slices.run(self._events.note_ranks(session.engine, self.memory.index))
                    if self.engines.num_caching > 1:
                        self.memory.unmark_all()  # one engine may want what another's device holds
            case SwitchOff(problem), Session() as session:
                self._switch_off(session.engine, problem)
            case Report() as report, Session() as session:
                self._stats.add_report(report, session.model)
                self._outbox.send(session, self._usage())
            case Hello() as hello, None:
                self._welcome(connection, hello)
            case AskStatus(), _:
                self._outbox.reply(connection, self.status())
            case Clear(), _:
                self._purges.clear(connection, self.status)
            case Purge() as purge, _:
                self._purges.start(connection, purge)
            case _:
                raise ProtocolError(f"{type(message).__name__} is out of place")
        if sender is not None:
            self._curves.observe(sender, message)
        return self._take_outgoing()

    def disconnect(self, connection: Hashable) -> list[Outgoing]:
        """Takes back all that the connection held."""
        self._cutoffs.advance()
        self._purges.waiting.discard(connection)
        if session := self.engines.sessions.get(connection):
            self.engines.close_session(session)
            if session.hello.device_chunks:
                self.memory.unmark_all()  # nobody will save those chunks again
            self._events.unsubscribe(session)
            self._leases.release_all(session)
            self._slices.run(self._reservations.abandon_all(session))
            self._send_shares(session.engine.detach(session))
        return self._take_outgoing()

    def tick(self) -> list[Outgoing]:
        """Ends the lower tiers' finished tasks, does a slice, and lets waiting lookups go on."""
        self._cutoffs.advance()
        for part in self.lower, self._reservations, self.pins, self._expiry, self._slices:
            part.tick()
        self._leases.resume()
        return self._take_outgoing()

    def next_deadline(self) -> float | None:
        if self._slices.has_work:
            return self._clock()
        waits = self._leases.deadlines() + self.lower.deadlines() + self._reservations.deadlines()
        return min(waits + self.pins.deadlines() + self._expiry.deadlines(), default=None)

    def status(self) -> Status:
        stats, total = self._stats, self._stats.total()
        return Status(
            pid=os.getpid(),
            foreground=self.foreground,
            uptime_seconds=self._clock() - self._start_time,
            notes=tuple(self.notes),
            engines=self.engines.status(),
            tiers=[self._memory_status(), *self.lower.status()],
            objects=self.memory.num_objects,
            leases=len(self._leases),
            reservations=len(self._reservations),
            tier_jobs=self.lower.num_tasks,
            counts=stats.counts.nonzero(),
            missed_lookups=dict(stats.missed_lookups),
            asked_tokens=total.asked_tokens,
            hit_tokens=total.hit_tokens,
            missed_tokens=total.missed_tokens,
            models=stats.by_model(),
            recent=stats.recent(),
            recent_seconds=RECENT_SECONDS,
            pins=self.pins.status(),
            max_age=self._settings.max_age,
            tenant_quota=self._settings.tenant_quota,
            curves=self._curves.status(),
        )

    def check_integrity(self) -> None:
        """Asserts that every pin and every byte of the pool is accounted for."""
        self._leases.check_integrity()
        pins = [*self._leases.pinned(), *self._reservations.pinned(), *self.lower.pinned()]
        self.memory.check_integrity(Counter(pins))

    def close(self) -> None:
        self._leases.close()
        self.lower.close()
        self.memory.close()

    def _welcome(self, connection: Hashable, hello: Hello) -> None:
        places = [runner.place for runner in self.lower.runners]
        if not hello.places:  # perhaps from the first release, which only describes its tiers
            named = tuple(place for place in places if is_described(place, hello.tiers))
            hello = msgspec.structs.replace(hello, places=named)
        session = self.engines.open_session(connection, hello)
        if hello.watch:
            self._events.subscribe(session)
        notes = self.notes + [
            f"This engine's KV is not written to the store's tier in {place}, since the engine's "
            "own settings do not name that tier."
            for place in places
            if place not in hello.places
        ]
        recipe = Recipe.of(self._settings, self._pool.wanted_bytes).dumps()
        welcome = Welcome(
            self.generation,
            self._pool.size,
            bool(places),
            (*notes,),
            recipe=recipe,
            takes_hints=True,
            takes_watches=True,
        )
        self._outbox.send(session, welcome)
        if session.engine.problem is not None:
            self._outbox.send(session, SwitchOff(session.engine.problem))
        elif hello.problem is not None:
            self._switch_off(session.engine, hello.problem)

    def _switch_off(self, engine: Engine, problem: str) -> None:
        """A hit needs every rank, so one session's problem is the whole engine's."""
        if engine.problem is not None:
            return
        engine.problem = problem
        for session in engine.sessions:
            self._leases.refuse_waiting(session)
            engine.detach(session)
            self._outbox.send(session, SwitchOff(problem))

    def _send_shares(self, ranks: list[Session]) -> None:
        for session in ranks:
            if session.share:
                self._outbox.send(session, session.share)

    def _usage(self) -> Usage:
        lower = self.lower.status()
        tiers = [self._memory_status(), *lower]
        return Usage(
            used_bytes={t.name: t.used_bytes for t in tiers if t.used_bytes is not None},
            limit_bytes={t.name: t.limit_bytes for t in tiers if t.limit_bytes is not None},
            leases=len(self._leases),
            tier_problems={tier.name: tier.problem for tier in lower},
            damaged_objects=self._stats.counts.damaged_objects,
            unwritten_objects={tier.name: tier.unwritten_objects for tier in lower},
        )

    def _memory_status(self) -> TierStatus:
        return TierStatus(
            name=Medium.MEMORY.value,
            place="host memory" + (", huge pages" if self._pool.has_huge_pages else ""),
            used_bytes=self._pool.size - self.memory.allocator.free_bytes,
            limit_bytes=self._pool.size,
            model_bytes={model: size for model, size in self.memory.model_bytes.items() if size},
            problem=None,
            can_clear=True,
            eviction_age_seconds=self.memory.eviction_ages.median(),
        )

    def _take_outgoing(self) -> list[Outgoing]:
        if self._events.has_subscribers:
            for check in self._checks:
                check.pump()
            self._events.flush()
        return self._outbox.take()
