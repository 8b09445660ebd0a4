"""What a full pool gives up, and in which order."""

import sys

import pytest

from lmcache_ascend.protocol.messages import NoOffset
from tests.store.peers import PAGE, dense, hybrid, prompt

A, B, C = (prompt(name, 8) for name in "abc")


def test_a_full_pool_accepts_every_save_at_once(local):
    rank = local(20).rank()
    for number in range(30):
        keys = prompt(number, 7)
        assert min(rank.save(keys)) >= 0
        assert rank.hit(keys) == (7, None)
    assert rank.usage().used_bytes == {"memory": 20 * PAGE}
    assert rank.hit(prompt(0, 7)) == (0, "evicted")


@pytest.mark.parametrize(
    "saves",
    [
        [range(8)],
        [range(n, n + 1) for n in range(8)],
        [range(0, 8, 2), range(1, 8, 2)],
        [range(4, 8), range(4)],
        [range(4), range(8)],
    ],
    ids=["at once", "one by one", "in turns", "tail first", "head present"],
)
def test_a_prefix_loses_its_tail_before_its_head(local, saves):
    rank = local(8).rank()
    for chunks in saves:
        rank.save(A, chunks)
    for count in range(1, 8):
        rank.save(B, [count - 1])
        assert rank.hit(A) == (8 - count, "evicted")


@pytest.mark.parametrize("use", ["hit", "save"])
def test_the_least_recently_used_prefix_goes_first(local, use):
    rank = local(16).rank()
    rank.save(A)
    rank.save(B)
    getattr(rank, use)(A)
    rank.save(C)
    assert [rank.hit(keys)[0] for keys in (A, B, C)] == [8, 0, 8]


def test_a_shared_head_outlives_the_tails_on_it(local):
    rank = local(12).rank()
    rank.save(A[:4])
    for number in range(5):
        rank.save(A[:4] + prompt(number, 4), range(4, 8))
    assert rank.hit(A[:4] + prompt(4, 4)) == (8, None)


@pytest.mark.parametrize("step", [1, 3, 20])
def test_a_prefix_longer_than_the_pool_keeps_its_head(local, step):
    rank, keys = local(8).rank(), prompt("long", 20)
    for start in range(0, 20, step):
        rank.save(keys, range(start, min(start + step, 20)))
    assert rank.hit(keys) == (8, "no_room")


def test_a_large_object_finds_room_among_small_ones(local):
    store = local(16)
    small, large = store.rank(), store.rank(dense("large", 5 * PAGE), engine="large")
    for number in range(16):
        small.save(prompt(number, 1))
    for number in range(0, 16, 2):
        small.hit(prompt(number, 1))
    assert min(large.save(A[:2])) >= 0
    assert large.hit(A[:2]) == (2, None)


def test_an_object_larger_than_the_pool_evicts_nothing(local):
    store = local(8)
    rank = store.rank()
    rank.save(A)
    assert store.rank(dense("huge", 9 * PAGE), engine="huge").save(B[:1]) == [NoOffset.NO_ROOM]
    assert rank.hit(A) == (8, None)


def test_an_unused_resume_point_goes_before_the_chunks_of_a_live_prefix(local):
    rank = local(12).rank(hybrid())
    rank.save(A, resume_points=[3, 7])
    rank.hit(A)
    rank.save(B[:2], resume_points=[])
    assert (rank.hit(A), rank.hit(A[:4])) == ((8, None), (0, "evicted"))


def test_the_work_of_a_save_and_a_lookup_does_not_grow_with_what_is_stored(local):
    def count_calls(pages):
        store = local(pages)
        rank, events = store.rank(), []
        store.store.check_integrity = lambda: None
        for number in range(pages // 8):
            rank.save(prompt(number, 8))
        sys.setprofile(lambda *event: events.append(None))
        try:
            rank.save(A)
            assert rank.hit(A) == (8, None)
        finally:
            sys.setprofile(None)
        return len(events)

    assert count_calls(1600) <= 1.1 * count_calls(16)


def test_the_memory_of_evicted_keys_is_bounded(local, monkeypatch):
    monkeypatch.setattr("lmcache_ascend.store.misses.REMEMBERED_CHUNKS", 8)
    rank = local(8).rank()
    for keys in A, B, C:
        rank.save(keys)
    assert (rank.hit(A), rank.hit(B)) == ((0, "never_seen"), (0, "evicted"))


def test_large_objects_that_displace_a_small_one_can_fill_the_pool(local):
    store = local(16)
    store.rank(dense("small"), engine="small").save(prompt("small", 1))
    large, keys = store.rank(dense("large", 4 * PAGE), engine="large"), prompt("large", 4)
    large.save(keys)
    assert large.hit(keys) == (4, None)
