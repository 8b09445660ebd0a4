"""The ways to pause for new weights that the manual gives, at each step in the life of a hit."""

import pytest

from lmcache_ascend.testing.rig import prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import HIT, needs, park, warm
from tests.releases.schedulers import STOCK

pytestmark = [pytest.mark.slow, needs("0.18", "a pause")]

BYSTANDER = prompt(1000, seed=1)


def pause_and_reset(rig, mode):
    """As a server does it: the engine goes on stepping until it is idle, and only then resets."""
    from vllm.v1.core.sched.interface import PauseState

    if mode == "abort":
        for request in list(rig.requests.values()):
            rig.abort(request)
    rig.scheduler.set_pause_state(
        PauseState.PAUSED_ALL if mode == "keep" else PauseState.PAUSED_NEW
    )
    try:
        rig.run()
        assert rig.core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    finally:
        rig.scheduler.set_pause_state(PauseState.UNPAUSED)


SAFE = [("keep", "1"), ("abort", "1"), ("abort", "0"), ("wait", "0")]


@pytest.mark.parametrize(("mode", "blocking"), SAFE[: 2 + since("0.22") + since("0.35")])
def test_a_safe_pause_leaves_no_old_kv(start, mode, blocking):
    rig = start(STOCK[0], environ={"LMCACHE_ASCEND_BLOCKING_LOADS": blocking})
    hits = 0
    for steps in range(6):
        tokens = prompt(1000, seed=10 + steps)
        warm(warm(rig, tokens), BYSTANDER)
        request = rig.add(tokens, 12)
        for _ in range(steps):
            rig.step()
        hits += request.restored == HIT
        pause_and_reset(rig, mode)
        rig.forget()
        assert request.answered == (mode != "abort")
        assert rig.generate(BYSTANDER).restored == 0
    assert hits >= 2


def test_vllm_cannot_keep_a_request_that_is_loading_and_a_second_try_is_safe(start, npu):
    """It raises before it calls the connector, so no connector that loads ahead can help."""
    rig = warm(warm(start(STOCK[0])), BYSTANDER)
    calls = rig.hooks.record()
    request = park(rig, npu)
    with pytest.raises(RuntimeError, match="waiting for remote KV"):
        pause_and_reset(rig, "keep")
    assert "reset_cache" not in {call.hook for call in calls}
    npu.set(patience=2)
    rig.run(until=lambda: request.output)
    pause_and_reset(rig, "keep")
    rig.forget()
    assert request.answered
    assert rig.generate(BYSTANDER).restored == 0


@pytest.mark.skipif(since("0.22"), reason="these keep stepping until an aborted load has ended")
def test_vllm_cannot_abort_a_load_and_a_second_try_after_a_request_is_safe(start, npu):
    rig = warm(warm(start(STOCK[0])), BYSTANDER)
    park(rig, npu)
    with pytest.raises(RuntimeError, match="waiting for remote KV"):
        pause_and_reset(rig, "abort")
    npu.set(patience=2)
    rig.settle()
    rig.generate(prompt(6))
    pause_and_reset(rig, "abort")
    rig.forget()
    assert rig.generate(BYSTANDER).restored == 0
