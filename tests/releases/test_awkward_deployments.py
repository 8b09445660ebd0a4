"""Settings that differ between hosts, executors that drop reports, and stores or NPUs that fail."""

import pytest

from lmcache_ascend.core.groups import Group
from lmcache_ascend.integration.vllm.compat.releases import capabilities
from lmcache_ascend.integration.vllm.worker import LoadFailed
from lmcache_ascend.testing.rig import Rig, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import HIT, LONG, eventually, needs, warm
from tests.releases.schedulers import DEFAULT, with_stages

pytestmark = pytest.mark.slow


def test_a_worker_with_another_chunk_size_saves_nothing_and_says_why(start, store, log):
    saved = store.status().counts.get("saved_objects", 0)
    worker = {"LMCACHE_CHUNK_SIZE": "256"}
    rig = start(environ={"LMCACHE_CHUNK_SIZE": "512"}, rank_environ={0: worker})
    assert warm(rig).generate(LONG).restored == 0
    assert store.status().counts.get("saved_objects", 0) == saved
    assert any("4 blocks in the scheduler and 2 in this worker" in line for line in log)


@pytest.mark.parametrize(("scheduler", "worker"), ["10", "01"])
def test_a_worker_loads_as_its_scheduler_expects_whatever_its_own_setting(start, scheduler, worker):
    name = "LMCACHE_ASCEND_BLOCKING_LOADS"
    rig = start(environ={name: scheduler}, rank_environ={0: {name: worker}})
    assert warm(rig).generate(LONG, 2).restored == HIT


@needs("0.18", "loads in the background")
def test_no_request_is_parked_where_ray_drops_the_reports_of_earlier_stages(start, monkeypatch):
    config = start(with_stages(), pipeline_parallel_size=2).vllm_config
    assert capabilities(config, [Group(128)]).load == "async"
    monkeypatch.setenv("VLLM_USE_RAY_V2_EXECUTOR_BACKEND", "0")
    monkeypatch.setattr(config.parallel_config, "distributed_executor_backend", "ray")
    on_ray = capabilities(config, [Group(128)])
    assert (on_ray.load, on_ray.spans_hosts) == (
        ("async", True) if since("0.35") else ("sync", False)
    )


def test_an_idle_engine_lets_go_of_a_dead_stores_memory(private_store, start):
    rig = warm(start(environ=private_store.env))
    pools = rig.workers[0].connector.worker.pools
    dead = pools.live
    private_store.kill()
    eventually(lambda: dead.closed)
    private_store.wait_for(lambda status: any(engine.ranks for engine in status.engines))
    tokens = prompt(1000, seed=1)
    eventually(lambda: warm(rig, tokens).generate(tokens).restored == HIT)


def test_a_hit_offered_to_an_idle_engine_outlives_the_store(private_store, start):
    rig = warm(start(environ=private_store.env))
    pools = rig.workers[0].connector.worker.pools
    dead = pools.live

    def kill_once_offered(call):
        if call.hook == "update_state_after_alloc" and call.arguments[2]:
            private_store.kill()
            eventually(lambda: pools.live not in (None, dead))  # before any plan tells of the load

    rig.hooks.listeners.append(kill_once_offered)
    assert rig.generate(LONG, 2).restored == HIT
    eventually(lambda: dead.closed)


def test_a_load_in_the_step_that_cannot_succeed_stops_before_the_model_reads(store, npu):
    from tests.releases.conftest import _SETTINGS

    with pytest.MonkeyPatch.context() as patch:
        environ = store.env | _SETTINGS | {"LMCACHE_ASCEND_BLOCKING_LOADS": "1"}
        options = DEFAULT.options(patch, {"weights": -2, "environ": environ})
        with Rig(**options) as rig:
            warm(rig)
            npu.set(reject_copies=2**40)
            request = rig.add(LONG)
            with pytest.raises(LoadFailed):
                rig.run()
            npu.set(reject_copies=0)
    assert request.output == []
    store.wait_until_idle()
