"""Leases, reservations and ranks, on the real logic."""

import random

import pytest

from lmcache_ascend.core.groups import ObjectExtent
from lmcache_ascend.protocol.messages import (
    NO_LEASE,
    Attach,
    CancelLease,
    Changed,
    Clear,
    Commit,
    GroupShape,
    Lookup,
    LookupReply,
    NoOffset,
    ReleaseLease,
    Shard,
    Share,
    Status,
    SwitchOff,
)
from lmcache_ascend.store.reservations import OVERDUE_SECONDS
from tests.store.peers import PAGE, dense, hybrid, prompt

A, B = prompt("a", 8), prompt("b", 8)


def test_a_saved_prefix_is_leased_with_its_bytes(local):
    rank = local().rank()
    assert rank.hit(A) == (0, "never_seen")
    rank.save(A[:5])
    found = rank.load(A)
    assert (found.end_chunk, found.known_chunk, found.miss_reason) == (5, 5, "never_seen")
    assert found.tiers == ["memory"] * 5
    assert rank.hit(A[:5]) == (5, None)
    assert rank.hit(A, first=3) == (5, "never_seen")
    assert rank.hit([]) == (0, None)


def test_a_lease_lasts_until_every_rank_has_released_it_or_gone(local):
    store = local(8)
    scheduler, ranks = store.connect(), [store.rank(rank=n) for n in range(3)]
    ranks[0].save(A)
    found = scheduler.lease(A, ranks=(0, 1, 2))
    scheduler.close()
    for _ in range(3):
        ranks[0].send(ReleaseLease(found.lease))
    ranks[1].close()
    store.advance(10**9)
    assert ranks[0].save(B) == [NoOffset.NO_ROOM] * 8
    ranks[2].verify(found, A)
    ranks[2].send(ReleaseLease(found.lease))
    assert min(ranks[0].save(B)) >= 0
    assert store.store.status().counts["refused_objects"] == 8


def test_a_lease_belongs_to_its_engine_and_repeating_it_pins_nothing_more(local):
    store = local()
    rank, other = store.rank(), store.rank(engine="other")
    rank.save(A)
    found = rank.lease(A)
    rank.send(Lookup(found.lease, (0,), 0, A, 0))
    assert rank.expect(LookupReply) == found
    other.send(CancelLease(found.lease))
    assert rank.usage().leases == 1
    store.connect().send(CancelLease(found.lease))
    assert rank.usage().leases == 0


def test_a_lookup_misses_until_every_named_rank_has_this_pool(local):
    store = local()
    rank, late = store.rank(), store.connect()
    rank.save(A)
    late.send(Attach(late.welcome.generation + 1, 1, dense()))
    assert rank.hit(A, ranks=(0, 1)) == (0, "ranks_not_ready")
    late.attach(dense(), 1)
    assert rank.hit(A, ranks=(0, 1)) == (8, None)
    assert rank.hit(A, ranks=()) == (0, "ranks_not_ready")


def test_a_detached_rank_keeps_what_it_holds(local):
    store = local()
    first, second = store.rank(), store.rank(rank=1)
    first.save(A)
    found = first.lease(A, ranks=(0, 1))
    first.send(ReleaseLease(found.lease))
    second.reserve(B)
    second.send(SwitchOff("its device has\nfailed"))
    status = store.store.status()
    assert (status.leases, status.reservations) == (1, 1)
    assert status.engines[0].problem == "its device has?failed"
    assert first.hit(A, ranks=(0, 1)) == (0, "ranks_not_ready")


def test_one_ranks_problem_is_its_whole_engines_and_no_other_engines(local):
    store = local()
    scheduler, first, second = store.connect(), store.rank(), store.rank(rank=1)
    other = store.rank(engine="other")
    other.save(A)
    second.send(SwitchOff("the cause"))
    first.send(SwitchOff("a consequence"))
    late = store.connect()
    late.send(Attach(late.welcome.generation, 2, dense()))
    for peer in scheduler, first, second, late:
        assert peer.take(SwitchOff) == SwitchOff("the cause") and peer.take(SwitchOff) is None
    engines = store.store.status().engines
    assert [(engine.problem, engine.ranks) for engine in engines] == [
        ("the cause", []),
        (None, [0]),
    ]
    assert other.take(SwitchOff) is None and other.hit(A) == (8, None)


def test_a_rank_that_never_attached_can_give_its_problem(local):
    store = local()
    rank = store.rank()
    store.connect(problem="no device")
    assert rank.take(SwitchOff) == SwitchOff("no device")


def test_identical_shards_take_turns_and_are_stored_once(local):
    store = local()
    engines = [[store.rank(rank=n, engine=name) for n in range(4)] for name in "xy"]
    assert [rank.share for rank in engines[0]] == [Share(n, n + 1) for n in range(4)]
    assert [engines[0][0].expect(Share).count for _ in range(3)] == [2, 3, 4]
    for index, rank in enumerate(engines[0]):
        rank.save(A, range(index, 8, 4))
    assert engines[1][0].save(A) == [NoOffset.PRESENT] * 8
    assert engines[1][3].hit(A, ranks=(0, 1, 2, 3)) == (8, None)
    assert store.store.status().tiers[0].model_bytes == {"model": 8 * PAGE}


def test_a_hit_needs_every_distinct_shard(local):
    store = local()
    left, right = store.rank(dense("left")), store.rank(dense("right", 100), rank=1)
    assert (left.share, right.share) == (Share(0, 1), Share(0, 1))
    left.save(A)
    right.save(A[:3])
    found = left.load(A, ranks=(0, 1))
    assert (found.end_chunk, found.miss_reason) == (3, "never_seen")
    right.verify(found, A)


@pytest.mark.parametrize("shard", [dense("other"), dense(size=2 * PAGE)], ids=["name", "size"])
def test_another_layout_misses_and_says_so(local, shard):
    store = local(8)
    rank, other = store.rank(), store.rank(shard, engine="other")
    rank.save(A)
    assert other.hit(A) == (0, "layout_differs")
    rank.save(B)
    assert (other.hit(A), rank.hit(A)) == ((0, "layout_differs"), (0, "evicted"))
    rank.attach(shard)
    assert rank.hit(B) == (0, "layout_differs")


def test_a_hybrid_hit_ends_at_its_last_resume_point(local):
    rank = local().rank(hybrid())
    rank.save(A, resume_points=[1, 4])
    found = rank.load(A)
    assert (found.end_chunk, found.known_chunk, found.miss_reason) == (5, 8, "no_resume_point")
    assert [len(offsets) for offsets in found.offsets[b"hybrid"].values()] == [5, 1]
    assert rank.hit(A[:4]) == (2, "no_resume_point")
    assert rank.hit(A[:4], first=2) == (2, "no_resume_point")


def test_a_model_with_only_windows_needs_only_its_resume_point(local):
    rank = local().rank(Shard(b"window", (GroupShape(0, ObjectExtent(1, 3), PAGE),), ""))
    assert rank.hit(A) == (0, "never_seen")
    rank.save(A, resume_points=[0, 5])
    assert (rank.hit(A), rank.hit(A[:3])) == ((6, "never_seen"), (1, "never_seen"))


@pytest.mark.parametrize("ending", ["unwritten", "gone"])
def test_an_abandoned_reservation_is_never_published(local, ending):
    store = local(8)
    rank, reader = store.rank(), store.rank(engine="reader")
    ticket, _ = rank.reserve(A)
    if ending == "gone":
        rank.close()
    else:
        rank.send(Commit(ticket, False))
        rank.send(Commit(ticket, True))
    assert reader.hit(A) == (0, "never_seen")
    assert min(reader.save(A)) >= 0


def test_a_slow_reservation_that_nobody_else_wants_is_published(local):
    store = local(8)
    rank = store.rank()
    ticket, _ = rank.reserve(A)
    assert rank.save(A) == [NoOffset.PRESENT] * 8
    store.advance(10**9)
    assert rank.save(B) == [NoOffset.NO_ROOM] * 8
    rank.send(Commit(ticket, True))
    assert rank.hit(A) == (8, None)


@pytest.mark.parametrize("ending", ["written", "unwritten", "gone"])
@pytest.mark.parametrize("hung_ranks", [(0,), (1,), (0, 1)])
def test_another_engine_can_save_what_a_hung_one_has_reserved(local, hung_ranks, ending):
    store, shards = local(48), [hybrid("left"), hybrid("right")]
    hung, other = (
        [store.rank(shard, n, engine=name) for n, shard in enumerate(shards)] for name in "xy"
    )
    held = {n: hung[n].reserve(A) for n in hung_ranks}
    for n in {0, 1}.difference(hung_ranks):
        hung[n].save(A)
    assert other[hung_ranks[0]].save(A) == [NoOffset.PRESENT] * 9
    while (deadline := store.store.next_deadline()) is not None:
        store.advance(deadline - store.now())
    assert store.now() == OVERDUE_SECONDS
    assert other[0].hit(A, ranks=(0, 1))[0] == 0  # at once, with no wait for the hung save
    for rank in other:
        rank.save(A)
    for number in range(8):  # these evict and move all that they can
        store.rank(dense("large", 3 * PAGE), engine="large").save(prompt(number, 2))
    for n, (ticket, offsets) in held.items():
        for offset in offsets:  # the hung rank wakes, and writes
            hung[n].pool[offset : offset + PAGE] = bytes(PAGE)
        hung[n].close() if ending == "gone" else hung[n].send(Commit(ticket, ending == "written"))
    for rank in other:
        assert rank.hit(A, ranks=(0, 1)) == (8, None)


def test_an_overdue_reservation_is_published_if_the_other_save_failed(local):
    store = local(16)
    slow, other = store.rank(), store.rank(engine="other")
    ticket, _ = slow.reserve(A)
    store.advance(OVERDUE_SECONDS)
    failed, offsets = other.reserve(A)
    assert min(offsets) >= 0
    other.send(Commit(failed, False))
    slow.send(Commit(ticket, True))
    assert other.hit(A) == (8, None)


def test_a_lookup_waits_briefly_for_a_save_in_flight(local):
    store = local(lookup_timeout=1.0)
    rank = store.rank()
    (head, _), (tail, _) = rank.reserve(A, range(4)), rank.reserve(A, range(4, 8))
    rank.ask(A)
    rank.send(Commit(head, True))
    assert rank.take(LookupReply) is None
    assert store.store.next_deadline() == 0.25
    store.advance(0.25)
    found = rank.expect(LookupReply)
    assert (found.end_chunk, found.miss_reason) == (4, "deadline")
    rank.ask(A)
    rank.send(Commit(tail, True))
    assert rank.expect(LookupReply).end_chunk == 8
    assert store.store.next_deadline() is None


def test_a_waiting_lookup_can_be_cancelled_or_lose_its_rank(local):
    store = local()
    scheduler, rank, saver = store.connect(), store.rank(), store.rank(engine="saver")
    saver.save(A[:2])
    saver.reserve(A)
    scheduler.send(CancelLease(scheduler.ask(A)))
    assert (scheduler.usage().leases, scheduler.take(LookupReply)) == (0, None)
    scheduler.ask(A)
    rank.close()
    assert scheduler.expect(LookupReply).miss_reason == "ranks_not_ready"


def test_an_expected_prefix_is_awaited_until_its_deadline(local):
    store = local()
    decode, prefill = store.rank(), store.rank(engine="prefill")
    decode.ask(A, seconds=2.0, expected=True)
    store.advance(1.0)
    prefill.save(A)
    store.advance(0.1)
    assert decode.expect(LookupReply).end_chunk == 8
    decode.ask(B, seconds=2.0, expected=True)
    store.advance(2.0)
    assert decode.expect(LookupReply).miss_reason == "deadline"


def test_clear_spares_the_bytes_of_loads_and_saves_in_flight(local):
    store = local(16)
    rank = store.rank()
    rank.save(A)
    found = rank.lease(A[:4])
    ticket, _ = rank.reserve(B[:4])
    rank.send(Clear())
    assert rank.expect(Status).objects == 4
    rank.send(Commit(ticket, True))
    assert (rank.hit(A)[0], rank.hit(B)[0]) == (0, 0)
    assert not set(rank.save(A)) & {
        *found.offsets[b"dense"][0],
        NoOffset.PRESENT,
        NoOffset.NO_ROOM,
    }
    rank.verify(found, A[:4])
    rank.send(ReleaseLease(found.lease))
    assert rank.usage().used_bytes == {"memory": 8 * PAGE}


def test_a_watcher_hears_of_whole_chunks(local):
    store = local(4)
    watcher = store.connect(watch=True)
    left, right = store.rank(dense("left")), store.rank(dense("right"), rank=1)
    left.save(A[:2])
    assert watcher.take(Changed) is None
    right.save(A[:2])
    assert watcher.take(Changed) == Changed(A[:2], [])
    left.save(B[:1])
    assert watcher.take(Changed) == Changed([], [A[1]])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("slice_work", [4, 1024])
def test_random_traffic_never_loses_a_byte_or_a_pin(local, monkeypatch, slice_work, seed):
    monkeypatch.setattr("lmcache_ascend.store.slices.SLICE_WORK", slice_work)
    rng, store = random.Random(seed), local(40, lookup_timeout=0.0)
    shards = dense(), hybrid(), dense("odd", 3 * PAGE + 1)
    ranks = [store.rank(shard, engine=str(n)) for n, shard in enumerate(shards)]
    held, hits = [], 0
    for _ in range(250):
        rank = rng.choice(ranks)
        keys = (A[:2] + prompt(rng.randrange(4), 6))[: rng.randint(1, 8)]
        match rng.randrange(6):
            case 0:
                held.append((rank, None, rank.reserve(keys)[0]))
            case 1:
                rank.save(keys, range(rng.randrange(len(keys)), len(keys)))
            case 2:
                held.append((rank, keys, rank.lease(keys)))
            case 3 if rng.random() < 0.1:
                rank.send(Clear())
            case 4 if rng.random() < 0.1:
                store.advance(OVERDUE_SECONDS)
            case _ if held:
                rank, keys, hold = held.pop(rng.randrange(len(held)))
                if keys:
                    rank.verify(hold, keys)
                    hits += hold.end_chunk
                rank.send(ReleaseLease(hold.lease) if keys else Commit(hold, rng.random() < 0.8))
    assert hits > 10


@pytest.mark.parametrize("policy", ["lru", "learned"])
def test_a_hit_on_the_device_is_a_use_of_its_chunks_and_deepest_resume_point(local, policy):
    store = local(16, eviction_policy=policy)
    rank, hot, cold = store.rank(hybrid()), prompt("hot", 4), prompt("cold", 4)
    rank.save(hot, resume_points=[1, 3])
    rank.save(cold)
    rank.send(Lookup(NO_LEASE, (0,), 4, [], 0, device_keys=hot))
    status = store.store.status()
    assert (rank.take(LookupReply), status.leases, status.counts.get("lookups")) == (None, 0, None)
    rank.save(prompt("new", 4))
    assert [rank.hit(keys)[0] for keys in (hot, hot[:2], cold)] == [4, 0, 0]


def test_a_policy_hears_of_a_whole_request_once(local, monkeypatch):
    store, heard = local(), []
    monkeypatch.setattr(store.store.memory.policy, "on_request", heard.append)
    rank = store.rank()
    for lease in 1, 2:
        rank.send(Lookup(lease, (0,), 1, A[1:], 0, device_keys=A[:1], is_repeat=lease == 2))
    assert heard == [A]
