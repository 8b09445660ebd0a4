"""`tenant_quota`, in memory and on a real disk."""

import random

import pytest

from lmcache_ascend.core.keys import tenant_digest
from tests.store.peers import PAGE, dense, hybrid, prompt

KEPT = prompt("kept", 8)
FILE_GIB = 2 * PAGE / 2**30  # an object of a page, with its trailer


def flood(rank, prompts=30, chunks=8, name="flood", then=lambda: None):
    for index in range(prompts):
        rank.save(prompt((name, index), chunks))
        then()


def held(store, salt):
    nodes = store.store.memory.index.all_nodes()
    return (
        sum(node.size_bytes for node in nodes if node.owner.endswith(tenant_digest(salt))) // PAGE
    )


@pytest.mark.parametrize("policy", ["lru", "learned"])
@pytest.mark.parametrize("shard", [dense(), hybrid()], ids=["dense", "hybrid"])
@pytest.mark.parametrize(("quota", "hit"), [(0.5, 8), (None, 0)])
def test_another_tenants_prompt_survives_a_flood(local, policy, shard, quota, hit):
    rank = local(64, tenant_quota=quota, eviction_policy=policy).rank(shard)
    rank.of("alice").save(KEPT)
    flood(rank.of("bob"))
    flood(rank, prompts=2, chunks=200, name="longer than the pool")
    rank.save(last := prompt("last", 8))
    assert (rank.hit(last)[0], rank.of("alice").hit(KEPT)[0]) == (8, hit)


def test_it_survives_a_flood_whose_saves_are_all_under_way_at_once(local):
    rank = local(64, tenant_quota=0.5).rank()
    rank.of("alice").save(KEPT)
    for index in range(30):
        rank.of("bob").reserve(prompt(index, 8))
    assert rank.of("alice").hit(KEPT)[0] == 8


def test_free_room_is_anyones_until_another_tenant_wants_it(local):
    store = local(64, tenant_quota=0.25)
    rank = store.rank()
    flood(rank.of(None))
    assert held(store, None) == 64
    flood(rank.of("alice"), name="alice's")
    assert held(store, "alice") >= 16 and held(store, None) >= 16


def test_tenants_within_their_quotas_are_left_to_the_policy(local):
    rank = local(32, tenant_quota=0.5, eviction_policy="lru").rank()
    for salt in "abcde":
        rank.of(salt).save(prompt(salt, 8))
    assert [rank.of(salt).hit(prompt(salt, 8))[0] for salt in "abcde"] == [0, 8, 8, 8, 8]


@pytest.mark.parametrize("seed", range(4))
def test_whatever_one_tenant_does_the_others_keep_what_fits_their_quotas(local, seed):
    draw, rank = random.Random(seed), local(90, tenant_quota=1 / 3).rank(hybrid())
    kept = {salt: prompt(salt, draw.randint(1, 26)) for salt in ("alice", None)}
    for salt, keys in kept.items():
        rank.of(salt).save(keys)
    rank.of("bob")
    for _ in range(150):
        keys = prompt(draw.randrange(20), draw.choice([1, 5, 20, 120]))
        draw.choice([rank.save, rank.save, rank.hit])(keys)
    assert all(rank.of(salt).hit(keys)[0] == len(keys) for salt, keys in kept.items())


@pytest.mark.parametrize(("quota", "hit"), [(0.5, 8), (None, 0)])
@pytest.mark.parametrize("flooders", [1, 2], ids=["one store", "two stores"])
def test_it_survives_on_a_disk_and_across_restarts(local, tmp_path, quota, hit, flooders):
    def start():
        disk = {"local_disk": str(tmp_path), "max_local_disk_size": 64 * FILE_GIB}
        store = local(32, tenant_quota=quota, **disk)
        store.settle()
        return store

    first = start()
    first.rank().of("alice").save(KEPT)
    first.settle()
    stores = [start() for _ in range(flooders)]
    ranks = [store.rank().of("bob") for store in stores]
    for index in range(24):
        ranks[index % flooders].save(last := prompt(index, 8))
        status = stores[index % flooders].settle()
    assert len(list(tmp_path.rglob("*.kv"))) <= 64
    assert status.tiers[1].eviction_age_seconds > 0
    rank = start().rank()
    assert (rank.of("bob").hit(last)[0], rank.of("alice").hit(KEPT)[0]) == (8, hit)
