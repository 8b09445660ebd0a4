"""The rules of eviction that hold under every policy.

A pinned node is never evicted, since a copy may be using it. Nor is a node with children, so a
prefix loses its tail before its head however it was saved, nor one that a request has pinned. Of
the others, those of a tenant over its quota go first, and then those that an engine's device also
holds. The policy chooses the order of the rest.
"""

from collections.abc import Collection, Iterable, Sequence

from lmcache_ascend.store.chain import Chain
from lmcache_ascend.store.index import Index
from lmcache_ascend.store.objects import Mark, Node, NodeId
from lmcache_ascend.store.policy import EvictionPolicy
from lmcache_ascend.store.policy.quota import Quota

_MAX_PASSED_NODES = 256  # in one call, since half of the pool may be parents


class Evictor:
    """Takes nodes out of the index and of the policy's candidates together."""

    def __init__(
        self,
        policy: EvictionPolicy,
        index: Index,
        quota: Quota | None = None,
        retained: Collection[NodeId] = (),
    ) -> None:
        self._policy, self._index, self._quota, self._retained = policy, index, quota, retained
        self._first: Chain[Mark] = Chain()  # the marked candidates, oldest first
        self.is_exhausted = False

    def offer(self, nodes: Sequence[Node]) -> None:
        """These nodes, tail first, are no longer in use."""
        self._policy.on_release(nodes)
        if self._quota:
            self._quota.offer(nodes)

    def mark(self, nodes: Iterable[Node]) -> None:
        """Takes nodes tail first, and queues them to go first. The policy keeps them too."""
        for node in nodes:
            self.unmark(node)
            node.mark = Mark(node, self._first)
            node.mark.link_before(self._first.end)

    def unmark(self, node: Node) -> None:
        if node.mark is not None:
            node.mark.unlink()
            node.mark = None

    def unmark_all(self) -> None:
        """The marks stay in the old queue, from which nothing is evicted."""
        self._first = Chain()

    def next_victim(self, full_owner: bytes | None = None) -> Node | None:
        """A node that may be evicted now, which the caller must `remove`.

        None if there is none, and then `is_exhausted` is set, or if many had to be passed over.
        Those are offered again when they are unpinned or childless. `full_owner` wants the room,
        and has used up its quota.
        """
        quota = self._quota if self._quota and self._quota.is_contested(full_owner) else None
        first, child_counts, num_passed = self._first, self._index.child_counts.parts, 0
        while num_passed < _MAX_PASSED_NODES:
            if quota and (victims := quota.victims(full_owner)):
                node = victims.pop_many(1)[0].node
            elif quota and full_owner is not None:
                break
            elif first.end.after is not first.end:
                node = first.pop_many(1)[0].node
            elif (candidate := self._policy.pop_candidate()) is None:
                break
            elif candidate.is_candidate:
                node, candidate.is_candidate = candidate, False
            else:  # this might go on for ever
                raise RuntimeError(
                    f"{type(self._policy).__name__}.pop_candidate returned a node that it had "
                    "returned already, or that has been removed"
                )
            is_kept = node.pins or node.id in child_counts[node.id.key[-1:]]
            if not (is_kept or (self._retained and node.id in self._retained)):
                return node
            num_passed += 1
        self.is_exhausted = num_passed < _MAX_PASSED_NODES
        return None

    def remove(self, node: Node) -> None:
        """Takes the node out of the policy, and out of the index unless that has been cleared."""
        parent = None if node.epoch.is_over else self._index.remove(node)
        if node.mark is not None:
            self.unmark(node)
        if node.quota_mark is not None:
            node.quota_mark.unlink()
            node.quota_mark = None
        if node.ready:
            node.is_candidate = False
            self._policy.on_remove(node)
        if parent is None:
            return
        if parent.mark is not None:
            parent.mark.queue.prepend(parent.mark)
        if parent.quota_mark is not None and parent.quota_mark.after is None:
            parent.quota_mark.queue.prepend(parent.quota_mark)  # it had been passed over
        if not parent.pins and not parent.is_candidate:
            parent.is_candidate = True
            self._policy.on_last_child_removed(parent)
