"""What every release must get from the worker side: the order, range and reports of copies."""

from types import SimpleNamespace

import pytest
import torch

from lmcache_ascend.integration.vllm import worker as worker_side
from lmcache_ascend.testing import emulator
from lmcache_ascend.testing.rig import FULL, OURS, WINDOW, Caches, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import (
    HIT,
    LONG,
    completions,
    each,
    eventually,
    needs,
    next_turn,
    park,
    warm,
)
from tests.releases.schedulers import DRAFTING, STOCK, named, with_stages

pytestmark = pytest.mark.slow

MAIN = STOCK + named("AscendScheduler")
loads_async = needs("0.18", "a safe asynchronous load")
GROUPS = [[FULL], [FULL, WINDOW]] if since("0.18") else [[FULL]]
any_groups = pytest.mark.parametrize("groups", GROUPS, ids=lambda groups: f"{len(groups)}_groups")


def with_groups(groups, **sizes):
    return {"caches": Caches(groups, **sizes), "disable_hybrid_kv_cache_manager": len(groups) == 1}


def with_policy(policy):
    return OURS | {"kv_load_failure_policy": policy}


@any_groups
def test_a_load_writes_exactly_the_confirmed_range(start, groups):
    warm(start(**with_groups(groups)))
    rig = start(**with_groups(groups), check_kv=False)  # so only the connector writes
    tensors = [t for layer in rig.workers[0].caches.tensors.values() for t in layer]
    for tensor in tensors:
        tensor.zero_()
    rig.generate(LONG[:200])
    expected = set()

    def note(call):
        if call.hook == "update_state_after_alloc" and call.arguments[2]:
            for table in call.arguments[1].get_block_ids():
                expected.update(table[1 : HIT // 128])

    rig.hooks.listeners.append(note)
    assert rig.generate(LONG).restored == HIT - 128
    rig.settle()
    rows = torch.cat([t.cpu().contiguous().view(torch.int16).flatten(1) for t in tensors], dim=1)
    assert set(rows.any(dim=1).nonzero().flatten().tolist()) == expected - {0}
    assert len(expected - {0}) == 5 + 2 * (len(groups) - 1)


@each(MAIN)
def test_a_load_comes_after_queued_writes_and_before_the_model(start, npu, scheduler):
    """The cancelled request's step is still queued when its blocks are given to the hit."""
    rig = warm(start(scheduler, caches=Caches(num_blocks=10)))
    npu.set(patience=20)
    for seed in range(1, 4):
        cancelled = rig.add(prompt(1000, seed), 10, kv_transfer_params={"lmcache.skip_save": True})
        rig.run(until=lambda cancelled=cancelled: cancelled.computed)
        rig.abort(cancelled)
        assert rig.generate(LONG, 2).restored == HIT
        rig.forget()


@loads_async
def test_a_load_is_not_reported_before_it_ends(start, npu):
    rig = warm(start())
    request = park(rig, npu)
    rig.add(prompt(6), 20)
    for _ in range(30):
        rig.step()
    assert request.computed == 0
    npu.set(patience=2)
    rig.run()
    assert request.answered


@loads_async
@pytest.mark.parametrize("fate", ["loaded", "aborted", "failed"])
def test_each_load_is_reported_once_by_each_rank(start, npu, fate):
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    rig = warm(start(with_stages(), connector=with_policy("recompute"), **options))
    calls = rig.hooks.record()
    npu.set(reject_copies=2**40 if fate == "failed" else 0)
    request = park(rig, npu)
    if fate == "aborted":
        rig.abort(request)
    npu.set(patience=2)
    rig.run(until=lambda: len(completions(calls, "finished_recving")) >= 4)
    npu.set(reject_copies=0)
    rig.generate(prompt(6), 5)
    assert completions(calls, "finished_recving") == [(rank, request.id) for rank in range(4)]
    assert request.answered == (fate != "aborted")


@each(MAIN)
def test_no_free_is_delayed_and_so_no_send_is_reported(start, npu, scheduler):
    rig = start(scheduler, tensor_parallel_size=2)
    calls = rig.hooks.record()
    warm(rig)
    if since("0.18"):
        request = park(rig, npu)
        rig.abort(request)
        rig.step()
        assert request.id in rig.scheduler.requests  # vLLM holds the blocks until the load ends
        npu.set(patience=2)
    assert rig.generate(LONG, 5).restored
    finishes = [call.result for call in calls if call.hook.startswith("request_finished")]
    assert finishes and set(finishes) == {(False, None)}
    assert not completions(calls, "finished_sending")


@loads_async
@any_groups
@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_failure_uses_only_the_releases_channel(start, npu, groups, policy):
    rig = warm(start(connector=with_policy(policy), **with_groups(groups)))
    calls = rig.hooks.record()
    npu.set(reject_copies=2**40)
    request = rig.add(LONG, 2)
    has_channel = since("0.30") or len(groups) == 1
    if not has_channel:  # the load can only be tried again
        rig.run(until=lambda: emulator.load().get("reject_copies") <= 2**40 - 3)
        assert request.computed == 0
        npu.set(reject_copies=0)
    rig.run()
    assert request.finish_reason == ("error" if has_channel and policy == "fail" else "length")
    blocks = set().union(*(c.result for c in calls if c.hook == "get_block_ids_with_load_errors"))
    failed = (
        {request_id for _, request_id in completions(calls, "failed_recving")}
        if since("0.30")
        else set()
    )
    assert failed == ({request.id} if since("0.30") else set())
    assert len(blocks) == (6 if has_channel and not since("0.30") else 0) and 0 not in blocks


@each(MAIN)
def test_a_promised_load_needs_neither_the_store_nor_its_first_route(start, store, npu, scheduler):
    rig = warm(start(scheduler))
    request = rig.add(LONG, 2)
    waiting = rig.scheduler.requests[request.id]
    eventually(lambda: rig.connector.get_num_new_matched_tokens(waiting, 0)[0] == HIT)
    npu.set(reject_copies=1)
    with store.stopped():
        rig.run()
    assert request.answered and request.restored == HIT and request.computed < len(LONG)
    assert emulator.load().get("reject_copies") == 0


@each([scheduler for scheduler in MAIN if scheduler in DRAFTING])
def test_only_confirmed_tokens_are_saved_and_after_the_drafter(start, scheduler):
    """Each answer ends near a chunk's end, where drafts that are then rejected fill it."""
    rig = start(scheduler, drafts=3)
    for seed in range(10):
        request = rig.generate(prompt(500, seed), 9 + seed)
        rig.forget()
        longer = request.text.tokens[:540]
        restored = rig.generate(longer, 2).restored
        assert restored in ((256,) if seed < 4 else (512,) if seed > 8 else (256, 512))


@loads_async
def test_nothing_is_saved_from_a_load_that_failed(start, store, npu):
    rig = warm(start(connector=with_policy("recompute")))
    npu.set(reject_copies=2**40)
    calls = rig.hooks.record()
    request = rig.add(prompt(1400), 2)
    rig.run(until=lambda: completions(calls, "finished_recving"))
    npu.set(reject_copies=0)
    rig.forget()
    assert request.answered and request.computed == 1401
    assert rig.generate(prompt(1400)).restored == 1280


@each(MAIN)
@any_groups
def test_a_source_is_copied_before_its_blocks_are_reused(start, store, npu, scheduler, groups):
    """The device starts no copy unless something waits for it, and each prompt fills the cache."""
    rig = start(scheduler, **with_groups(groups, num_blocks=1 + 9 * len(groups)))
    npu.set(patience=2**40)
    worker = rig.workers[0].connector.worker
    for seed in range(4):
        request = rig.add(prompt(1000, seed), 2)
        rig.run(until=lambda request=request: request.output)
        eventually(lambda: worker.saves.progress)
        rig.run()
    npu.set(patience=2)
    rig.forget()
    assert [rig.generate(prompt(1000, seed)).restored for seed in range(4)] == [HIT] * 4


@each(MAIN)
def test_a_resumed_request_is_saved_from_its_new_blocks(start, scheduler):
    rig = start(scheduler, caches=Caches(num_blocks=8), enable_prefix_caching=False)
    requests = [rig.add(prompt(370, seed), 160) for seed in (1, 2)]
    rig.run()
    assert all(request.answered for request in requests)
    assert max(request.admissions for request in requests) > 1
    rig.forget()
    assert [rig.generate(next_turn(request)).restored for request in requests] == [512, 512]


@each(MAIN)
def test_transfers_end_without_tokens_and_without_wait_for_save(start, store, scheduler):
    rig = start(scheduler)
    rig.workers[0].connector.wait_for_save = lambda: None
    before = store.status().objects
    rig.generate(LONG)
    eventually(lambda: store.status().objects == before + 3)  # with no hook called meanwhile
    rig.forget()
    assert rig.generate(LONG).restored == HIT


@needs("0.18", "reset_cache")
def test_a_reset_makes_earlier_entries_miss_for_this_engine_only(start):
    rig = warm(start())
    assert rig.core.reset_prefix_cache(reset_connector=True) is True
    assert rig.generate(LONG).restored == 0
    rig.forget()
    assert rig.generate(LONG).restored == HIT
    assert start().generate(LONG).restored == HIT


def test_nothing_touches_the_device_during_sleep(start, npu):
    rig = start(enable_sleep_mode=True)
    npu.set(patience=50)
    rig.generate(prompt(6))
    eventually(lambda: rig.workers[0].connector.worker.welcome)
    rig.generate(LONG)
    rig.core.sleep(1)
    worker = rig.workers[0].connector.worker
    assert not (worker.saves or worker.loads or npu.counters()["queued"])
    rig.core.wake_up()
    assert warm(rig, prompt(1000, seed=1)).generate(prompt(1000, seed=1)).restored == HIT


def test_shutdown_is_bounded_and_repeatable(start, store, monkeypatch):
    """Its waits run on a clock that only they advance, so a busy machine changes nothing."""
    rig = start(environ={"LMCACHE_ASCEND_LOOKUP_TIMEOUT": "3600"})
    waits = []
    clock = SimpleNamespace(monotonic=lambda: 0.1 * len(waits), sleep=waits.append)
    with store.stopped(), monkeypatch.context() as patch:
        rig.generate(prompt(250), 10)  # too short to be looked up, but it completes a chunk
        patch.setattr(worker_side, "time", clock)
        for _ in range(2):
            rig.connector.shutdown()
            rig.workers[0].call("shutdown")
        assert 4 < clock.monotonic() < 6  # it gives the stopped store 5 s, and only once
    store.wait_until_idle()
    eventually(lambda: not any(engine.ranks for engine in store.status().engines))
