"""What the real driver asks of a worker's start, and what a fault on the device does to it."""

import pytest

from lmcache_ascend.integration.vllm.worker import LoadFailed
from lmcache_ascend.testing import emulator
from lmcache_ascend.testing.rig import FULL, OURS, WINDOW, Caches, Rig, prompt
from lmcache_ascend.testing.rig.compat import since
from lmcache_ascend.transfer.stats import Metric
from tests.releases.conftest import _SETTINGS
from tests.releases.helpers import HIT, LONG, eventually, needs, warm
from tests.releases.schedulers import DEFAULT

pytestmark = pytest.mark.slow


def test_nothing_is_registered_while_graphs_may_be_captured(start, npu):
    """Older releases start the worker before they capture, so it waits for their first step."""
    npu.set(old_runtime=0)
    rig = start()
    pool = rig.workers[0].connector.worker.pools.live
    assert pool._may_register.is_set() == since("0.18")
    rig.generate(prompt(6))
    eventually(lambda: set(pool.routes) == {"staged"})


@needs("0.35", "a way to stop page migration")
@pytest.mark.parametrize("name", [OURS["kv_connector"], "LMCacheAscendEngineConnector"])
def test_numa_binding_is_left_on_until_after_warm_up(start, monkeypatch, name):
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm_ascend import cpu_binding

    connector = OURS | {"kv_connector": name}
    kind, seen = KVConnectorFactory.get_connector_class(KVTransferConfig(**connector)), []
    on_ready = kind.on_kv_cache_ready

    def after_warm_up(self):
        seen.append(cpu_binding.pinned_host_memory_registered())
        on_ready(self)

    monkeypatch.setattr(cpu_binding, "_PINNED_HOST_MEMORY_REGISTERED", False)
    monkeypatch.setattr(kind, "on_kv_cache_ready", after_warm_up)
    start(connector=connector, environ={"LMCACHE_MAX_LOCAL_CPU_SIZE": "0.05"})
    assert not seen[0] and cpu_binding.pinned_host_memory_registered()


def test_the_settings_limit_cores_and_mapping(start, npu):
    npu.set(chip=3, old_runtime=0)
    environ = {"LMCACHE_ASCEND_COPY_CORES": "2", "LMCACHE_ASCEND_MAX_MAPPED_SIZE": "0"}
    rig = start(environ=environ)
    assert npu.counters()["most_cores"] == 2
    worker = rig.workers[0].connector.worker
    assert worker.pools.live.wait_for_registration(60)
    assert warm(rig).generate(LONG).restored == HIT
    assert (worker.npu.route, set(worker.pools.live.routes)) == ("direct", {"staged"})


@pytest.mark.parametrize("groups", [[FULL], [FULL, WINDOW]][: 1 + since("0.18")], ids=len)
def test_a_fault_is_not_retried_and_leaves_no_request_waiting(store, npu, monkeypatch, groups):
    """The engine ends, or fails the request, as it would if the model had met the fault."""
    options = {"weights": -3 - len(groups), "environ": store.env | _SETTINGS}
    options |= {"caches": Caches(groups), "disable_hybrid_kv_cache_manager": len(groups) == 1}
    options["connector"] = OURS | ({"kv_load_failure_policy": "fail"} if since("0.18") else {})
    with Rig(**DEFAULT.options(monkeypatch, options)) as rig:
        warm(rig)
        npu.set(fail_copies=1)
        request, loads = rig.add(LONG), rig.workers[0].connector.worker.loads
        attempts = []
        record = loads._stats.record
        monkeypatch.setattr(loads._stats, "record", lambda *a: attempts.append(a[0]) or record(*a))
        try:
            rig.run()
            assert request.finish_reason == "error"
        except RuntimeError as error:
            assert isinstance(error, LoadFailed) or "507013" in str(error)
        emulator.load().lib.emu_recover()
        assert attempts.count(Metric.LOAD_ERRORS) == 1
    assert request.output == []
    store.wait_until_idle()
