"""The simulation has teeth: each test plants one bug in the product, and it must be caught."""

import pytest

from tests.simulation.scenario import Scenario
from tests.simulation.simulation import Simulation, SimulationFailed

from lmcache_ascend.core.tracker import Tracker  # isort: skip
from lmcache_ascend.integration.vllm import scheduler_side  # isort: skip
from lmcache_ascend.integration.vllm.loads import Loads  # isort: skip
from lmcache_ascend.integration.vllm.saves import Saves  # isort: skip
from lmcache_ascend.store.store import Store  # isort: skip

pytestmark = [pytest.mark.slow, pytest.mark.fake_npu]

WRONG_BYTES = "read wrong KV"


def is_caught(symptom, **shape):
    with pytest.raises(SimulationFailed, match=f"^seed 7 failed in step .*{symptom}"):  # noqa: SIM117
        with Simulation(Scenario(seed=7, **shape)) as simulation:
            simulation.run(3000)


def test_a_block_is_reused_under_a_save(monkeypatch):
    monkeypatch.setattr(Saves, "fence", lambda self, jobs: None)
    is_caught(WRONG_BYTES)


def test_a_load_is_reported_before_it_has_ended(monkeypatch):
    start = Loads.start

    def hasty(self, load, after, may_fail):
        start(self, load, after, may_fail)
        self._end(self._jobs[-1], True)

    monkeypatch.setattr(Loads, "start", hasty)
    is_caught(WRONG_BYTES)


def test_a_save_that_failed_is_published(monkeypatch):
    end = Saves._end
    monkeypatch.setattr(
        Saves, "_end", lambda self, job, why: end(self, job, None if why == "copy_failed" else why)
    )
    is_caught(WRONG_BYTES, faults=("failed_copy",))


def test_a_lease_ends_with_its_fastest_rank(monkeypatch):
    release = Store._release

    def for_all(self, client, lease_id):
        for holder in client.engine.clients:
            release(self, holder, lease_id)

    monkeypatch.setattr(Store, "_release", for_all)
    is_caught(WRONG_BYTES, faults=("lagging_rank",), pool_pages=30, device_requests=4)


def test_a_request_that_is_cancelled_keeps_its_lease(monkeypatch):
    def forget(self, request_id):
        if lookup := self._lookups.pop(request_id, None):
            self._leases.pop(lookup.lease, None)

    monkeypatch.setattr(Tracker, "_forget_lookup", forget)
    is_caught("a lease is left")


def test_keys_ignore_the_token_that_a_draft_layer_has_seen(monkeypatch):
    monkeypatch.setattr(scheduler_side, "_lookahead_tokens", lambda config: 0)
    is_caught(WRONG_BYTES, drafts=2)


def test_a_reset_keeps_the_keys(monkeypatch):
    side = scheduler_side.SchedulerSide
    monkeypatch.setattr(side, "reset", side._forget_requests)
    is_caught(WRONG_BYTES, faults=("new_weights",), async_scheduling=False)
