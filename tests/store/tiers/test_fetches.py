"""What lookups get from lower tiers, in bursts and from slow ones. Time is simulated."""

import pytest

from lmcache_ascend.cli.status import findings
from lmcache_ascend.core.groups import ObjectExtent
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.protocol.messages import (
    CancelLease,
    Fetching,
    GroupShape,
    LookupReply,
    Shard,
)
from lmcache_ascend.store.tiers import StillInUse
from tests.store.peers import PAGE, dense, hybrid, prompt

CHUNK_SECONDS = 0.05  # to compute one
DEFAULTS = {"seconds": 2.0, "chunk_seconds": CHUNK_SECONDS, "can_defer": True}
LONG = [prompt(number, 128) for number in range(4)]
POINTS = [0, 1, 3, 7, 15, 31, 63, 127]


def window_only(name="window"):
    return Shard(name.encode(), (GroupShape(0, ObjectExtent(1, 1), PAGE),), "window")


def stored(world, prompts, shard=None, points=None, owner=True, tier=None, **options):
    """A tier that has these prompts."""
    tier = tier or world.tier(**options)
    store = world.store(tier, pages=1024)
    rank = store.rank(shard)
    rank.owner = rank.owner if owner else None
    for keys in prompts:
        rank.save(keys, resume_points=points)
        store.settle()
    store.close()
    tier.calls.clear(), tier.counts.clear()
    return tier


def at_speed(tier, times_prefill):
    tier.read_rate = times_prefill * PAGE / CHUNK_SECONDS
    return tier


def first_token(world, rank, keys, **options):
    """The hit, and the time until the first token as a share of that with no connector."""
    start = world.clock.now
    found = rank.load(keys, **DEFAULTS | options)
    waited = world.clock.now - start
    return found, (waited / CHUNK_SECONDS + len(keys) - found.end_chunk) / len(keys)


@pytest.mark.parametrize("shard", [dense(), hybrid(), window_only()], ids=lambda s: s.layout)
@pytest.mark.parametrize("chunk_seconds", [None, 0.0, CHUNK_SECONDS])
def test_a_burst_six_times_the_pool_is_restored_whole_and_in_order(world, shard, chunk_seconds):
    prompts = [prompt(number, 8) for number in range(200)]
    tier = at_speed(stored(world, prompts, shard), 10)
    store = world.store(tier, pages=sum(map(len, tier.objects.values())) // PAGE // 6)
    rank = store.rank(shard)
    options = DEFAULTS | {"chunk_seconds": chunk_seconds, "seconds": 2 if chunk_seconds else 60}
    leases = [rank.ask(keys, **options) for keys in prompts]
    for lease, keys in zip(leases, prompts, strict=True):
        found = rank.expect(LookupReply)
        assert (found.lease, found.end_chunk) == (lease, 8)
        rank.verify(found, keys)
        store.advance(0.1)
        assert min(rank.save(prompt(("answer", lease), 1))) >= 0
        rank.send(CancelLease(lease))
    assert tier.counts["read"] == len(prompts) * (
        9 if shard == hybrid() else 8 if shard == dense() else 1
    )


@pytest.mark.parametrize("at", [0.01, 0.3])
def test_a_hiccup_of_the_tier_costs_a_burst_only_the_fetches_under_way(world, at):
    prompts = [prompt(number, 2) for number in range(200)]
    tier = at_speed(stored(world, prompts), 3)
    rank = world.store(tier, pages=1024).rank()
    world.clock.after(at + 0.001, lambda: setattr(tier, "is_hung", True))
    world.clock.after(at + 0.6, lambda: setattr(tier, "is_hung", False))
    for keys in prompts:
        rank.ask(keys, **DEFAULTS)
    assert sum(rank.expect(LookupReply).end_chunk == 2 for _ in prompts) >= 190


def test_a_fetch_that_finds_no_room_in_time_says_so_and_has_read_nothing(world):
    tier = stored(world, LONG)
    rank = world.store(tier, pages=200).rank()
    assert rank.lease(LONG[0], **DEFAULTS).end_chunk == 128
    assert rank.hit(LONG[1], **DEFAULTS) == (0, "no_room")
    assert tier.counts["read"] == 128


def test_one_engine_s_queue_does_not_hold_up_another_s(world):
    store = world.store(stored(world, LONG), pages=300)
    busy, other = store.rank(), store.rank(engine="other")
    for keys in LONG[:3]:
        busy.ask(keys, **DEFAULTS)
    busy.expect(LookupReply)
    assert other.hit(LONG[3], **DEFAULTS) == (128, None)
    assert busy.take(LookupReply) is None


@pytest.mark.parametrize("speed", [1.2, 2, 20])
@pytest.mark.parametrize("chunk_seconds", [0.0, CHUNK_SECONDS], ids=["new engine", "measured"])
def test_four_long_hits_from_a_tier_faster_than_prefill_are_whole(world, speed, chunk_seconds):
    rank = world.store(at_speed(stored(world, LONG), speed), pages=1024).rank()
    start = world.clock.now
    for keys in LONG:
        rank.ask(keys, **DEFAULTS | {"chunk_seconds": chunk_seconds})
    for place in range(1, 5):
        assert rank.expect(LookupReply).end_chunk == 128
        assert world.clock.now - start < 1.05 * place * 128 * CHUNK_SECONDS / speed
    assert (rank.take(Fetching) is not None) == (speed < 20)


@pytest.mark.parametrize("shard", [dense(), hybrid()], ids=lambda s: s.layout)
@pytest.mark.parametrize("speed", [0.9, 0.5, 0.1])
def test_a_tier_slower_than_prefill_costs_a_tenth_at_most_and_status_says_so(world, shard, speed):
    prompts = [prompt(number, 128) for number in range(8)]
    tier = at_speed(stored(world, prompts, shard, POINTS), speed)
    store = world.store(tier, pages=1024)
    rank, shares = store.rank(shard), []
    for keys in prompts[:6]:
        found, share = first_token(world, rank, keys)
        shares.append(share)
        store.advance((128 - found.end_chunk) * CHUNK_SECONDS)
    assert max(shares) <= 1.1 and min(shares) <= 1.001
    assert any("disk tier does not pay" in line for line in findings(store.settle()))
    assert "tier_too_slow" in store.settle().missed_lookups

    at_speed(tier, 5)
    store.advance(10)
    assert [first_token(world, rank, keys)[0].end_chunk for keys in prompts[6:]] == [128, 128]
    assert not store.settle().tiers[1].is_too_slow


def test_a_tier_that_stalls_is_given_up_soon_and_what_has_arrived_is_used(world):
    tier = at_speed(stored(world, LONG), 4)
    store = world.store(tier, pages=1024)
    rank = store.rank()
    assert rank.hit(LONG[0], **DEFAULTS) == (128, None)
    world.clock.after(0.8, lambda: setattr(tier, "is_hung", True))
    start = world.clock.now
    end, reason = rank.hit(LONG[1], **DEFAULTS)
    assert (60 <= end <= 64, reason) == (True, "deadline")
    assert world.clock.now - start < 3.0
    tier.is_hung = False


def test_engines_that_together_outrun_the_tier_compute_instead_of_queueing(world):
    prompts = [prompt(number, 128) for number in range(7)]
    store = world.store(at_speed(stored(world, prompts), 2.5), pages=2048)
    ranks = [store.rank(engine=str(number)) for number in range(6)]
    ranks[0].load(prompts[6], **DEFAULTS)
    for rank, keys in zip(ranks, prompts, strict=False):
        rank.ask(keys, **DEFAULTS)
    store.advance(0.01)
    assert [bool(rank.take(LookupReply)) for rank in ranks] == [False] * 2 + [True] * 4
    assert [rank.expect(LookupReply).end_chunk for rank in ranks[:2]] == [128, 128]


def test_fetches_keep_the_order_of_their_lookups_whichever_is_located_first(world):
    """Else two hosts of one engine could each hold the prompt that the other waits for."""
    near, far = stored(world, LONG[1:2]), stored(world, LONG[:1], place="far", medium=Medium.REMOTE)
    far.latency = 0.01
    rank = world.store(near, far, pages=400).rank()
    leases = [rank.ask(keys, **DEFAULTS) for keys in LONG[:2]]
    for lease in leases:
        found = rank.expect(LookupReply)
        assert (found.lease, found.end_chunk) == (lease, 128)
        rank.send(CancelLease(lease))


def test_short_prompts_do_not_each_pay_for_a_trial(world):
    prompts = [prompt(number, 8) for number in range(8)]
    rank = world.store(at_speed(stored(world, prompts), 0.1)).rank()
    shares = [first_token(world, rank, keys)[1] for keys in prompts]
    assert shares[0] < 1.3 and shares[1:] == [1] * 7


def test_a_distant_tier_that_pays_for_long_prompts_is_not_called_too_slow(world):
    tier = stored(world, [LONG[0], LONG[1][:1]])
    tier.latency = 0.06
    store = world.store(tier, pages=1024)
    rank = store.rank()
    assert [rank.hit(keys, **DEFAULTS)[0] for keys in (LONG[0], LONG[1][:1])] == [128, 1]
    assert rank.hit(LONG[2][:1], **DEFAULTS)[0] == 0
    assert not store.settle().tiers[1].is_too_slow


def test_a_decode_engine_waits_while_the_prefill_engine_s_saves_keep_coming(world):
    tier = world.tier(medium=Medium.REMOTE, batch_bytes=PAGE)
    tier.write_rate = 2 * PAGE / CHUNK_SECONDS
    prefill, decode = world.store(tier, pages=1024), world.store(tier, pages=1024)
    prefill.rank().save(LONG[0])
    rank = decode.rank()
    rank.ask(LONG[0], expected=True, **DEFAULTS)
    while not (found := rank.take(LookupReply)):
        prefill.advance(0.01), decode.advance(0.001)
    assert found.end_chunk == 128 and world.clock.now > 3


@pytest.mark.parametrize(("pages_per_second", "reads"), [(100, 128), (3250, 4), (1e9, 2)])
def test_reads_grow_to_what_the_tier_moves_in_its_read_seconds(world, pages_per_second, reads):
    tier = stored(world, LONG[:2], batch_bytes=PAGE, max_reads=2, read_seconds=0.01)
    tier.latency, tier.read_rate = 0, pages_per_second * PAGE
    rank = world.store(tier, pages=1024).rank()
    assert rank.hit(LONG[0], **DEFAULTS)[0] == 128
    tier.calls.clear()
    assert rank.hit(LONG[1], **DEFAULTS)[0] == 128
    assert tier.calls["read"] == reads


def test_a_decode_engine_does_not_wait_for_a_tier_that_is_too_slow(world):
    store = world.store(at_speed(stored(world, LONG), 0.2), pages=1024)
    rank = store.rank()
    for keys in LONG[:2]:
        assert first_token(world, rank, keys, expected=True)[1] < 1.1


def test_a_slow_remote_does_not_cost_the_hit_on_a_fast_disk(world):
    disk = stored(world, [keys[:64] for keys in LONG])
    remote = at_speed(stored(world, LONG, place="remote", medium=Medium.REMOTE), 0.2)
    store = world.store(disk, remote, pages=1024)
    rank = store.rank()
    for keys in LONG:
        found, share = first_token(world, rank, keys)
        assert found.end_chunk >= 64 and share < 0.6
        store.advance(3)


@pytest.mark.parametrize("speed", [0.5, 20])
def test_a_time_that_the_operator_sets_is_fixed(world, speed):
    rank = world.store(at_speed(stored(world, LONG), speed), pages=1024).rank()
    start = world.clock.now
    end, reason = rank.hit(LONG[0], seconds=0.25)
    assert (end, reason) == (int(0.25 / CHUNK_SECONDS * speed - 0.1), "deadline")
    assert world.clock.now - start == pytest.approx(0.25)


class TestCutShort:
    """Resume points end the chunks 1, 2, 4 ... 128."""

    def start(self, world, shard=None, pages=1024):
        tier = stored(world, LONG[:1], shard or hybrid(), POINTS)
        return tier, world.store(tier, pages=pages).rank(shard or hybrid())

    def test_by_a_fixed_time(self, world):
        tier, rank = self.start(world)
        at_speed(tier, 1)
        assert rank.hit(LONG[0], seconds=100 * CHUNK_SECONDS) == (64, "deadline")

    def test_by_a_fixed_time_where_the_points_outweigh_the_chunks(self, world):
        groups = GroupShape(0, ObjectExtent(1), 64), GroupShape(1, ObjectExtent(1, 1), 5 * PAGE)
        tier, rank = self.start(world, Shard(b"large state", groups, "state"))
        tier.latency = 0.1
        assert rank.hit(LONG[0], seconds=1.5) == (64, "deadline")

    def test_by_a_tier_that_hangs(self, world):
        tier, rank = self.start(world)
        at_speed(tier, 4)
        world.clock.after(0.7, lambda: setattr(tier, "is_hung", True))
        assert rank.hit(LONG[0], **DEFAULTS) == (32, "deadline")
        tier.is_hung = False

    def test_by_the_pool(self, world):
        assert self.start(world, pages=100)[1].hit(LONG[0], **DEFAULTS) == (64, "no_room")

    def test_by_other_leases(self, world):
        _, rank = self.start(world, pages=140)
        rank.reserve(LONG[1][:100])
        assert rank.hit(LONG[0], **DEFAULTS) == (32, "no_room")

    @pytest.mark.parametrize("shard", [hybrid(), window_only()], ids=lambda s: s.layout)
    def test_by_a_damaged_last_point(self, world, shard):
        tier, rank = self.start(world, shard)
        tier.objects[next(reversed(tier.objects))] = b"damaged"
        assert rank.hit(LONG[0], **DEFAULTS) == (64, "damaged")

    def test_by_a_shard_that_is_missing(self, world):
        tier = stored(world, LONG[:1], hybrid(), POINTS)
        stored(world, [LONG[0][:40]], hybrid("other"), POINTS, tier=tier)
        store = world.store(tier, pages=1024)
        rank, _ = store.rank(hybrid()), store.rank(hybrid("other"), 1)
        assert rank.hit(LONG[0], ranks=(0, 1), **DEFAULTS)[0] == 32
        assert tier.counts["read"] < 2 * 64


def test_a_plain_miss_is_one_question_and_a_hit_asks_for_one_object_of_each_chunk(world):
    tier = world.tier()
    store = world.store(tier, pages=2048)
    ranks = [store.rank(dense(str(rank)), rank) for rank in range(8)]
    assert ranks[0].hit(LONG[0], ranks=tuple(range(8)), **DEFAULTS) == (0, "never_seen")
    assert (tier.calls["has"], tier.counts["has"]) == (1, 4)
    for rank in ranks:
        rank.save(LONG[0], request=0)
    store.settle()
    store = world.store(tier, pages=2048)
    ranks = [store.rank(dense(str(rank)), rank) for rank in range(8)]
    tier.counts.clear()
    assert ranks[0].hit(LONG[0], ranks=tuple(range(8)), **DEFAULTS) == (128, None)
    assert (tier.counts["has"], tier.counts["read"]) == (4 + 127, 8 * 128)


def test_many_misses_at_once_outlast_a_distant_tier_s_queue(world):
    tier = stored(world, LONG[:1])
    tier.latency = 0.02
    rank = world.store(tier, pages=1024).rank()
    for number in range(256):
        rank.ask(prompt(("new", number), 4), **DEFAULTS)
    rank.ask(LONG[0], **DEFAULTS)
    replies = [rank.expect(LookupReply) for _ in range(257)]
    assert [reply.miss_reason for reply in replies] == ["never_seen"] * 256 + [None]


@pytest.mark.parametrize("shard", [dense(), hybrid()], ids=lambda s: s.layout)
def test_a_prefix_of_format_1_is_extended_in_format_2_and_hits_whole(world, shard):
    keys = LONG[0][:16]
    tier = stored(world, [keys[:8]], shard, owner=False)
    first_release = dict(tier.objects)
    store = world.store(tier)
    rank = store.rank(shard)
    assert rank.hit(keys, request=0)[0] == 8
    rank.save(keys, range(8, 16), request=0)
    store.settle()
    assert sorted(map(len, tier.objects)) == [32] * len(first_release) + [56] * len(first_release)
    assert world.store(tier).rank(shard).hit(keys) == (16, None)


def test_memory_that_a_failed_read_may_yet_fill_is_never_used_again(world, monkeypatch):
    keys, abandoned = prompt("stalled", 4), []
    tier = stored(world, [keys])

    def give_up(items):
        abandoned.extend(items)
        raise StillInUse("stalled")

    store = world.store(tier, pages=16)
    rank = store.rank()
    with monkeypatch.context() as patch:
        patch.setattr(tier, "read", give_up)
        assert rank.hit(keys)[0] == 0
    store.wait_for(lambda status: not status.tiers[-1].problem)
    for number in range(8):  # twice the pool
        rank.save(prompt(number, 4))
        store.settle()
    assert rank.hit(keys) == (4, None)
    assert abandoned and not any(any(item.data) for item in abandoned)
