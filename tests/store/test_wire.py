import contextlib
import struct

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lmcache_ascend.core.groups import ObjectExtent
from lmcache_ascend.core.keys import digest
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import (
    VERSION,
    AskStatus,
    Attach,
    CancelLease,
    Changed,
    Commit,
    Curve,
    CurvePoint,
    EngineStatus,
    Fetching,
    GroupShape,
    Held,
    Hello,
    Lookup,
    LookupReply,
    Message,
    NewObject,
    OnDevice,
    Pin,
    PinStatus,
    Prefetch,
    ProtocolError,
    Purge,
    Purged,
    Record,
    ReleaseLease,
    Report,
    Reserve,
    Shard,
    Share,
    Status,
    SwitchOff,
    TierPurged,
    TierStatus,
    Traffic,
    Unpin,
    Usage,
    Watch,
    Watched,
    Welcome,
)
from tests.store.peers import dense, hybrid, prompt

KEYS = prompt("a", 3)
fuzz = settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def decode(body):
    (message,) = wire.FrameReader(len(body)).feed(struct.pack("<I", len(body)) + body)
    return message


def session(generation=1):
    return [
        Hello("fuzzed", "model"),
        Attach(generation, 0, hybrid()),
        Reserve(1, [NewObject(KEYS[0], 0, 0), NewObject(KEYS[1], 1, 1, KEYS[0])]),
        Lookup(1, (0,), 0, KEYS, 0.5, True),
        Commit(1, True),
        OnDevice(KEYS),
        Watch([Watched(KEYS[0], 0, False, b"", True)], [Watched(KEYS[1], 1, True, b"")]),
        Report(10, {"memory": 5}, {"evicted": 5}),
        AskStatus(),
        ReleaseLease(1),
        SwitchOff("why"),
    ]


def test_messages_survive_any_cut_of_the_stream():
    messages = [*session(), LookupReply(1, 2, 3, 3, {b"shard": {0: [0]}}, ["disk"], None)]
    stream, reader = b"".join(map(wire.frame, messages)), wire.FrameReader(1000)
    assert [message for byte in stream for message in reader.feed(bytes([byte]))] == messages


def test_within_a_protocol_version_messages_only_gain_optional_fields_at_their_end():
    added = {
        Hello: ("places", "problem", "device_chunks", "device_bytes", "pid"),
        Welcome: ("recipe", "takes_hints", "takes_watches"),
        Changed: ("held", "serial"),
        NewObject: ("computed_at",),
        Report: ("device_tokens", "resumed_tokens", "near_miss_tokens"),
        EngineStatus: ("pid",),
        Status: ("models", "recent", "recent_seconds", "pins", "curves", "max_age", "tenant_quota"),
        Lookup: ("device_keys", "is_repeat", "origin", "chunk_seconds", "can_defer"),
        Reserve: ("origin",),
        Usage: ("unwritten_objects",),
        LookupReply: ("is_exclusive", "computed_at", "fresh_seconds"),
        TierStatus: (
            "can_clear",
            "unwritten_objects",
            "read_bytes_per_second",
            "is_too_slow",
            "is_readable",
            "eviction_age_seconds",
        ),
    }
    # These go only to a peer that has asked for them, or inside a field that was added.
    later = (OnDevice, Fetching, Pin, Unpin, Prefetch, Purge, Purged, TierPurged)
    later += (Traffic, PinStatus, Curve, CurvePoint, Watch, Watched, Held)
    renamed = {"NewObject": "Wanted", "extent": "cut"}  # only a message's tag is sent by name

    def fields(kind):
        if kind in later:
            return []
        names = [field for child in kind.__subclasses__() for field in fields(child)]
        new = added.get(kind, ())
        first = kind.__struct_fields__[: len(kind.__struct_fields__) - len(new)]
        assert kind.__struct_fields__ == first + new and len(kind.__struct_defaults__) >= len(new)
        is_tagged = issubclass(kind, Message)
        own = [kind.__struct_config__.tag if is_tagged else kind.__name__, *first]
        return [*(renamed.get(name, name) for name in own), *names]

    assert (VERSION, digest(" ".join(fields(Record)).encode()).hex()[:8]) == (1, "9989cfb7")


def test_fields_that_a_message_lacks_or_has_too_many_do_no_harm():
    first = ["Hello", "engine", "model", "kv_both", False, 0, []]
    later = ["Release", 1, "a later release's"]
    assert [decode(msgspec.msgpack.encode(fields)) for fields in (first, later)] == [
        Hello("engine", "model"),
        ReleaseLease(1),
    ]


def test_a_later_release_s_reasons_and_media_are_decoded():
    reply = decode(msgspec.msgpack.encode(["Found", 1, 2, 1, 1, {}, ["tape"], "a_new_reason"]))
    assert (reply.tiers, reply.miss_reason) == (["tape"], "a_new_reason")


def test_an_oversized_message_is_refused_at_its_first_four_bytes():
    with pytest.raises(ProtocolError, match="the limit is"):
        wire.FrameReader(wire.MAX_REQUEST_BYTES).feed(struct.pack("<I", wire.MAX_REQUEST_BYTES + 1))


@pytest.mark.parametrize(
    "data",
    [
        msgspec.msgpack.encode(Lookup(1, (0,), 0, [bytes(65)], 0)),
        msgspec.msgpack.encode(Lookup(1, (0,), -1, [], 0)),
        msgspec.msgpack.encode(Lookup(1, (0,), 0, [], float("nan"))),
        b"\x93\xa6Cancel\x01" + b"\x91" * 100_000,
        b"\x92\xa6Detach\xa1\xff",
        b"\xdd\xff\xff\xff\xff",
        b"\x95\xa6Lookup\x01\xdd\xff\xff\xff\xff",
    ],
    ids=["long key", "negative", "nan", "deep", "not utf-8", "endless list", "endless tuple"],
)
def test_malformed_messages_are_refused(data):
    with pytest.raises(ProtocolError):
        decode(data)


@pytest.mark.parametrize(
    "shapes",
    [
        [GroupShape(0, ObjectExtent(1), 0)],
        [GroupShape(0, ObjectExtent(0), 1)],
        [GroupShape(0, ObjectExtent(1, 0), 1)],
        [GroupShape(0, ObjectExtent(2**63), 1)],
        [GroupShape(0, ObjectExtent(1), 1)] * 2,
    ],
)
def test_a_shard_that_makes_no_sense_is_refused(local, shapes):
    peer = local().connect()
    with pytest.raises(ProtocolError):
        peer.attach(Shard(b"shard", tuple(shapes), ""))


def test_messages_out_of_place_are_refused(local):
    store = local()
    with pytest.raises(ProtocolError, match="CancelLease is out of place"):
        store.store.handle("stranger", CancelLease(1))
    for message in Hello("again", ""), Share(0, 1):
        with pytest.raises(ProtocolError):
            store.connect().send(message)


def feed(store, stream):
    """As the server does. Whatever comes, only ProtocolError may be raised."""
    with contextlib.suppress(ProtocolError):
        for message in wire.FrameReader(wire.MAX_REQUEST_BYTES).feed(stream):
            for outgoing in store.handle("fuzzed", message):
                wire.frame(outgoing.message)
    store.disconnect("fuzzed")
    store.check_integrity()
    assert store.status().leases == store.status().reservations == 0


@pytest.mark.slow
def test_damaged_bytes_cannot_harm_the_store(local):
    store = local()
    rank, good = store.rank(dense()), b"".join(map(wire.frame, session(store.store.generation)))

    @settings(fuzz, max_examples=1500)
    @given(st.lists(st.tuples(st.integers(0, len(good) - 1), st.binary(min_size=1, max_size=3))))
    def run(edits):
        stream = bytearray(good)
        for position, data in edits[:3]:
            stream[position : position + len(data)] = data
        feed(store.store, bytes(stream))

    run()
    rank.save(KEYS)
    assert rank.hit(KEYS) == (3, None)


@pytest.mark.slow
def test_well_formed_nonsense_cannot_harm_the_store(local):
    store = local()
    odd = st.sampled_from([-(2**63), -1, 0, 1, 2**31 - 1, 2**63 - 1, 2**64 - 1, None, [], b"", ""])

    def slots(value):
        for index, item in enumerate(value):
            yield value, index
            if isinstance(item, list):
                yield from slots(item)
            elif isinstance(item, dict):
                yield from ((item, key) for key in item)

    @settings(fuzz, max_examples=1500)
    @given(st.data())
    def run(data):
        messages = msgspec.msgpack.decode(msgspec.msgpack.encode(session(store.store.generation)))
        for _ in range(data.draw(st.integers(1, 2))):
            holder, key = data.draw(st.sampled_from(list(slots(messages))))
            holder[key] = data.draw(odd)
        order = [0, 1, *data.draw(st.lists(st.integers(0, len(messages) - 1), max_size=12))]
        feed(store.store, b"".join(wire.frame(messages[index]) for index in order))

    run()
