"""The benchmark's modules import vLLM, so each test imports what it needs."""

import pytest

from lmcache_ascend.bench.results import Invalid
from lmcache_ascend.bench.store import running_store

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def store():
    with running_store(64 << 20) as running:
        yield running


@pytest.fixture
def engine(store, npu):
    from lmcache_ascend.bench import metered, shapes, store_calls

    connector = store_calls.counting_config(store)
    connector["kv_connector_extra_config"]["lookup_timeout"] = 60
    with metered.metered_engine(connector, shapes.TINY, 16384, store) as running:
        yield running


def test_the_messages_of_a_miss_and_of_a_hit(engine, store):
    from lmcache_ascend.bench.store_calls import sent
    from lmcache_ascend.testing.rig import prompt

    def messages(work):
        sent.clear()
        work(prompt(8001))
        engine.forget()
        store.wait_until_idle()
        return {name: count for name, count in sent.items() if name != "Report"}

    assert messages(engine.serve) == {"Lookup": 1, "Reserve": 1, "Commit": 1}
    assert messages(engine.serve) == {"Lookup": 1, "ReleaseLease": 1}


def test_a_wrong_byte_or_a_miss_gives_no_figure(engine):
    from lmcache_ascend.testing.rig import prompt

    tokens = prompt(513, seed=1)
    written = engine.fill(tokens)
    engine.check_restores(tokens, written)
    written[-1].view(-1)[-1] ^= 1
    with pytest.raises(Invalid, match="not those that were saved"):
        engine.check_restores(tokens, written)
    with pytest.raises(Invalid, match="a hit was expected"):
        engine.time_hit(prompt(513, seed=2))
