"""Who is connected to the store: engines, and a session for each scheduler and rank."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from lmcache_ascend.protocol.messages import EngineStatus, Hello, ProtocolError, Shard, Share
from lmcache_ascend.store.objects import ObjectSpec, RequiredSpecs

_MAX_GROUPS = 1024
_MAX_BLOCKS = 2**31 - 1
_MAX_TEXT = 500


@dataclass(eq=False)
class Session:
    """One connection, from its `Hello` on. The fields with defaults are a rank's."""

    connection: Hashable
    hello: Hello
    engine: "Engine"
    model: str  # printable
    is_open: bool
    rank: int | None = None
    shard: Shard | None = None
    specs: dict[int, ObjectSpec] = field(default_factory=dict)  # by group
    share: Share | None = None


@dataclass(eq=False)
class Engine:
    """The part of one engine that is on this host."""

    sessions: list[Session] = field(default_factory=list)
    ranks: dict[int, Session] = field(default_factory=dict)  # those that can load
    required: RequiredSpecs = field(default_factory=RequiredSpecs)  # by all of `ranks`
    problem: str | None = None  # why caching is off, as the first session to say so put it

    def attach(self, session: Session, rank: int, shard: Shard) -> list[Session]:
        """Makes the session this rank. Returns the ranks that must be sent their new `share`."""
        _validate(shard)
        self._remove_rank(session)
        session.rank, session.shard, session.share = rank, shard, None
        session.specs = {shape.group: ObjectSpec.of(shard, shape) for shape in shard.groups}
        self.ranks[rank] = session
        return self._assign_shares()

    def detach(self, session: Session) -> list[Session]:
        """Ends the session's time as a rank. Returns the ranks whose `share` has changed."""
        self._remove_rank(session)
        return self._assign_shares()

    def required_by(self, ranks: Collection[Session]) -> RequiredSpecs:
        if len(ranks) == len(self.ranks):
            return self.required
        return RequiredSpecs(spec for session in ranks for spec in session.specs.values())

    def status(self) -> EngineStatus:
        first = self.sessions[0]
        layouts = {session.shard.layout for session in self.ranks.values() if session.shard}
        return EngineStatus(
            engine=printable(first.hello.engine),
            model=first.model,
            role=printable(first.hello.role),
            problem=self.problem and printable(self.problem),
            ranks=sorted(self.ranks),
            layouts=sorted(map(printable, layouts)),
            pid=next((each for each in self.sessions if each.rank is None), first).hello.pid,
        )

    def _remove_rank(self, session: Session) -> None:
        if session.rank is not None and self.ranks.get(session.rank) is session:
            del self.ranks[session.rank]

    def _assign_shares(self) -> list[Session]:
        """Ranks that hold the same bytes divide the saving among them."""
        ranks = [self.ranks[rank] for rank in sorted(self.ranks)]
        self.required = RequiredSpecs(spec for session in ranks for spec in session.specs.values())
        by_content: dict[frozenset[bytes], list[Session]] = {}
        for session in ranks:
            content = frozenset(spec.name for spec in session.specs.values())
            by_content.setdefault(content, []).append(session)
        changed = []
        for replicas in by_content.values():
            for index, session in enumerate(replicas):
                if session.share != Share(index, len(replicas)):
                    session.share = Share(index, len(replicas))
                    changed.append(session)
        return changed


class Engines:
    """An engine is known from its first session's start to its last one's end."""

    def __init__(self) -> None:
        self.sessions: dict[Hashable, Session] = {}  # by connection
        self._by_id: dict[str, Engine] = {}

    @property
    def num_caching(self) -> int:
        """The engines that have a rank attached. A tool that only holds the store open has none."""
        return sum(bool(engine.ranks) for engine in self._by_id.values())

    def open_session(self, connection: Hashable, hello: Hello) -> Session:
        engine = self._by_id.setdefault(hello.engine, Engine())
        session = Session(connection, hello, engine, printable(hello.model), is_open=True)
        self.sessions[connection] = session
        engine.sessions.append(session)
        return session

    def close_session(self, session: Session) -> None:
        """The caller must then take back what the session held, and `detach` it."""
        session.is_open = False
        del self.sessions[session.connection]
        session.engine.sessions.remove(session)
        if not session.engine.sessions:
            del self._by_id[session.hello.engine]

    def status(self) -> list[EngineStatus]:
        return [engine.status() for engine in self._by_id.values()]


def printable(text: str) -> str:
    """A client's words, made safe for a terminal and for one line of a log."""
    return "".join(c if c.isprintable() else "?" for c in text[:_MAX_TEXT])


def _validate(shard: Shard) -> None:
    groups = {shape.group for shape in shard.groups}
    if len(groups) != len(shard.groups) or len(groups) > _MAX_GROUPS:
        raise ProtocolError(f"a shard has at most {_MAX_GROUPS} groups, each named once")
    for shape in shard.groups:
        tail_blocks = 1 if shape.extent.tail_blocks is None else shape.extent.tail_blocks
        blocks = (shape.extent.blocks_per_chunk, tail_blocks)
        if shape.block_bytes <= 0 or not all(0 < count <= _MAX_BLOCKS for count in blocks):
            raise ProtocolError(f"group {shape.group} has no bytes, or too many blocks")
