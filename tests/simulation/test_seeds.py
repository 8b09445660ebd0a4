"""The quick set. `python -m tests.simulation` runs more seeds, and longer."""

import subprocess
import sys
import threading
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.simulation.scenario import CACHES, FAULTS, TIER_FAULTS, Scenario
from tests.simulation.simulation import Simulation, SimulationFailed

pytestmark = [pytest.mark.slow, pytest.mark.fake_npu]

SEEDS = [*range(15), 19, 20, 21, 80, *range(100, 110), 185]
REQUESTS = 250
CANCELLED_WHILE = "waiting looking_up offered loading loaded prefilling decoding preempted"


@cache
def outcome(seed):
    with Simulation(Scenario.of(seed)) as simulation:
        simulation.run(REQUESTS)
    return simulation.seen, simulation.trace.hexdigest()


@pytest.mark.parametrize("seed", SEEDS)
def test_every_request_is_answered_and_nothing_is_left(seed):
    seen, _ = outcome(seed)
    assert seen["requests"] >= REQUESTS
    assert seen["hits"]


def test_the_set_has_every_shape_of_engine():
    def values(field):
        return {getattr(Scenario.of(seed), field) for seed in SEEDS}

    assert values("caches") == set(CACHES)
    assert values("tensor_ranks") == {1, 2, 4}
    for field in (
        "drafts",
        "stages",
        "hosts",
        "async_scheduling",
        "prefix_caching",
        "failure_policy",
        "blocking_loads",
        "role",
        "has_remote",
        "local_cpu",
        "has_fixed_wait",
    ):
        assert len(values(field)) == 2, field
    assert values("route") == {"direct", "staged", "bounce"}
    assert values("disks") == {0, 1, 3}


def test_everything_has_really_happened():
    seen = sum((outcome(seed)[0] for seed in SEEDS), Counter())
    wanted = [
        *FAULTS,
        *TIER_FAULTS,
        *("purges", "hits_after_a_purge", "missed_tokens expired"),
        *(f"hit_tokens {medium}" for medium in ("disk", "remote")),
        *(f"missed_tokens {why}" for why in ("no_room", "tier_down", "tier_too_slow")),
        *(f"cancel_{state}" for state in CANCELLED_WHILE.split()),
        *("preemptions", "deferred_lookups", "load_errors", "failed_loads"),
        *(
            "second_saves",
            "waits_for_a_load",
            "waited_for_a_failed_load",
            "waited_for_a_cancelled_request",
        ),
        *(f"missed_tokens {why}" for why in ("deadline", "store_down", "evicted")),
        *(f"dropped_objects {why}" for why in ("blocks_reused", "pool_full", "copy_failed")),
    ]
    assert [event for event in wanted if not seen[event]] == []
    assert seen["hits"] > seen["requests"] / 20


def test_a_seed_replays_exactly_in_another_process(monkeypatch):
    seeds = [1, 2, 101]
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    command = [sys.executable, "-m", "tests.simulation", *map(str, reversed(seeds))]
    replay = subprocess.run(
        [*command, f"--requests={REQUESTS}"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )
    for seed in seeds:
        assert f"seed {seed}: trace {outcome(seed)[1][:16]}" in replay.stdout


def trace_when_interrupted(seed, interrupt):
    """Runs the seed, and calls `interrupt` once, while the first load is under way."""
    with Simulation(Scenario.of(seed)) as simulation:

        def on_step():
            if simulation.checks.has_loads:
                simulation.on_step = lambda: None
                interrupt()

        simulation.on_step = on_step
        simulation.run(REQUESTS)
    return simulation.trace.hexdigest()


def test_any_other_thread_that_waits_for_the_device_is_named():
    def intrude():
        thread = threading.Thread(target=torch.npu.synchronize, name="intruder")
        thread.start()
        thread.join()

    with pytest.raises(SimulationFailed, match=r"used the device: .*intruder"):
        trace_when_interrupted(1, intrude)
