"""No message holds up the store for longer as the pool grows. Work is counted, never timed."""

import gc
import sys

import pytest

from lmcache_ascend.bench.store_scale import store_scale
from lmcache_ascend.protocol.messages import (
    Changed,
    Clear,
    Commit,
    NewObject,
    NoOffset,
    Reserve,
    Reserved,
    Status,
)
from lmcache_ascend.store import compactor, slices
from lmcache_ascend.store.allocator import Allocator
from tests.store.peers import PAGE, dense, prompt

A, B = prompt("a", 8), prompt("b", 8)


def filled(local, pages, chunks=64, **settings):
    """A full store with its rank and prompts. Its integrity is left for the test to check."""
    store = local(pages, **settings)
    store.check = lambda: None
    rank, prompts = store.rank(), [prompt(number, chunks) for number in range(pages // chunks)]
    for keys in prompts:
        rank.save(keys)
    return store, rank, prompts


def reserve(keys, ticket=0):
    objects = [NewObject(key, c, 0, keys[c - 1] if c else b"") for c, key in enumerate(keys)]
    return Reserve(ticket, objects)


def most_calls(store, action):
    """The most calls of functions in the action, or in one of the ticks that it leaves."""
    counts = []

    def count(*event):
        counts[-1] += 1

    while action:
        counts.append(0)
        sys.setprofile(count)
        try:
            action()
        finally:
            sys.setprofile(None)
        action = store.pump if store.store.next_deadline() == store.now() else None
    store.store.check_integrity()
    return max(counts)


def clearing(local, pages):
    store, rank, _ = filled(local, pages)
    store.connect(watch=True)
    calls = most_calls(store, lambda: rank.send(Clear()))
    assert rank.expect(Status).objects == 0
    return calls


def leaving_with_saves_in_flight(local, pages):
    store, rank, _ = filled(local, pages)
    for number in range(pages // 64):
        rank.reserve(prompt(f"new {number}", 64))
    calls = most_calls(store, rank.close)
    assert store.store.status().tiers[0].used_bytes == 0
    return calls


def passing_over_leased_chunks(local, pages):
    store, rank, prompts = filled(local, pages, eviction_policy="lru")
    for keys in prompts[:-1]:
        rank.lease(keys)
    calls = most_calls(store, lambda: rank.send(reserve(A)))
    assert min(rank.expect(Reserved).offsets) >= 0
    return calls


@pytest.mark.parametrize(
    ("work", "pages"),
    [(clearing, 2048), (leaving_with_saves_in_flight, 2048), (passing_over_leased_chunks, 20480)],
)
def test_three_times_the_objects_hold_up_the_store_no_longer(local, work, pages):
    assert work(local, 3 * pages) <= 1.5 * work(local, pages)


@pytest.mark.parametrize("policy", ["lru", "learned"])
def test_no_table_holds_much_of_the_pool_and_the_garbage_collector_sees_no_object(local, policy):
    """Rebuilding a table, like a pass of the collector, is one call that nothing can interrupt."""

    def walked():
        gc.collect()
        return sum(len(gc.get_referents(each)) for each in gc.get_objects())

    pages = 8192
    store, rank, _ = filled(local, pages, eviction_policy=policy)
    rank.send(Clear())
    rank.expect(Status)
    before = walked()
    for number in range(2 * pages // 64):
        rank.hit(keys := prompt(f"new {number}", 64))
        rank.save(keys)
        store.store.memory.mark_on_device(keys)
    assert walked() - before < 1.5 * pages  # the misses that are remembered, which are bounded

    seen, pending, largest = set(), [store.store.memory], 0
    while pending:
        each = pending.pop()
        is_ours = type(each).__module__.startswith("lmcache_ascend")
        if id(each) not in seen and (is_ours or isinstance(each, dict | set | list)):
            seen.add(id(each))
            largest = max(largest, len(each) if isinstance(each, dict | set) else 0)
            pending += gc.get_referents(each)
    assert pages / 32 < largest < pages / 4


def test_a_clear_hides_everything_at_once_and_the_store_goes_on_meanwhile(local):
    store, rank, prompts = filled(local, 8192)
    watcher, admin = store.connect(watch=True), store.connect(engine="admin")
    leased = rank.lease(prompts[-1])
    admin.send(Clear())
    assert not any(rank.hit(keys)[0] for keys in prompts[::32])
    again = prompts[0] + prompt("more", 64)
    assert min(rank.save(again)) >= 0
    assert not store.boxes[admin.channel] and store.store.status().objects > 1024
    store.store.check_integrity()

    status = admin.expect(Status)
    assert (status.objects, status.counts.get("evicted_objects")) == (128 + 64, None)
    rank.verify(leased, prompts[-1])
    assert rank.hit(again) == (128, None) and rank.hit(prompts[1]) == (0, "evicted")
    announced = {key for keys in prompts for key in keys}
    while changed := watcher.take(Changed):
        announced = announced.union(changed.stored).difference(changed.evicted)
    assert announced == set(again)
    store.store.check_integrity()


def test_a_long_save_gets_its_room_in_slices_and_before_later_ones(local):
    store, rank, _ = filled(local, 4096)
    rank.send(reserve(prompt("long", 4096), ticket=1))
    rank.send(reserve(A, ticket=2))
    assert not store.boxes[rank.channel]
    store.store.check_integrity()
    first, second = rank.expect(Reserved), rank.expect(Reserved)
    assert (first.ticket, len(set(first.offsets)), min(first.offsets)) == (1, 4096, 0)
    assert second == Reserved(2, [NoOffset.NO_ROOM] * 8)


@pytest.mark.parametrize("ending", ["unwritten", "written", "gone"])
def test_a_save_that_ends_before_its_answer_publishes_nothing(local, ending):
    store, rank, _ = filled(local, 4096)
    other, keys = store.rank(engine="other"), prompt("long", 4096)
    rank.send(reserve(keys))
    rank.close() if ending == "gone" else rank.send(Commit(0, ending == "written"))
    assert min(other.save(A)) >= 0
    assert (other.hit(keys)[0], other.hit(A)[0]) == (0, 8)
    assert store.store.status().reservations == 0
    store.store.check_integrity()


def test_two_long_saves_of_one_prompt_store_it_once(local):
    store, rank, _ = filled(local, 4096)
    other, keys = store.rank(engine="other"), prompt("long", 2048)
    rank.send(reserve(keys))
    assert other.save(keys) == [NoOffset.PRESENT] * 2048
    assert min(rank.expect(Reserved).offsets) >= 0
    store.store.check_integrity()


def test_the_bytes_that_one_slice_moves_are_bounded(local, monkeypatch):
    monkeypatch.setattr(compactor, "_BYTES_PER_WORK", 4 * PAGE // slices.SLICE_WORK)
    store, small, prompts = filled(local, 256, chunks=1)
    for keys in prompts[::2]:
        small.hit(keys)
    moved, move = [0], Allocator.move

    def counted(*arguments):
        moved[-1] += 1
        move(*arguments)

    monkeypatch.setattr(Allocator, "move", counted)
    large = store.rank(dense("large", 32 * PAGE), engine="large")
    large.send(reserve(A[:2]))
    while store.store.next_deadline() == store.now():
        store.store.check_integrity()
        moved.append(0)
        store.pump()
    assert min(large.expect(Reserved).offsets) >= 0
    assert max(moved) <= 4 and sum(moved) >= 16
    assert all(small.hit(keys) == (1, None) for keys in prompts[::2])


@pytest.mark.slow
def test_the_benchmark_gives_its_rows():
    results = list(store_scale(quick=True))
    assert [result.unit for result in results] == ["ms"] * 2 + ["MiB"] * 3
    assert all(result.met for result in results[2:])
