"""A hit needs every rank, and one rank that cannot cache switches the whole engine off."""

import errno
import os

import pytest

from lmcache_ascend.cli import status
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.npu.connector import NpuConnector
from lmcache_ascend.testing.rig import OURS, multi, ours_in, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import HIT, LONG, eventually, needs, warm
from tests.releases.schedulers import with_stages

pytestmark = pytest.mark.slow

TWO_RANKS = {"tensor_parallel_size": 2, "rank_environ": {1: {"IS_FAULTY": "1"}}}
DEVICE_ERROR = RuntimeError("NPU function error: aclrtRecordEvent, error code is 507011")
SYSTEM_ERROR = OSError(errno.ENOMEM, "Cannot allocate memory")


def fail_on_the_faulty_rank(monkeypatch, owner, name, error):
    works = getattr(owner, name)

    def fails(*arguments, **keywords):
        if "IS_FAULTY" in os.environ:
            raise error
        return works(*arguments, **keywords)

    monkeypatch.setattr(owner, name, fails)


def connectors(rig):
    return [c for part in (rig, *rig.workers) for c in ours_in(part.connector)]


def assert_the_engine_is_off(rig, store, words):
    eventually(lambda: rig.generate(prompt(6)) and all(c.guard.problem for c in connectors(rig)))
    assert all(words in connector.guard.problem for connector in connectors(rig))
    assert any(words in line for line in status.findings(store.status()))
    store.wait_until_idle()
    saved = store.status().counts.get("saved_objects")
    warm(rig, prompt(1000, seed=7))
    assert rig.generate(LONG, 2).restored == 0
    assert store.status().counts.get("saved_objects") == saved


@pytest.mark.parametrize("connector", [OURS, multi(OURS)], ids=["alone", "in_multi"])
@pytest.mark.parametrize("blocking", "01", ids=["background", "blocking"])
@pytest.mark.parametrize("stage", ["read_groups", "read_caches"])
def test_a_rank_whose_set_up_fails(start, store, monkeypatch, connector, blocking, stage):
    options = {"connector": connector, "environ": {"LMCACHE_ASCEND_BLOCKING_LOADS": blocking}}
    warm(start(tensor_parallel_size=2, **options))
    fail_on_the_faulty_rank(monkeypatch, layout, stage, SYSTEM_ERROR)
    rig = start(**TWO_RANKS, **options)
    assert rig.generate(LONG, 2).restored == 0
    assert_the_engine_is_off(rig, store, "on rank 1, the system reported an error")


@pytest.mark.parametrize(
    ("error", "words"),
    [(DEVICE_ERROR, "the NPU reported an error"), (SYSTEM_ERROR, "the system reported an error")],
    ids=["device", "system"],
)
def test_a_rank_that_fails_while_serving(start, store, monkeypatch, log, error, words):
    rig = warm(start(**TWO_RANKS))
    works = NpuConnector.record_event
    fail_on_the_faulty_rank(monkeypatch, NpuConnector, "record_event", error)
    rig.generate(prompt(1000, seed=1))
    monkeypatch.setattr(NpuConnector, "record_event", works)
    assert_the_engine_is_off(rig, store, f"on rank 1, {words}")
    assert not [line for line in log if "bug" in line]
    assert not any("bugs" in getattr(stats, "data", stats) for stats in rig.stats)


@needs("0.18", "a way to hear from other hosts")
def test_a_rank_on_another_host_switches_both_hosts_off(start, store, other_store, monkeypatch):
    environ = {1: other_store.env | {"IS_FAULTY": "1"}}
    rig = warm(start(tensor_parallel_size=2, rank_environ=environ))
    with monkeypatch.context() as patch:
        fail_on_the_faulty_rank(patch, NpuConnector, "record_event", DEVICE_ERROR)
        rig.generate(prompt(1000, seed=1))
    for host in store, other_store:
        assert_the_engine_is_off(rig, host, "on rank 1, the NPU reported an error")


def test_a_store_that_is_restarted_is_told_why_caching_is_off(private_store, start, monkeypatch):
    rig = start(**TWO_RANKS, environ=private_store.env)
    with monkeypatch.context() as patch:
        fail_on_the_faulty_rank(patch, NpuConnector, "record_event", DEVICE_ERROR)
        rig.generate(LONG)
    private_store.kill()
    private_store.wait_for(lambda now: any("507011" in line for line in status.findings(now)))


@needs("0.18", "a way to hear from other hosts")
def test_pipeline_stages_on_two_hosts_are_restored(start, other_store):
    """On 0.22 only the last stage's handshakes arrive."""
    stages = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    rig = start(with_stages(), rank_environ=dict.fromkeys((2, 3), other_store.env), **stages)
    assert warm(rig).generate(LONG, 2).restored == HIT
    rig.forget()
    other_store.wait_until_idle()


@needs("0.18", "a way to report a failed load")
def test_a_load_that_was_never_promised_fails_and_is_recomputed(start):
    rig = warm(start(connector=OURS | {"kv_load_failure_policy": "recompute"}))
    rig.generate(LONG[:200])  # the device has the first block, which must stay good
    calls = rig.hooks.record()

    def forget_the_offer(call):
        if call.hook == "get_num_new_matched_tokens" and call.result[0]:
            rig.connector.scheduler._cancel_offers()

    rig.hooks.listeners.append(forget_the_offer)
    request = rig.generate(LONG, 2)
    assert request.restored == HIT - 128 and request.computed >= len(LONG) - 128
    blocks = set().union(*(c.result for c in calls if c.hook == "get_block_ids_with_load_errors"))
    assert len(blocks) == (0 if since("0.30") else 5)
