"""What must hold under every scheduler class that the release ships."""

import random
from contextlib import suppress

import pytest

from lmcache_ascend.config import SettingsError
from lmcache_ascend.testing.rig import FULL, STATE, WINDOW, Caches, Image, Rig, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import HIT, LONG, each, needs, next_turn, offers, warm
from tests.releases.schedulers import ALL, BROKEN, DRAFTING, STOCK, named, shipped, with_stages

pytestmark = pytest.mark.slow


def test_every_shipped_scheduler_is_tried():
    assert shipped() <= {scheduler.name for scheduler in ALL + BROKEN}


@each(BROKEN)
def test_a_scheduler_that_is_left_out_does_not_start_without_us_either(start, scheduler):
    with pytest.raises(TypeError, match="hash_block_size"):
        start(scheduler, connector=None)


@each(ALL)
def test_a_repeat_is_a_hit(start, scheduler):
    rig = start(scheduler)
    # From 0.22 the name Scheduler is bound to a subclass that defers to it unless enabled.
    expected = {scheduler.name} | ({"BalanceScheduler"} if scheduler.name == "Scheduler" else set())
    assert type(rig.scheduler).__name__ in expected
    assert getattr(rig.scheduler, "_balance_enabled", None) in (
        None,
        scheduler.name == "BalanceScheduler",
    )
    assert rig.generate(prompt(6), 4).restored == 0
    assert rig.generate(LONG, 4).restored == 0
    rig.forget()
    repeat = rig.generate(LONG, 4)
    assert repeat.restored == HIT
    assert repeat.computed - (len(LONG) - HIT) in (3, 4)  # a scheduler may run one step too many

    rig.forget()
    rig.generate(LONG[:200])
    assert rig.generate(LONG, 4).restored == HIT - 128  # the device has half of the first chunk


@each(ALL)
def test_a_cancel_at_any_step_leaves_nothing_behind(start, scheduler):
    rig = warm(start(scheduler, tensor_parallel_size=2))
    for steps in range(7):
        requests = [rig.add(LONG, 50), rig.add(prompt(600, seed=steps + 1), 50)]
        for _ in range(steps):
            rig.step()
        for request in requests:
            rig.abort(request)
        rig.generate(prompt(900, seed=steps + 100))  # takes the blocks that they had
        rig.forget()
    assert rig.generate(LONG, 2).restored == HIT
    assert sum(rig.generate(prompt(600, seed=n)).restored for n in range(1, 8)) > 0


def _crowd(rig, seed, count=14):
    """Shared prefixes, long answers and cancels, in a device cache that holds few of them."""
    chance, requests = random.Random(seed), []
    for index in range(count):
        tokens = prompt(chance.choice([300, 520, 780]), seed=chance.randrange(3))
        tokens += prompt(chance.randrange(1, 120), seed=1000 * seed + index + 10)
        requests.append(rig.add(tokens, chance.choice([1, 8, 140])))
        for _ in range(chance.randrange(4)):
            rig.step()
        if chance.random() < 0.15:
            rig.abort(chance.choice(requests))
    rig.run()
    return requests


def check_crowd(rig, scheduler):
    requests = _crowd(rig, seed=1)
    rig.forget()
    requests += _crowd(rig, seed=2)
    # RecomputeScheduler sends a victim back to the prefill engine, and does not resume it.
    excused = {"abort", "stop"} if "Recompute" in scheduler.name else {"abort"}
    assert not [r for r in requests if not r.answered and r.finish_reason not in excused]
    assert sum(request.restored for request in requests) >= HIT
    rig.forget()
    for request in requests[-5:]:
        rig.generate(next_turn(request))


@each(ALL)
def test_a_crowd_is_answered(start, scheduler):
    check_crowd(start(scheduler, caches=Caches(num_blocks=16, layers=1)), scheduler)


@needs("0.18", "a load that does not block anyway")
@each(ALL)
def test_blocking_loads_run_in_the_step_that_needs_them(start, scheduler):
    caches, environ = Caches(num_blocks=16, layers=1), {"LMCACHE_ASCEND_BLOCKING_LOADS": "1"}
    rig = warm(start(scheduler, caches=caches, environ=environ))
    assert not rig.connector.scheduler.loads_async
    assert rig.generate(LONG, 4).restored == HIT
    check_crowd(rig, scheduler)


@needs("0.23", "an external hit for recurrent state")
def test_recurrent_state_is_never_loaded_inside_the_step(start, log):
    environ = {"LMCACHE_ASCEND_BLOCKING_LOADS": "1"}
    rig = warm(start(caches=Caches([FULL, STATE], num_blocks=24, layers=1), environ=environ))
    assert rig.connector.scheduler.loads_async
    assert rig.generate(LONG, 4).restored == 896
    assert any("blocking_loads is ignored" in line for line in log)


@each(DRAFTING)
def test_draft_layers_are_restored(start, scheduler):
    rig = start(scheduler, drafts=2)
    first = rig.generate(LONG, 60)
    rig.forget()
    assert rig.generate(LONG, 10).restored == HIT
    rig.forget()
    assert rig.generate(next_turn(first), 10).restored == 1024


@needs("0.18", "a connector for several groups")
@each(ALL)
def test_window_groups_are_restored(start, log, scheduler):
    hybrid = {"disable_hybrid_kv_cache_manager": False}
    caches = Caches([FULL, WINDOW], num_blocks=32, layers=1)
    rig = warm(start(scheduler, caches=caches, **hybrid))
    if scheduler.name == "SchedulerDynamicBatch":  # with its prefix cache, a hit would not be safe
        assert rig.generate(LONG, 4).restored == 0
        assert any("Add --disable-hybrid-kv-cache-manager" in line for line in log)
        rig = start(scheduler, caches=caches, enable_prefix_caching=False, **hybrid)
        warm(rig)
    assert rig.generate(LONG, 4).restored == HIT
    check_crowd(rig, scheduler)


@needs("0.23", "an external hit for recurrent state")
@each(ALL)
def test_state_groups_are_restored(start, log, scheduler):
    caches = Caches([FULL, STATE], num_blocks=24, layers=1)
    if since("0.30") and not since("0.35"):
        is_refused = scheduler.role != "kv_producer"
    else:
        is_refused = ("Balance" if since("0.30") else "Recompute") in scheduler.name
    if is_refused:
        with pytest.raises(SettingsError, match="recurrent state"):
            start(scheduler, caches=caches)
        return
    rig = warm(start(scheduler, caches=caches))
    if scheduler.name in ("BalanceScheduler", "ProfilingChunkScheduler") and not since("0.30"):
        assert rig.generate(LONG, 4).restored == 0
        assert any("waiting forever" in line for line in log)
        return
    assert rig.generate(LONG, 4).restored == 896
    check_crowd(rig, scheduler)


# Before 0.18 no pipeline can be scheduled ahead.
PIPELINED = [with_stages(s) for s in STOCK if since("0.18") or not s.is_async]
STAGES = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}


@each(PIPELINED)
def test_pipeline_stages_are_restored(start, scheduler):
    assert warm(start(scheduler, **STAGES), max_tokens=3).generate(LONG, 4).restored == HIT


@each(PIPELINED)
def test_pipeline_stages_with_drafts_are_cached_only_where_vllm_can_run_them(start, scheduler, log):
    rig = start(scheduler, drafts=2, **STAGES)
    if scheduler.is_async or not since("0.11") or (since("0.30") and not since("0.35")):
        assert warm(rig, max_tokens=3).generate(LONG, 4).restored == HIT
        return
    assert any("KV caching is off" in line and "runs drafts before" in line for line in log)
    with Rig(None, drafts=2, async_scheduling=False, **STAGES) as without_us:
        request = without_us.add(LONG, 4)
        with suppress(AssertionError):  # vLLM's own, where it does not hang
            for _ in range(50):
                without_us.step()
    assert not request.answered


@each(STOCK)
def test_a_prompt_prefilled_in_pieces_is_restored(start, scheduler):
    rig = warm(start(scheduler, max_num_batched_tokens=200))
    assert rig.generate(LONG, 4).restored == HIT


@needs("0.11", "images under AscendScheduler")
@each(named("AscendScheduler"))
def test_a_hit_over_every_image_does_not_block_the_queue(start, scheduler):
    images = [Image("cat", 20, 200), Image("dog", 400, 200)]
    warm(start(scheduler), images=images)
    rig = start(scheduler)  # an image that is still in the encoder's cache blocks it without us too
    calls = rig.hooks.record()
    request, behind = rig.add(LONG, 2, images=images), rig.add(prompt(6), 2)
    rig.run(timeout=20)
    assert request.answered and behind.answered
    assert offers(calls)[0] == (512, False)  # the last image ends at 600


def test_a_hit_may_cover_every_image_elsewhere(start):
    images = [Image("cat", 20, 200), Image("dog", 400, 200)]
    assert warm(start(), images=images).generate(LONG, 2, images=images).restored == HIT
