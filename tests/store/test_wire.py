import contextlib
import struct

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lmcache_ascend.core.groups import Cut
from lmcache_ascend.core.keys import digest
from lmcache_ascend.store import protocol as p
from lmcache_ascend.store import wire
from tests.store.peers import dense, hybrid, prompt

KEYS = prompt("a", 3)
fuzz = settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def session(generation=1):
    return [
        p.Hello("fuzzed", "model"),
        p.Attach(generation, 0, hybrid()),
        p.Reserve(1, [p.Wanted(KEYS[0], 0, 0), p.Wanted(KEYS[1], 1, 1, KEYS[0])]),
        p.Lookup(1, (0,), 0, KEYS, 0.5, True),
        p.Commit(1, True),
        p.Report(10, {"memory": 5}, {"evicted": 5}),
        p.AskStatus(),
        p.Release(1),
        p.Detach("why"),
    ]


def test_messages_survive_a_relay_and_any_cut_of_the_stream():
    messages = [*session(), p.Found(1, 2, 3, 3, {b"shard": {0: [0]}}, ["disk"], None)]
    assert wire.decode(wire.encode(messages)) == messages
    stream, reader = b"".join(map(wire.frame, messages)), wire.FrameReader(1000)
    assert [message for byte in stream for message in reader.feed(bytes([byte]))] == messages


def test_a_change_to_the_messages_comes_with_a_new_protocol_version():
    def fields(kind):
        names = [field for child in kind.__subclasses__() for field in fields(child)]
        return [kind.__name__, *kind.__struct_fields__, *names]

    assert (p.VERSION, digest(" ".join(fields(p.Record)).encode()).hex()[:8]) == (1, "9989cfb7")


def test_an_oversized_message_is_refused_at_its_first_four_bytes():
    with pytest.raises(p.ProtocolError, match="the limit is"):
        wire.FrameReader(wire.MAX_REQUEST_BYTES).feed(struct.pack("<I", wire.MAX_REQUEST_BYTES + 1))


@pytest.mark.parametrize(
    "data",
    [
        wire.encode([p.Lookup(1, (0,), 0, [bytes(65)], 0)]),
        wire.encode([p.Lookup(1, (0,), -1, [], 0)]),
        wire.encode([p.Lookup(1, (0,), 0, [], float("nan"))]),
        b"\x91\x93\xa6Cancel\x01" + b"\x91" * 100_000,
        b"\x91\x92\xa6Detach\xa1\xff",
        b"\xdd\xff\xff\xff\xff",
        b"\x91\x95\xa6Lookup\x01\xdd\xff\xff\xff\xff",
    ],
    ids=["long key", "negative", "nan", "deep", "not utf-8", "endless list", "endless tuple"],
)
def test_malformed_messages_are_refused(data):
    with pytest.raises(p.ProtocolError):
        wire.decode(data)


@pytest.mark.parametrize(
    "shapes",
    [
        [p.GroupShape(0, Cut(1), 0)],
        [p.GroupShape(0, Cut(0), 1)],
        [p.GroupShape(0, Cut(1, 0), 1)],
        [p.GroupShape(0, Cut(2**63), 1)],
        [p.GroupShape(0, Cut(1), 1)] * 2,
    ],
)
def test_a_shard_that_makes_no_sense_is_refused(local, shapes):
    peer = local().connect()
    with pytest.raises(p.ProtocolError):
        peer.attach(p.Shard(b"shard", tuple(shapes), ""))


def test_messages_out_of_place_are_refused(local):
    store = local()
    with pytest.raises(p.ProtocolError, match="Cancel is out of place"):
        store.store.handle("stranger", p.Cancel(1))
    for message in p.Hello("again", ""), p.Turn(0, 1):
        with pytest.raises(p.ProtocolError):
            store.connect().send(message)


def feed(store, stream):
    """As the server does. Whatever comes, only ProtocolError may be raised."""
    with contextlib.suppress(p.ProtocolError):
        for message in wire.FrameReader(wire.MAX_REQUEST_BYTES).feed(stream):
            for _, answer in store.handle("fuzzed", message):
                wire.frame(answer)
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
        messages = msgspec.msgpack.decode(wire.encode(session(store.store.generation)))
        for _ in range(data.draw(st.integers(1, 2))):
            holder, key = data.draw(st.sampled_from(list(slots(messages))))
            holder[key] = data.draw(odd)
        order = [0, 1, *data.draw(st.lists(st.integers(0, len(messages) - 1), max_size=12))]
        feed(store.store, b"".join(wire.frame(messages[index]) for index in order))

    run()
