"""The scheduler's links to the stores of its engine, one for each host.

The scheduler has a socket to its own host's store. One worker on each other host relays for it:
messages go out in a step's plan, and come back in the workers' output.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lmcache_ascend.core.errors import CachingOff
from lmcache_ascend.core.labels import MissReason
from lmcache_ascend.log import get_logger
from lmcache_ascend.protocol.messages import (
    NO_FD,
    Channel,
    LookupReply,
    Lost,
    Message,
    Report,
    SwitchOff,
    Welcome,
)

logger = get_logger(__name__)

_STEPS_TO_ATTACH = 2  # on some releases, a rank attaches to its store only in its first step
_EXCLUSIVE = (
    "Exclusive caching is on: the KV store's pool is full, serves only this engine and is not much "
    "larger than the device's cache, so it now evicts first what the device holds."
)
_NOT_EXCLUSIVE = "Exclusive caching is off, since another engine has joined the KV store."
_PING = Report(0, {}, {})  # a store answers every report


class StoreId(NamedTuple):
    """Equal in the processes of an engine that share a store."""

    store: str
    engine: str  # the engine's name in that store


class RankLocation(NamedTuple):
    rank: int
    store_id: StoreId
    welcome: Welcome | None  # None while the rank has no store


class _Relay:
    """Holds messages to and from another host's store until the next step carries them."""

    def __init__(self) -> None:
        self.outgoing: list[Message] = []
        self.incoming: list[Message] = []

    def send(self, message: Message) -> None:
        self.outgoing.append(message)

    def receive(self) -> list[Message]:
        messages, self.incoming = self.incoming, []
        return messages


@dataclass(eq=False)
class StoreLink:
    channel: Channel | _Relay
    ranks: tuple[int, ...]  # those that use this store
    welcome: Welcome | None = None  # None while there is no store
    problem: str | None = None  # why there is none
    is_exclusive: bool = False  # the store asks for `OnDevice`
    is_stalled: bool = False  # the store missed a deadline, and has said nothing since

    def mark_stalled(self) -> None:
        """Makes lookups miss at once, until the store is heard from."""
        if not self.is_stalled:
            logger.warning("The KV store is not answering. Lookups miss until it does.")
            self.is_stalled = True
            self.channel.send(_PING)


class StoreLinks:
    def __init__(
        self, channel: Channel, store_id: StoreId, world_size: int, missing_ranks_hint: str
    ) -> None:
        """`missing_ranks_hint` is the likely cause to log if some never reach the local store."""
        self._missing_ranks_hint = missing_ranks_hint
        self._knows_every_rank = False
        self._channel = channel
        self._store_id = store_id
        self._ranks = range(world_size)
        self._local = StoreLink(channel, tuple(self._ranks))
        self._relays: dict[int, _Relay] = {}  # by the rank that relays
        self.all = [self._local]  # those whose stores have some rank
        self.step = 0  # a relayed message takes steps, not time, so its deadline counts them

    @property
    def are_up(self) -> bool:
        return all(link.welcome is not None and not link.is_stalled for link in self.all)

    @property
    def have_lower_tiers(self) -> bool:
        return any(link.welcome and link.welcome.has_lower_tiers for link in self.all)

    @property
    def are_exclusive(self) -> bool:
        return all(link.is_exclusive for link in self.all)

    @property
    def are_relayed(self) -> bool:
        return bool(self._relays)

    @property
    def have_messages_to_relay(self) -> bool:
        return any(relay.outgoing for relay in self._relays.values())

    def wait_for_local_store(self, seconds: float, clock: Callable[[], float]) -> None:
        """Returns as soon as this host's store has answered, or has failed to start."""
        deadline = clock() + seconds
        while not (self._local.welcome or self._local.problem) and clock() < deadline:
            self.receive(0.1)

    def locate_ranks(self, locations: Sequence[RankLocation]) -> None:
        """Adds a link for each other host. A second call with the same ranks changes nothing.

        A rank that is not listed counts as this host's. The store here then offers nothing unless
        that rank has really attached to it.
        """
        self._knows_every_rank = len(locations) >= len(self._ranks)
        by_store: dict[StoreId, list[RankLocation]] = {}
        for location in sorted(locations, key=lambda location: location.rank):
            if location.store_id != self._store_id:
                by_store.setdefault(location.store_id, []).append(location)
        elsewhere = {each.rank for members in by_store.values() for each in members}
        self._local.ranks = tuple(rank for rank in self._ranks if rank not in elsewhere)
        if not self._local.ranks and self._local in self.all:
            self.all.remove(self._local)
        for members in by_store.values():
            first, ranks = members[0], tuple(each.rank for each in members)
            if first.rank not in self._relays:
                relay = self._relays[first.rank] = _Relay()
                self.all.append(StoreLink(relay, ranks, first.welcome))

    def send_to_one(self, message: Message) -> None:
        """For what `status` shows of the whole engine, which only one store should count."""
        self.all[0].channel.send(message)

    def send_to_all(self, message: Message) -> None:
        for link in self.all:
            link.channel.send(message)

    def receive(self, timeout: float = 0.0) -> list[tuple[StoreLink, Message]]:
        """What the stores have said. Raises CachingOff if some rank has switched caching off."""
        received = [(self._local, message) for message in self._channel.receive(timeout)]
        if self._relays:
            for link in self.all:
                if link is not self._local:
                    received += [(link, message) for message in link.channel.receive()]
        if not received:
            return received
        for link, message in received:
            _update(link, message)
            if not self._knows_every_rank and link is self._local:
                self._check_ranks(message)
        return [(link, message) for link, message in received if link in self.all]

    def end_step(self) -> dict[int, list[Message]]:
        """Takes the messages for the step's plan, by the rank that relays them."""
        self.step += 1
        by_rank = {}
        for rank, relay in self._relays.items():
            if relay.outgoing:
                by_rank[rank], relay.outgoing = relay.outgoing, []
        return by_rank

    def add_relayed(self, by_rank: Mapping[int, list[Message]]) -> None:
        """Queues the messages that the workers have brought, for the next `receive`."""
        for rank, relay in self._relays.items():
            relay.incoming += by_rank.get(rank, ())

    def close(self) -> None:
        self._channel.close()

    def _check_ranks(self, message: Message) -> None:
        """Warns once if the ranks whose location is unknown turn out not to be on this host."""
        if not isinstance(message, LookupReply):
            return
        if message.miss_reason != MissReason.RANKS_NOT_READY:
            self._knows_every_rank = True
        elif self.step > _STEPS_TO_ATTACH:
            self._knows_every_rank = True
            logger.warning(
                "Some ranks have not reached this store. Perhaps %s", self._missing_ranks_hint
            )


def _update(link: StoreLink, message: Message) -> None:
    link.is_stalled = False
    if isinstance(message, LookupReply):
        if message.is_exclusive != link.is_exclusive:
            link.is_exclusive = message.is_exclusive
            logger.info(_EXCLUSIVE if link.is_exclusive else _NOT_EXCLUSIVE)
    elif isinstance(message, Welcome):
        if message.pool_fd != NO_FD:
            os.close(message.pool_fd)  # only workers map the pool
        logger.info("Using a KV store with a pool of %.2f GiB.", message.pool_bytes / 2**30)
        for note in message.notes:
            logger.warning("%s", note)
        link.welcome, link.problem = message, None
    elif isinstance(message, Lost):
        if message.reason != link.problem:
            logger.warning("No KV store, so lookups miss until there is one: %s", message.reason)
        link.welcome, link.problem, link.is_exclusive = None, message.reason, False
    elif isinstance(message, SwitchOff):
        raise CachingOff(message.problem)
