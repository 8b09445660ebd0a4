"""What a second model, with larger objects, costs the first in a pool that has aged."""

import random

import pytest

from lmcache_ascend.core.groups import ObjectExtent
from lmcache_ascend.protocol.messages import GroupShape, NoOffset, Shard
from lmcache_ascend.store.allocator import Allocator
from tests.store.peers import PAGE, dense, prompt

PAGES = 1024


def aged(store, shards):
    """Chats take turns until the pool has turned over. Returns the ranks and the chats' keys."""
    rng, check = random.Random(0), store.store.check_integrity
    store.store.check_integrity = lambda: None  # at every message, it would take most of the time
    ranks = [store.rank(shard, n, model="small") for n, shard in enumerate(shards)]
    chats = [[] for _ in range(PAGES // 8 // len(shards))]
    for turn in range(2 * PAGES // len(shards)):
        chat = rng.choice(chats)
        chat[:] = (chat if len(chat) < 24 else []) + prompt(turn, rng.randint(1, 4))
        for rank in ranks:
            rank.save(chat)
    store.store.check_integrity = check
    return ranks, [chat for chat in chats if chat]


def held_bytes(store):
    return sum(store.store.status().tiers[0].model_bytes.values())


def evicted_by(store, rank, keys):
    """The bytes that a save of one chunk evicts. It must get room."""
    before = held_bytes(store)
    assert min(rank.save(keys)) >= 0
    return before + rank.shard.groups[0].block_bytes - held_bytes(store)


@pytest.mark.parametrize("shards", [1, 8])
@pytest.mark.parametrize("leased", [False, True], ids=["idle", "leases"])
@pytest.mark.parametrize("policy", ["lru", "learned"])
@pytest.mark.parametrize("times", [4, 8, 16])
def test_a_larger_object_evicts_at_most_four_times_its_size(local, times, policy, leased, shards):
    store = local(PAGES, eviction_policy=policy)
    ranks, chats = aged(store, [dense(f"small {n}") for n in range(shards)])
    everyone = {"ranks": tuple(range(shards))}
    leases = [(ranks[0].lease(keys, **everyone), keys) for keys in chats[::8] if leased]
    large = store.rank(dense("large", times * PAGE), engine="large", model="large")
    prompts = [prompt(f"large {n}", 1) for n in range(12)]
    evicted = [evicted_by(store, large, keys) for keys in prompts]
    assert max(evicted) <= 4 * times * PAGE
    assert held_bytes(store) >= 0.9 * PAGES * PAGE

    nodes = store.store.memory.index.nodes
    assert all(node.parent is None or node.parent in nodes for node in nodes.values())
    store.store.check_integrity = lambda: None
    leases += [(ranks[0].lease(keys, **everyone), keys) for keys in chats]
    for rank in ranks:
        for found, keys in leases:
            rank.verify(found, keys)
    assert large.hit(prompts[-1]) == (1, None)


def test_a_save_of_many_larger_objects_evicts_little_more_than_their_size(local):
    store = local(4 * PAGES)
    store.store.check_integrity = lambda: None
    small, prompts = store.rank(model="small"), [prompt(n, 1) for n in range(4 * PAGES)]
    for keys in prompts + random.Random(0).sample(prompts, len(prompts)):
        small.save(keys)
    large = store.rank(dense("large", 4 * PAGE), engine="large", model="large")
    assert min(large.save(prompt("large", 8))) >= 0
    assert store.store.status().counts["evicted_objects"] <= 2 * 8 * 4


def test_objects_of_several_sizes_are_moved_with_their_bytes(local):
    store = local(PAGES)
    groups = GroupShape(0, ObjectExtent(1), PAGE + 1), GroupShape(1, ObjectExtent(1, 1), 5 * PAGE)
    (rank,), chats = aged(store, [Shard(b"mixed", groups, "")])
    large = store.rank(dense("large", 40 * PAGE - 1), engine="large", model="large")
    assert max(evicted_by(store, large, prompt(f"large {n}", 1)) for n in range(8)) <= 160 * PAGE
    assert sum(rank.hit(keys)[0] for keys in chats) > 50


def test_leases_that_leave_no_place_cost_a_bounded_eviction_and_move_nothing(local):
    store = local(64)
    small, large = store.rank(), store.rank(dense("large", 4 * PAGE), engine="large")
    prompts = [prompt(n, 1) for n in range(64)]
    for keys in prompts:
        small.save(keys)
    leases = [(small.lease(keys), keys) for keys in prompts[::4]]
    for _ in range(10):
        assert large.save(prompt("large", 1)) == [NoOffset.NO_ROOM]
    assert held_bytes(store) >= (64 - 16) * PAGE
    for found, keys in leases:
        small.verify(found, keys)


def test_a_model_with_two_sizes_seldom_needs_a_move(local, monkeypatch):
    """Copying is the store's CPU, so it must not become a part of ordinary saves."""
    store, rng, moved, move = local(8192), random.Random(0), [], Allocator.move
    store.store.check_integrity = lambda: None
    monkeypatch.setattr(Allocator, "move", lambda *call: moved.append(call[1].size) or move(*call))
    groups = GroupShape(0, ObjectExtent(1), PAGE), GroupShape(1, ObjectExtent(1, 1), 11 * PAGE)
    rank = store.rank(Shard(b"mixed", groups, ""))
    prompts = [prompt(n, rng.randint(8, 64)) for n in range(1000)]
    for number, keys in enumerate(prompts):
        assert min(rank.save(keys)) >= 0
        rank.hit(rng.choice(prompts[max(0, number - 100) : number + 1]))
    assert sum(moved) < 0.02 * sum(len(keys) + 11 for keys in prompts) * PAGE
