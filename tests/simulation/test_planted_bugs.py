"""The simulation has teeth: each test plants one bug in the product, and it must be caught."""

import pytest

from tests.simulation.scenario import Scenario
from tests.simulation.simulation import Simulation, SimulationFailed

from lmcache_ascend.core.ages import Ages  # isort: skip
from lmcache_ascend.store.cutoffs import Clears  # isort: skip
from lmcache_ascend.store.expiry import Expiry  # isort: skip
from lmcache_ascend.core.tracker import Tracker  # isort: skip
from lmcache_ascend.integration.vllm import requests, shared_loads  # isort: skip
from lmcache_ascend.integration.vllm.device_cache import DeviceCache  # isort: skip
from lmcache_ascend.integration.vllm.scheduler import ConnectorScheduler  # isort: skip
from lmcache_ascend.transfer.loads import Loads  # isort: skip
from lmcache_ascend.transfer.saves import Saves  # isort: skip
from lmcache_ascend.store.leases import Leases  # isort: skip
from lmcache_ascend.store.tiers import ReadResult, format  # isort: skip

pytestmark = [pytest.mark.slow, pytest.mark.fake_npu]

WRONG_BYTES = "read wrong KV"


def is_caught(symptom, **shape):
    with pytest.raises(SimulationFailed, match=f"^seed 7 failed in step .*{symptom}"):  # noqa: SIM117
        with Simulation(Scenario(seed=7, **shape)) as simulation:
            simulation.run(3000)


def test_a_block_is_reused_under_a_save(monkeypatch):
    monkeypatch.setattr(Saves, "fence", lambda self, saves: None)
    is_caught(WRONG_BYTES)


def test_a_load_is_reported_before_it_has_ended(monkeypatch):
    start = Loads.start

    def hasty(self, load, after, may_fail):
        start(self, load, after, may_fail)
        self._end(self._pending[-1], True)

    monkeypatch.setattr(Loads, "start", hasty)
    is_caught(WRONG_BYTES)


def test_a_save_that_failed_is_published(monkeypatch):
    end = Saves._end
    monkeypatch.setattr(
        Saves,
        "_end",
        lambda self, save, why: end(self, save, None if why == "copy_failed" else why),
    )
    is_caught(WRONG_BYTES, faults=("failed_copy",))


def test_a_damaged_object_is_published(monkeypatch):
    monkeypatch.setattr(format, "check", lambda *arguments: ReadResult.INTACT)
    is_caught(WRONG_BYTES, disks=1, local_cpu=False, faults=("lossy_tier",))


def test_a_lease_ends_with_its_fastest_rank(monkeypatch):
    release = Leases.release

    def for_all(self, session, lease_id):
        for holder in session.engine.sessions:
            release(self, holder, lease_id)

    monkeypatch.setattr(Leases, "release", for_all)
    is_caught(WRONG_BYTES, faults=("lagging_rank",), pool_pages=30, device_requests=4)


def test_a_request_that_is_cancelled_keeps_its_lease(monkeypatch):
    finish = Tracker.finish
    monkeypatch.setattr(Tracker, "finish", lambda self, request_id: finish(self, request_id)[:0])
    is_caught("a lease is left")


def test_a_request_waits_for_a_load_that_has_ended(monkeypatch):
    def until_admitted(request):
        return request is None or request.status.name not in ("WAITING", "RUNNING")

    monkeypatch.setattr(shared_loads, "_is_loading", until_admitted)
    is_caught("has waited", prefix_caching=True, faults=("lagging_rank",))


def test_a_second_save_reads_blocks_that_have_a_new_owner(monkeypatch):
    monkeypatch.setattr(DeviceCache, "_is_intact", lambda self, chunk: True)
    is_caught(WRONG_BYTES, prefix_caching=True, pool_pages=40, device_requests=4)


def test_a_purge_is_not_remembered(monkeypatch):
    monkeypatch.setattr(Clears, "last", lambda self, owner, served_name: -1)
    is_caught(
        "purged KV", faults=("purged_tenant",), disks=1, salts=(None, "alice"), prefix_caching=True
    )


def test_a_hit_on_the_device_counts_as_computed(monkeypatch):
    monkeypatch.setattr(Ages, "of", lambda self, chunk: self._now)
    is_caught("expired KV was", max_age=1, faults=("long_pause",), prefix_caching=True)


def test_an_idle_store_keeps_expired_kv(monkeypatch):
    monkeypatch.setattr(Expiry, "deadlines", lambda self: [])
    is_caught("expired KV is left", max_age=1, disks=1)


def test_keys_ignore_the_token_that_a_draft_layer_has_seen(monkeypatch):
    monkeypatch.setattr(requests, "lookahead_tokens", lambda config: 0)
    is_caught(WRONG_BYTES, drafts=2)


def test_a_reset_keeps_the_keys(monkeypatch):
    monkeypatch.setattr(ConnectorScheduler, "reset", ConnectorScheduler._finish_all)
    is_caught(WRONG_BYTES, faults=("new_weights",), async_scheduling=False)
