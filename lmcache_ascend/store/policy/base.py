"""The contract between the store and an eviction policy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from lmcache_ascend.store.objects import Node


class EvictionPolicy(ABC):
    """Keeps the candidates for eviction, and gives them up in an order of its choice.

    A node is one chunk, or one resume point, for all shards. A policy may read its `id`, `parent`,
    `model` and `size_bytes` and use it as a key, but must not change it.

    A policy cannot free memory that is in use: the store passes over a candidate that is pinned
    or has children, and offers it again later. All calls come from the store's one thread, which
    answers no lookup meanwhile. An exception ends the store, and its engines start another.
    """

    def __init__(self, pool_bytes: int) -> None:
        self.pool_bytes = pool_bytes

    @abstractmethod
    def on_release(self, nodes: Sequence[Node]) -> None:
        """These nodes, tail first, are no longer in use. Make each a candidate if it is not."""

    @abstractmethod
    def on_remove(self, node: Node) -> None:
        """The node was evicted or cleared. Forget it, whether or not it is still a candidate."""

    @abstractmethod
    def pop_candidate(self) -> Node | None:
        """Returns the next node to evict, which is then no candidate, or None if there is none."""

    def on_last_child_removed(self, node: Node) -> None:
        """This node was passed over for its children, which have gone. Make it a candidate."""
        self.on_release([node])

    def on_request(self, keys: Sequence[bytes]) -> None:
        """A request has come, with these chunks, head first, whether they are stored or not.

        A node's key is its `id.key`. The call precedes the request's `on_hit` and its saves.
        """
        return

    def on_insert(self, nodes: Sequence[Node]) -> None:
        """These nodes, head first, have got their first object, from a save or a lower tier."""
        return

    def on_hit(self, nodes: Sequence[Node]) -> None:
        """A request uses these nodes, head first: it has leased them, or its device has them."""
        return

    def admit(self, nodes: Sequence[Node]) -> int:
        """How many of the nodes that a save adds to, from its head, to make room for.

        The others are dropped as when the pool is full, and so reach no lower tier either.
        """
        return len(nodes)
