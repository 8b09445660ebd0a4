"""A burst of requests with one stored prefix loads it once, and nobody waits for ever."""

import gc
import weakref

import pytest
from vllm.v1.request import RequestStatus

from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.integration.vllm import shared_loads
from lmcache_ascend.testing.rig import FULL, OURS, STATE, WINDOW, Caches, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import HIT, LONG, each, needs, park, warm
from tests.releases.schedulers import ALL

pytestmark = pytest.mark.slow

PREFIX, USERS = prompt(3072), 12
loads_async = needs("0.18", "a safe asynchronous load")
RESUMING = {"window": [FULL, WINDOW]} | ({"state": [FULL, STATE]} if since("0.23") else {})


def burst(rig, prompts):
    """The tokens loaded, the most blocks in use, and the steps that ran the model."""
    pool = rig.scheduler.kv_cache_manager.block_pool
    free = [pool.get_num_free_blocks()]
    requests, steps = [rig.add(tokens, 40) for tokens in prompts], 0
    while rig.requests:
        steps += rig.step()
        free.append(pool.get_num_free_blocks())
    assert all(request.answered for request in requests)
    return sum(request.restored for request in requests), free[0] - min(free), steps


def questions(tokens):
    return [PREFIX + prompt(tokens, user + 1) for user in range(USERS)]


@each(ALL)
def test_a_burst_loads_its_prefix_once(start, scheduler):
    rig = warm(start(scheduler, caches=Caches(num_blocks=400)), PREFIX + prompt(20, 99))
    loaded, blocks, _ = burst(rig, questions(20))
    assert (loaded, blocks) == (len(PREFIX), len(PREFIX) // 128 + USERS)


@pytest.mark.parametrize("prompts", [questions(20), questions(20)[:1] * USERS], ids=["users", "n"])
def test_a_burst_takes_no_more_blocks_and_steps_than_with_no_connector(start, prompts):
    options = {"caches": Caches(num_blocks=80)}
    _, plain_blocks, plain_steps = burst(start(connector=None, **options), prompts)
    loaded, blocks, steps = burst(warm(start(**options), PREFIX + prompt(20, 99)), prompts)
    assert (loaded, blocks) == (len(PREFIX), plain_blocks)
    assert steps <= 1.1 * plain_steps


@loads_async
@pytest.mark.parametrize("question_tokens", [20, 700])
@pytest.mark.parametrize("kind", RESUMING)
def test_a_window_or_state_is_loaded_once_too(start, kind, question_tokens):
    caches = Caches(RESUMING[kind], num_blocks=900, layers=1)
    options = {"caches": caches, "disable_hybrid_kv_cache_manager": False}
    prompts = questions(question_tokens)
    _, plain_blocks, plain_steps = burst(start(connector=None, **options), prompts)
    loaded, blocks, steps = burst(warm(start(**options), PREFIX + prompt(20, 99)), prompts)
    assert loaded == len(PREFIX) and blocks <= plain_blocks and steps <= plain_steps


@loads_async
@pytest.mark.parametrize("kind", RESUMING)
def test_a_cold_burst_pays_two_steps_and_a_block_for_its_inner_states(start, kind):
    caches = Caches(RESUMING[kind], num_blocks=900, layers=1)
    options = {"caches": caches, "disable_hybrid_kv_cache_manager": False}
    _, plain_blocks, plain_steps = burst(start(connector=None, **options), questions(20))
    _, blocks, steps = burst(start(**options), questions(20))
    assert blocks <= plain_blocks + (kind == "state")
    assert steps <= plain_steps + 2 * (kind == "state")


def test_histories_behind_one_system_prompt_load_it_once(start):
    rig, prompts = start(caches=Caches(num_blocks=400)), questions(520)
    for tokens in prompts:
        rig.generate(tokens)
    rig.forget()
    assert burst(rig, prompts)[0] == len(PREFIX) + USERS * 512


@loads_async
def test_without_a_prefix_cache_nobody_waits(start, npu):
    rig = warm(start(enable_prefix_caching=False))
    first, second = park(rig, npu), park(rig, npu)
    assert first.restored == second.restored == HIT and not first.computed
    npu.set(patience=2)


@loads_async
@pytest.mark.parametrize("fate", ["cancelled", "failed", "stuck"])
def test_a_request_outlives_the_load_that_it_waits_for(start, npu, monkeypatch, fate):
    rig = warm(start(connector=OURS | {"kv_load_failure_policy": "fail"}))
    if fate == "stuck":
        monkeypatch.setattr(shared_loads, "MAX_WAIT_SECONDS", 0.2)
    npu.set(reject_copies=2**40 if fate == "failed" else 0)
    first, second = park(rig, npu), rig.add(LONG, 2)
    if fate == "stuck":
        rig.run(until=lambda: second.restored)
        assert not first.computed
    else:
        for _ in range(20):
            rig.step()
        assert not second.restored
    if fate == "cancelled":
        rig.abort(first)
    npu.set(patience=2)
    rig.run(until=lambda: first.finish_reason)
    npu.set(reject_copies=0)
    rig.run()
    assert second.answered and second.restored == HIT
    assert first.answered == (fate == "stuck")


@loads_async
@pytest.mark.parametrize("fate", ["cancelled", "failed"])
def test_a_burst_whose_loader_is_lost_loads_once_more(start, npu, fate):
    connector = OURS | {"kv_load_failure_policy": "fail"}
    rig = warm(start(connector=connector, caches=Caches(num_blocks=400)))
    npu.set(reject_copies=2**40 if fate == "failed" else 0)
    first, others = park(rig, npu), [rig.add(LONG, 2) for _ in range(USERS)]
    for _ in range(20):
        rig.step()
    if fate == "cancelled":
        rig.abort(first)
    npu.set(patience=2)
    rig.run(until=lambda: first.finish_reason)
    npu.set(reject_copies=0)
    rig.run()
    assert all(request.answered for request in others)
    assert sum(request.restored for request in others) == HIT


def test_requests_that_have_waited_for_each_other_are_not_kept():
    class Request:
        status = RequestStatus.WAITING

    loads, first, second = shared_loads.SharedLoads(Chunking.of([FULL], 256)), Request(), Request()
    for loader, other in (first, second), (second, first):
        other.status = RequestStatus.PREEMPTED
        assert not loads.must_wait(loader, 0, [b"key"], 0)
        loader.status = RequestStatus.WAITING_FOR_REMOTE_KVS
        assert loads.must_wait(other, 0, [b"key"], 0)
    kept = weakref.ref(first)
    del first, second, loader, other
    gc.collect()
    assert kept() is None
