import contextlib
import random
import tracemalloc

import pytest

from lmcache_ascend.bench.traces.disk import ModelDisk
from lmcache_ascend.config import Settings
from lmcache_ascend.config.tiers import TierSpec
from lmcache_ascend.core.groups import ObjectExtent
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.core.transfers import Origin
from lmcache_ascend.protocol.messages import (
    GroupShape,
    Hello,
    Lookup,
    NewObject,
    Report,
    Reserve,
    Shard,
)
from lmcache_ascend.store.curve import Curves
from lmcache_ascend.store.curve.curves import MIN_REQUESTS
from lmcache_ascend.store.curve.simulation import FACTORS, MAX_ENTRIES, MAX_MESSAGE_CHUNKS
from lmcache_ascend.store.cutoffs import Clears, Cutoffs
from lmcache_ascend.store.engines import Engines
from tests.store.peers import OWNER, PAGE, LocalStore, dense, hybrid, prompt

WINDOW_ONLY = Shard(b"window", (GroupShape(0, ObjectExtent(1, 2), PAGE),), "window")


class Model:
    """`Curves` with no store around it, and a clock that a test sets."""

    def __init__(self, pages, tiers=(), **settings):
        settings = Settings(**{"eviction_policy": "lru"} | settings)
        self.seconds, self.engines = 1000, Engines()
        self.cutoffs = Cutoffs(settings.max_age, Clears(), lambda: self.seconds * 10**9)
        self.curves = Curves(settings, pages * PAGE, tiers, self.engines, self.cutoffs)
        self.session = self.join("engine", dense())

    def join(self, name, shard, **hello):
        session = self.engines.open_session(object(), Hello(name, name, **hello))
        if shard:
            session.engine.attach(session, 0, shard)
        return session

    def ask(self, keys, **hit_chunks):
        """A chunk has one token."""
        self.cutoffs.advance()
        self.curves.observe(self.session, Lookup(1, (0,), 0, keys, 0, origin=Origin(1, OWNER)))
        self.curves.observe(self.session, Report(len(keys), hit_chunks, {}))

    def scan(self, rounds=10, between=lambda: None):
        """Ten prompts of three chunks in turn. Under LRU, fewer than 30 pages hit only heads."""
        for _ in range(rounds):
            for name in range(10):
                self.ask(prompt(name, 3))
            between()

    def rates(self):
        curves = self.curves.status()
        return {each.medium: [round(p.hit_rate, 3) for p in each.points] for each in curves}


def disk(pages, place, stripe=None):
    tier = ModelDisk(pages, PAGE)
    tier.spec = TierSpec("disk", {}, place, place, stripe=stripe)
    return tier


class UncheckedStore(LocalStore):
    def check(self):
        """After each of thousands of messages, that would take most of the time."""


def chats(count=300):
    """Yields each request's chat and its keys. A few chats are open at a time."""
    rng, lengths = random.Random(0), {}
    for time in range(count):
        chat = time // 4 + int(rng.expovariate(1 / 8))
        lengths[chat] = lengths.get(chat, 0) + rng.randint(1, 3)
        yield chat, prompt(chat, lengths[chat])


def serve_chats(pages, models):
    """Each model is its ranks' shards and a chunk's tokens. Returns the store's status."""
    with contextlib.closing(UncheckedStore(pages, eviction_policy="lru")) as local:
        engines = [
            [
                local.rank(shard, rank, engine=str(n), model=str(n))
                for rank, shard in enumerate(each)
            ]
            for n, (each, _) in enumerate(models)
        ]
        for chat, keys in chats():
            ranks, tokens = engines[chat % len(models)], models[chat % len(models)][1]
            hit, _ = ranks[0].hit(keys, ranks=tuple(range(len(ranks))))
            for rank in ranks:
                rank.save(keys, range(hit, len(keys)))
            ranks[0].send(Report(tokens * len(keys), {"memory": tokens * hit}, {}))
            for rank in ranks:
                rank.channel.receive(), rank.inbox.clear()
        return local.store.status()


@pytest.mark.parametrize(
    "pages, models, tolerance",
    [
        (40, [([dense()], 256)], 0.02),
        (80, [([dense("left"), dense("right")], 256)], 0.02),
        (40, [([dense(), dense()], 256)], 0.02),
        (80, [([hybrid()], 256)], 0.04),  # a miniature's hit needs no resume point
        (80, [([dense("small")], 128), ([dense("large", 3 * PAGE)], 1024)], 0.02),
    ],
    ids=["dense", "two shards", "two replicas", "hybrid", "two models"],
)
def test_each_point_is_near_a_store_of_that_size(pages, models, tolerance):
    (curve,) = serve_chats(pages, models).curves
    assert [point.size_bytes for point in curve.points] == [f * pages * PAGE for f in FACTORS]
    assert curve.points[-1].hit_rate > curve.points[0].hit_rate + 0.3
    for point in curve.points:
        status = serve_chats(point.size_bytes // PAGE, models)
        real = status.hit_tokens["memory"] / status.asked_tokens
        assert point.hit_rate == pytest.approx(real, abs=tolerance), point


def test_a_store_in_its_own_process_gives_the_curve(private_store, join):
    peer = join(private_store.settings(max_local_cpu_size=2**-7, eviction_policy="lru"))
    peer.attach(dense(size=peer.welcome.pool_bytes // 8))
    for number in range(MIN_REQUESTS):
        hit, _ = peer.hit(keys := prompt(number % 10, 1))
        peer.save(keys)
        peer.send(Report(256, {"memory": 256 * hit}, {}))
    status = private_store.wait_for(lambda status: status.asked_tokens == 256 * MIN_REQUESTS)
    (curve,) = status.curves
    assert [point.hit_rate for point in curve.points] == pytest.approx([0, 0, 0.9, 0.9, 0.9])


def test_there_is_no_curve_until_there_is_enough_traffic():
    model = Model(8)
    for number in range(MIN_REQUESTS):
        assert model.rates() == {}
        model.ask(prompt(number, 2))
    assert model.rates() == {"memory": [0] * 5}


def test_a_scan_hits_once_it_fits():
    model = Model(8)
    model.scan()
    assert model.rates() == {"memory": [0, 0, 0, 0.9, 0.9]}


def test_a_stripe_adds_up_and_a_second_copy_does_not():
    model = Model(2, [disk(8, "a", "stripe"), disk(8, "b", "stripe"), disk(12, "copy")])
    model.scan()
    assert model.rates() == {"memory": [0] * 5, "disk": [0, 0, 0.9, 0.9, 0.9]}


def test_a_pool_that_keeps_nothing_has_no_curve():
    model = Model(64, [disk(16, "disk")], local_cpu=False, local_disk="disk")
    model.scan()
    assert model.rates() == {"disk": [0, 0, 0.9, 0.9, 0.9]}


def test_an_exclusive_pool_adds_to_the_device_until_a_second_engine_comes():
    def rates(engines):
        model = Model(16, eviction_policy="auto")
        model.session.engine.detach(model.session)
        model.session, *_ = [model.join(str(n), dense(), device_chunks=22) for n in range(engines)]
        model.scan()
        return model.rates()["memory"]

    assert rates(1) == [0] * 5  # the present size is already enough
    assert rates(2) == [0, 0, 0.9, 0.9, 0.9]


def test_what_a_remote_tier_served_is_no_gain():
    model = Model(8)
    for number in range(100):
        model.ask(prompt(number % 10, 3), remote=3 * (number >= 10))
    assert model.rates() == {"memory": [0.9] * 5}


@pytest.mark.parametrize("max_age, rate", [(5, 0), (15, 0.5), (1000, 0.9)])
def test_no_size_hits_on_what_has_expired(max_age, rate):
    model = Model(8, max_age=max_age)
    model.scan(between=lambda: setattr(model, "seconds", model.seconds + 10))
    assert model.rates() == {"memory": [0, 0, 0, rate, rate]}


def test_no_size_hits_on_what_has_been_cleared():
    model = Model(8)
    model.scan(5)
    model.cutoffs.clears.add(Owners(), None, model.cutoffs.time_ns())
    model.seconds += 1
    model.scan(5)
    assert model.rates() == {"memory": [0, 0, 0, 0.8, 0.8]}


def test_a_sample_finds_the_gain_beside_a_prefix_that_every_request_has():
    model, system = Model(2000), prompt("system", 4)
    for number in range(2400):
        model.ask(system + prompt(number % 1200, 6), memory=4)
    assert model.curves.simulation.sample.share < 0.7
    assert model.rates()["memory"] == pytest.approx([0.4, 0.4, 0.4, 0.7, 0.7], abs=0.02)


@pytest.mark.parametrize("shard", [dense(), WINDOW_ONLY], ids=["dense", "window only"])
def test_memory_is_bounded_however_large_the_pool(shard):
    model = Model(2**30, eviction_policy="auto")
    model.session = model.join("other", shard)
    tracemalloc.start()
    try:
        for number in range(200):
            model.ask(prompt(number, 100))
            assert model.curves.simulation.num_entries <= MAX_ENTRIES
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 16 * 2**20


def test_one_long_prompt_is_little_work_and_leaves_most_of_the_sample():
    model = Model(2**30)
    model.ask(prompt("long", 20_000))
    assert model.curves.simulation.num_entries <= len(FACTORS) * MAX_MESSAGE_CHUNKS
    assert model.curves.simulation.sample.share > 0.8


@pytest.mark.parametrize("policy", ["auto", "lru"])
@pytest.mark.parametrize("seed", range(6))
def test_odd_messages_leave_rising_curves(policy, seed):
    rng = random.Random(seed)
    tiers = [disk(rng.choice([0, 1, 50]), "disk")] * (seed % 2)
    model = Model(rng.choice([1, 30]), tiers, eviction_policy=policy, max_age=20)
    model.session.engine.detach(model.session)
    shards = [None, hybrid(), WINDOW_ONLY, dense(size=2**60)][: 2 + seed % 3]
    sessions = [model.join(str(n), s, device_chunks=20) for n, s in enumerate(shards)]
    sessions.append(model.join("1", None, device_chunks=rng.choice([-1, 5, 2**62])))
    pool = [b"", b"\0", *prompt("odd", 60)]

    def keys():
        return rng.choices(pool, k=rng.choice([0, 1, 5, 20]))

    def number():
        return rng.choice([0, 1, 7, 2**31 - 1])

    def count():
        return rng.choice([-5, 0, 3, 100, 2**63 - 1 if seed == 5 else 9])

    for _ in range(500):
        model.seconds += rng.choice([-1, 0, 2])
        model.cutoffs.advance()
        for message in (
            Lookup(-1, (), number(), keys(), 0, device_keys=keys(), is_repeat=rng.random() < 0.1),
            Reserve(0, [NewObject(k, number(), rng.randrange(3), pool[-1]) for k in keys()]),
            Report(count(), {rng.choice(["memory", "tape"]): count()}, {"bypassed": count()}),
        ):
            model.curves.observe(rng.choice(sessions), message)
        for rates in model.rates().values():
            assert 0 <= rates[0] <= rates[-1] <= 1 and rates == sorted(rates)
    assert model.rates()


def test_a_sample_that_has_shrunk_to_nothing_gives_flat_curves():
    model = Model(8, eviction_policy="auto")
    while model.curves.simulation.sample.limit:
        model.curves.simulation.sample.narrow()
    model.scan()
    assert model.rates() == {"memory": [0] * 5}
