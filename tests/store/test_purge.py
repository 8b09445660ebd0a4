"""Removing one tenant's or model's KV, and that it stays gone."""

import pytest

from lmcache_ascend.core.keys import owner_of, tenant_digest
from lmcache_ascend.core.owners import Owners, model_of
from lmcache_ascend.protocol.messages import Clear, Commit, Pin, Purge, Purged, Status
from lmcache_ascend.store import cutoffs
from lmcache_ascend.store.cutoffs import Clears
from tests.files import num_files
from tests.store.peers import PAGE, dense, hybrid, prompt

A, B, C = (prompt(name, 4) for name in "abc")
ALICE = Owners(tenant=tenant_digest("alice"))


@pytest.fixture
def on_disk(local, tmp_path):
    def make(**more):
        store = local(local_disk=str(tmp_path / "disk"), max_local_disk_size=1.0, **more)
        store.settle()
        return store

    return make


def counts(purged):
    return [tier.objects for tier in purged.tiers]


@pytest.mark.parametrize(
    ("request_", "left"),
    [
        (Purge(owners=ALICE), [0, 4, 0]),
        (Purge("qwen"), [0, 0, 4]),
        (Purge(model_of(owner_of(b"qwen", None)).hex()), [0, 0, 4]),
        (Purge("qwen", ALICE), [0, 4, 4]),
        (Purge("nobody's"), [4, 4, 4]),
    ],
    ids=["tenant", "model", "digest", "both", "unknown model"],
)
@pytest.mark.parametrize("is_restarted", [False, True])
def test_just_that_owner_goes_from_memory_and_disk(on_disk, tmp_path, request_, left, is_restarted):
    def ranks(store):
        owners = ("alice", "qwen"), ("bob", "qwen"), ("alice", "deepseek")
        return [store.rank(engine=s + model, model=model).of(s, model) for s, model in owners]

    store = on_disk()
    for rank, keys in zip(ranks(store), (A, B, C), strict=True):
        rank.save(keys)
    store.settle()
    if is_restarted:  # only the files know the models' names now
        store.close()
        store = on_disk()
    gone = 12 - sum(left)
    assert counts(store.connect("admin").ask_for(request_, Purged)) == [
        0 if is_restarted else gone,
        gone,
    ]
    assert num_files(tmp_path) == sum(left)
    assert [rank.hit(keys)[0] for rank, keys in zip(ranks(store), (A, B, C), strict=True)] == left


def test_a_dry_run_counts_and_changes_nothing(on_disk, tmp_path):
    store = on_disk()
    rank = store.rank(hybrid()).of("alice")
    rank.computed_at = store.time_ns()
    rank.save(A)
    store.settle()
    purged = rank.ask_for(Purge(owners=ALICE, is_dry_run=True), Purged)
    assert counts(purged) == [5, 5] and purged.tiers[0].nbytes == 6 * PAGE
    rank.save(B)
    assert (rank.hit(A)[0], rank.hit(B)[0]) == (4, 4)


@pytest.mark.parametrize(
    ("message", "answer"),
    [(Purge(owners=ALICE), Purged), (Purge("model"), Purged), (Clear(), Status)],
    ids=["tenant", "model", "everything"],
)
def test_what_a_device_still_holds_is_not_saved_again(on_disk, tmp_path, message, answer):
    store = on_disk(clears=Clears(tmp_path / "clears"))
    rank, before = store.rank().of("alice"), store.time_ns()
    rank.save(A)
    rank.ask_for(message, answer)
    for _ in "this store", "the next":
        rank.computed_at = before
        rank.save(A)
        assert store.settle().objects == num_files(tmp_path) == 0
        store.close()
        store = on_disk(clears=Clears(tmp_path / "clears"))
        rank = store.rank().of("alice")
    rank.save(A)  # computed anew
    assert store.settle().objects == num_files(tmp_path) == 4


def test_a_save_that_is_under_way_does_not_outlast_the_purge(on_disk, tmp_path):
    store = on_disk()
    rank = store.rank().of("alice")
    ticket, _ = rank.reserve(A)
    rank.ask_for(Purge(owners=ALICE), Purged)
    rank.send(Commit(ticket, True))
    assert store.settle().objects == num_files(tmp_path) == rank.hit(A)[0] == 0


def test_a_load_that_is_under_way_keeps_its_bytes_and_writes_nothing_back(on_disk, tmp_path):
    store = on_disk(pages=8)
    rank = store.rank().of("alice")
    rank.save(A)
    found = rank.lease(A)
    rank.ask_for(Purge(owners=ALICE), Purged)
    rank.of("bob").save(prompt("flood", 8))
    rank.verify(found, A)
    rank.close()
    store.settle()
    assert num_files(tmp_path) == 4 and store.rank().of("alice").hit(A)[0] == 0


def test_its_pins_go_too_and_no_one_elses(local):
    store = local()
    rank = store.rank()
    for salt, keys in ("alice", A), ("bob", B):
        rank.of(salt).save(keys)
        rank.send(Pin(b"name", rank.owner, keys, 60))
    rank.ask_for(Purge(owners=ALICE), Purged)
    assert (store.store.status().pins.count, store.store.status().pins.used_bytes) == (1, 4 * PAGE)


def test_objects_that_name_no_owner_stay_and_are_reported(on_disk, tmp_path):
    store = on_disk()
    rank = store.rank()
    rank.of("alice").save(A)
    assert [t.has_ownerless for t in rank.ask_for(Purge(owners=ALICE), Purged).tiers] == [False] * 2
    rank.owner = None
    rank.save(B)
    assert [t.has_ownerless for t in rank.ask_for(Purge(owners=ALICE), Purged).tiers] == [True] * 2
    assert rank.hit(B)[0] == 4


def test_others_are_served_between_the_slices_of_a_large_purge(local):
    store = local(1 << 12)
    store.check = lambda: None
    rank = store.rank(dense(size=512))
    for index in range(40):
        rank.of("alice").save(prompt(index, 100))
    rank.of("bob").save(B)
    admin = store.connect("admin")
    admin.send(Purge(owners=ALICE))
    assert rank.hit(B)[0] == 4 and store.store.status().objects > 4
    assert counts(admin.expect(Purged)) == [4000] and store.store.status().objects == 4


def test_the_record_of_clears_is_bounded_and_errs_towards_gone(monkeypatch):
    monkeypatch.setattr(cutoffs, "MAX_CLEARS", 4)
    clears = Clears()
    for time in range(1, 20):
        clears.add(Owners(tenant=tenant_digest(f"tenant {time}")), None, time)
    assert len(clears._times) <= 4
    assert all(clears.last(owner_of(b"m", f"tenant {t}"), "m") >= t for t in range(1, 20))


def test_a_damaged_record_counts_as_a_clear_of_everything(tmp_path):
    (file := tmp_path / "clears").write_text("{")
    assert Clears(file).last(owner_of(b"m", "bob"), "m") == file.stat().st_mtime_ns
