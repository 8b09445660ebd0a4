import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmcache_ascend.core.groups import Chunking, Group, Retention
from lmcache_ascend.core.keys import Inputs, KeyChain
from lmcache_ascend.core.tracker import OFFER_SECONDS, Ask, GiveBack, Subject, Tracker
from lmcache_ascend.core.transfers import Hit, Part

TABLE = list(range(10, 30))
PLACES = {1: {b"shard": {0: [0]}}}


def tracker_with(num_tokens=30, groups=(Group(4),), **fields):  # noqa: B008
    tracker = Tracker(Chunking.of(groups, 8))
    tracker.track("a", Subject(list(range(num_tokens)), KeyChain(b"", Inputs(), 8), **fields))
    return tracker


def offer(tracker, end_chunk, local_tokens=0):
    assert tracker.match("a", local_tokens, 0) is None
    ask = tracker.errands.pop()
    tiers = ["memory"] * (end_chunk - ask.first_chunk)
    tracker.found(ask.lease, Hit(end_chunk, end_chunk, PLACES, tiers, "evicted"))
    return tracker.match("a", local_tokens, 0)


@pytest.mark.parametrize(("num_tokens", "chunks"), [(1, 0), (6, 0), (8, 0), (9, 1), (16, 1)])
def test_a_hit_leaves_a_token_to_compute(num_tokens, chunks):
    tracker = tracker_with(num_tokens)
    assert tracker.match("a", 0, 0) == (None if chunks else 0)
    assert sum(len(ask.keys) for ask in tracker.errands) == chunks


def test_asking_again_takes_no_second_lease():
    tracker = tracker_with()
    assert offer(tracker, 3) == tracker.match("a", 0, 1) == 24
    assert tracker.match("a", 12, 2) == 12
    assert tracker.errands == []


def test_a_device_hit_that_shrinks_is_looked_up_afresh():
    tracker = tracker_with()
    offer(tracker, 3, local_tokens=16)
    assert tracker.match("a", 0, 1) is None
    assert [type(errand) for errand in tracker.errands] == [GiveBack, Ask]


def test_a_load_skips_the_blocks_that_the_device_has():
    tracker = tracker_with()
    tracker.allocated("a", [TABLE], offer(tracker, 3, local_tokens=12))
    (load,) = tracker.loads
    assert load.parts == [Part(0, 0, 1, [13]), Part(0, 1, 0, [14, 15])]
    assert tracker.errands == []


def test_a_window_group_loads_its_tail_and_never_the_null_block():
    tracker = tracker_with(groups=[Group(4), Group(4, Retention.WINDOW, 12)])
    tracker.allocated("a", [TABLE, [0, 0, 0, 0, 41, 42]], offer(tracker, 3))
    assert tracker.loads[0].parts[3:] == [Part(1, 0, 1, [41, 42])]


def test_a_trimmed_offer_loads_its_head_unless_it_needs_a_resume_point():
    dense = tracker_with()
    windowed = tracker_with(groups=[Group(4), Group(4, Retention.WINDOW, 8)])
    for tracker in dense, windowed:
        offer(tracker, 3)
        tracker.allocated("a", [TABLE, TABLE], 12)
    assert dense.loads[0].places == PLACES
    assert dense.loads[0].parts == [Part(0, 0, 0, [10, 11]), Part(0, 1, 0, [12])]
    assert (windowed.loads[0].places, windowed.errands) == ({}, [GiveBack(0)])


def test_an_offer_that_nobody_asks_about_expires():
    tracker = tracker_with()
    offer(tracker, 3)
    tracker.expire(OFFER_SECONDS)
    assert tracker.errands == []
    tracker.expire(OFFER_SECONDS + 1)
    assert tracker.errands == [GiveBack(0)]


def test_a_request_whose_load_failed_is_recomputed():
    tracker = tracker_with()
    tracker.allocated("a", [TABLE], offer(tracker, 3))
    assert tracker.match("a", 0, 1) == 0


def test_every_token_is_a_hit_or_a_miss_with_its_reason():
    tracker = tracker_with(num_tokens=45, hit_limit=33)
    tracker.allocated("a", [TABLE], offer(tracker, 3, local_tokens=4))
    assert tracker.counts == {
        ("asked_tokens", ""): 41,
        ("hit_tokens", "memory"): 20,
        ("missed_tokens", "evicted"): 8,
        ("missed_tokens", "bypassed"): 8,
        ("missed_tokens", "partial_chunk"): 5,
    }


def test_a_request_saves_though_no_allocation_was_announced():
    tracker = tracker_with()
    offer(tracker, 0)
    tracker.admitted("a", [TABLE], 0)
    tracker.advance([("a", 0, None)], {"a": 30})
    assert [item[-1] for item in tracker.saves[0][1]] == [[10, 11], [12, 13], [14, 15]]


def test_what_another_connector_loads_within_the_step_is_not_saved():
    tracker = tracker_with()
    offer(tracker, 0)
    tracker.admitted("a", [TABLE], 16)
    tracker.advance([("a", 16, None)], {"a": 14})
    assert tracker.saves == []


EVENTS = st.sampled_from(["track", "match", "found", "take", "decline", "run", "expire", "finish"])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(EVENTS, st.integers(0, 3)), max_size=25))
def test_in_any_order_of_events_each_lease_is_loaded_or_given_back_once(events):
    tracker, offered, leased = tracker_with(), 0, set()
    for event, n in [*events, ("finish", 0)]:
        asks = [errand for errand in tracker.errands if isinstance(errand, Ask)]
        if event == "track":
            tracker.track("a", Subject(list(range(30)), KeyChain(b"", Inputs(), 8)))
        elif event == "match":
            offered = tracker.match("a", 4 * n, 0) or 0
        elif event == "found" and asks and asks[-1].lease not in leased:
            leased.add(asks[-1].lease)
            tracker.found(asks[-1].lease, Hit(3, 3, PLACES))
        elif event in ("take", "decline"):
            tracker.allocated("a", [TABLE], offered if event == "take" else 0)
        elif event == "run":
            tracker.admitted("a", [TABLE], 0)
            tracker.advance([("a", 0, None)], {"a": 30})
        elif event == "expire":
            tracker.expire(100)
        elif event == "finish":
            tracker.finish("a")
    asked = [errand.lease for errand in tracker.errands if isinstance(errand, Ask)]
    ended = [errand.lease for errand in tracker.errands if isinstance(errand, GiveBack)]
    ended += [load.lease for load in tracker.loads if load.places]
    assert sorted(ended) == asked
    assert len(tracker) == 0
