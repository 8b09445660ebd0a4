"""The part of the simulation that `make check` runs: the scheduler, the workers and the store."""

import pytest

from tests.simulation.scenario import Scenario
from tests.simulation.simulation import Simulation

pytestmark = pytest.mark.fake_npu


@pytest.mark.parametrize(
    "shape",
    [
        {"hosts": 2, "faults": ("killed_store", "failed_copy")},
        {"caches": "window+state", "prefix_caching": True},
    ],
    ids=["two hosts with faults", "three groups"],
)
def test_requests_are_answered_and_some_are_restored(shape):
    with Simulation(Scenario(seed=1, **shape)) as simulation:
        simulation.run(100)
    assert simulation.seen["requests"] >= 100
    assert simulation.seen["hits"]
