"""The stored form of an object in every lower tier: its bytes, then a trailer to check them by.

The trailer comes last so that the bytes start on a page boundary, as they do in the pool.
An object whose name begins with an owner has format 2. One with no owner has format 1, which the
first release wrote. docs/tiers.md has both layouts.
"""

import struct
from typing import NamedTuple

import xxhash

from lmcache_ascend.core.keys import MODEL_BYTES, OWNER_BYTES
from lmcache_ascend.store.tiers.base import Item, ReadResult

NAMESPACE_1, NAMESPACE_2 = "lmcache-ascend-v1", "lmcache-ascend-v2"

_MAGIC = b"LMCASCND"
_DIGEST_BYTES = 32
_LABEL_BYTES = 104
_PLAIN = 0  # the only codec so far
_TRAILER_1 = struct.Struct("<8sQQ32sQ")
_FIELDS_2 = struct.Struct(f"{_TRAILER_1.format}{OWNER_BYTES}sQQQ{_LABEL_BYTES}s32x")
_SEAL_BYTES = 8  # a checksum of `_FIELDS_2`, with its unused bytes
TRAILER_2_BYTES = _FIELDS_2.size + _SEAL_BYTES


class _Fields(NamedTuple):
    """Format 1 has the first five."""

    magic: bytes
    version: int
    size: int
    digest: bytes
    checksum: int  # of the stored bytes
    owner: bytes
    computed_at: int
    stored_size: int
    codec: int
    model: bytes


class NameParts(NamedTuple):
    """A name in hex. In format 1, `model` and `tenant` are empty."""

    model: str
    tenant: str
    digest: str

    @classmethod
    def of(cls, name: bytes) -> "NameParts":
        owner, digest = name[:-_DIGEST_BYTES], name[-_DIGEST_BYTES:]
        return cls(owner[:MODEL_BYTES].hex(), owner[MODEL_BYTES:].hex(), digest.hex())


class Provenance(NamedTuple):
    computed_at: int
    model: str  # the served name, as `label_of` cuts it


def label_of(model: str) -> str:
    """What a trailer keeps of a served name."""
    return _label(model).decode(errors="ignore")


def provenance(found: bytes) -> Provenance | None:
    """Reads an object's last `TRAILER_2_BYTES`. None unless they are an intact trailer."""
    if len(found) != TRAILER_2_BYTES or found[_FIELDS_2.size :] != _seal(found[: _FIELDS_2.size]):
        return None
    fields = _Fields(*_FIELDS_2.unpack_from(found))
    return Provenance(fields.computed_at, fields.model.rstrip(b"\0").decode(errors="ignore"))


def has_owner(name: bytes) -> bool:
    return len(name) > _DIGEST_BYTES


def trailer_bytes(name: bytes) -> int:
    return TRAILER_2_BYTES if has_owner(name) else _TRAILER_1.size


def trailer(item: Item) -> bytes:
    """What a tier stores after the item's `data`."""
    size, owner, digest = len(item.data), item.name[:-_DIGEST_BYTES], item.name[-_DIGEST_BYTES:]
    checksum = xxhash.xxh3_64_intdigest(item.data)
    if not owner:
        return _TRAILER_1.pack(_MAGIC, 1, size, digest, checksum)
    label = _label(item.model)
    fields = _FIELDS_2.pack(
        *_Fields(_MAGIC, 2, size, digest, checksum, owner, item.computed_at, size, _PLAIN, label)
    )
    return fields + _seal(fields)


def check(item: Item, stored_size: int, checksum: int | None, found: bytes) -> ReadResult:
    """Judges an object of `stored_size` bytes and the trailer `found`, and sets `computed_at`.

    `checksum` is the XXH3-64 of what was read into `item.data`, or None if that would not fit.
    """
    size, owner, digest = len(item.data), item.name[:-_DIGEST_BYTES], item.name[-_DIGEST_BYTES:]
    if len(found) != trailer_bytes(item.name):
        return ReadResult.DAMAGED
    if not owner:
        is_intact = _TRAILER_1.unpack(found) == (_MAGIC, 1, size, digest, checksum)
        return ReadResult.INTACT if is_intact else ReadResult.DAMAGED
    fields = _Fields(*_FIELDS_2.unpack_from(found))
    is_sealed = found[_FIELDS_2.size :] == _seal(found[: _FIELDS_2.size])
    identity = (*fields[:4], fields.owner, fields.stored_size)
    if not is_sealed or identity != (_MAGIC, 2, size, digest, owner, stored_size):
        return ReadResult.DAMAGED
    if fields.codec != _PLAIN:
        return ReadResult.MISSING  # a later release can read it, so it must not be deleted
    if fields.checksum != checksum:
        return ReadResult.DAMAGED
    item.computed_at = fields.computed_at
    return ReadResult.INTACT


def unpack(stored: memoryview, item: Item) -> ReadResult:
    """Copies a stored object's bytes to `item.data`, and tells whether the copy is intact."""
    size, checksum = max(0, len(stored) - trailer_bytes(item.name)), None
    if size == len(item.data):
        copy(stored[:size], item.data)
        checksum = xxhash.xxh3_64_intdigest(item.data)
    return check(item, size, checksum, bytes(stored[size:]))


def copy(source: memoryview, target: memoryview) -> None:
    """Through numpy, which lets go of the GIL that lookups are waiting for."""
    import numpy as np  # late, since a store listens before it imports anything heavy

    np.frombuffer(target, np.uint8)[: len(source)] = np.frombuffer(source, np.uint8)


def _label(model: str) -> bytes:
    return model.encode(errors="replace")[-_LABEL_BYTES:]


def _seal(fields: bytes) -> bytes:
    return xxhash.xxh3_64_intdigest(fields).to_bytes(_SEAL_BYTES, "little")
