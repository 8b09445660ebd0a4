import dataclasses

import pytest

from lmcache_ascend.config import EngineSettings, Settings, StoreSettings, load_settings
from lmcache_ascend.config.tiers import tier_specs

RELEASED_ORDER = """
    chunk_size max_local_cpu_size local_cpu local_disk max_local_disk_size remote_url extra_config
    save_decode_cache force_skip_save min_retrieve_tokens l2_adapters store store_dir lookup_timeout
    tier_timeout consumer_saves blocking_loads route copier weights_id strict notes sources
"""


def test_positional_arguments_keep_their_released_order():
    names = RELEASED_ORDER.split()
    settings = Settings(*names)
    assert [getattr(settings, name) for name in names] == names
    assert Settings(512, 2.0) == Settings(chunk_size=512, max_local_cpu_size=2.0)


def test_settings_are_the_engines_and_the_stores_and_nothing_else():
    engine, store = vars(EngineSettings()), vars(StoreSettings())
    assert not engine.keys() & store.keys()
    assert vars(Settings()) == engine | store | {"notes": (), "sources": {}}


def test_a_changed_copy_keeps_notes_and_sources_which_equality_ignores():
    loaded = load_settings({"chunk_size": 64, "use_layerwise": True}, {})
    changed = dataclasses.replace(loaded, store="other")
    assert changed.notes == loaded.notes != ()
    assert changed.sources == {"chunk_size": "kv_connector_extra_config"}
    assert len({changed, Settings(64, store="other")}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        changed.store = "third"


def test_a_tier_of_ones_own_counts_as_a_lower_tier():
    assert load_settings({"local_cpu": False, "tiers": [{"type": "my.Tier"}]}, {}).notes == ()


@pytest.mark.parametrize("key", ["eviction_policy", "lmcache.eviction_policy"])
def test_another_connectors_eviction_policy_is_ignored_with_a_note(key):
    settings = load_settings({key: "arc"}, {})
    assert settings == Settings()
    assert ["Set eviction_policy to one of" in note for note in settings.notes] == [True]
    assert load_settings({key: "LRU"}, {}).eviction_policy == "lru"


@pytest.mark.parametrize("path", ["~/kv", "file:///kv", "kv"])
def test_a_disk_in_tiers_is_read_as_local_disk_is(path):
    listed = load_settings({"tiers": [{"type": "disk", "path": path, "size_gib": "512MB"}]}, {})
    plain = load_settings({"local_disk": path, "max_local_disk_size": "512MB"}, {})
    assert listed.tiers[0]["path"] == plain.local_disk
    assert tier_specs(listed) == tier_specs(plain)


def test_tiers_that_differ_only_in_what_looks_secret_are_different_places():
    def place(team):
        return tier_specs(Settings(tiers=({"type": "a.B", "bucket_key": team},)))[0].place

    assert place("red") == place("red") != place("blue")
    assert "red" not in place("red")
