"""The messages that the store has yet to hand to its caller."""

from collections.abc import Hashable

import msgspec

from lmcache_ascend.protocol.messages import Message
from lmcache_ascend.store.engines import Session


class Outgoing(msgspec.Struct, gc=False):
    connection: Hashable
    message: Message


class Outbox:
    def __init__(self) -> None:
        self._pending: list[Outgoing] = []

    def send(self, session: Session, message: Message) -> None:
        """Drops the message if the session has ended."""
        if session.is_open:
            self._pending.append(Outgoing(session.connection, message))

    def reply(self, connection: Hashable, message: Message) -> None:
        """For a connection that need not have a session, such as that of `status`."""
        self._pending.append(Outgoing(connection, message))

    def take(self) -> list[Outgoing]:
        pending, self._pending = self._pending, []
        return pending
