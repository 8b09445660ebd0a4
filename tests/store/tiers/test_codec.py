"""An object's compressed form, with no tier."""

import dataclasses
import os
import struct
import tracemalloc

import pytest
import xxhash
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from lmcache_ascend.store.tiers import codec, format
from tests.store.tiers.compressible import kv, stored
from tests.store.tiers.remote.objects import DAMAGED, INTACT, MIB, blank, damaged

TRAILER = format.TRAILER_2_BYTES


def holding(data):
    return dataclasses.replace(kv(0), data=memoryview(data))


def unpacked(stored_form, item):
    (into,) = blank([item])
    result = format.unpack(memoryview(stored_form), into)
    assert result is not INTACT or (bytes(into.data), into.computed_at) == (bytes(item.data), 7)
    return result


def sealed(body, item):
    """With right checksums, so that only the codec can refuse it."""
    return stored(dataclasses.replace(item, data=memoryview(body), plain_size=len(item.data)))


def laid_out(*planes):
    return b"".join(planes) + struct.pack(f"<{len(planes)}I", *map(len, planes))


@pytest.mark.parametrize(
    ("dtype", "ratio"), [("bfloat16", 1.4), ("float16", 1.1), ("float32", 1.05), ("int8", 1.15)]
)
@pytest.mark.parametrize("size", [16 << 10, MIB, 2 * MIB + 2])
def test_each_type_shrinks_and_comes_back(dtype, ratio, size):
    item = kv(size, dtype)  # read-only, so the pool's copy cannot be changed
    smaller = format.compressed(item)
    assert size / len(smaller.data) > ratio
    assert unpacked(stored(smaller), item) is INTACT


@pytest.mark.parametrize(
    "item",
    [
        holding(os.urandom(MIB + 2)),
        holding(b"\0"),
        holding(bytes(8)),
        kv(4097),
        kv(4096, owner=b""),
    ],
    ids=["random", "a marker", "tiny", "odd", "format 1"],
)
def test_what_cannot_shrink_stays_plain(item):
    assert format.compressed(item) is item


@pytest.mark.parametrize("kinds", ["rz", "zr", "rrz", "zrk", "krz"])
def test_no_piece_overwrites_another_as_it_is_decompressed_in_place(kinds):
    pieces = {"r": os.urandom(MIB), "z": bytes(MIB), "k": bytes(kv(MIB).data)}
    item = holding(b"".join(pieces[kind] for kind in kinds)[:-1000])
    smaller = format.compressed(item)
    assert smaller.plain_size
    assert unpacked(stored(smaller), item) is INTACT


def test_the_trailer_may_lie_in_the_pool_beyond_it_or_across_its_end():
    places = set()
    for zeros in range(0, 1200, 50):
        item = holding(os.urandom(4096 - zeros) + bytes(zeros))
        whole, (into,) = stored(format.compressed(item)), blank([item])
        head, overflow = whole[:4096], whole[4096:].ljust(TRAILER, b"x")
        into.data[: len(head)] = head
        assert format.unpack_in_place(into, len(whole), overflow) is INTACT
        assert into.data == item.data
        assert format.unpack_in_place(into, 4096 + TRAILER + 1, overflow) is DAMAGED
        places.add((len(whole) > 4096, len(whole) == 4096 + TRAILER))
    assert places == {(False, False), (True, False), (True, True)}


def test_the_layout_is_the_manual_s():
    """Later releases must still read this."""
    low, high = os.urandom(MIB // 2 + 50), bytes([0x3F]) * (MIB // 2 + 50)
    data = bytearray(MIB + 100)
    data[0::2], data[1::2] = low, high
    frames = zstandard.compress(high[:-50]), zstandard.compress(high[-50:])
    body, item = laid_out(low[:-50], frames[0], low[-50:], frames[1]), holding(data)
    trailer = sealed(body, item)[-TRAILER:]
    numbers = [struct.unpack_from("<Q", trailer, offset)[0] for offset in (16, 56, 96, 104)]
    assert numbers == [len(data), xxhash.xxh3_64_intdigest(body), len(body), 1]
    assert unpacked(body + trailer, item) is INTACT


def test_damage_is_found():
    item = kv(4096)
    good = stored(format.compressed(item))
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    assert {unpacked(bad, item) for bad in damaged(good) + flipped} == {DAMAGED}
    assert unpacked(good, kv(4096)) is DAMAGED  # another object's


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, 900), st.integers(0, 9), st.binary(max_size=9))
def test_the_codec_raises_nothing_whatever_it_is_given(start, length, patch):
    item = kv(1024)
    body = bytes(format.compressed(item).data)
    wrong = sealed(body[:start] + patch + body[start + length :], item)
    assert format.unpack(memoryview(wrong), *blank([item])) in (INTACT, DAMAGED)


def test_no_stated_size_makes_the_reader_allocate():
    size, zeros = 4 * MIB, bytes(16 * MIB)
    item, good = kv(size), zstandard.compress(zeros[: codec.PIECE_BYTES // 2])
    frames = [
        zstandard.compress(zeros),
        zstandard.ZstdCompressor(write_content_size=False).compress(zeros),
        zstandard.compress(zeros[:100]),
        good[:-1],
        b"",
    ]
    bodies = [laid_out(*[good] * 7, frame) for frame in frames]
    bodies += [b"", b"\xff" * 32, laid_out(good, good), laid_out(zeros[:MIB], *[good] * 7)]
    forms = [sealed(body, item) for body in bodies] + [stored(format.compressed(item))]
    (into,) = blank([item])
    tracemalloc.start()
    try:
        results = [format.unpack(memoryview(form), into) for form in forms]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert results == [DAMAGED] * len(bodies) + [INTACT]
    assert peak < size / 2
