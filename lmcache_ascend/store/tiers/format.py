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
