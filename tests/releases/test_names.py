"""Every name that a launch line may already have works, or stops with a line that does."""

import json
import re
import subprocess
import sys
from importlib import metadata

import pytest
import vllm.plugins
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.platforms import current_platform

from lmcache_ascend.config import SettingsError
from lmcache_ascend.integration.vllm import names, plugin, stock
from lmcache_ascend.integration.vllm.compat.stock_connectors import SERVER_MODULE
from lmcache_ascend.testing.rig import OURS, multi
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import HIT, LONG, needs, warm
from tests.releases.neighbour import Neighbour

pytestmark = pytest.mark.slow

SERVER_FITS = since("0.22") and not since("0.35")
PATH_BEATS_REGISTRY = since("0.22")
DYNAMIC_MODULE = "lmcache.integration.vllm.lmcache_connector_v1"
SMALL = {"lmcache.max_local_cpu_size": 0.05}


class LMCacheConnectorV1Dynamic(Neighbour):
    """A user's own class that has a stock name."""


def line(name, module=None, **extra):
    optional = {"kv_connector_module_path": module, "kv_connector_extra_config": extra}
    return {"kv_connector": name, "kv_role": "kv_both"} | {k: v for k, v in optional.items() if v}


def offered(refusal):
    return json.loads(re.search("--kv-transfer-config '(.*)'", str(refusal.value))[1])


def class_of_hit(rig):
    assert warm(rig).generate(LONG).restored == HIT
    return type(rig.connector).__name__


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Reads a line as a new process does, up to where vLLM has run our plugin."""
    vllm.plugins.load_general_plugins()
    monkeypatch.setattr(KVConnectorFactory, "_registry", dict(KVConnectorFactory._registry))
    stock._warn_once.cache_clear()

    def launch(given):
        with monkeypatch.context() as patch:
            patch.setenv("VLLM_PLUGINS", "lmcache_ascend")
            patch.setattr(vllm.plugins, "plugins_loaded", False)
            EngineArgs(model=str(tmp_path), kv_transfer_config=KVTransferConfig(**given))

    return launch


@pytest.mark.parametrize("name", [names.NAME, names.SHORT_NAME])
def test_the_default_connectors_names_need_no_module_path(start, name):
    assert class_of_hit(start(connector=line(name))) == names.NAME


def test_the_short_name_works_inside_multi_connector(start):
    other = line("Neighbour", Neighbour.__module__)
    assert "MultiConnector" in class_of_hit(start(connector=multi(line(names.SHORT_NAME), other)))


@pytest.mark.parametrize("name", [names.ENGINE_NAME, *names.STOCK_ENGINE_NAMES])
def test_the_stock_names_of_lmcaches_engine_get_the_engine_connector(start, name):
    assert class_of_hit(start(connector=line(name, **SMALL))) == names.ENGINE_NAME


@pytest.mark.skipif(not since("0.18") or since("0.30"), reason="vllm-ascend has no such name")
@pytest.mark.parametrize("first", ["lmcache-ascend", "vllm-ascend"])
def test_the_short_name_is_ours_whichever_package_comes_first(tmp_path, first):
    package = metadata.distribution(first)
    folder = tmp_path / f"{first.replace('-', '_')}-{package.version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {first}\nVersion: {package.version}\n")
    (folder / "entry_points.txt").write_text(package.read_text("entry_points.txt"))
    code = f"""
from importlib.metadata import entry_points
assert next(iter(entry_points(group="vllm.general_plugins"))).dist.name == {first!r}
import lmcache_ascend.testing.rig, vllm.plugins
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory as factory
vllm.plugins.load_general_plugins()
print(*(factory._registry[name]().__name__ for name in ({names.SHORT_NAME!r}, "MultiConnector")))
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert f"{names.NAME} AscendMultiConnector" in run.stdout, run.stderr


@pytest.mark.parametrize(
    ("given", "target"),
    [
        (line("LMCacheConnectorV1Dynamic", DYNAMIC_MODULE, **SMALL), names.ENGINE_NAME),
        (line(names.SHORT_NAME, names.MODULE), names.NAME),
    ],
    ids=["stock", "short"],
)
def test_an_alias_with_a_module_path_works_or_gets_a_line_that_does(start, launch, given, target):
    if PATH_BEATS_REGISTRY:
        with pytest.raises(SettingsError, match=r"takes .* from") as refusal:
            launch(given)
        extra = given.get("kv_connector_extra_config", {})
        given = offered(refusal)
        assert given == line(target, **extra)
    launch(given)
    assert class_of_hit(start(connector=given)) == target


def test_a_users_own_class_keeps_a_stock_name(start, launch):
    given = line("LMCacheConnectorV1Dynamic", __name__)
    launch(given)
    assert type(start(connector=given).connector) is LMCacheConnectorV1Dynamic


@pytest.mark.parametrize("module", [None, SERVER_MODULE])
def test_the_servers_connector_is_lmcaches_own_or_gets_a_line_that_works(
    start, launch, log, module
):
    given = line(names.SERVER_NAME, module, **{"lmcache.mp.port": 1})
    if SERVER_FITS:
        launch(given)
        found = KVConnectorFactory.get_connector_class(KVTransferConfig(**given))
        assert found.__module__ == SERVER_MODULE
        (warning,) = log
        assert warning.startswith("WARNING") and "leave out the LoRA adapter" in warning
    else:
        with pytest.raises(SettingsError, match="does not import with this vLLM") as refusal:
            launch(given)
        role = "kv_producer" if since("0.30") else "kv_both"
        assert offered(refusal) == {"kv_connector": names.NAME, "kv_role": role}
        assert class_of_hit(start(connector=offered(refusal))) == names.NAME


@needs("0.18", "vLLM's entry for LMCacheMPConnector")
def test_the_registry_stops_a_line_that_the_plugin_did_not_see(start, monkeypatch):
    monkeypatch.setenv("LMCACHE_USE_UPSTREAM_MP", "1")  # vLLM's copy fits no release
    with pytest.raises(ValueError, match="LMCacheMPConnector cannot run here") as refusal:
        start(connector=line(names.SERVER_NAME), enforce_eager=False)
    assert f'"kv_connector": "{names.NAME}"' in str(refusal.value)


@pytest.mark.parametrize("flag", ["--kv-transfer-config\0", "--kv_transfer_config="])
def test_the_command_line_is_checked_and_only_the_child_at_fault_changes(launch, monkeypatch, flag):
    other = line("Other", password="hunter2")
    words = (flag + json.dumps(multi(other, line(names.V0_NAME)))).split("\0")
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model", *words])
    with pytest.raises(SettingsError, match="V0") as refusal:
        plugin.register()
    assert offered(refusal) == multi(line("Other", password="***"), line(names.NAME))


def test_another_platforms_names_are_left_alone(launch, log, monkeypatch):
    before = dict(KVConnectorFactory._registry)
    monkeypatch.setattr(current_platform, "device_type", "cuda")
    launch(line(names.V0_NAME))
    assert (KVConnectorFactory._registry, log) == (before, [])


def test_another_lmcaches_names_are_left_alone(launch, log, monkeypatch, tmp_path):
    (tmp_path / "lmcache-0.4.4.dist-info").mkdir()
    (tmp_path / "lmcache-0.4.4.dist-info/METADATA").write_text("Version: 0.4.4\n")
    monkeypatch.syspath_prepend(tmp_path)
    before = dict(KVConnectorFactory._registry)
    launch(line(names.V0_NAME))
    launch(OURS)
    (warning,) = log
    assert KVConnectorFactory._registry == before and "lmcache 0.4.4 is installed" in warning
