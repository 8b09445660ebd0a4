"""Engines whose settings differ from those of the store that they share."""

import contextlib
import json
import socket
from pathlib import Path

import pytest

from lmcache_ascend.client.address import Address
from lmcache_ascend.client.recipe import Recipe
from lmcache_ascend.client.store_client import StoreClient
from lmcache_ascend.config import Settings
from lmcache_ascend.config.tiers import is_described, tier_specs
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import Hello, Lost, Welcome
from lmcache_ascend.testing.remotes import SECRET
from lmcache_ascend.testing.store import PATIENCE_SECONDS
from tests.store.peers import dense, prompt

A, B, C = (prompt(name, 4) for name in "abc")


def written(status):
    """For each lower tier, the models whose KV it was sent."""
    return {tier.name: set(tier.model_bytes) for tier in status.tiers[1:]}


@pytest.mark.slow
def test_kv_goes_only_to_the_tiers_that_its_engine_names(private_store, join, valkey, tmp_path):
    disk = {"local_disk": str(tmp_path / "disk"), "max_local_disk_size": 1.0}
    engines = {
        "both": private_store.settings(**disk, remote_url=valkey.url),
        "disk": private_store.settings(**disk | {"max_local_disk_size": 2.0}),
        "another disk": private_store.settings(**disk | {"local_disk": str(tmp_path / "other")}),
        "memory": private_store.settings(),
    }
    notes = {}
    for name, settings in engines.items():
        rank = join(settings, engine=name, model=name).attach(dense())
        rank.save(prompt(name, 4))
        assert rank.hit(prompt(name, 4)) == (4, None)  # a hit writes what a tier lacks, too
        rank.usage()
        notes[name] = "\n".join(rank.welcome.notes)
        assert rank.welcome.recipe is None and SECRET not in notes[name]
    assert written(private_store.wait_until_idle()) == {
        "disk": {"both", "disk"},
        "remote": {"both"},
    }
    assert len(list(tmp_path.rglob("*.kv"))) == 8
    assert [text.count("KV is not written") for text in notes.values()] == [0, 1, 2, 2]
    assert "local_disk stays" in notes["memory"] and "remote_url stays" in notes["memory"]


def test_an_engine_of_the_first_release_keeps_the_tiers_that_it_describes(local, tmp_path):
    disk = {"local_disk": str(tmp_path), "max_local_disk_size": 1.0}
    store, larger = local(**disk), Settings(**disk | {"max_local_disk_size": 2.0})
    store.rank(model="same", places=(), tiers=(tier_specs(larger)[0].description,)).save(A)
    store.rank(engine="other", model="memory", places=()).save(B)
    assert written(store.settle()) == {"disk": {"same"}}


def test_other_servers_and_databases_are_other_places():
    urls = "valkey://a", "valkey://a/5", "valkey://a:63790", "valkey://b"
    settings = [Settings(remote_url=url) for url in urls]
    settings += (Settings(l2_adapters=({"type": "x", "host": host},)) for host in "ab")
    places = [tier.place for each in settings for tier in tier_specs(each)]
    assert len(set(places)) == 6
    assert [is_described(place, ["valkey at a:6379"]) for place in places[:4]] == [1, 1, 0, 0]


def test_a_store_of_the_first_release_with_tiers_gets_nothing_from_a_memory_only_engine(tmp_path):
    settings = Settings(store_dir=str(tmp_path))
    address = Address.of(settings)
    address.create()
    with (
        address.listen() as listener,
        contextlib.closing(StoreClient(settings, Hello("engine", "model"), 1)) as client,
    ):
        listener.settimeout(PATIENCE_SECONDS)
        with listener.accept()[0] as line:
            socket.send_fds(line, [wire.frame(Welcome(1, 0, True))], [line.fileno()])
            (lost,) = client.receive(PATIENCE_SECONDS)
            client.close()
    assert "an earlier release's" in lost.reason


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("local_cpu", False),
        ("local_disk", "/data"),
        ("max_local_disk_size", 1.0),
        ("remote_url", f"valkey://:{SECRET}2@host"),
        ("extra_config", {"valkey_password": SECRET}),
        ("l2_adapters", ({"type": "valkey", "password": SECRET},)),
        ("lookup_timeout", 3.0),
        ("tier_timeout", 3.0),
        ("eviction_policy", "my.Policy"),
        ("tiers", ({"type": "my.Tier", "password": SECRET},)),
    ],
)
def test_each_setting_of_the_store_that_differs_gets_a_line_without_secrets(name, value):
    shared = {"remote_url": f"valkey://:{SECRET}@host"}
    own = Recipe.of(Settings(**shared, chunk_size=512), 2**30)
    sent = Recipe.of(Settings(**shared | {name: value}), 2**30)
    received = Recipe.loads(sent.dumps(), own.settings)
    (line,) = received.differences(own)
    assert f"whose {name} stays" in line and SECRET not in line + repr(received)
    assert list(received.differences(sent)) == []


def test_recipes_pass_between_this_release_and_one_without_the_later_settings():
    first = {
        "local_cpu": False,
        "local_disk": None,
        "max_local_disk_size": 0.0,
        "remote_url": None,
        "extra_config": None,
        "l2_adapters": [],
        "lookup_timeout": 1.0,
        "tier_timeout": 2.0,
    }
    own = Settings(eviction_policy="my.Policy", tiers=({"type": "my.Tier"},))
    received = Recipe.loads(json.dumps([first, 2**30, {}]), own)
    assert received.settings == Settings(local_cpu=False, eviction_policy="lru")
    values, pool_bytes, variables = json.loads(received.dumps())  # as that release reads it
    assert ({name: values[name] for name in first}, pool_bytes, variables) == (first, 2**30, {})


def test_a_pool_of_another_size_gets_a_line():
    (line,) = Recipe.of(Settings(), 2**30).differences(Recipe.of(Settings(), 2**32))
    assert "stays at 1 GiB" in line and "asks for 4 GiB" in line


@pytest.mark.slow
def test_a_crashed_store_comes_back_as_it_was_whoever_restarts_it(
    private_store, join, tmp_path, monkeypatch
):
    settings = private_store.settings(local_disk=str(tmp_path), max_local_disk_size=1.0)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_REGION", "the first engine's")
        first = join(settings, workers=2).attach(dense())
    first.save(A)
    first.usage()
    private_store.wait_until_idle()
    survivor = join(engine="memory only")
    first.close()
    private_store.kill()
    survivor.expect(Lost)
    survivor.rejoin()

    status = private_store.status()
    assert [tier.limit_bytes for tier in status.tiers] == [2 * 2**27, 2**30]
    assert b"AWS_REGION=the first engine's" in Path(f"/proc/{status.pid}/environ").read_bytes()
    assert join(settings).attach(dense()).load(A).tiers == ["disk"] * 4
    survivor.attach(dense()).save(C)
    survivor.usage()
    assert written(private_store.wait_until_idle()) == {"disk": set()}
