"""Messages as bytes: msgpack, and on a socket a length before each."""

import struct
from typing import Any, Union

import msgspec

from lmcache_ascend.protocol.messages import Message, ProtocolError

MAX_REQUEST_BYTES = 8 << 20  # some 240,000 keys
MAX_ANSWER_BYTES = 256 << 20  # an answer has an offset for each key, group and shard
READ_BYTES = 64 << 10

_LENGTH = struct.Struct("<I")
_AnyMessage: Any = Union[tuple(Message.__subclasses__())]  # noqa: UP007
_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(_AnyMessage)


def frame(message: Message) -> bytes:
    body = _encoder.encode(message)
    return _LENGTH.pack(len(body)) + body


def _decode(data: bytearray) -> Message:
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error!a:.200}") from None


class FrameReader:
    """Turns a stream, in whatever pieces it arrives, back into messages."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """The messages that these bytes complete. After a ProtocolError, close the connection."""
        buffer = self._buffer
        buffer += data
        messages, start = [], 0
        while len(buffer) - start >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer, start)
            if length > self._max_bytes:
                raise ProtocolError(f"a message of {length} bytes; the limit is {self._max_bytes}")
            end = start + _LENGTH.size + length
            if end > len(buffer):
                break
            messages.append(_decode(buffer[start + _LENGTH.size : end]))
            start = end
        del buffer[:start]
        return messages
