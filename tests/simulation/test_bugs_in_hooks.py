"""Our own code raises inside a hook, in an engine that is not strict, as in production."""

from unittest import mock

import pytest

from tests.simulation.scenario import Scenario
from tests.simulation.simulation import Simulation

from lmcache_ascend.core import tracker  # isort: skip
from lmcache_ascend.integration.vllm import layout, worker as worker_side  # isort: skip
from lmcache_ascend.transfer.links import StoreLinks  # isort: skip

pytestmark = [pytest.mark.slow, pytest.mark.fake_npu]


class Bug(Exception):
    pass


def raise_bug(*arguments, **keywords):
    raise Bug


@pytest.fixture
def tracebacks(on_log):
    """The errors that we log with their traceback."""
    errors = []
    on_log.append(lambda record: record.exc_info and errors.append(record.exc_info[1]))
    return errors


def scheduler(simulation):
    return simulation.rig.connector.scheduler


def worker(simulation):
    return simulation.ranks[1].connector.worker  # on the second host, so it also relays


def events(simulation):
    scheduler(simulation).events = mock.Mock(wants_step=False)
    return scheduler(simulation).events


# By hook: what raises, from the moment at which a request is parked on a load.
BUGS = {
    "may_load_async": (scheduler, "may_hit"),
    "get_num_new_matched_tokens": (lambda s: scheduler(s).tracker, "ask"),
    "update_state_after_alloc": (lambda s: tracker, "objects_to_load"),
    "get_external_cache_hit_sources": (lambda s: scheduler(s).tracker, "hit_tokens"),
    "build_connector_meta": (lambda s: scheduler(s).tracker, "advance"),
    "update_connector_output": (lambda s: scheduler(s).links, "add_relayed"),
    "request_finished": (scheduler, "finish"),
    "has_pending_push_work": (lambda s: StoreLinks, "have_messages_to_relay"),
    "take_events": (events, "take"),
    "reset_cache": (scheduler, "reset"),
    "handle_preemptions": (lambda s: worker(s).saves, "reading"),
    "bind_connector_metadata-record_event": (lambda s: worker(s).npu, "record_event"),
    "bind_connector_metadata-load": (lambda s: worker(s).npu, "load"),
    "bind_connector_metadata-save": (lambda s: worker(s).saves, "reserve"),
    "wait_for_save": (worker, "step_is_queued"),
    "get_transfer_results": (lambda s: worker(s).loads, "_attempt"),
    "build_connector_worker_meta": (worker, "take_relayed"),
    "transfer_thread": (lambda s: worker(s).npu, "save"),
}


def assert_switched_off(simulation, tracebacks):
    """The run has checked that every request finished, none on wrong bytes, and nothing is left."""
    assert [type(error) for error in tracebacks] == [Bug]
    assert simulation.seen["bugs"] >= 1
    assert not simulation.a_repeat_hits()


@pytest.mark.parametrize("hook", BUGS)
def test_a_bug_under_load_switches_caching_off(hook, tracebacks, monkeypatch):
    find_owner, name = BUGS[hook]
    scenario = Scenario(seed=1, hosts=2, faults=("lagging_rank",))
    with Simulation(scenario, has_bug=True) as simulation:

        def plant_once_parked():
            if simulation.checks.has_loads:
                simulation.on_step = lambda: None
                owner = find_owner(simulation)
                is_property = isinstance(getattr(owner, name), property)
                monkeypatch.setattr(owner, name, property(raise_bug) if is_property else raise_bug)
                simulation.ranks[1].patience = 12  # so that it stays parked for some steps
                if hook == "may_load_async":  # vLLM asks only under a limit
                    simulation.rig.scheduler.scheduler_config.max_async_kv_loads_per_step = 4
                if hook == "reset_cache":
                    simulation.faults.reset_cache()

        simulation.on_step = plant_once_parked
        simulation.run(60)
        assert_switched_off(simulation, tracebacks)


def test_a_bug_in_saving_does_not_fail_a_blocking_load(tracebacks, monkeypatch):
    with Simulation(Scenario(seed=1, blocking_loads=True), has_bug=True) as simulation:
        side, start_loads = worker(simulation), worker(simulation).start_loads

        def start_with_broken_saves(plan):
            with monkeypatch.context() as patch:
                patch.setattr(side.saves, "pump", raise_bug)
                start_loads(plan)

        monkeypatch.setattr(side, "start_loads", start_with_broken_saves)
        assert simulation.a_repeat_hits()
        assert tracebacks == []


@pytest.mark.parametrize(
    ("owner", "name"),
    [(layout, "read_caches"), (worker_side, "MappedPools"), (StoreLinks, "locate_ranks")],
    ids=["register_kv_caches", "on_kv_cache_ready", "set_xfer_handshake_metadata"],
)
def test_a_bug_at_start_leaves_an_engine_that_serves(owner, name, tracebacks, monkeypatch):
    monkeypatch.setattr(owner, name, raise_bug)
    with Simulation(Scenario(seed=1, tensor_ranks=1), has_bug=True) as simulation:
        simulation.run(20)
        assert_switched_off(simulation, tracebacks)


@pytest.mark.parametrize("hook", ["unregister_kv_caches", "shutdown"])
def test_a_bug_at_sleep_or_shutdown_does_not_leave_the_hook(hook, tracebacks, monkeypatch):
    with Simulation(Scenario(seed=1), has_bug=True) as simulation:
        monkeypatch.setattr(worker(simulation), "drain", raise_bug)
        simulation.rig.workers[1].call(hook)
        assert [type(error) for error in tracebacks] == [Bug]
        assert simulation.ranks[1].connector.get_kv_connector_stats().data["bugs"] == {"": 1}
        monkeypatch.undo()


def test_in_a_strict_engine_the_bug_fails_the_test(monkeypatch):
    with Simulation(Scenario(seed=1)) as simulation:
        monkeypatch.setattr(scheduler(simulation).tracker, "ask", raise_bug)
        with pytest.raises(Bug):
            simulation.run(20)
