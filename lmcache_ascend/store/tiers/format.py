"""The stored form of an object in every lower tier: its bytes, then a trailer to check them by.

The trailer comes last so that the bytes start on a page boundary, as they do in the pool.
"""

import struct

import xxhash

VERSION = 1
NAMESPACE = f"lmcache-ascend-v{VERSION}"

_MAGIC = b"LMCASCND"
_TRAILER = struct.Struct("<8sQQ32sQ")  # magic, version, size, name, XXH3-64 of the bytes
TRAILER_BYTES = _TRAILER.size
PIECE_BYTES = 512 << 10


class Checksum:
    """Of bytes that come in pieces, so that each is hashed while the CPU's cache has it."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_64()
        self._size = 0

    def update(self, data: memoryview) -> None:
        self._hash.update(data)
        self._size += len(data)

    def trailer(self, name: bytes) -> bytes:
        return _TRAILER.pack(_MAGIC, VERSION, self._size, name, self._hash.intdigest())


def trailer(name: bytes, data: memoryview) -> bytes:
    """A reader computes this too and compares. It never parses what it has read."""
    checksum = Checksum()
    checksum.update(data)
    return checksum.trailer(name)


def unpack(name: bytes, stored: memoryview, into: memoryview) -> bool:
    """Copies a stored object's bytes, and tells whether the copy is that object, intact."""
    if len(stored) != len(into) + TRAILER_BYTES:
        return False
    copy(stored[: len(into)], into)
    return stored[len(into) :] == trailer(name, into)


def copy(source: memoryview, target: memoryview) -> None:
    """In pieces, since a copy holds the GIL and lookups are waiting for it."""
    for start in range(0, len(source), PIECE_BYTES):
        piece = source[start : start + PIECE_BYTES]
        target[start : start + len(piece)] = piece
