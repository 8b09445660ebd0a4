"""The stored form of an object in every lower tier: its bytes, then a trailer to check them by.

The trailer comes last so that the bytes start on a page boundary, as they do in the pool.
An object whose name begins with an owner has format 2. One with no owner has format 1, which the
first release wrote. Only format 2 can be compressed. docs/tiers.md has both layouts.

A stored object is never larger than its plain form, so a tier can always read it into the pool,
and `check` decompresses it there.
"""

import dataclasses
import struct
from typing import NamedTuple

import xxhash

from lmcache_ascend.core.keys import MODEL_BYTES, OWNER_BYTES
from lmcache_ascend.store.tiers.base import Item, ReadResult

NAMESPACE_1, NAMESPACE_2 = "lmcache-ascend-v1", "lmcache-ascend-v2"

_MAGIC = b"LMCASCND"
_DIGEST_BYTES = 32
_LABEL_BYTES = 104
_PLAIN, _ZSTD_PLANES = 0, 1  # the codecs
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
    if (fields := _sealed_fields(found)) is None:
        return None
    return Provenance(fields.computed_at, fields.model.rstrip(b"\0").decode(errors="ignore"))


def has_owner(name: bytes) -> bool:
    return len(name) > _DIGEST_BYTES


def trailer_bytes(name: bytes) -> int:
    return TRAILER_2_BYTES if has_owner(name) else _TRAILER_1.size


def compressed(item: Item) -> Item:
    """The item to write in place of this one: a smaller copy outside the pool, or else itself."""
    from lmcache_ascend.store.tiers import codec  # late, as numpy is in `copy`

    if has_owner(item.name) and (data := codec.compress(item.data)):
        return dataclasses.replace(item, data=data, plain_size=len(item.data))
    return item


def trailer(item: Item) -> bytes:
    """What a tier stores after the item's `data`."""
    identity, checksum = _identity(item), xxhash.xxh3_64_intdigest(item.data)
    if not has_owner(item.name):
        return _TRAILER_1.pack(*identity, checksum)
    owner, codec = item.name[:-_DIGEST_BYTES], _ZSTD_PLANES if item.plain_size else _PLAIN
    label = _label(item.model)
    fields = _FIELDS_2.pack(
        *_Fields(*identity, checksum, owner, item.computed_at, len(item.data), codec, label)
    )
    return fields + _seal(fields)


def is_stored_form(item: Item, stored_size: int, found: bytes) -> bool:
    """Whether `found` is the format 2 trailer of this object, plain or compressed."""
    fields = _fields_of(item, stored_size, found)
    return fields is not None and fields.codec in (_PLAIN, _ZSTD_PLANES)


def check(item: Item, stored_size: int, checksum: int | None, found: bytes) -> ReadResult:
    """Judges an object of `stored_size` bytes and the trailer `found`, and completes the item.

    The tier has read those bytes to the start of `item.data`. `checksum` is their XXH3-64, or None
    if they would not fit. An intact item is decompressed in place, and gets its `computed_at`.
    """
    if not has_owner(item.name):
        is_whole = stored_size == len(item.data) and len(found) == _TRAILER_1.size
        is_intact = is_whole and _TRAILER_1.unpack(found) == (*_identity(item), checksum)
        return ReadResult.INTACT if is_intact else ReadResult.DAMAGED
    if (fields := _fields_of(item, stored_size, found)) is None:
        return ReadResult.DAMAGED
    if fields.codec not in (_PLAIN, _ZSTD_PLANES):
        return ReadResult.MISSING  # a later release can read it, so it must not be deleted
    if fields.checksum != checksum or not _make_plain(item.data, fields):
        return ReadResult.DAMAGED
    item.computed_at = fields.computed_at
    return ReadResult.INTACT


def unpack(stored: memoryview, item: Item) -> ReadResult:
    """Fills `item.data` from a stored object, plain or compressed, and tells if that is intact."""
    copy(stored[: len(item.data)], item.data)
    return unpack_in_place(item, len(stored), stored[len(item.data) :])


def unpack_in_place(item: Item, length: int, overflow: bytes | memoryview) -> ReadResult:
    """As `unpack`, for a stored object of `length` bytes, trailer included, that is in place.

    The tier has filled `item.data` as far as the object goes, and read the rest to the start of
    `overflow`, for which `trailer_bytes` is enough. So a compressed object may leave its trailer,
    or a part of it, in `item.data`.
    """
    size, room = max(0, length - trailer_bytes(item.name)), len(item.data)
    found = bytes(item.data[size:length]) + overflow[max(0, size - room) : max(0, length - room)]
    checksum = xxhash.xxh3_64_intdigest(item.data[:size]) if size <= room else None
    return check(item, size, checksum, found)


def copy(source: memoryview, target: memoryview) -> None:
    """Through numpy, which lets go of the GIL that lookups are waiting for."""
    import numpy as np  # late, since a store listens before it imports anything heavy

    np.frombuffer(target, np.uint8)[: len(source)] = np.frombuffer(source, np.uint8)


def _identity(item: Item) -> tuple[bytes, int, int, bytes]:
    """The first four fields of the item's trailer."""
    version = 2 if has_owner(item.name) else 1
    return _MAGIC, version, item.plain_size or len(item.data), item.name[-_DIGEST_BYTES:]


def _sealed_fields(found: bytes) -> _Fields | None:
    if len(found) != TRAILER_2_BYTES or found[_FIELDS_2.size :] != _seal(found[: _FIELDS_2.size]):
        return None
    return _Fields(*_FIELDS_2.unpack_from(found))


def _fields_of(item: Item, stored_size: int, found: bytes) -> _Fields | None:
    """None unless `found` is an intact trailer of this object, after `stored_size` bytes."""
    expected = (*_identity(item), item.name[:-_DIGEST_BYTES], stored_size)
    fields = _sealed_fields(found)
    is_own = fields and (*fields[:4], fields.owner, fields.stored_size) == expected
    return fields if is_own else None


def _make_plain(data: memoryview, fields: _Fields) -> bool:
    """Returns whether `data` now holds the object's own bytes."""
    if fields.codec == _PLAIN:
        return fields.stored_size == fields.size
    from lmcache_ascend.store.tiers import codec  # late, as numpy is in `copy`

    try:
        codec.decompress_in_place(data, fields.stored_size)
    except ValueError:
        return False
    return True


def _label(model: str) -> bytes:
    return model.encode(errors="replace")[-_LABEL_BYTES:]


def _seal(fields: bytes) -> bytes:
    return xxhash.xxh3_64_intdigest(fields).to_bytes(_SEAL_BYTES, "little")
