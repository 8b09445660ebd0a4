import functools
import itertools
import random

import pytest

from lmcache_ascend.bench.traces.belady import best_hit_tokens
from lmcache_ascend.bench.traces.sizes import Sizes
from lmcache_ascend.bench.traces.sweep import hit_tokens
from lmcache_ascend.bench.traces.workload import make_trace
from tests.bench.traces.helpers import BLOCK, trace_of


@pytest.mark.parametrize(
    "prompts, pool, device, policy, blocks",
    [
        # The second prompt takes the block that held a partial one, and two from the first's tail.
        (["abcd", "xy", "abcd"], 9, 5, None, 2),
        (["abcd", "xy", "abcd"], 9, 5, "lru", 4),
        (["abcd", "xy", "abcd"], 5, 5, "lru", 3),
        (["abcd", "xy", "abcd"], 4, 5, "lru", 2),
        # A hit on the device keeps "ab" in the pool as well, so "cd" goes.
        (["ab", "cd", "ab", "wxyz", "ab", "cd"], 6, 5, "lru", 4),
        (["abcdef", "abcdef"], 9, 4, "lru", 3),  # longer than the device
        (["", "", "a"], 2, 2, "lru", 0),
    ],
)
def test_exact_counts(prompts, pool, device, policy, blocks):
    assert hit_tokens(trace_of(*prompts), Sizes(pool, device), policy) == blocks * BLOCK


def test_by_default_a_full_pool_adds_to_a_device_of_its_own_size():
    prompts = [letter * 4 for letter in "abcdefghijkl"] * 5  # 48 blocks
    trace, sizes = trace_of(*prompts), Sizes(33, 33)
    assert hit_tokens(trace, sizes, "lru") == 0
    assert hit_tokens(trace, sizes, "auto") >= 3 * 48 * BLOCK


def test_engines_share_the_pool_but_not_their_devices():
    trace, sizes = trace_of(*["abc"] * 40), Sizes(3, 4)
    assert hit_tokens(trace, sizes, None, engines=3) == 37 * 3 * BLOCK
    assert hit_tokens(trace, sizes, "lru", engines=3) == 39 * 3 * BLOCK


def test_routing_depends_only_on_the_seed():
    trace, sizes = make_trace(200), Sizes(100, 100)
    first, again, other = (hit_tokens(trace, sizes, None, 2, seed) for seed in (1, 1, 2))
    assert first == again != other


def brute_force(trace, size):
    @functools.cache
    def best(index, kept):
        if index == len(trace.requests):
            return 0
        blocks = trace.requests[index].blocks
        hits = len(list(itertools.takewhile(kept.__contains__, blocks)))
        known = kept.union(blocks)
        choices = itertools.combinations(known, min(size, len(known)))
        return hits + max(best(index + 1, frozenset(choice)) for choice in choices)

    return best(0, frozenset()) * BLOCK


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_beladys_bound_is_the_best_of_all_choices(size):
    rng = random.Random(size)
    for _ in range(30):
        trace = trace_of(*(rng.choices("ab", k=rng.randint(1, 3)) for _ in range(9)))
        assert best_hit_tokens(trace, size) == brute_force(trace, size)
