"""Who is connected: engines, their ranks, and what each connection holds."""

from collections.abc import Generator, Hashable
from dataclasses import dataclass, field

from lmcache_ascend.store.lookup import Search
from lmcache_ascend.store.objects import Kind, Needs, Node, Stored
from lmcache_ascend.store.protocol import (
    EngineStatus,
    Found,
    Hello,
    Lookup,
    ProtocolError,
    Shard,
    Turn,
)

_MAX_GROUPS = 1024
_MAX_TEXT = 500


@dataclass(eq=False)
class Reservation:
    pinned: list[Node]
    objects: list[Stored]


@dataclass(eq=False)
class Client:
    connection: Hashable
    hello: Hello
    engine: "Engine"
    model: str
    problem: str | None = None
    rank: int | None = None
    shard: Shard | None = None
    kinds: dict[int, Kind] = field(default_factory=dict)  # by group
    turn: Turn | None = None
    reservations: dict[int, Reservation] = field(default_factory=dict)  # by ticket


@dataclass(eq=False)
class Lease:
    lookup: Lookup
    asker: Client
    holders: set[Client]
    needs: Needs
    search: Search
    steps: Generator[float, None, tuple[Found, list[Node]]]
    found: Found | None = None  # None while the search goes on
    pinned: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Engine:
    clients: list[Client] = field(default_factory=list)
    ranks: dict[int, Client] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)
    needs: Needs = field(default_factory=lambda: Needs(()))  # of all its ranks on this host

    def attach(self, client: Client, rank: int, shard: Shard) -> list[Client]:
        """Returns the ranks whose turn has changed."""
        _validate(shard)
        self._vacate(client)
        client.rank, client.shard, client.turn, client.problem = rank, shard, None, None
        client.kinds = {shape.group: Kind.of(shard, shape) for shape in shard.groups}
        self.ranks[rank] = client
        return self._take_turns()

    def detach(self, client: Client) -> list[Client]:
        """Returns the ranks whose turn has changed."""
        self._vacate(client)
        return self._take_turns()

    def needs_of(self, ranks: set[Client]) -> Needs:
        if len(ranks) == len(self.ranks):
            return self.needs
        return Needs(kind for client in ranks for kind in client.kinds.values())

    def status(self) -> EngineStatus:
        first = self.clients[0]
        problem = next(filter(None, (client.problem for client in self.clients)), None)
        layouts = {client.shard.layout for client in self.ranks.values() if client.shard}
        return EngineStatus(
            engine=printable(first.hello.engine),
            model=first.model,
            role=printable(first.hello.role),
            problem=problem and printable(problem),
            ranks=sorted(self.ranks),
            layouts=sorted(map(printable, layouts)),
        )

    def _vacate(self, client: Client) -> None:
        if client.rank is not None and self.ranks.get(client.rank) is client:
            del self.ranks[client.rank]

    def _take_turns(self) -> list[Client]:
        ranks = [self.ranks[rank] for rank in sorted(self.ranks)]
        self.needs = Needs(kind for client in ranks for kind in client.kinds.values())
        peers: dict[frozenset[bytes], list[Client]] = {}
        for client in ranks:
            peers.setdefault(frozenset(k.name for k in client.kinds.values()), []).append(client)
        changed = []
        for group in peers.values():
            for index, client in enumerate(group):
                if client.turn != Turn(index, len(group)):
                    client.turn = Turn(index, len(group))
                    changed.append(client)
        return changed


def printable(text: str) -> str:
    """A client's words, made safe for a terminal and for one line of a log."""
    return "".join(c if c.isprintable() else "?" for c in text[:_MAX_TEXT])


def _validate(shard: Shard) -> None:
    groups = {shape.group for shape in shard.groups}
    if len(groups) != len(shard.groups) or len(groups) > _MAX_GROUPS:
        raise ProtocolError(f"a shard has at most {_MAX_GROUPS} groups, each named once")
    for shape in shard.groups:
        tail_blocks = 1 if shape.cut.tail_blocks is None else shape.cut.tail_blocks
        blocks = (shape.cut.blocks_per_chunk, tail_blocks)
        if shape.block_bytes <= 0 or not all(0 < count < 2**31 for count in blocks):
            raise ProtocolError(f"group {shape.group} has no bytes, or too many blocks")
