"""Tells the schedulers that asked for it which chunks host memory has gained or lost."""

from collections.abc import Collection

from lmcache_ascend.protocol.messages import Changed
from lmcache_ascend.store.engines import Session
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.outbox import Outbox


class KVEvents:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._unsent: dict[Session, dict[bytes, bool]] = {}  # whether each key is now stored
        self.has_subscribers = False  # spares eviction a call for each node

    def subscribe(self, session: Session) -> None:
        self._unsent[session] = {}
        self.has_subscribers = True

    def unsubscribe(self, session: Session) -> None:
        self._unsent.pop(session, None)
        self.has_subscribers = bool(self._unsent)

    def note(self, nodes: Collection[Node], is_stored: bool) -> None:
        """Call it while the nodes have their objects: an engine hears only of whole chunks."""
        for session, changes in self._unsent.items():
            required = session.engine.required
            if names := required.full_names or required.tail_names:
                for node in nodes:
                    if node.ready.keys() >= names:
                        changes[node.id.key] = is_stored

    def flush(self) -> None:
        """Puts one `Changed` in the outbox for each subscriber that has news."""
        for session, changes in self._unsent.items():
            if changes:
                stored = [key for key, is_stored in changes.items() if is_stored]
                evicted = [key for key, is_stored in changes.items() if not is_stored]
                self._outbox.send(session, Changed(stored, evicted))
                changes.clear()
