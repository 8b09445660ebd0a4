"""A DeepSeek deployment on the two releases that have AscendScheduler and torchair."""

import pytest

from lmcache_ascend.integration.vllm.compat.releases import SCHEDULER_0_9_2, WORKER_0_9_2
from lmcache_ascend.testing.rig import DEEPSEEK, Caches, prompt
from lmcache_ascend.testing.rig.compat import since
from lmcache_ascend.testing.rig.runners import PatchedRunner092, Runner092
from tests.releases.helpers import HIT, LONG, each, warm
from tests.releases.schedulers import DEFAULT, named

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(since("0.18"), reason="later releases have neither"),
]
only_0_9_2 = pytest.mark.skipif(since("0.11"), reason="later runners call the hooks themselves")
WITH_AND_WITHOUT = named("Scheduler", "AscendScheduler")
either_runner = pytest.mark.parametrize("runner", [Runner092, PatchedRunner092])


def deepseek(scheduler, torchair=False):
    extra = {} if since("0.18") else {"torchair_graph_config": {"enabled": torchair}}
    if scheduler.name == "AscendScheduler" and since("0.11"):  # or MLA would ignore a hit
        extra["ascend_scheduler_config"] = {"enabled": True, "enable_chunked_prefill": True}
    return {
        "model": DEEPSEEK,
        "caches": Caches(num_blocks=24),
        "tensor_parallel_size": 4,
        "enable_prefix_caching": False,
        "enforce_eager": not torchair,
        "additional_config": extra,
    }


@each(WITH_AND_WITHOUT)
@pytest.mark.parametrize("torchair", [False, True], ids=["eager", "torchair"])
def test_six_tokens_and_then_a_long_prompt_twice(start, scheduler, torchair):
    rig = start(scheduler, **deepseek(scheduler, torchair))
    assert rig.generate(prompt(6), 8).restored == 0
    assert rig.generate(LONG, 4).restored == 0
    rig.forget()
    repeat = rig.generate(LONG, 4)
    assert (repeat.restored, repeat.computed) == (HIT, len(LONG) - HIT + 3)


@only_0_9_2
@either_runner
@pytest.mark.parametrize("worker", ["auto", WORKER_0_9_2], ids=["bare", "worker_only"])
def test_a_launch_line_that_lacks_our_classes_serves_and_names_them(start, log, runner, worker):
    plain = {"ascend_scheduler_config": {"enabled": True}}
    options = deepseek(DEFAULT) | {"additional_config": plain}
    rig = start(**options, worker_cls=worker, runner=runner)
    assert type(rig.scheduler).__module__ == "vllm_ascend.core.scheduler"
    rig.generate(prompt(6), 8)
    assert warm(rig).generate(LONG, 4).restored == 0
    advice = next(line for line in log if line.startswith("WARNING") and "To get hits" in line)
    assert f'"scheduler_cls": "{SCHEDULER_0_9_2}"' in advice
    assert (f"--worker-cls {WORKER_0_9_2}" in advice) == (worker == "auto")


@only_0_9_2
@either_runner
@each(WITH_AND_WITHOUT)
def test_each_hook_runs_once_a_step_with_or_without_the_runner_patch(start, scheduler, runner):
    rig = start(scheduler, runner=runner)
    assert rig.hooks.counts[0, "register_kv_caches"] == 1
    warm(rig)
    calls = rig.hooks.record()
    assert rig.generate(LONG, 2).restored == HIT
    begin, end = (
        ["bind_connector_metadata", "start_load_kv"],
        ["get_finished", "clear_connector_metadata"],
    )
    with_tokens = [*begin, "wait_for_save", *end]
    assert [call.hook for call in calls if call.rank == 0] == 2 * with_tokens + begin + end


@only_0_9_2
@each(WITH_AND_WITHOUT)
def test_our_classes_serve_without_a_connector(start, scheduler):
    assert start(scheduler, connector=None).generate(LONG, 4).computed == len(LONG) + 3


@each(named("AscendScheduler"))
def test_chunked_prefill_under_ascend_scheduler_needs_nothing_more(start, scheduler):
    chunked = {"ascend_scheduler_config": {"enabled": True, "enable_chunked_prefill": True}}
    rig = start(scheduler, additional_config=chunked, max_num_batched_tokens=300)
    assert warm(rig).generate(LONG, 2).restored == HIT
