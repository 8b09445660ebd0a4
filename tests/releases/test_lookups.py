"""What every release must get from the scheduler side: tracking, leases and keys."""

import pickle

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from lmcache_ascend.core import tracker
from lmcache_ascend.core.groups import Group
from lmcache_ascend.testing.rig import FULL, OURS, WINDOW, Caches, Image, multi, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import HIT, LONG, each, eventually, needs, offers, warm
from tests.releases.schedulers import ALL, STOCK, named

pytestmark = pytest.mark.slow

HYBRID = {"disable_hybrid_kv_cache_manager": False}
MAIN = STOCK + named("AscendScheduler")


def test_no_hook_raises_out_of_order(start):
    rig = warm(start())
    calls = rig.hooks.record()
    assert rig.generate(LONG, 2).restored == HIT
    made = list(calls)
    unbound = ["wait_for_save", "clear_connector_metadata", "get_block_ids_with_load_errors"]
    for hook in unbound * 2:
        rig.workers[0].call(hook)
    assert not any(rig.workers[0].call("get_finished", {"unknown"}))
    rig.dummy_batch()

    # Each call about the finished request again, twice, in reverse and then in order.
    lookup, *rest = [c for c in made if c.arguments and hasattr(c.arguments[0], "request_id")]
    for call in [*reversed(rest), lookup, *rest] * 2:
        arguments = call.arguments
        if call.hook == "update_state_after_alloc":
            arguments = (*arguments[:2], 0)  # vLLM would wait for any tokens promised here
        getattr(rig.connector, call.hook)(*arguments)
    rig.forget()
    assert rig.generate(LONG, 2).restored == HIT


@each(MAIN)
def test_a_stalled_store_is_a_miss_and_caching_resumes(start, store, scheduler):
    rig = start(scheduler, environ={"LMCACHE_ASCEND_LOOKUP_TIMEOUT": "0.3"})
    warm(start(scheduler))
    calls = rig.hooks.record()
    with store.stopped():
        assert rig.generate(LONG, 2).restored == 0
        rig.forget()
    may_defer = since("0.11") and scheduler.name != "AscendScheduler"
    assert ((None, False) in offers(calls)) == may_defer
    eventually(lambda: rig.forget() or rig.generate(LONG).restored == HIT)


@each(MAIN)
@pytest.mark.parametrize("allocation", ["skipped", "with_empty_blocks"])
def test_a_request_is_tracked_without_its_allocation(start, scheduler, allocation):
    rig = start(scheduler, connector=OURS if allocation == "skipped" else multi(OURS))
    with pytest.MonkeyPatch.context() as patch:
        if allocation == "skipped":
            patch.setattr(rig.connector, "update_state_after_alloc", lambda *arguments: None)
        warm(rig, max_tokens=5)
    assert rig.generate(LONG, 2).restored == HIT


@each(MAIN)
def test_a_repeated_lookup_holds_one_lease_until_the_request_leaves(start, store, scheduler):
    rig = warm(start(scheduler, caches=Caches(num_blocks=12)))
    hog = rig.add(prompt(900, seed=1), 100)
    rig.run(until=lambda: hog.output)
    calls = rig.hooks.record()
    blocked = rig.add(LONG)
    rig.run(until=lambda: [tokens for tokens, _ in offers(calls)].count(HIT) >= 1)
    waiting = rig.scheduler.requests[blocked.id]
    assert [rig.connector.get_num_new_matched_tokens(waiting, 0)[0] for _ in range(5)] == [HIT] * 5
    assert (store.status().leases, blocked.restored) == (1, 0)
    rig.abort(blocked)
    eventually(lambda: rig.step() and store.status().leases == 0)
    assert hog.finish_reason is None


def test_an_offer_that_is_not_taken_up_expires(start, store, monkeypatch):
    rig = warm(start(max_num_seqs=1))
    running = rig.add(prompt(10), 4000)
    rig.run(until=lambda: running.output)
    request = rig.add(LONG)
    waiting = rig.scheduler.requests[request.id]
    eventually(lambda: rig.connector.get_num_new_matched_tokens(waiting, 0)[0] == HIT)
    assert store.status().leases == 1
    with monkeypatch.context() as patch:
        patch.setattr(tracker, "OFFER_SECONDS", 0)
        eventually(lambda: rig.step() and store.status().leases == 0)
    rig.abort(running)
    rig.run()
    assert request.answered and request.restored == HIT


@each([s for s in ALL if "Recompute" in s.name])
def test_a_victim_that_is_sent_away_is_forgotten(start, scheduler):
    rig = start(scheduler, caches=Caches(num_blocks=8))
    requests = [rig.add(prompt(380, seed), 140) for seed in (1, 2)]
    rig.run()
    assert sorted(request.answered for request in requests) == [False, True]
    assert len(rig.connector.scheduler.tracker) == 0


@each(named("AscendScheduler"))
def test_a_prompt_dropped_after_its_lookup_leaves_no_lease(start, store, scheduler):
    rig = warm(start(scheduler, caches=Caches(num_blocks=12)))
    calls = rig.hooks.record()
    too_long = rig.add(prompt(3000))
    rig.run()
    assert offers(calls) == [(HIT, False)] and not too_long.output
    store.wait_until_idle()
    rig.abort(too_long)


@pytest.mark.parametrize("spans", [[128], [128, 384]][: 1 + since("0.18")], ids=str)
def test_a_hit_ends_on_a_common_boundary_before_the_last_token(start, spans):
    options = HYBRID if len(spans) > 1 else {}
    rig = warm(start(caches=Caches([Group(span) for span in spans]), **options), prompt(1600))
    chunk, calls = max(256, *spans), rig.hooks.record()
    for length in 1, chunk, chunk + 1, 2 * chunk - 1, 2 * chunk, 2 * chunk + 1:
        assert rig.generate(prompt(length)).restored == (length - 1) // chunk * chunk
        rig.forget()
    assert all(tokens > 0 for tokens, is_async in offers(calls) if is_async)


@needs("0.18", "a way to hear from other hosts")
@each(STOCK)
@pytest.mark.parametrize("groups", [[FULL], [FULL, WINDOW]], ids=["full", "window"])
def test_a_hit_needs_every_rank(start, other_store, scheduler, groups):
    hosts = {"tensor_parallel_size": 2, "rank_environ": {1: other_store.env}}
    rig = warm(start(scheduler, caches=Caches(groups), **hosts, **HYBRID))
    assert rig.generate(LONG, 2).restored == HIT
    rig.forget()
    other_store.wait_until_idle()
    other_store.clear()
    warm(rig, LONG[:600])
    assert rig.generate(LONG, 2).restored == 512
    rig.forget()
    other_store.wait_until_idle()


@pytest.mark.skipif(since("0.18"), reason="these hear from other hosts")
def test_ranks_that_cannot_be_heard_mean_no_hit(start, other_store):
    rig = warm(start(tensor_parallel_size=2, rank_environ={1: other_store.env}))
    assert rig.generate(LONG, 2).restored == 0


@needs("0.18", "a connector for several groups")
def test_a_hit_needs_the_window_that_ends_with_it(start):
    rig = warm(start(caches=Caches([FULL, WINDOW]), **HYBRID), prompt(2100))
    # Windows are kept after 1, 2, 4 and 8 chunks. Full attention has all that lie between.
    assert rig.generate(prompt(1900) + prompt(100, seed=1)).restored == 1024


def test_every_input_is_in_the_key_and_the_process_is_not(start, tmp_path):
    def adapter(number):
        folder = tmp_path / str(number)
        folder.mkdir()
        (folder / "adapter_config.json").write_text("{}")
        save_file({"weight": torch.tensor([number])}, folder / "adapter_model.safetensors")
        return LoRARequest(folder.name, number, str(folder))

    inputs = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"lora": adapter(1)},
        {"lora": adapter(2)},
        {"images": [Image("cat", 20, 200)]},
        {"images": [Image("dog", 20, 200)]},
        {"images": [Image("dog", 21, 200)]},
    ]
    for expected in 0, HIT:  # the second engine is a restart of the first
        rig = start(enable_lora=True)
        for options in inputs:
            assert rig.generate(LONG, **options).restored == expected, options
            rig.forget()
    assert start(weights=-1).generate(LONG).restored == 0
    assert start(tensor_parallel_size=2).generate(LONG).restored == 0
    assert start(drafts=1).generate(LONG).restored == 0
    assert start().generate(LONG, prompt_logprobs=1).restored == 0


def test_an_idle_data_parallel_rank_is_never_needed(start):
    """The rig's ranks have no collectives, and every message between them is pickled."""
    ranks = {"data_parallel_size": 2, "tensor_parallel_size": 2}
    busy, idle = start(**ranks), start(**ranks)
    calls = busy.hooks.record()

    def serve(rig, other):
        request = rig.add(LONG, 4)
        rig.run(until=lambda: other.dummy_batch() or request.finish_reason)
        rig.forget()
        assert request.answered
        return request.restored

    assert [serve(busy, idle), serve(idle, busy), serve(busy, idle)] == [0, HIT, HIT]
    assert not torch.distributed.is_initialized()
    plans = [call.result for call in calls if call.hook == "build_connector_meta"]
    assert plans and pickle.loads(pickle.dumps(plans)) == plans
