"""The store's logic: messages in, messages out, with no socket and no clock of its own."""

import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from lmcache_ascend.config import Settings
from lmcache_ascend.store import protocol as p
from lmcache_ascend.store.clients import Client, Engine, Lease, Reservation, printable
from lmcache_ascend.store.lookup import Context, Search, miss
from lmcache_ascend.store.manager import Manager
from lmcache_ascend.store.memory import Memory
from lmcache_ascend.store.objects import Kind, Node, Stored
from lmcache_ascend.store.pool import Pool
from lmcache_ascend.store.tiers.lower import LowerTiers
from lmcache_ascend.store.tiers.specs import describe_tiers
from lmcache_ascend.store.tiers.tier import Backend

Mail = list[tuple[Hashable, p.Message]]  # each message with the connection that it goes to

_MAX_LABELS = 64


class Store:
    """Connections are any hashable values. One begins with its `Hello`.

    Call `tick` at `next_deadline`, and after `wake`, which a lower tier's thread calls.
    """

    def __init__(
        self,
        settings: Settings,
        pool: Pool | int,
        clock: Callable[[], float] = time.monotonic,
        backends: Sequence[Backend] = (),
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self.pool = pool if isinstance(pool, Pool) else Pool(pool)
        self.generation = secrets.randbits(62) + 1
        self.notes = list(self.pool.notes)
        self.foreground = False
        self.clients: dict[Hashable, Client] = {}
        self._settings = settings
        self._clock, self._start_time = clock, clock()
        self._memory = Memory(Manager(self.pool), settings.local_cpu, self._note_drop)
        self._lower = LowerTiers(
            self._memory, backends, settings.tier_timeout, clock, wake, self._note_stored
        )
        self._context = Context(
            self._memory, self._lower, clock, self.generation, settings.lookup_timeout / 4
        )
        self._engines: dict[str, Engine] = {}
        self._waiting: dict[Lease, float] = {}  # with the time at which each gives up
        self._changes: dict[Client, dict[bytes, bool]] = {}  # for those that watch
        self._mail: Mail = []
        self._counts = self._memory.counts
        self._missed_lookups: Counter[str] = Counter()
        self._hit_tokens: Counter[str] = Counter()
        self._missed_tokens: Counter[str] = Counter()
        self._asked_tokens = 0

    def handle(self, connection: Hashable, message: p.Message) -> Mail:
        """Raises ProtocolError, having changed nothing, at a message that is out of place."""
        match message, self.clients.get(connection):
            case p.Lookup() as lookup, Client() as client:
                self._look_up(client, lookup)
            case p.Release(lease), Client() as client:
                self._release(client, lease)
            case p.Cancel(lease), Client() as client:
                if lease in client.engine.leases:
                    self._end(client.engine.leases[lease])
            case p.Reserve() as reserve, Client() as client:
                self._send(client, p.Reserved(reserve.ticket, self._reserve(client, reserve)))
            case p.Commit(ticket, written), Client() as client:
                self._commit(client, ticket, written)
            case p.Attach(generation, rank, shard), Client() as client:
                if generation == self.generation:
                    self._send_turns(client.engine.attach(client, rank, shard))
            case p.Detach(problem), Client() as client:
                client.problem = problem
                self._give_up_searches(client)
                self._send_turns(client.engine.detach(client))
            case p.Report() as report, Client() as client:
                self._send(client, self._take_report(report))
            case p.Hello() as hello, None:
                self._welcome(connection, hello)
            case p.AskStatus(), _:
                self._mail.append((connection, self.status()))
            case p.Clear(), _:
                self._clear(connection)
            case _:
                raise p.ProtocolError(f"{type(message).__name__} is out of place")
        return self._collect_mail()

    def disconnect(self, connection: Hashable) -> Mail:
        client = self.clients.pop(connection, None)
        if client is None:
            return []
        self._changes.pop(client, None)
        self._give_up_searches(client)
        for lease_id in list(client.engine.leases):
            self._release(client, lease_id)
        for ticket in list(client.reservations):
            self._commit(client, ticket, written=False)
        self._send_turns(client.engine.detach(client))
        client.engine.clients.remove(client)
        if not client.engine.clients:
            del self._engines[client.hello.engine]
        return self._collect_mail()

    def tick(self) -> Mail:
        self._lower.tick()
        self._resume()
        return self._collect_mail()

    def next_deadline(self) -> float | None:
        return min([*self._waiting.values(), *self._lower.deadlines()], default=None)

    @property
    def is_writing(self) -> bool:
        return self._lower.is_writing

    def status(self) -> p.Status:
        return p.Status(
            pid=os.getpid(),
            foreground=self.foreground,
            uptime_seconds=self._clock() - self._start_time,
            notes=tuple(self.notes),
            engines=[engine.status() for engine in self._engines.values()],
            tiers=self._tiers(),
            objects=self._memory.objects,
            leases=self._count_leases(),
            reservations=sum(len(client.reservations) for client in self.clients.values()),
            tier_jobs=sum(len(tier.jobs) for tier in self._lower.tiers),
            counts=dict(+self._counts),
            missed_lookups=dict(self._missed_lookups),
            asked_tokens=self._asked_tokens,
            hit_tokens=dict(self._hit_tokens),
            missed_tokens=dict(self._missed_tokens),
        )

    def check_integrity(self) -> None:
        """Asserts that every pin and every byte of the pool is accounted for."""
        pins = Counter(self._lower.pinned())
        for engine in self._engines.values():
            for lease in engine.leases.values():
                assert lease.holders and lease.holders <= set(engine.clients), "a lease is orphaned"
                pins.update(lease.pinned if lease.found else lease.search.pinned)
        for client in self.clients.values():
            for reservation in client.reservations.values():
                pins.update(reservation.pinned)
        self._memory.check_integrity(pins)

    def stop_saving(self) -> None:
        """From now on nothing new goes to lower tiers, so that `is_writing` ends."""
        self._lower.is_closing = True

    def close_tiers(self) -> None:
        self._lower.close()

    def close(self) -> None:
        for lease in list(self._waiting):
            self._end(lease)
        self.close_tiers()
        self._memory.manager.close()
        self.pool.close()

    # Leases.

    def _look_up(self, asker: Client, lookup: p.Lookup) -> None:
        engine = asker.engine
        if lease := engine.leases.get(lookup.lease):
            if lease.found:
                self._send(asker, lease.found)
            return
        if not lookup.ranks or not all(rank in engine.ranks for rank in lookup.ranks):
            self._answer(asker, miss(lookup, self.generation, "ranks_not_ready"))
            return
        holders = {engine.ranks[rank] for rank in lookup.ranks}
        needs = engine.needs_of(holders)
        search = Search(self._context, lookup, needs, asker.model)
        lease = Lease(lookup, asker, holders, needs, search, search.run())
        engine.leases[lookup.lease] = lease
        self._advance(lease)

    def _advance(self, lease: Lease) -> None:
        try:
            self._waiting[lease] = next(lease.steps)
        except StopIteration as stop:
            found, lease.pinned = stop.value
            lease.found = found
            self._waiting.pop(lease, None)
            if found.end_chunk == lease.lookup.first_chunk:
                self._end(lease)
            else:
                for client in lease.asker.engine.clients:
                    if client in lease.holders:
                        self._send(client, p.Leased(found.lease))
            self._answer(lease.asker, found)

    def _resume(self) -> None:
        for lease in list(self._waiting):
            self._advance(lease)

    def _give_up_searches(self, client: Client) -> None:
        for lease in list(self._waiting):
            if client is lease.asker or client in lease.holders:
                self._end(lease)
                self._answer(lease.asker, miss(lease.lookup, self.generation, "ranks_not_ready"))

    def _answer(self, asker: Client, found: p.Found) -> None:
        self._counts["lookups"] += 1
        if found.miss_reason:
            self._missed_lookups[found.miss_reason] += 1
        self._send(asker, found)

    def _release(self, client: Client, lease_id: int) -> None:
        if lease := client.engine.leases.get(lease_id):
            lease.holders.discard(client)
            if not lease.holders:
                self._end(lease)

    def _end(self, lease: Lease) -> None:
        del lease.asker.engine.leases[lease.lookup.lease]
        self._waiting.pop(lease, None)
        lease.steps.close()
        if lease.pinned and self._lower.tiers:
            self._lower.remember(lease.lookup.keys)
            self._lower.keep(lease.pinned, lease.needs.full + lease.needs.tail, lease.asker.hello)
        self._memory.unpin(lease.pinned)

    def _count_leases(self) -> int:
        return sum(len(engine.leases) for engine in self._engines.values())

    # Saves.

    def _reserve(self, client: Client, reserve: p.Reserve) -> list[int]:
        kinds, memory = client.kinds, self._memory
        if reserve.ticket in client.reservations:
            raise p.ProtocolError(f"ticket {reserve.ticket} is in use")
        offsets = [p.NO_ROOM] * len(reserve.objects)
        pinned: list[Node] = []
        absent: list[tuple[Node, Kind]] = []
        positions: dict[tuple[Node, bytes], int] = {}
        for position, wanted in enumerate(reserve.objects):
            if (kind := kinds.get(wanted.group)) is None:
                continue
            place = (wanted.key, wanted.chunk, kind.is_resume_point)
            node = memory.pin_place(place, wanted.previous, client.model)
            pinned.append(node)
            if (
                kind.name in node.ready
                or kind.name in node.arriving
                or ((node, kind.name) in positions)
            ):
                offsets[position] = p.PRESENT
            else:
                absent.append((node, kind))
                positions[node, kind.name] = position
        if self._lower.tiers:
            for wanted in reserve.objects:
                self._lower.remember([wanted.previous, wanted.key])
        granted = memory.reserve(absent)
        for stored in granted:
            offsets[positions[stored.node, stored.kind.name]] = stored.space.offset
        self._counts["refused_objects"] += offsets.count(p.NO_ROOM)
        client.reservations[reserve.ticket] = Reservation(pinned, granted)
        if not granted:
            self._commit(client, reserve.ticket, written=True)
        return offsets

    def _commit(self, client: Client, ticket: int, written: bool) -> None:
        reservation = client.reservations.pop(ticket, None)
        if reservation is None:
            return
        if written:
            self._memory.publish(reservation.objects)
            self._counts["saved_objects"] += len(reservation.objects)
            self._note_stored(reservation.objects)
            self._lower.keep(reservation.pinned, list(client.kinds.values()), client.hello)
        else:
            self._memory.abandon(reservation.objects)
        self._resume()
        self._memory.unpin(reservation.pinned)

    # Everything else.

    def _welcome(self, connection: Hashable, hello: p.Hello) -> None:
        engine = self._engines.setdefault(hello.engine, Engine())
        client = Client(connection, hello, engine, printable(hello.model))
        self.clients[connection] = client
        engine.clients.append(client)
        if hello.watch:
            self._changes[client] = {}
        notes, tiers = list(self.notes), describe_tiers(self._settings)
        if hello.pool_bytes not in (0, self.pool.wanted_bytes):
            notes.append(
                f"joined a running store, whose pool stays at {self.pool.size / 2**30:.3g} GiB; "
                f"this engine's settings ask for {hello.pool_bytes / 2**30:.3g} GiB"
            )
        if hello.tiers and hello.tiers != tiers:
            notes.append(
                f"joined a running store, whose lower tiers stay as they are "
                f"({'; '.join(tiers) or 'none'}): set LMCACHE_ASCEND_STORE to another name "
                "to use this engine's"
            )
        has_lower_tiers = bool(self._lower.tiers)
        self._send(
            client, p.Welcome(self.generation, self.pool.size, has_lower_tiers, tuple(notes))
        )

    def _send_turns(self, clients: list[Client]) -> None:
        self._mail += [(client.connection, client.turn) for client in clients if client.turn]

    def _take_report(self, report: p.Report) -> p.Usage:
        self._asked_tokens = _add(self._asked_tokens, report.asked_tokens)
        pairs = (self._hit_tokens, report.hit_tokens), (self._missed_tokens, report.missed_tokens)
        for totals, counts in pairs:
            for label, count in counts.items():
                if label in totals or len(totals) < _MAX_LABELS:
                    totals[printable(label)] = _add(totals[printable(label)], count)
        tiers = self._tiers()
        return p.Usage(
            used_bytes={t.name: t.used_bytes for t in tiers if t.used_bytes is not None},
            limit_bytes={t.name: t.limit_bytes for t in tiers if t.limit_bytes is not None},
            leases=self._count_leases(),
            tier_problems={tier.name: tier.problem for tier in tiers[1:]},
            damaged_objects=self._counts["damaged_objects"],
        )

    def _tiers(self) -> list[p.TierStatus]:
        memory, size = self._memory, self.pool.size
        place = "host memory" + (", huge pages" if self.pool.has_huge_pages else "")
        used_bytes = size - memory.manager.free_bytes
        pool = p.TierStatus("memory", place, used_bytes, size, dict(+memory.model_bytes), None)
        return [pool, *(tier.status() for tier in self._lower.tiers)]

    def _clear(self, connection: Hashable) -> None:
        def finish() -> None:
            self._memory.clear()  # again, for what was read from the disk meanwhile
            self._mail.append((connection, self.status()))

        self._memory.clear()
        self._lower.clear(finish)

    def _note_stored(self, objects: Sequence[Stored]) -> None:
        if self._changes:
            for node in dict.fromkeys(stored.node for stored in objects):
                self._note_change(node, is_stored=True)

    def _note_drop(self, node: Node) -> None:
        if self._changes:
            self._note_change(node, is_stored=False)

    def _note_change(self, node: Node, is_stored: bool) -> None:
        for client, changes in self._changes.items():
            names = client.engine.needs.full_names or client.engine.needs.tail_names
            if names and node.ready.keys() >= names and not node.is_cleared:
                changes[node.place[0]] = is_stored

    def _send(self, client: Client, message: p.Message) -> None:
        if client.connection in self.clients:
            self._mail.append((client.connection, message))

    def _collect_mail(self) -> Mail:
        for client, changes in self._changes.items():
            if changes:
                stored = [key for key, is_stored in changes.items() if is_stored]
                evicted = [key for key, is_stored in changes.items() if not is_stored]
                self._send(client, p.Changed(stored, evicted))
                changes.clear()
        mail, self._mail = self._mail, []
        return mail


def _add(total: int, count: int) -> int:
    """Within what msgpack can carry, whatever a client reports."""
    return min(total + max(count, 0), 2**63 - 1)
