import msgspec
import pytest
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from lmcache_ascend.integration.vllm import plugin
from lmcache_ascend.testing.rig import OURS, multi
from tests.releases.helpers import HIT, LONG, each, needs, warm
from tests.releases.neighbour import Greeting, Neighbour
from tests.releases.schedulers import STOCK, named

pytestmark = pytest.mark.slow

NEIGHBOUR = {
    "kv_connector": "Neighbour",
    "kv_connector_module_path": Neighbour.__module__,
    "kv_role": "kv_both",
}
SCHEDULERS = STOCK + named("AscendScheduler")


def neighbour_of(rig):
    return next(child for child in rig.connector._connectors if isinstance(child, Neighbour))


@each(SCHEDULERS)
def test_as_the_winner(start, scheduler):
    rig = warm(start(scheduler, connector=multi(OURS, NEIGHBOUR), tensor_parallel_size=2))
    assert rig.generate(LONG, 3).restored == HIT
    assert neighbour_of(rig).hits == 0


@each(SCHEDULERS)
def test_as_the_loser_it_gives_its_lease_back_and_keeps_saving(start, store, scheduler):
    rig = warm(start(scheduler, connector=multi(NEIGHBOUR, OURS), tensor_parallel_size=2))
    assert rig.generate(LONG, 3).restored == 896
    assert neighbour_of(rig).hits == 1
    rig.forget()
    store.wait_until_idle()

    neighbour_of(rig).offers_hits = False
    assert rig.generate(LONG, 3).restored == HIT


@needs("0.18", "the handshake")
@pytest.mark.parametrize("children", [(OURS, NEIGHBOUR), (NEIGHBOUR, OURS)], ids=["first", "last"])
def test_the_other_connector_gets_its_own_handshake(start, children):
    rig = start(connector=multi(*children), tensor_parallel_size=2)
    assert neighbour_of(rig).greetings == [Greeting(0), Greeting(1)]


@needs("0.35", "an OffloadingConnector that runs on the fake NPU")
def test_behind_vllms_offloading_connector(start):
    offloading = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 2**24},
    }
    assert warm(start(connector=multi(offloading, OURS))).generate(LONG, 3).restored == 896
    assert start(connector=multi(offloading, OURS)).generate(LONG, 3).restored == HIT


@needs("0.18", "a connector's metrics on Ascend")
def test_the_api_server_can_read_our_statistics(start):
    import prometheus_client
    from vllm.distributed.kv_transfer.kv_connector.v1 import metrics

    rig = warm(start(connector=multi(OURS, NEIGHBOUR)))
    assert rig.generate(LONG, 3).restored == HIT

    # The API server has no connector, only the names that plugins have registered.
    lines, registry = [], prometheus_client.CollectorRegistry()
    logging = metrics.KVConnectorLogging(rig.vllm_config.kv_transfer_config)
    kinds = (prometheus_client.Gauge, prometheus_client.Counter, prometheus_client.Histogram)
    makers = {kind: lambda *a, kind=kind, **k: kind(*a, **k, registry=registry) for kind in kinds}
    multi_class = KVConnectorFactory.get_connector_class(rig.vllm_config.kv_transfer_config)
    exporter = multi_class.build_prom_metrics(rig.vllm_config, makers, ["engine"], {0: ["0"]})
    for stats in rig.stats:
        received = msgspec.msgpack.decode(msgspec.msgpack.encode(stats))
        logging.observe(received)
        exporter.observe(received)
    logging.log(lambda text, *values: lines.append(text % values))

    assert plugin.NAME in lines[0] and f"'hit_tokens[memory]': {HIT}" in lines[0]
    labels = {"engine": "0", "tier": "memory"}
    assert registry.get_sample_value("vllm:lmcache_ascend_hit_tokens_total", labels) == HIT
