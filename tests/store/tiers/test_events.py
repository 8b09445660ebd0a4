"""What a store tells an engine of the chunks that it watches."""

import pytest

from lmcache_ascend.core.keys import owner_of, tenant_digest
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.protocol.messages import Changed, Clear, Purge, Purged, Status, Watch, Watched
from tests.store.peers import OWNER, PAGE, dense, hybrid, prompt

A, B = prompt("a", 4), prompt("b", 4)


class Watcher:
    def __init__(self, store, engine="engine"):
        self.store, self.peer = store, store.connect(engine=engine, watch=True)
        self.held, self.serial = {}, 0

    def watch(self, keys, owner=OWNER, is_resume_point=False, asks_tiers=False):
        added = [Watched(k, c, is_resume_point, owner, asks_tiers) for c, k in enumerate(keys)]
        self.peer.send(Watch(added, []))
        return self

    def where(self, keys, is_resume_point=False):
        """A word for each chunk: m if it is in memory, s if in storage, and - if in neither."""
        self.store.settle()
        while changed := self.peer.take(Changed):
            self.serial += 1
            assert (changed.stored, changed.evicted, changed.serial) == ([], [], self.serial)
            self.held |= {(each.key, each.is_resume_point): each for each in changed.held}
        held = [self.held[key, is_resume_point] for key in keys]
        return " ".join("m" * each.in_memory + "s" * each.in_storage or "-" for each in held)


def remote(world):
    return world.tier("remote", Medium.REMOTE, is_shared=True, tracks_use=False)


def test_a_chunk_counts_once_every_shard_has_it(world):
    store = world.store(world.tier())
    left, right = store.rank(dense("left")), store.rank(dense("right"), rank=1)
    watcher = Watcher(store).watch(A)
    left.save(A)
    assert watcher.where(A) == "- - - -"
    right.save(A[:3])
    assert watcher.where(A) == "ms ms ms -"


def test_resume_points_are_watched_apart_from_their_chunks(world):
    store = world.store(world.tier())
    store.rank(hybrid()).save(A, resume_points=[1])
    watcher = Watcher(store).watch(A).watch(A, is_resume_point=True)
    assert (watcher.where(A), watcher.where(A, True)) == ("ms ms ms ms", "- ms - -")


def test_an_engine_hears_of_what_it_watches_once_its_ranks_have_come(world):
    store = world.store(world.tier())
    store.rank(engine="other").save(A)
    watcher, stranger = Watcher(store).watch(A), Watcher(store, "stranger").watch(A)
    assert watcher.where(A) == "- - - -"
    store.rank(), store.rank(dense("another layout"), engine="stranger")
    assert (watcher.where(A), stranger.where(A)) == ("ms ms ms ms", "- - - -")


def test_storage_is_announced_when_the_write_has_ended_and_only_if_it_worked(world):
    store = world.store(disk := world.tier())
    rank, watcher = store.rank(), Watcher(store).watch(A).watch(B)
    rank.save(A)
    assert not any(held.in_storage for news in watcher.peer.channel.receive() for held in news.held)
    watcher.serial = 3
    assert watcher.where(A) == "ms ms ms ms"
    disk.write_refusal = "read-only"
    rank.save(B)
    assert (watcher.where(A), watcher.where(B)) == ("ms ms ms ms", "m m m m")


def test_what_a_disk_evicts_is_withdrawn(local, tmp_path):
    store = local(8, local_disk=str(tmp_path), max_local_disk_size=13 * 2 * PAGE / 2**30)
    ranks = store.rank(dense("left")), store.rank(dense("right"), rank=1)
    watcher = Watcher(store).watch(A).watch(B)
    for keys in A, B:
        for rank in ranks:
            rank.save(keys, request=keys[0][0])
            store.settle()
    assert (watcher.where(A), watcher.where(B)) == ("s s - -", "ms ms ms ms")
    assert ranks[0].hit(A, ranks=(0, 1))[0] == 2


@pytest.mark.parametrize("keeps", [True, False], ids=["kept", "staged"])
def test_a_hit_on_another_hosts_kv_is_announced(world, keeps):
    shared = remote(world)
    (elsewhere := world.store(shared)).rank().save(A)
    elsewhere.settle()
    store = world.store(shared, local_cpu=keeps)
    rank = store.rank()
    assert rank.lease(A).end_chunk == 4
    assert Watcher(store).watch(A).where(A) == ("ms ms ms ms" if keeps else "s s s s")


def test_what_a_remote_tier_has_evicted_is_withdrawn_when_it_is_next_asked_for(world):
    store = world.store(shared := remote(world), local_cpu=False)
    rank, watcher = store.rank(), Watcher(store).watch(A)
    rank.save(A)
    assert watcher.where(A) == "s s s s"
    shared.objects.clear()
    assert watcher.watch(A, asks_tiers=True).where(A) == "- - - -"


def test_a_tier_counts_only_while_it_is_up_and_for_what_it_still_has(world):
    store = world.store(shared := remote(world), local_cpu=False)
    rank, watcher = store.rank(), Watcher(store).watch(A).watch(B)
    rank.save(A)
    store.settle()
    kept = dict(shared.objects)
    rank.save(B)
    store.settle()
    shared.refusal = "down"
    assert rank.hit(A) == (0, "tier_down") and watcher.where(A + B) == " ".join("-" * 8)
    shared.refusal, shared.objects = None, kept
    store.advance(10)
    assert (watcher.where(A), watcher.where(B)) == ("s s s s", "- - - -")


def test_a_purge_withdraws_what_it_has_removed_and_no_more(world):
    store = world.store(world.tier(), shared := remote(world))
    rank, alice = store.rank(), Owners(tenant=tenant_digest("alice"))
    watcher = Watcher(store).watch(A, owner_of(b"model", "alice")).watch(B)
    rank.save(B)
    rank.of("alice").save(A)
    store.settle()
    rank.ask_for(Purge(owners=alice), Purged)
    assert (watcher.where(A), watcher.where(B)) == ("s s s s", "ms ms ms ms")
    asked = shared.counts["has"]
    rank.ask_for(Purge(owners=alice, is_remote=True), Purged)
    assert watcher.where(A) == "- - - -" and shared.counts["has"] == asked + 4
    shared.objects.clear()
    rank.ask_for(Clear(), Status)
    assert watcher.where(B) == "- - - -"


def test_expired_kv_is_withdrawn_though_a_remote_tier_keeps_it(world):
    store = world.store(shared := remote(world), max_age=100)
    rank, watcher = store.rank(), Watcher(store).watch(A)
    rank.save(A)
    store.advance(99)
    assert watcher.where(A) == "ms ms ms ms"
    store.advance(11)
    assert watcher.where(A) == "- - - -" and shared.objects
    assert watcher.watch(A, asks_tiers=True).where(A) == "- - - -"


def test_no_tier_is_asked_for_a_chunk_that_nobody_watches(world):
    store = world.store(disk := world.tier())
    rank, watcher = store.rank(), Watcher(store).watch(A)
    watcher.where(A)
    watcher.peer.send(Watch([], [Watched(key, c, False, OWNER) for c, key in enumerate(A)]))
    rank.save(A + B)
    assert watcher.where(A) == "- - - -" and not disk.calls["has"]
