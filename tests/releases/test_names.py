import sys

import pytest
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from lmcache_ascend.integration.vllm import plugin
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import HIT, LONG, warm

pytestmark = pytest.mark.slow

SHORT_NAME_IS_TAKEN = since("0.18") and not since("0.30")


def test_the_class_name_needs_no_module_path(start):
    rig = start(connector={"kv_connector": plugin.NAME, "kv_role": "kv_both"})
    assert warm(rig).generate(LONG).restored == HIT


@pytest.mark.skipif(SHORT_NAME_IS_TAKEN, reason="this vllm-ascend owns the name")
def test_the_short_name_works_where_it_is_free(start):
    rig = start(connector={"kv_connector": "LMCacheAscendConnector", "kv_role": "kv_both"})
    assert warm(rig).generate(LONG).restored == HIT


@pytest.mark.skipif(not SHORT_NAME_IS_TAKEN, reason="the name is free")
def test_a_taken_short_name_gets_the_line_to_use(log, monkeypatch):
    asked = '{"kv_connector":"LMCacheAscendConnector","kv_role":"kv_both"}'
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "m", "--kv-transfer-config", asked])
    plugin.register()
    (line,) = log
    assert line.startswith("ERROR") and f'"kv_connector": "{plugin.NAME}"' in line


def test_ours_may_be_the_first_plugin_and_may_run_twice(monkeypatch):
    monkeypatch.setattr(KVConnectorFactory, "_registry", {})
    plugin.register()
    plugin.register()
    if SHORT_NAME_IS_TAKEN:
        from vllm_ascend.distributed.kv_transfer import register_connector

        register_connector()  # raises if we have taken one of its names
    assert KVConnectorFactory._registry[plugin.NAME]().__name__ == plugin.NAME
