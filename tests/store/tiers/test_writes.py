"""What a lower tier is sent, when it keeps up and when it does not. Time is simulated."""

import pytest

from lmcache_ascend.core.labels import Medium
from lmcache_ascend.protocol.messages import Clear, Status
from tests.store.peers import PAGE, dense, hybrid, ids, prompt

A, B, C = (prompt(name, 8) for name in "abc")
SHARDS = 4


def ranks_of(store, make_shard=dense, count=SHARDS, owner=True):
    ranks = [store.rank(make_shard(f"shard {rank}"), rank) for rank in range(count)]
    for rank in ranks if not owner else ():
        rank.owner = None
    return ranks


def prefill(store, ranks, keys, step_chunks=8, step_seconds=0.0, points=()):
    """Each rank saves each step on its own, a little after the one before."""
    request = next(ids)
    for first in range(0, len(keys), step_chunks):
        chunks = range(first, min(first + step_chunks, len(keys)))
        for rank in ranks:
            rank.save(keys, chunks, [len(keys) - 1, *points], request)
            store.advance(step_seconds / len(ranks))


def hits(ranks, keys):
    found = ranks[0].load(keys, ranks=tuple(range(len(ranks))))
    return found.end_chunk


@pytest.mark.parametrize("share", [0.9, 0.5, 0.1])
@pytest.mark.parametrize(
    ("make_shard", "owner"),
    [(dense, True), (hybrid, True), (dense, False)],
    ids=["dense", "with resume points", "from the first release"],
)
def test_a_tier_that_takes_a_share_of_the_saves_gives_that_share_of_hits(
    world, share, make_shard, owner
):
    count, chunks, tier = 100, 16, world.tier(batch_bytes=4 * PAGE)
    prompts = [prompt(number, chunks) for number in range(count)]
    pages = SHARDS * (chunks + 2 * (make_shard is hybrid))
    tier.write_rate = share * pages * PAGE  # a prompt is saved each second
    store = world.store(tier, pages=6 * pages)
    ranks = ranks_of(store, make_shard, owner=owner)
    for keys in prompts:
        prefill(store, ranks, keys, step_seconds=0.5)
    status = store.settle()

    saved, unwritten = status.counts["saved_objects"], status.counts["unwritten_objects"]
    assert saved == count * SHARDS * (chunks + (make_shard is hybrid))
    assert len(tier.objects) + unwritten == saved
    assert ranks[0].usage().unwritten_objects == {"disk": unwritten}
    ranks = ranks_of(world.store(tier, pages=4 * pages), make_shard)
    assert 0.97 * share <= sum(hits(ranks, keys) for keys in prompts) / (count * chunks) < 1


def test_ranks_that_share_the_saving_of_one_shard_leave_no_holes(world):
    tier = world.tier(batch_bytes=PAGE)
    tier.write_rate = 8 * PAGE
    store, prompts = world.store(tier), [prompt(number, 16) for number in range(40)]
    ranks = [store.rank(dense(), rank) for rank in range(SHARDS)]
    for keys in prompts:
        request = next(ids)
        for index in reversed(range(SHARDS)):
            ranks[index].save(keys, range(index, 16, SHARDS), request=request)
            store.advance(1 / SHARDS)
    store.settle()
    rank = world.store(tier).rank()
    assert sum(rank.hit(keys)[0] for keys in prompts) == len(tier.objects) >= 40 * 8


def test_a_prefix_that_was_shed_is_written_whole_at_its_next_hit(world):
    tier = world.tier()
    store = world.store(tier, pages=32)
    rank, tier.is_hung = store.rank(), True
    for keys in A, B, C:
        rank.save(keys)
    tier.is_hung = False
    assert store.settle().counts["unwritten_objects"] == 8
    assert rank.hit(C) == (8, None)
    store.settle()
    assert world.store(tier).rank().hit(C) == (8, None)


def test_a_hung_tier_never_takes_the_room_that_saves_need(world):
    tier = world.tier()
    store = world.store(tier, pages=16)
    rank, tier.is_hung = store.rank(), True
    for number in range(6):
        assert min(rank.save(prompt(number, 8))) >= 0
    assert store.store.status().counts["unwritten_objects"] == 40
    store.advance(11)
    assert "no answer within 10 s" in rank.usage().tier_problems["disk"]
    tier.is_hung = False


def test_a_long_prompt_is_cut_at_the_same_chunk_on_every_rank(world):
    tier = world.tier()
    store = world.store(tier, pages=128)
    ranks, keys, tier.is_hung = ranks_of(store), prompt("long", 32), True
    prefill(store, ranks, keys, step_chunks=4)
    tier.is_hung = False
    store.settle()
    assert hits(ranks_of(world.store(tier, pages=128)), keys) == len(tier.objects) / SHARDS == 24


def test_writes_that_a_tier_refuses_or_has_no_room_for_are_counted_and_it_is_still_read(world):
    tier = world.tier()
    store = world.store(tier, local_cpu=False)
    rank, tier.max_objects = store.rank(), 5
    rank.save(A)
    status = store.settle()
    assert (status.tiers[1].problem, status.tiers[1].unwritten_objects) == (None, 3)

    tier.write_refusal = "READONLY"
    for _ in range(2):  # the first is refused, and the second is not tried
        rank.save(B)
        status = store.settle()
    assert "READONLY" in status.tiers[1].problem and status.tiers[1].is_readable
    assert status.counts["unwritten_objects"] == 3 + 16
    store.advance(60)
    assert rank.hit(A)[0] == 5 and rank.usage().tier_problems["disk"]

    tier.write_refusal = None
    store.advance(10)
    assert rank.usage().tier_problems["disk"] is None


@pytest.mark.parametrize("owner", [True, False])
def test_ten_times_the_prompt_costs_the_tier_no_more_for_each_chunk(world, owner):
    costs = []
    for chunks in 16, 160:
        tier = world.tier()
        store = world.store(tier, pages=1024)
        prefill(store, ranks_of(store, owner=owner), prompt("p", chunks), step_seconds=0.1)
        store.settle()
        costs.append((sum(tier.counts.values()) / chunks, sum(tier.calls.values()) / chunks))
    assert costs[0][0] == costs[1][0] == SHARDS and costs[1][1] <= costs[0][1]


def test_a_prefix_that_keeps_hitting_in_memory_is_touched_once_in_a_while(world):
    tier = world.tier()
    store = world.store(tier)
    rank = store.rank()
    rank.save(A)
    store.settle()
    for _ in range(100):
        assert rank.hit(A) == (8, None)
        store.advance(0.12)
    assert (tier.calls["has"], tier.calls["touch"]) == (0, 3)


@pytest.mark.parametrize("owner", [True, False])
def test_a_tail_is_never_newer_than_its_head(world, owner):
    tier, keys = world.tier(), prompt("chat", 24)
    store = world.store(tier)
    (rank,) = ranks_of(store, count=1, owner=owner)
    for end in range(4, 25, 4):
        request = next(ids)
        for _ in range(2):
            assert rank.hit(keys[:end], request=next(ids))[0] == end - 4
        rank.load(keys[:end], request=request)
        for chunk in range(end - 4, end):
            rank.save(keys, [chunk], request=request)
            store.settle()
        stamps = list(tier.used_at.values())
        assert stamps == sorted(stamps, reverse=True) and len(stamps) == end


def test_a_read_object_keeps_the_time_at_which_it_was_computed(world):
    remote, disk = world.tier("remote", Medium.REMOTE), world.tier()
    store = world.store(remote)
    store.rank().save(A)
    store.settle()
    store = world.store(disk, remote)
    assert store.rank().load(A).tiers == ["remote"] * 8
    store.settle()
    assert disk.objects == remote.objects


def test_clear_waits_for_the_writes_under_way_and_drops_the_rest(world):
    tier = world.tier(batch_bytes=PAGE, max_writes=1)
    tier.write_rate = PAGE
    store = world.store(tier)
    rank = store.rank()
    rank.save(A)
    rank.send(Clear())
    rank.expect(Status)
    rank.save(B[:1])
    store.settle()
    assert (len(tier.objects), rank.hit(A)[0]) == (1, 0)


def test_what_is_read_during_a_clear_is_not_written_back(world):
    fast, slow = world.tier("fast", stripe="disks"), world.tier("slow", stripe="disks")
    store = world.store(fast, slow)
    rank = store.rank()
    rank.save(A), rank.save(B)
    store.settle()
    slow.latency = 1.0
    rank.send(Clear())
    store.advance(0.5)
    rank.save(A)  # as from the device's own cache
    rank.expect(Status)
    store.settle()
    assert (fast.objects, slow.objects, rank.hit(A)[0]) == ({}, {}, 0)


class TestSeveralDirectories:
    @pytest.fixture
    def disks(self, world):
        return [world.tier(f"disk {number}", stripe="disks") for number in range(4)]

    def chat(self, store, ranks, keys):
        for end in range(4, len(keys) + 1, 4):
            request = next(ids)
            found = ranks[0].load(keys[:end], ranks=(0, 1), request=request)
            for rank in ranks if found.end_chunk < end else ():
                rank.save(keys, range(found.end_chunk, end), request=request)
            store.settle()

    def test_losing_one_costs_only_its_share(self, world, disks):
        store, chats = world.store(*disks), [prompt(number, 12) for number in range(16)]
        ranks = ranks_of(store, count=2)
        for keys in chats:
            self.chat(store, ranks, keys)
        assert [len(disk.objects) for disk in disks] == [4 * 12 * 2] * 4

        disks[1].refusal = "Input/output error"
        store = world.store(*disks)
        ranks = ranks_of(store, count=2)
        assert sorted(hits(ranks, keys) for keys in chats) == [0] * 4 + [12] * 12
        for keys in chats:
            self.chat(store, ranks, keys)
        ranks = ranks_of(world.store(*disks), count=2)
        assert [hits(ranks, keys) for keys in chats] == [12] * 16

    def test_prompts_with_a_common_head_use_them_all(self, world, disks):
        store, prompts = world.store(*disks), [A[:4] + prompt(n, 8) for n in range(16)]
        ranks = ranks_of(store, count=2)
        for keys in prompts:
            self.chat(store, ranks, keys)
        assert min(len(disk.objects) for disk in disks) >= 3 * 8 * 2
        ranks = ranks_of(world.store(*disks), count=2)
        assert [hits(ranks, keys) for keys in prompts] == [12] * 16
