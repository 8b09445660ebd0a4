"""Questions to a live store from outside an engine. They never start one."""

from typing import TypeVar

from lmcache_ascend.client.address import Address
from lmcache_ascend.config import StoreSettings
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import AskStatus, Clear, Lost, Message, Purge, Purged, Status

Answer = TypeVar("Answer", bound=Message)


def read_status(settings: StoreSettings, timeout: float = 30.0) -> Status | None:
    """None if no store runs. Raises OSError if one does but will not answer."""
    return ask(settings, [AskStatus()], timeout)


def clear(settings: StoreSettings, timeout: float = 300.0) -> Status | None:
    """Empties host memory and the disk, and returns the status after that."""
    return ask(settings, [Clear()], timeout)


def purge(settings: StoreSettings, request: Purge, timeout: float = 86400.0) -> Purged | None:
    """Listing a large remote tier can take hours."""
    return _ask(settings, [request], Purged, timeout)


def ask(settings: StoreSettings, messages: list[Message], timeout: float) -> Status | None:
    return _ask(settings, messages, Status, timeout)


def _ask(
    settings: StoreSettings, messages: list[Message], kind: type[Answer], timeout: float
) -> Answer | None:
    connection = Address.of(settings).connect()
    if connection is None:
        return None
    reader = wire.FrameReader(wire.MAX_ANSWER_BYTES)
    with connection:
        connection.settimeout(timeout)
        try:
            connection.sendall(b"".join(map(wire.frame, messages)))
            while data := connection.recv(wire.READ_BYTES):
                for answer in reader.feed(data):
                    if isinstance(answer, Lost):
                        raise OSError(answer.reason)
                    if isinstance(answer, kind):
                        return answer
        except TimeoutError:
            raise TimeoutError(
                f"the store did not answer within {timeout:g} s: it is starting, stopped or stuck"
            ) from None
        except ConnectionError:  # it was just leaving
            pass
    return None
