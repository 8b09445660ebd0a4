import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmcache_ascend.core.actions import (
    CancelLookup,
    DeviceHit,
    LookupResult,
    StartLookup,
    TokenCounts,
    TrackedRequest,
)
from lmcache_ascend.core.groups import Chunking, Group, Retention
from lmcache_ascend.core.keys import Inputs, KeyChain
from lmcache_ascend.core.tracker import OFFER_SECONDS, Tracker
from lmcache_ascend.core.transfers import Load, ObjectToLoad

TABLE = list(range(10, 30))
OFFSETS = {1: {b"shard": {0: [0]}}}


def request(num_tokens=30, **fields):
    return TrackedRequest(list(range(num_tokens)), KeyChain(b"", Inputs(), 8), **fields)


def tracker_with(num_tokens=30, groups=(Group(4),), **fields):  # noqa: B008
    tracker = Tracker(Chunking.of(groups, 8))
    tracker.track("a", request(num_tokens, **fields))
    return tracker


def offer(tracker, end_chunk, local_tokens=0, media=None):
    (lookup,) = tracker.ask("a", local_tokens, 0)
    assert tracker.offer("a") is None
    media = media or ["memory"] * (end_chunk - lookup.first_chunk)
    tracker.found(LookupResult(lookup.lease, end_chunk, end_chunk, OFFSETS, media, "evicted"))
    return tracker.offer("a")


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


@pytest.mark.parametrize(("num_tokens", "chunks"), [(1, 0), (6, 0), (8, 0), (9, 1), (16, 1)])
def test_a_hit_leaves_a_token_to_compute(num_tokens, chunks):
    tracker = tracker_with(num_tokens)
    assert sum(len(lookup.keys) for lookup in tracker.ask("a", 0, 0)) == chunks
    assert tracker.offer("a") == (None if chunks else 0)


@pytest.mark.parametrize("hit_limit", [-9, 0, 7])
def test_a_limit_below_one_chunk_asks_no_store(hit_limit):
    tracker = tracker_with(hit_limit=hit_limit)
    assert (tracker.ask("a", 0, 0), tracker.offer("a")) == ([], 0)


def test_a_transferred_request_is_looked_up_and_counted_only_after_a_preemption():
    tracker = tracker_with(is_transferred=True)
    (used,) = tracker.ask("a", 8, 0)
    assert (type(used), len(used.keys)) == (DeviceHit, 3)
    assert (tracker.ask("a", 0, 0), tracker.offer("a")) == ([], 0)
    assert tracker.allocated("a", (), 0) == [TokenCounts(0, {}, {})]
    tracker.advance([], {})
    tracker.admitted("a", [TABLE], 29)
    (save,) = tracker.advance([("a", 29, None)], {"a": 1})
    assert [each.chunk for each in save.objects] == [0, 1, 2]
    assert offer(tracker, 3) == 24


def test_asking_again_takes_no_second_lease():
    tracker = tracker_with()
    assert offer(tracker, 3) == 24
    assert (tracker.ask("a", 0, 1), tracker.offer("a")) == ([], 24)
    assert (tracker.ask("a", 12, 2), tracker.offer("a")) == ([], 12)


@pytest.mark.parametrize("is_final", [True, False])
def test_an_answer_that_is_not_final_is_asked_for_again_while_the_request_waits(is_final):
    tracker, steps = tracker_with(), []
    for step in range(40):
        for lookup in only(StartLookup, tracker.ask("a", 0, 0)):
            steps.append(step)
            tracker.found(LookupResult(lookup.lease, 1, 1, OFFSETS, ["disk"], "no_room", is_final))
        assert tracker.offer("a") == 8
        tracker.advance([], {})
    assert steps == ([0] if is_final else [0, 2, 6, 14, 30])
    assert tracker.first_open_lease == len(steps) - 1


def test_a_device_hit_that_shrinks_is_looked_up_afresh():
    tracker = tracker_with()
    offer(tracker, 3, local_tokens=16)
    assert [type(action) for action in tracker.ask("a", 0, 1)] == [CancelLookup, StartLookup]
    assert tracker.offer("a") is None


def test_a_lookup_names_the_chunks_on_the_device_and_says_if_it_is_a_repeat():
    tracker, keys = tracker_with(), request().chain.keys(range(30), 0, 3)
    assert tracker.ask("a", 20, 0) == [StartLookup(0, 2, keys[2:], False, keys[:2], False)]
    assert tracker.ask("a", 8, 0)[-1] == StartLookup(1, 1, keys[1:], False, keys[:1], True)


def test_a_whole_hit_on_the_device_is_told_once_and_not_waited_for():
    tracker = tracker_with()
    assert tracker.ask("a", 28, 0) == [DeviceHit(request().chain.keys(range(30), 0, 3))]
    assert (tracker.offer("a"), tracker.first_open_lease) == (0, 0)
    tracker.admitted("a", [TABLE], 28)
    assert tracker.ask("a", 28, 1) == []


def test_a_load_skips_the_blocks_that_the_device_has():
    tracker = tracker_with()
    load, _ = tracker.allocated("a", [TABLE], offer(tracker, 3, local_tokens=12))
    assert load.objects == [ObjectToLoad(0, 0, 1, [13]), ObjectToLoad(0, 1, 0, [14, 15])]


def test_a_window_group_loads_its_tail_and_never_the_null_block():
    tracker = tracker_with(groups=[Group(4), Group(4, Retention.WINDOW, 12)])
    load, _ = tracker.allocated("a", [TABLE, [0, 0, 0, 0, 41, 42]], offer(tracker, 3))
    assert load.objects[3:] == [ObjectToLoad(1, 0, 1, [41, 42])]


def test_a_trimmed_offer_loads_its_head():
    tracker = tracker_with()
    offer(tracker, 3)
    load, _ = tracker.allocated("a", [TABLE], 12)
    assert load.offsets == OFFSETS
    assert load.objects == [ObjectToLoad(0, 0, 0, [10, 11]), ObjectToLoad(0, 1, 0, [12])]


def test_a_trimmed_offer_fails_if_it_needs_a_resume_point():
    tracker = tracker_with(groups=[Group(4), Group(4, Retention.WINDOW, 8)])
    offer(tracker, 3)
    load, cancel, _ = tracker.allocated("a", [TABLE, TABLE], 12)
    assert (load.lease, load.offsets, cancel) == (None, {}, CancelLookup(0))


def test_an_offer_that_nobody_asks_about_expires():
    tracker = tracker_with()
    offer(tracker, 3)
    assert tracker.expire(OFFER_SECONDS) == []
    assert tracker.expire(OFFER_SECONDS + 1) == [CancelLookup(0)]


def test_a_load_whose_offer_has_expired_names_the_blocks_that_stay_unfilled():
    tracker = tracker_with()
    offer(tracker, 3, local_tokens=8)
    tracker.expire(OFFER_SECONDS + 1)
    assert tracker.allocated("a", [TABLE[:6]], 16) == [Load.failing("a", TABLE[2:6])]
    assert tracker.allocated("a", [TABLE[:6]], 16) == []
    assert (tracker.ask("a", 8, 20), tracker.offer("a")) == ([], 0)


def test_a_load_for_an_unknown_request_names_all_its_blocks():
    assert tracker_with().allocated("b", [TABLE], 16) == [Load.failing("b", TABLE)]


def test_a_request_whose_load_failed_is_recomputed():
    tracker = tracker_with()
    tracker.allocated("a", [TABLE], offer(tracker, 3))
    assert (tracker.ask("a", 0, 1), tracker.offer("a")) == ([], 0)


def test_every_token_is_a_hit_or_a_miss_with_its_reason():
    tracker = tracker_with(num_tokens=45, hit_limit=33)
    tokens = offer(tracker, 3, local_tokens=4, media=["memory", "memory", "disk"])
    _, counts = tracker.allocated("a", [TABLE], tokens)
    hit = {"memory": 12, "disk": 8}
    assert counts == TokenCounts(
        41, hit, {"evicted": 8, "bypassed": 8, "partial_chunk": 5}, device=4
    )
    assert tracker.hit_tokens("a", tokens) == hit


def test_the_device_hit_is_known_only_in_the_step_that_asked():
    tracker = tracker_with()
    offer(tracker, 3, local_tokens=8)
    assert tracker.local_tokens("a") == 8
    tracker.advance([], {})
    assert tracker.local_tokens("a") is None


def test_a_request_saves_though_no_allocation_was_announced():
    tracker = tracker_with()
    offer(tracker, 0)
    tracker.admitted("a", [TABLE], 0)
    (save,) = tracker.advance([("a", 0, None)], {"a": 30})
    assert [each.block_ids for each in save.objects] == [[10, 11], [12, 13], [14, 15]]


def test_what_another_connector_loads_within_the_step_is_not_saved():
    tracker = tracker_with()
    offer(tracker, 0)
    tracker.admitted("a", [TABLE], 16)
    assert tracker.advance([("a", 16, None)], {"a": 14}) == []


EVENTS = st.sampled_from(["track", "ask", "found", "take", "decline", "run", "expire", "finish"])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(EVENTS, st.integers(0, 3)), max_size=25))
def test_in_any_order_of_events_each_lease_is_loaded_or_cancelled_once(events):
    tracker, offered, answered, actions = tracker_with(), 0, set(), []
    for event, n in [*events, ("finish", 0)]:
        lookups = only(StartLookup, actions)
        if event == "track":
            actions += tracker.track("a", request())
        elif event == "ask":
            actions += tracker.ask("a", 4 * n, 0)
            offered = tracker.offer("a") or 0
        elif event == "found" and lookups and lookups[-1].lease not in answered:
            answered.add(lookups[-1].lease)
            tracker.found(LookupResult(lookups[-1].lease, 3, 3, OFFSETS))
        elif event in ("take", "decline"):
            actions += tracker.allocated("a", [TABLE], offered if event == "take" else 0)
        elif event == "run":
            actions += tracker.admitted("a", [TABLE], 0)
            actions += tracker.advance([("a", 0, None)], {"a": 30})
        elif event == "expire":
            actions += tracker.expire(100)
        elif event == "finish":
            actions += tracker.finish("a")
    ended = [action.lease for action in only(CancelLookup | Load, actions)]
    started = [lookup.lease for lookup in only(StartLookup, actions)]
    assert sorted(lease for lease in ended if lease is not None) == started
    assert len(tracker) == 0
