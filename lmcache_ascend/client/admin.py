"""Questions to a live store from outside an engine. They never start one."""

from lmcache_ascend.client.address import Address
from lmcache_ascend.config import StoreSettings
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import AskStatus, Clear, Lost, Message, Status


def read_status(settings: StoreSettings, timeout: float = 30.0) -> Status | None:
    """None if no store runs. Raises OSError if one does but will not answer."""
    return ask(settings, [AskStatus()], timeout)


def clear(settings: StoreSettings, timeout: float = 300.0) -> Status | None:
    """Empties host memory and the disk, and returns the status after that."""
    return ask(settings, [Clear()], timeout)


def ask(settings: StoreSettings, messages: list[Message], timeout: float) -> Status | None:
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
                    if isinstance(answer, Status):
                        return answer
        except TimeoutError:
            raise TimeoutError(
                f"the store did not answer within {timeout:g} s: it is starting, stopped or stuck"
            ) from None
        except ConnectionError:  # it was just leaving
            pass
    return None
