"""Asks the store of every host of the engine, and answers in time whatever they do."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from lmcache_ascend.core.tracker import Ask, GiveBack, Tracker
from lmcache_ascend.core.transfers import Hit
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.events import EventLog
from lmcache_ascend.integration.vllm.metadata import Handshake
from lmcache_ascend.integration.vllm.metrics import Tally
from lmcache_ascend.integration.vllm.setup import SPANS_HOSTS, START_SECONDS, Setup
from lmcache_ascend.log import get_logger
from lmcache_ascend.store import protocol
from lmcache_ascend.store.protocol import Channel, Found, Message, Welcome

logger = get_logger(__name__)

TIERS = ("memory", "disk", "remote")
_STEPS_TO_START = 2
_PING = protocol.Report(0, {}, {})


class Relay:
    """The line to another host's store: through one of its workers, a step at a time."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.outbox: list[Message] = []
        self.inbox: list[Message] = []

    def send(self, message: Message) -> None:
        self.outbox.append(message)

    def receive(self, timeout: float = 0.0) -> list[Message]:
        messages, self.inbox = self.inbox, []
        return messages


@dataclass(eq=False)
class _Host:
    line: Channel | Relay
    ranks: tuple[int, ...]
    welcome: Welcome | None = None
    stalled: bool = False  # it missed a deadline, and has said nothing since
    problem: str | None = None


@dataclass
class _Pending:
    ask: Ask
    deadline: float
    last_step: int  # a relayed answer cannot come sooner, however slow the steps are
    known_chunk: int | None = None
    answers: dict[_Host, Found] = field(default_factory=dict)


class Lookups:
    def __init__(
        self, setup: Setup, tracker: Tracker, tally: Tally, events: EventLog | None
    ) -> None:
        self._setup = setup
        self._clock = setup.runtime.clock
        self._tracker = tracker
        self._tally = tally
        self._events = events
        self._channel = setup.connect(watch=events is not None)
        self._local = _Host(self._channel, tuple(range(layout.world_size(setup.vllm_config))))
        self._hosts = [self._local]
        self._relays: dict[int, Relay] = {}
        self._pending: dict[int, _Pending] = {}
        self._next_deadline = math.inf
        self._step = 0
        self._may_span_hosts = True  # for all we know, until a handshake says

    @property
    def is_up(self) -> bool:
        return all(host.welcome is not None and not host.stalled for host in self._hosts)

    @property
    def has_mail(self) -> bool:
        return any(relay.outbox for relay in self._relays.values())

    def wait_for_store(self) -> None:
        deadline = self._clock() + START_SECONDS
        while not (self._local.welcome or self._local.problem) and self._clock() < deadline:
            self.poll(0.1)

    def find_hosts(self, handshakes: Sequence[Handshake]) -> None:
        """Sorts the ranks by the store that they use. Repeated after a wake, to no effect."""
        self._may_span_hosts = False
        by_host: dict[tuple[str, str], list[Handshake]] = {}
        for handshake in sorted(handshakes, key=lambda handshake: handshake.rank):
            by_host.setdefault(handshake.host, []).append(handshake)
        self._local.ranks = tuple(h.rank for h in by_host.pop(self._setup.host, ()))
        if not self._local.ranks and self._local in self._hosts:
            self._hosts.remove(self._local)
        for members in by_host.values():
            leader = members[0]
            if leader.rank not in self._relays:
                relay = self._relays[leader.rank] = Relay(leader.rank)
                self._hosts.append(_Host(relay, tuple(h.rank for h in members), leader.welcome))

    def run_errands(self) -> bool:
        """Sends what the tracker has asked for. True if that included a new lookup."""
        errands, self._tracker.errands = self._tracker.errands, []
        for errand in errands:
            if isinstance(errand, GiveBack):
                self._cancel(errand.lease)
            else:
                self._ask(errand)
        return any(isinstance(errand, Ask) for errand in errands)

    def poll(self, timeout: float = 0.0) -> None:
        for message in self._channel.receive(timeout):
            self._handle(self._local, message)
        if self._relays:
            for host in self._hosts:
                if host is not self._local:
                    for message in host.line.receive():
                        self._handle(host, message)
        if self._pending:
            self._miss_overdue()

    def wait(self, seconds: float) -> None:
        """Waits for the newest lookup, unless its answer needs a step to arrive."""
        if self._relays or not self._pending:
            return
        lease, until = next(reversed(self._pending)), self._clock() + seconds
        while lease in self._pending and (left := until - self._clock()) > 0:
            self.poll(min(left, 0.05))

    def tell(self, message: Message) -> None:
        """Sends one store something for its `status`."""
        self._hosts[0].line.send(message)

    def take_mail(self) -> dict[int, list[Message]]:
        """Called once a step."""
        self._step += 1
        mail = {}
        for rank, relay in self._relays.items():
            if relay.outbox:
                mail[rank], relay.outbox = relay.outbox, []
        return mail

    def deliver(self, mail: dict[int, list[Message]]) -> None:
        for rank, relay in self._relays.items():
            relay.inbox += mail.get(rank, ())

    def close(self) -> None:
        self._channel.close()

    def _ask(self, ask: Ask) -> None:
        if not self.is_up:
            self._tracker.found(ask.lease, Hit(ask.first_chunk, 0, miss_reason="store_down"))
            return
        settings = self._setup.settings
        seconds, tier_seconds = settings.lookup_timeout, 0.0
        if ask.expected or any(h.welcome and h.welcome.has_lower_tiers for h in self._hosts):
            if self._setup.capabilities.defers_lookup:
                tier_seconds = settings.tier_timeout
                seconds += tier_seconds
            else:  # the whole engine waits with this request
                tier_seconds = min(settings.tier_timeout, seconds / 4)
        steps = 3 + self._setup.vllm_config.parallel_config.pipeline_parallel_size
        last_step = self._step + steps if self._relays else 0
        deadline = self._clock() + seconds
        self._pending[ask.lease] = _Pending(ask, deadline, last_step)
        self._next_deadline = min(self._next_deadline, deadline)
        for host in self._hosts:
            host.line.send(
                protocol.Lookup(
                    ask.lease, host.ranks, ask.first_chunk, ask.keys, tier_seconds, ask.expected
                )
            )

    def _cancel(self, lease: int) -> None:
        self._pending.pop(lease, None)
        for host in self._hosts:
            host.line.send(protocol.Cancel(lease))

    def _miss(self, pending: _Pending, reason: str | None) -> None:
        ask = pending.ask
        self._cancel(ask.lease)
        hit = Hit(ask.first_chunk, pending.known_chunk or 0, miss_reason=reason)
        self._tracker.found(ask.lease, hit)

    def _miss_overdue(self) -> None:
        now = self._clock()
        if now < self._next_deadline:
            return
        for pending in list(self._pending.values()):
            if now < pending.deadline or self._step < pending.last_step:
                continue
            for host in self._hosts:
                if host not in pending.answers and not host.stalled:
                    logger.warning("The KV store is not answering. Lookups miss until it does.")
                    host.stalled = True
                    host.line.send(_PING)
            self._miss(pending, "deadline")
        self._next_deadline = min((p.deadline for p in self._pending.values()), default=math.inf)

    def _handle(self, host: _Host, message: Message) -> None:
        host.stalled = False
        if isinstance(message, Found):
            if pending := self._pending.get(message.lease):
                pending.answers[host] = message
                if len(pending.answers) == len(self._hosts):
                    self._agree(pending)
        elif isinstance(message, protocol.Usage):
            self._tally.observe_store(message)
        elif isinstance(message, protocol.Changed) and self._events:
            self._events.changed(message)
        elif isinstance(message, Welcome):
            if message.pool_fd >= 0:
                os.close(message.pool_fd)
            logger.info("Using a KV store with a pool of %.2f GiB.", message.pool_bytes / 2**30)
            for note in message.notes:
                logger.warning("%s", note)
            host.welcome, host.problem = message, None
        elif isinstance(message, protocol.Lost):
            self._lose(host, message.reason)

    def _lose(self, host: _Host, reason: str) -> None:
        if reason != host.problem:
            logger.warning("No KV store, so lookups miss until there is one: %s", reason)
        host.welcome, host.problem = None, reason
        if host in self._hosts:
            for pending in list(self._pending.values()):
                self._miss(pending, "store_down")
            self._tracker.expire(math.inf)
            if self._events:
                self._events.forget_all()

    def _watch_ranks(self, found: Found) -> None:
        """Ranks that start with the first step are missing from the first lookups alone."""
        if found.miss_reason != "ranks_not_ready":
            self._may_span_hosts = False
        elif self._step > _STEPS_TO_START:
            self._may_span_hosts = False
            logger.warning("Some ranks have not reached this store. Perhaps %s", SPANS_HOSTS)

    def _agree(self, pending: _Pending) -> None:
        """Every host has answered. The hit is what the one with the least can serve."""
        ask, answers = pending.ask, list(pending.answers.values())
        if self._may_span_hosts:
            self._watch_ranks(answers[0])
        least = min(answers, key=lambda found: found.end_chunk)
        end = least.end_chunk
        if pending.known_chunk is None:
            pending.known_chunk = min(found.known_chunk for found in answers)
        ahead = [host for host, found in pending.answers.items() if found.end_chunk > end]
        if ahead and end <= ask.first_chunk:
            self._miss(pending, least.miss_reason)
        elif ahead and self._setup.chunking.tail_groups:
            # They leased a later resume point, and may or may not have this one.
            keys = ask.keys[: end - ask.first_chunk]
            pending.last_step += 4
            for host in ahead:
                del pending.answers[host]
                host.line.send(protocol.Cancel(ask.lease))
                host.line.send(protocol.Lookup(ask.lease, host.ranks, ask.first_chunk, keys, 0.0))
        else:
            del self._pending[ask.lease]
            places: dict[int, dict[bytes, dict[int, list[int]]]] = {}
            for found in answers:
                places.setdefault(found.generation, {}).update(found.offsets)
            tiers = least.tiers
            if len(answers) > 1:
                by_chunk = zip(*(found.tiers for found in answers), strict=False)
                tiers = [max(sources, key=TIERS.index) for sources in by_chunk]
            hit = Hit(end, pending.known_chunk, places, tiers, least.miss_reason)
            self._tracker.found(ask.lease, hit)
