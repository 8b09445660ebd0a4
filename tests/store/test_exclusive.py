"""When a store asks for `OnDevice`, and what it then evicts."""

import pytest

from lmcache_ascend.protocol.messages import OnDevice
from tests.store.peers import prompt

OLD, HELD, NEW = (prompt(name, 4) for name in ("old", "held", "new"))


def full(store, device_chunks=8):
    """An engine that has made the store evict, and whose OLD and HELD fill the pool."""
    engine = store.rank(device_chunks=device_chunks)
    for keys in prompt("first", 4), OLD, HELD:
        engine.save(keys)
    return engine


def survivors(engine):
    engine.save(NEW)
    return [engine.hit(keys)[0] for keys in (OLD, HELD)]


def test_what_the_device_holds_is_evicted_first(local):
    store = local(8)
    store.connect(engine="a tool with no rank")
    engine = full(store)
    assert engine.load(prompt("other", 1)).is_exclusive
    engine.send(OnDevice(HELD))
    assert survivors(engine) == [4, 0]


def test_a_second_save_takes_the_mark_off(local):
    engine = full(local(8))
    engine.send(OnDevice(HELD))
    engine.save(HELD)
    assert survivors(engine) == [0, 4]


def test_a_lease_outranks_the_mark(local):
    engine = full(local(8))
    leased = engine.lease(HELD)
    engine.send(OnDevice(HELD))
    assert survivors(engine) == [0, 4]
    engine.verify(leased, HELD)


def test_a_head_that_the_device_holds_stays_for_a_tail_that_it_does_not(local):
    engine = full(local(8))
    engine.send(OnDevice(HELD[:2]))
    assert survivors(engine) == [0, 4]


def test_the_marks_go_when_another_engine_joins(local):
    store = local(8)
    engine = full(store)
    engine.send(OnDevice(HELD))
    store.rank(engine="other")
    assert not engine.load(prompt("other", 1)).is_exclusive
    assert survivors(engine) == [0, 4]


def test_the_marks_go_with_their_engine(local):
    store = local(8)
    engine = full(store)
    engine.send(OnDevice(HELD))
    engine.close()
    assert survivors(store.rank(engine="next")) == [0, 4]


@pytest.mark.parametrize(
    ("pages", "settings", "device_chunks"),
    [(64, {}, 64), (8, {"eviction_policy": "lru"}, 8), (8, {}, 1), (8, {}, 0)],
    ids=["pool not full", "another policy", "small device", "engine cannot"],
)
def test_otherwise_the_store_does_not_ask(local, pages, settings, device_chunks):
    engine = full(local(pages, **settings), device_chunks)
    assert not engine.load(OLD).is_exclusive
