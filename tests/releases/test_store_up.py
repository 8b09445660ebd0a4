"""The gauge `store_up`, as the API server shows it before an engine's first step and after."""

import copy

import prometheus_client
import pytest

from lmcache_ascend.integration.vllm.metrics import PREFIX, Prometheus
from tests.releases.helpers import LONG, needs

pytestmark = [pytest.mark.slow, needs("0.18", "a connector's metrics on Ascend")]


def store_up(config, stats=()):
    """For engine 0, which is on this host, and for engine 1, which is not."""
    registry = prometheus_client.CollectorRegistry()
    kinds = (prometheus_client.Gauge, prometheus_client.Counter, prometheus_client.Histogram)
    makers = {kind: lambda *a, kind=kind, **k: kind(*a, **k, registry=registry) for kind in kinds}
    metrics = Prometheus(config, makers, ["engine"], {0: ["0"], 1: ["1"]})
    for values in stats:
        metrics.observe(values)
    return [registry.get_sample_value(PREFIX + "store_up", {"engine": n}) for n in "01"]


@pytest.fixture
def rig(start, store, monkeypatch):
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    return start()


def test_it_is_1_before_the_first_step_and_0_once_caching_is_off(rig):
    assert store_up(rig.vllm_config) == [1, None]
    rig.generate(LONG, 1)
    rig.connector.guard.switch_off("a test")
    rig.generate(LONG, 1)
    assert store_up(rig.vllm_config, rig.stats) == [0, None]


def test_it_is_0_with_no_store(rig, monkeypatch, tmp_path):
    monkeypatch.setenv("LMCACHE_ASCEND_STORE_DIR", str(tmp_path))
    assert store_up(rig.vllm_config) == [0, None]


def test_it_is_0_with_a_store_that_serves_only_another_model(rig):
    config = copy.copy(rig.vllm_config)
    config.model_config = copy.copy(config.model_config)
    config.model_config.served_model_name = "another"
    assert store_up(config) == [0, None]
