"""Decides which prefixes go to which lower tiers, and tells those tiers of each use.

Only an unbroken prefix on every shard can hit. So a tier that is behind is not spared single
objects: it takes or sheds each request's prefix as a whole, for all ranks and all steps.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from cachetools import TTLCache

from lmcache_ascend.core.labels import Role
from lmcache_ascend.core.transfers import Origin
from lmcache_ascend.store.engines import Session
from lmcache_ascend.store.memory import MemoryTier
from lmcache_ascend.store.objects import Node, NodeId, ObjectSpec, StoredObject
from lmcache_ascend.store.stats import Counts
from lmcache_ascend.store.tiers.backlog import Backlog
from lmcache_ascend.store.tiers.base import Use
from lmcache_ascend.store.tiers.items import BATCH_OBJECTS, name_of
from lmcache_ascend.store.tiers.runner import Queue, Task, TierRunner, one_each

# Shares of the pool. A tier whose backlog is over the first takes no new prefix, and one whose
# backlog is over the second cuts short the prefixes that it has begun.
_START_SHARE, _FINISH_SHARE = 0.5, 0.75
_RECHECK_SECONDS = 5.0  # how long a tier is trusted to still have an object
_MAX_TOUCHES = 1024  # calls that may be queued
_DEPTH_NANOSECONDS = 100
_MAX_PREFIXES, _PREFIX_SECONDS = 1 << 16, 120.0  # requests that are remembered between their saves

Stripe = list[Backlog]  # tiers that share one copy, as the directories of `local_disk` do


@dataclass
class _Admission:
    backlog: Backlog
    is_cut: bool  # nothing past `last_chunk` is taken
    last_chunk: int = -1  # taken from some rank, and so from the others too


@dataclass
class _Prefix:
    """One request's chunks, from its hit to its last save."""

    used_at: int  # of its head. Each later object's is a little lower, so none is stamped twice
    stored_tip: tuple[NodeId, int] | None = None  # the last chunk that tiers had, with their bits
    admissions: dict[Backlog, _Admission] = field(default_factory=dict)  # by a stripe's first
    replaces: bool = False  # the tiers may have its objects, but expired


class TierWriter:
    def __init__(
        self,
        memory: MemoryTier,
        runners: Sequence[TierRunner],
        counts: Counts,
        clock: Callable[[], float],
    ) -> None:
        self.backlogs = [Backlog(runner, memory, counts) for runner in runners]
        self._memory, self._clock = memory, clock
        self.num_clears = 0  # under way. They would not delete what is taken meanwhile
        self._is_stopped = False
        self._prefixes: TTLCache[Hashable, _Prefix] = TTLCache(
            _MAX_PREFIXES, _PREFIX_SECONDS, clock
        )
        pool_bytes = memory.allocator.size
        self._start_bytes = _START_SHARE * pool_bytes
        self._finish_bytes = pool_bytes if memory.only_stages else _FINISH_SHARE * pool_bytes

    def write(
        self,
        nodes: Sequence[Node],
        specs: Sequence[ObjectSpec],
        session: Session,
        origin: Origin | None,
    ) -> None:
        """Sends the tiers that the engine names what they lack of these nodes' objects.

        Call it after each hit and each save, with the nodes head first.
        """
        if self._is_stopped or not nodes or not (stripes := self._stripes_of(session)):
            return
        oldest_kept = self._memory.cutoffs.oldest_kept(nodes[0].owner, session.model)
        nodes = [
            n for n in dict.fromkeys(nodes) if n.computed_at >= oldest_kept and not n.is_invalid
        ]
        objects = [node.ready[s.name] for node in nodes for s in specs if s.name in node.ready]
        if not objects:
            return
        prefix = self._prefix_of(nodes, session, origin)

        def write_again(lost: list[StoredObject]) -> None:
            self._send(lost, stripes, prefix, session)

        if stored := [each for each in objects if each.tier_bits]:
            prefix.stored_tip = stored[-1].node.id, stored[-1].tier_bits
            self._touch(
                stored, [each for stripe in stripes for each in stripe], prefix, write_again
            )
        self._send(objects, stripes, prefix, session)

    def replace(self, session: Session, origin: Origin | None) -> None:
        """This request has met expired KV. A tier would keep that, and skip what it saves anew."""
        if origin is not None and self.backlogs:
            self._prefixes[session.hello.engine, origin.request] = _Prefix(
                time.time_ns(), replaces=True
            )

    def stop(self) -> None:
        """From now on nothing new is taken, so that the writes under way come to an end."""
        self._is_stopped = True

    def _stripes_of(self, session: Session) -> list[Stripe]:
        stripes: dict[Hashable, Stripe] = {}
        for backlog in self.backlogs:
            if backlog.runner.place in session.hello.places:
                stripes.setdefault(backlog.runner.tier.spec.stripe or backlog, []).append(backlog)
        return list(stripes.values())

    def _prefix_of(self, nodes: list[Node], session: Session, origin: Origin | None) -> _Prefix:
        engine, first = session.hello.engine, nodes[0]
        known_as: list[Hashable]
        remembered_as: list[Hashable]
        if origin is not None:
            known_as = remembered_as = [(engine, origin.request)]
        else:  # the first release names no request, so a save goes with the chunk before it
            known_as = [first.id, first.parent] if session.rank is not None else []
            remembered_as = [first.id, NodeId(nodes[-1].id.key, nodes[-1].id.chunk, False)]
        found = (self._prefixes.get(name) for name in known_as)
        prefix = next(filter(None, found), None) or _Prefix(time.time_ns())
        self._prefixes.update(dict.fromkeys(remembered_as, prefix))
        return prefix

    def _send(
        self, objects: list[StoredObject], stripes: list[Stripe], prefix: _Prefix, session: Session
    ) -> None:
        for stripe in stripes if not (self._is_stopped or self.num_clears) else ():
            readable = [backlog for backlog in stripe if not backlog.runner.is_down]
            bits = sum(backlog.runner.bit for backlog in readable or stripe)
            if not (lacking := [stored for stored in objects if not stored.tier_bits & bits]):
                continue
            backlog, taken = self._admit(lacking, stripe, prefix)
            backlog.count_unwritten(len(lacking) - len(taken))
            if taken:
                _stamp(taken, prefix)
                for stored in taken:
                    stored.checked_at = self._clock() if not stored.tier_bits else stored.checked_at
                backlog.last_used_at = max(backlog.last_used_at, prefix.used_at)
                # Markers serve an engine with another layout: on another host, or for decoding.
                is_producer = session.hello.role == Role.PRODUCER
                with_markers = backlog.runner.capabilities.is_shared or is_producer
                backlog.add(taken, with_markers, prefix.replaces)

    def _admit(
        self, lacking: list[StoredObject], stripe: Stripe, prefix: _Prefix
    ) -> tuple[Backlog, list[StoredObject]]:
        """The tier of the stripe that has this prefix, and the objects that it takes."""
        if not (healthy := [backlog for backlog in stripe if not backlog.runner.problem]):
            return stripe[0], []
        nbytes = sum(backlog.nbytes for backlog in healthy)
        admission = prefix.admissions.get(stripe[0])
        if admission is None or admission.backlog.runner.problem:
            admission = _Admission(self._choose(healthy, prefix), nbytes >= self._start_bytes)
            prefix.admissions[stripe[0]] = admission
        for count, stored in enumerate(lacking):
            if stored.node.id.chunk > admission.last_chunk:
                admission.is_cut |= nbytes >= self._finish_bytes
                if admission.is_cut:
                    return admission.backlog, lacking[:count]
                admission.last_chunk = stored.node.id.chunk
            nbytes += stored.allocation.size
        return admission.backlog, lacking

    def _choose(self, stripe: Stripe, prefix: _Prefix) -> Backlog:
        """A conversation stays in one directory, so that losing another does not break it.

        Where prompts part from a common head, each goes to the directory with the least to do.
        """
        if prefix.stored_tip and len(stripe) > 1:
            tip, bits = prefix.stored_tip
            index = self._memory.index
            has_point = NodeId(tip.key, tip.chunk, True) in index.nodes
            if (index.child_counts.get(NodeId(tip.key, tip.chunk, False)) or 0) - has_point <= 1:
                stripe = [backlog for backlog in stripe if backlog.runner.bit & bits] or stripe
        return min(stripe, key=lambda backlog: (backlog.nbytes, backlog.added_bytes))

    def _touch(
        self,
        objects: list[StoredObject],
        backlogs: list[Backlog],
        prefix: _Prefix,
        on_lost: Callable[[list[StoredObject]], None],
    ) -> None:
        """A tier may be emptied, or may evict a prefix that always hits in memory."""
        now = self._clock()
        unchecked = [stored for stored in objects if now - stored.checked_at > _RECHECK_SECONDS]
        # Until something newer is written, one more use would not change what is evicted next.
        tracking = [backlog for backlog in backlogs if backlog.runner.capabilities.tracks_use]
        last_write = max((backlog.last_used_at for backlog in tracking), default=0)
        is_overtaken = tracking and any(stored.used_at <= last_write for stored in objects)
        if unchecked or is_overtaken:
            _stamp(objects, prefix)
        elif tracking:  # what the request adds must not be newer than its head
            tip = objects[-1]
            prefix.used_at = min(prefix.used_at, tip.used_at + _age(tip.node.id))
            return
        for stored in unchecked:
            stored.checked_at = now
        for backlog in backlogs:
            bit, due = backlog.runner.bit, objects if backlog in tracking else unchecked
            written = [stored for stored in due if stored.tier_bits & bit and stored not in backlog]
            for start in range(0, len(written), BATCH_OBJECTS):
                _submit_touch(backlog.runner, written[start : start + BATCH_OBJECTS], on_lost)


def _age(node_id: NodeId) -> int:
    """A resume point counts as older than its chunk, and as newer than the next chunk."""
    return (2 * node_id.chunk + node_id.is_resume_point) * _DEPTH_NANOSECONDS


def _stamp(objects: list[StoredObject], prefix: _Prefix) -> None:
    node, used_at = None, 0
    for stored in objects:
        if stored.node is not node:
            node, used_at = stored.node, prefix.used_at - _age(stored.node.id)
        if used_at > stored.used_at:
            stored.used_at = used_at


def _submit_touch(
    runner: TierRunner, objects: list[StoredObject], on_lost: Callable[[list[StoredObject]], None]
) -> None:
    """The call pins nothing, since it needs no bytes."""

    def touch() -> list[bool]:
        uses = [
            Use(name_of(s, b"" if s.ownerless_bits & runner.bit else s.node.owner), s.used_at)
            for s in objects
        ]
        return one_each(runner.tier.touch(uses), uses)

    def end(task: Task) -> None:
        lost = []
        for stored, is_there in zip(objects, task.result or (), strict=False):
            node = stored.node
            if not (is_there or node.is_invalid) and node.ready.get(stored.spec.name) is stored:
                stored.tier_bits &= ~runner.bit
                stored.ownerless_bits &= ~runner.bit
                lost.append(stored)
        on_lost(lost)

    if not runner.problem and len(runner.tasks[Queue.TOUCH]) < _MAX_TOUCHES:
        runner.submit(Queue.TOUCH, touch, end)
