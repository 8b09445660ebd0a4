"""`max_age`, and a purge, over tiers that are slow, shared or hung."""

import pytest

from lmcache_ascend.core.keys import tenant_digest
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.protocol.messages import Pin, Purge, Purged
from tests.store.peers import dense, hybrid, prompt

A, B = prompt("a", 4), prompt("b", 4)
ALICE = Owners(tenant=tenant_digest("alice"))


def remote(world, **can):
    return world.tier("remote", Medium.REMOTE, is_shared=True, tracks_use=False, **can)


@pytest.mark.parametrize(("max_age", "grace"), [(10, 5), (90, 9), (7 * 86400, 0.7 * 86400)])
def test_it_leaves_an_idle_store_in_time(world, max_age, grace):
    disk = world.tier()
    store = world.store(disk, max_age=max_age)
    store.advance(0.37 * max_age)
    store.rank().save(A)
    store.advance(0.99 * max_age)
    assert store.store.status().objects == len(disk.objects) == 4
    store.advance(0.01 * max_age + grace)
    assert store.store.status().objects == len(disk.objects) == 0


@pytest.mark.parametrize("shard", [dense(), hybrid()], ids=["dense", "hybrid"])
@pytest.mark.parametrize("medium", ["memory", "disk", "remote"])
def test_it_is_served_until_the_last_moment_and_never_after(world, medium, shard):
    tiers = {"memory": [], "disk": [world.tier()], "remote": [remote(world)]}[medium]
    store = world.store(*tiers, max_age=1000, local_cpu=medium == "memory")
    rank = store.rank(shard)
    store.advance(1)  # so that no sweep comes at the moment of expiry
    rank.save(A)
    store.advance(999.5)
    found = rank.load(A)
    assert (found.end_chunk, found.tiers[0]) == (4, medium) and 0 < found.fresh_seconds <= 0.5
    store.advance(0.6)
    assert rank.hit(A) == (0, "expired")


def test_no_hit_rewrite_pin_or_restart_makes_it_younger(world):
    disk = world.tier()
    store = world.store(disk, max_age=100)
    rank = store.rank()
    rank.save(A)
    store.advance(50)
    store.close()
    store = world.store(disk, max_age=100)
    rank = store.rank()
    rank.computed_at = rank.load(A).computed_at
    rank.send(Pin(b"", rank.owner, A, 1000))
    disk.objects.clear()
    store.advance(10)
    rank.save(A)
    store.advance(30)
    assert rank.hit(A)[0] == len(disk.objects) == 4
    store.advance(10.1)
    rank.save(A)
    assert rank.hit(A)[0] == 0
    store.advance(10)
    assert store.store.status().objects == len(disk.objects) == 0


def test_kv_of_unknown_age_is_not_served(world):
    tier = remote(world)
    rank = world.store(tier).rank()
    rank.owner = None
    rank.save(A)
    world.clock.advance(1)
    assert [world.store(tier, max_age=age).rank().hit(A)[0] for age in (None, 1000)] == [4, 0]


def test_a_remote_tiers_expired_copy_is_replaced_by_the_next_save(world):
    tier = remote(world)
    store = world.store(tier, max_age=100)
    rank = store.rank()
    rank.save(A)
    store.advance(150)
    assert len(tier.objects) and rank.hit(A, request=-5) == (0, "expired")
    store.advance(1)  # the prefill
    rank.save(A, request=-5)
    store.settle()
    assert tier.counts["delete"] == 4
    assert world.store(tier, max_age=100).rank().hit(A)[0] == 4


def test_a_purge_takes_what_a_slow_tier_has_yet_to_write(world):
    disk = world.tier(batch_bytes=1)
    disk.write_rate = 4096
    store = world.store(disk)
    rank = store.rank()
    rank.of("alice").save(prompt("long", 20))
    rank.of("bob").save(B)
    rank.ask_for(Purge(owners=ALICE), Purged)
    store.advance(60)
    assert [disk.owner(name) for name in disk.objects] == [rank.owner] * 4


def test_a_purge_takes_what_is_being_read_from_a_slow_tier(world):
    disk = world.tier(batch_bytes=1, max_reads=1)
    first = world.store(disk)
    first.rank().of("alice").save(A)
    first.settle()
    disk.read_rate = 4096
    store = world.store(disk)
    rank = store.rank().of("alice")
    rank.ask(A)
    store.advance(1.5)
    rank.ask_for(Purge(owners=ALICE), Purged)
    store.advance(60)
    assert store.rank(engine="other").of("alice").hit(A)[0] == len(disk.objects) == 0


def test_a_remote_tier_is_purged_only_when_asked_and_its_hits_stay_off_the_disk(world):
    disk, shared = world.tier(), remote(world)
    store = world.store(disk, shared)
    rank = store.rank().of("alice")
    rank.save(A)
    store.settle()
    assert [t.objects for t in rank.ask_for(Purge(owners=ALICE), Purged).tiers] == [4, 4, None]
    assert rank.load(A).tiers == ["remote"] * 4
    store.settle()
    assert not disk.objects
    rank.ask_for(Purge(owners=ALICE, is_remote=True), Purged)
    assert rank.hit(A)[0] == len(shared.objects) == 0


def test_each_tier_that_could_not_be_purged_says_why(world):
    failing, hung, unable = world.tier("a"), world.tier("b"), world.tier("c", can_purge=False)
    store = world.store(failing, hung, unable)
    rank = store.rank().of("alice")
    hung.is_hung = True
    rank.save(A)
    store.advance(1)
    failing.refusal = "no"
    purged = rank.ask_for(Purge(owners=ALICE), Purged)
    assert [bool(tier.problem) for tier in purged.tiers] == [False, True, True, True]
    hung.is_hung = False


def test_a_disk_that_missed_the_purge_gives_no_hit_and_takes_the_new_kv(world):
    disk = world.tier()
    store = world.store(disk, local_cpu=False)
    rank = store.rank().of("alice")
    rank.save(A)
    store.settle()
    disk.refusal = "no"
    assert rank.ask_for(Purge(owners=ALICE), Purged).tiers[1].problem
    disk.refusal = None
    store.advance(20)
    assert len(disk.objects) == 4 and rank.hit(A, request=-5) == (0, "expired")
    store.advance(1)
    rank.save(A, request=-5)
    store.settle()
    assert rank.load(A).tiers == ["disk"] * 4
