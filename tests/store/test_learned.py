"""The learned policy beside LRU, behind the store's own index and rules of eviction."""

import itertools
import random

import pytest

from lmcache_ascend.store.eviction import Evictor
from lmcache_ascend.store.index import Index
from lmcache_ascend.store.objects import Node, NodeId
from lmcache_ascend.store.policy import learned, make_policy
from lmcache_ascend.store.policy.history import NUM_CLASSES, History
from lmcache_ascend.store.policy.reuse_rates import WARM_UP_REQUESTS, ReuseRates
from lmcache_ascend.store.tables import each_part
from tests.store.peers import hybrid, prompt

_numbers = itertools.count()


def fresh(chunks):
    return [b"%d" % next(_numbers) for _ in range(chunks)]


class Pool:
    """Calls a policy as the memory tier does, for nodes of one size and with no bytes."""

    def __init__(self, choice, size):
        self.policy, self.index, self.size = make_policy(choice, size), Index(), size
        self.evictor = Evictor(self.policy, self.index)
        self.evicted, self.count = [], 0

    def serve(self, keys):
        self.policy.on_request(keys)
        ids = (NodeId(key, chunk, False) for chunk, key in enumerate(keys))
        hit = len(list(itertools.takewhile(self.index.nodes.__contains__, ids)))
        self.save(keys)
        return hit

    def save(self, keys, first=0):
        nodes = []
        for chunk in range(first, len(keys)):
            node_id = NodeId(keys[chunk], chunk, False)
            if (node := self.index.nodes.get(node_id)) is None:
                parent = NodeId(keys[chunk - 1], chunk - 1, False) if chunk else None
                self.index.add(node := Node(node_id, parent, "model", ready={b"spec": None}))
                self.count += 1
            node.pins = 1
            nodes.append(node)
        while self.count > self.size:
            if (victim := self.evictor.next_victim()) is not None:
                self.count -= 1
                self.evictor.remove(victim)
                self.evicted.append(victim.id.key)
        for node in nodes:
            node.pins, node.is_candidate = 0, True
        self.policy.on_release(nodes[::-1])


def chats(requests, one_offs=0.0):
    """Twenty users answer in random order, after one system prompt."""
    rng, system = random.Random(0), fresh(2)
    histories = [system] * 20
    for _ in range(requests):
        if rng.random() < one_offs:
            yield system + fresh(rng.randint(5, 15))
            continue
        user = rng.randrange(len(histories))
        yield (keys := histories[user] + fresh(rng.randint(1, 3)))
        histories[user] = keys if rng.random() > 0.1 and len(keys) < 40 else system


def scan(requests):
    return itertools.islice(itertools.cycle([fresh(8) for _ in range(50)]), requests)


def documents(requests):
    popularity = [1 / rank for rank in range(1, 301)]
    return random.Random(0).choices([fresh(6) for _ in popularity], popularity, k=requests)


@pytest.mark.parametrize(
    ("traffic", "least_gain"),
    [
        pytest.param(lambda: chats(1500), -0.01, id="chats"),
        pytest.param(lambda: chats(1500, one_offs=0.5), 0.08, id="chats among one-off prompts"),
        pytest.param(lambda: scan(1500), 0.3, id="a cyclic scan"),
        pytest.param(lambda: documents(1500), 0.03, id="popular documents"),
    ],
)
def test_the_hit_rate_beside_lru(traffic, least_gain):
    assert gain(list(traffic())) >= least_gain


def test_what_a_scan_has_taught_fades_when_chats_follow():
    before, after = list(scan(1000)), list(chats(2000))
    assert gain(after[:1000], before) >= -0.04
    assert gain(after[1000:], before + after[:1000]) >= -0.015


def gain(requests, before=()):
    hits = {}
    for choice in "learned", "lru":
        pool = Pool(choice, 200)
        for keys in before:
            pool.serve(keys)
        hits[choice] = sum(map(pool.serve, requests))
    return (hits["learned"] - hits["lru"]) / sum(map(len, requests))


@pytest.mark.parametrize(
    "traffic",
    [
        pytest.param(lambda: chats(WARM_UP_REQUESTS - 1, 0.5), id="few requests"),
        pytest.param(lambda: (fresh(1 + n % 20) for n in range(600)), id="no reuse"),
    ],
)
def test_without_evidence_the_order_is_exactly_lru(traffic):
    ours, lru = Pool("learned", 100), Pool("lru", 100)
    for keys in traffic():
        answered = keys + fresh(1)
        for pool in ours, lru:
            pool.serve(keys)
            pool.save(answered, first=len(keys))
    assert len(lru.evicted) > 1000 and ours.evicted == lru.evicted


def test_the_order_depends_on_the_traffic_alone():
    requests, first, second = list(chats(600, 0.5)), Pool("learned", 100), Pool("learned", 100)
    for keys in requests:
        first.serve(keys)
        second.serve([key + b" hashes otherwise" for key in keys])
    assert first.evicted == [key.split()[0] for key in second.evicted]


def test_a_chunk_that_is_saved_again_without_a_request_keeps_its_class_and_age():
    history, keys = History(rates := ReuseRates(NUM_CLASSES)), fresh(1)
    for request in keys, keys, fresh(3):
        history.add_request(request)
    (use,) = history.last_uses([Node(NodeId(keys[0], 0, False), None, "model")])
    assert (use.uses, rates.now - use.time) == (2, 1)


def test_a_next_turn_inherits_its_uses_and_a_new_chat_does_not():
    history, system = History(ReuseRates(NUM_CLASSES)), fresh(2)

    def uses_of_last(keys):
        history.add_request(keys)
        return history.last_uses([Node(NodeId(keys[-1], 0, False), None, "model")])[0].uses

    assert [uses_of_last(system + fresh(1)) for _ in range(4)][2:] == [1, 1]
    turns = itertools.accumulate([system + fresh(1), fresh(1), fresh(2)])
    assert list(map(uses_of_last, turns)) == [1, 2, 3]


def test_memory_is_bounded_whatever_comes(monkeypatch):
    monkeypatch.setattr(learned, "MIN_HISTORY", 10)
    pool = Pool("learned", 50)
    for keys in chats(1500, 0.5):
        pool.serve(keys)
        pool.policy.on_request(keys[-1:] * 3)  # no real prompt repeats a key
    for _ in range(500):
        pool.save(fresh(2))
    history, rates = pool.policy._history, pool.policy._rates
    assert len(history) == rates._waiting.sum() == 50 * (1 + learned.HISTORY_PER_NODE)
    assert rates._waiting.min() == 0 and len(rates._period_starts) < 120
    assert sum(map(len, each_part(history._chunks))) == len(list(history._order)) == len(history)
    assert sum(len(list(queue)) for queue in pool.policy._queues) == pool.policy._num_queued <= 50


def test_a_queue_of_parents_is_not_passed_over_all_at_once(monkeypatch):
    pool = Pool("learned", 1000)
    for _ in range(500):
        pool.serve(keys := fresh(1))
        pool.save(keys + fresh(1), first=1)
    prompts = pool.policy._queues[0]
    monkeypatch.setattr(pool.policy._rates, "worth", lambda chunk_class, since: chunk_class)
    pool.save(fresh(1))
    assert len(list(prompts)) >= 500 - learned.MAX_FRUITLESS_BATCHES


def test_the_default_store_keeps_what_a_scan_needs_resume_points_included(local):
    """Each prompt takes four pages, so LRU would never hit."""
    rank = local(24).rank(hybrid())
    prompts, hits = [prompt(name, 2) for name in range(12)], []
    for keys in itertools.islice(itertools.cycle(prompts), WARM_UP_REQUESTS + 120):
        hits.append(rank.hit(keys)[0])
        rank.save(keys)
    assert not any(hits[:WARM_UP_REQUESTS]) and hits[-60:].count(2) >= 20
