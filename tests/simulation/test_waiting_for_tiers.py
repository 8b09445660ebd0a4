"""How a real scheduler waits for a lower tier, with a model whose steps take simulated time."""

import math

import pytest

from tests.simulation.scenario import LOOKUP_SECONDS, TIER_SECONDS, Scenario
from tests.simulation.simulation import Simulation

from lmcache_ascend.core.actions import StartLookup  # isort: skip
from lmcache_ascend.testing.rig import engine  # isort: skip

pytestmark = [pytest.mark.slow, pytest.mark.fake_npu]

TOKENS, WHOLE = 113, 112
TOKEN_SECONDS = 0.1


@pytest.fixture
def start():
    simulations = []

    def start(speed, **shape):
        """The tier has four prompts, and reads at `speed` times the engine's prefill."""
        shape = {"disks": 1, "local_cpu": False, "device_requests": 8} | shape
        simulations.append(simulation := Simulation(Scenario(seed=1, **shape)))
        simulation.prompts = [simulation.clients.new_tokens(TOKENS) for _ in range(4)]
        for tokens in simulation.prompts:
            serve(simulation, [tokens])
        (tier,) = simulation.tiers
        tier.read_rate = speed * sum(map(len, tier.objects.values())) / (4 * WHOLE * TOKEN_SECONDS)
        return simulation

    yield start
    for simulation in simulations:
        with simulation:
            simulation.checks.at_rest()


def serve(simulation, prompts):
    """Returns the tokens restored for each prompt, and the time until the last first token."""
    clock, rig, start = simulation.clock, simulation.rig, simulation.clock.now
    requests, computed, end = [simulation.clients.send(tokens, 1) for tokens in prompts], 0, None
    while engine.has_work(rig.core):
        rig.step()
        before, computed = computed, sum(request.computed for request in requests)
        clock.advance(0.01 + (computed - before) * TOKEN_SECONDS)
        end = end or (
            all(request.computed + request.restored >= TOKENS for request in requests) and clock.now
        )
    assert all(request.answered for request in simulation.clients.take_finished())
    clock.advance(1)
    return [request.restored for request in requests], end - start


@pytest.mark.parametrize(
    "shape",
    [{}, {"async_scheduling": False}, {"hosts": 2}, {"tensor_ranks": 1, "stages": 2}],
    ids=str,
)
def test_the_engine_measures_its_prefill(start, shape):
    if "hosts" in shape:
        shape |= {"disks": 0, "has_remote": True}
    speed = start(1, **shape).rig.connector.scheduler._lookups.prefill_speed
    assert speed.seconds_for(1) == pytest.approx(TOKEN_SECONDS, rel=0.1)


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_tier_that_is_faster_is_waited_for_far_beyond_both_timeouts(start, hosts):
    simulation = start(3, hosts=hosts, disks=0, has_remote=True)
    serve(simulation, simulation.prompts[:1])  # a trial
    restored, seconds = serve(simulation, simulation.prompts)
    assert restored == [WHOLE] * 4
    assert 4 * (LOOKUP_SECONDS + 2) < seconds < 4 * TOKENS * TOKEN_SECONDS / 2.5


def test_a_tier_that_is_slower_is_not(start):
    simulation = start(0.3)
    for tokens in simulation.prompts:
        assert serve(simulation, [tokens])[1] < 1.1 * TOKENS * TOKEN_SECONDS
    assert simulation.hosts[0].store.status().tiers[1].is_too_slow


def test_time_that_a_scheduler_spends_waiting_is_not_taken_for_prefill(start):
    simulation = start(3, async_scheduling=False)
    lookups = simulation.rig.connector.scheduler._lookups
    for lease in range(20):
        lookups.note_step({"a": TOKENS}, has_blocking_loads=False)
        simulation.clock.advance(TOKENS * TOKEN_SECONDS / 10)
        keys = [bytes([lease]) * 32]
        simulation.tiers[0].latency = 0.2
        lookups.start(StartLookup(lease, 0, keys, False, [], False))
        lookups.wait(lease, math.inf)
    assert lookups.prefill_speed.seconds_for(1) == pytest.approx(TOKEN_SECONDS / 10)


def test_a_time_that_the_operator_sets_stays_the_limit(start):
    simulation = start(3, has_fixed_wait=True)
    (restored,), seconds = serve(simulation, simulation.prompts[:1])
    assert restored == 0 and seconds < TOKENS * TOKEN_SECONDS + TIER_SECONDS + 0.1


def test_a_store_that_stalls_during_a_long_read_is_given_up(start):
    simulation = start(3)
    serve(simulation, simulation.prompts[:1])
    simulation.clock.after(0.5, simulation.hosts[0].stall)
    (restored,), seconds = serve(simulation, simulation.prompts[1:2])
    assert restored == 0 and seconds < TOKENS * TOKEN_SECONDS + LOOKUP_SECONDS + 2 + 0.1
    simulation.hosts[0].resume()
    simulation.clock.advance(20)
