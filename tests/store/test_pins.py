"""What requests ask of the store: pins and prefetches."""

import pytest

from lmcache_ascend.config import load_settings
from lmcache_ascend.protocol.messages import Pin, PinStatus, Prefetch, Unpin
from tests.store.peers import PAGE, dense, hybrid, ids, prompt

A, B = prompt("a", 8), prompt("b", 8)


def pin(rank, keys, seconds=60, name=b"name"):
    rank.send(Pin(name, rank.owner, keys, seconds))


def after_a_flood(rank, keys):
    """How much of the prompt is left."""
    for _ in range(20):
        rank.save(prompt(next(ids), 8))
    return rank.hit(keys)[0]


@pytest.mark.parametrize("policy", ["lru", "learned"])
@pytest.mark.parametrize("shard", [dense(), hybrid()], ids=["dense", "hybrid"])
@pytest.mark.parametrize("is_saved_first", [True, False])
def test_a_pin_lasts_its_time_and_outlives_its_engine(local, policy, shard, is_saved_first):
    store = local(64, eviction_policy=policy)
    rank = store.rank(shard)
    steps = [lambda: rank.save(A), lambda: pin(rank, A)]
    for step in steps if is_saved_first else reversed(steps):
        step()
    rank.close()
    store.advance(59)
    rank = store.rank(shard, engine="restarted")
    assert after_a_flood(rank, A) == 8 and store.store.status().pins.count == 1
    store.advance(2)
    assert store.store.status().pins == PinStatus(0, 0, 16 * PAGE, 0)
    assert after_a_flood(rank, A) == 0


def test_a_prefix_is_kept_until_its_last_pin_is_released(local):
    store = local(64)
    rank = store.rank()
    rank.save(A)
    pin(rank, A, name=b"one")
    pin(rank, A[:4], name=b"two")
    assert store.store.status().pins.used_bytes == 8 * PAGE
    for name, left in (b"unknown", 8), (b"one", 4), (b"two", 0):
        rank.send(Unpin(name, rank.owner))
        assert after_a_flood(rank, A) == left


def test_pinning_again_adds_chunks_and_never_cuts_the_time(local):
    store = local(64)
    rank = store.rank()
    rank.save(A)
    pin(rank, A[:4], 100)
    pin(rank, A, 1)
    store.advance(99)
    assert after_a_flood(rank, A) == 8


def test_two_models_pins_of_one_name_are_apart(local):
    store = local(64)
    old, new = (store.rank(engine=model, model=model).of("alice", model) for model in "12")
    for rank, keys, seconds in (old, A, 10), (new, B, 100):
        rank.save(keys)
        pin(rank, keys, seconds)
    store.advance(11)
    assert store.store.status().pins.used_bytes == 8 * PAGE
    old.send(Unpin(b"name", old.owner))
    assert after_a_flood(new, B) == 8


def test_a_tenant_cannot_release_anothers_pin(local):
    rank = local(64).rank().of("alice")
    rank.save(A)
    pin(rank, A)
    rank.send(Unpin(b"name", rank.of("bob").owner))
    after_a_flood(rank, B)
    assert rank.of("alice").hit(A)[0] == 8


@pytest.mark.parametrize("limit", [{"max_pinned": 0.25}, {"max_pinned": 1, "tenant_quota": 0.25}])
def test_pins_past_the_limit_keep_their_heads_and_are_counted(local, limit):
    store = local(48, **limit)
    rank = store.rank()
    for name, keys in (b"a", A), (b"b", B), (b"c", prompt("c", 8)):
        rank.save(keys)
        pin(rank, keys, name=name)
    pins = store.store.status().pins
    assert (pins.count, pins.used_bytes, pins.cut_short) == (2, 12 * PAGE, 2)
    assert (after_a_flood(rank, A), rank.hit(B)[0]) == (8, 4)


def test_an_operator_can_allow_no_pin(local):
    settings = load_settings({}, {"LMCACHE_ASCEND_MAX_PINNED": "0"})
    store = local(64, max_pinned=settings.max_pinned)
    rank = store.rank()
    rank.save(A)
    pin(rank, A)
    assert store.store.status().pins.count == after_a_flood(rank, A) == 0


def test_every_ranks_share_counts_against_the_limit(local):
    store = local(64)
    ranks = [store.rank(dense(f"shard {rank}"), rank) for rank in range(2)]
    pin(ranks[0], prompt("long", 20))
    for rank in ranks:
        rank.save(prompt("long", 20))
    assert store.store.status().pins.used_bytes == 16 * PAGE
    after_a_flood(ranks[0], A)
    assert ranks[0].hit(prompt("long", 20), ranks=(0, 1))[0] == 8


@pytest.mark.parametrize("shard", [dense(), hybrid()], ids=["dense", "hybrid"])
def test_a_prefetch_brings_a_prefix_into_memory_and_holds_nothing(local, tmp_path, shard):
    disk = {"local_disk": str(tmp_path), "max_local_disk_size": 1.0}
    first = local(**disk)
    first.settle()
    first.rank(shard).save(A)
    first.settle()
    store = local(**disk)
    rank = store.rank(shard)
    for keys in A, A, B:
        rank.send(Prefetch(keys, rank.origin()))
    status = store.wait_for(lambda status: not (status.leases or status.tier_jobs))
    assert "lookups" not in status.counts and not rank.channel.receive()
    assert rank.load(A).tiers == ["memory"] * 8


def test_a_policy_does_not_take_a_prefetch_for_a_request(local, monkeypatch):
    store, heard = local(), []
    monkeypatch.setattr(store.store.memory.policy, "on_request", heard.append)
    rank = store.rank()
    rank.send(Prefetch(A, rank.origin()))
    rank.hit(A)
    assert heard == [A]
