"""The eviction policy and the tiers, chosen by name or by module path."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lmcache_ascend.cli import clear
from lmcache_ascend.cli.doctor import tiers as doctor
from lmcache_ascend.client.store_client import StoreClient
from lmcache_ascend.config import Settings, SettingsError, load_settings
from lmcache_ascend.config.tiers import tier_specs
from lmcache_ascend.protocol.messages import Clear, Hello, NoOffset, Status
from lmcache_ascend.store.policy import make_policy
from lmcache_ascend.store.tiers.factory import make_tiers
from lmcache_ascend.testing.remotes import SECRET
from lmcache_ascend.testing.store import PATIENCE_SECONDS
from tests.store import plugins
from tests.store.peers import PAGE, dense, prompt

A, B, C = (prompt(name, 4) for name in "abc")
HERE = plugins.__name__
DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "store.md").read_text() + (DOCS / "tiers.md").read_text()


@pytest.fixture(autouse=True)
def empty_tables(monkeypatch):
    monkeypatch.setattr(plugins.Table, "tables", {})


@pytest.fixture
def manuals_modules(tmp_path, monkeypatch):
    """Puts the manual's examples on the import path, which a store inherits."""
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", MANUAL, re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)


def table(name="table", kind="Table", **options):
    return {"type": f"{HERE}.{kind}", "table": name, **options}


@pytest.mark.slow
def test_the_manuals_policy_decides_what_a_store_process_evicts(
    manuals_modules, private_store, join, monkeypatch
):
    (choice,) = re.findall(r"export LMCACHE_ASCEND_EVICTION_POLICY=(\S+)", MANUAL)
    monkeypatch.setenv("LMCACHE_ASCEND_EVICTION_POLICY", choice)
    monkeypatch.setenv("LMCACHE_MAX_LOCAL_CPU_SIZE", str(8 * 2**20 / 2**30))
    rank = join(load_settings()).attach(dense(size=2**20))
    rank.save(A)
    assert rank.hit(A) == (4, None)
    rank.save(B)
    rank.save(C)  # LRU would evict A
    assert [rank.hit(keys) for keys in (A, B, C)] == [(4, None), (0, "evicted"), (4, None)]
    assert private_store.status().counts["evicted_objects"] == 4


@pytest.mark.slow
def test_the_manuals_tier_gives_its_hits_to_the_next_store_process(
    manuals_modules, private_store, join, tmp_path, monkeypatch, capsys
):
    (entries,) = re.findall(r"export LMCACHE_ASCEND_TIERS='(.*my_tier.*)'", MANUAL)
    monkeypatch.setenv("LMCACHE_ASCEND_TIERS", entries.replace("/data/kv", str(tmp_path / "kv")))
    monkeypatch.setenv("LMCACHE_ASCEND_TIER_TIMEOUT", "60")
    rank = join(load_settings()).attach(dense())
    rank.save(A)
    other = join(engine="names no tier").attach(dense())
    other.save(B)
    rank.usage(), other.usage()
    private_store.wait_until_idle()
    assert len(list((tmp_path / "kv").iterdir())) == 4

    rank.close()
    private_store.kill()  # the other engine starts it again, from the recipe
    other.rejoin()
    assert other.attach(dense()).load(A).tiers == ["disk"] * 4

    assert clear.main([]) == 0
    assert "Left my_tier.Folder" in capsys.readouterr().out
    for file in (tmp_path / "kv").iterdir():
        file.write_bytes(b"x" + file.read_bytes()[:-1])
    assert other.hit(A) == (0, "damaged")
    other.usage()
    private_store.wait_until_idle()
    assert list((tmp_path / "kv").iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (
            {"eviction_policy": "nowhere.Policy"},
            "eviction_policy.*No module named.*Use auto, .*lru or",
        ),
        ({"tiers": ({"type": "nowhere.Tier"},)}, "tiers.*No module named.*Use disk, remote or"),
    ],
)
def test_an_engine_is_told_of_a_class_that_its_store_cannot_import(private_store, wrong, words):
    settings = private_store.settings(**wrong)
    with contextlib.closing(StoreClient(settings, Hello("engine", "model"), 1)) as client:
        (lost,) = client.receive(PATIENCE_SECONDS)
    assert re.search(words, lost.reason)
    (finding,) = doctor.check(settings)
    assert re.search(words, str(finding))


@pytest.mark.slow
def test_every_line_of_a_store_s_log_has_the_package_s_name():
    code = (
        "import logging, warnings; from lmcache_ascend.store.process import service;"
        "service._configure_logging(); warnings.warn('careful');"
        "logging.getLogger('another').error('one\\ntwo', exc_info=OSError('why'));"
        "service.logger.info('ours')"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert [line.count("[lmcache-ascend]") for line in run.stderr.splitlines()] == [1] * 5


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("EVICTION_POLICY", "lfu", "eviction_policy.*'lfu' is unknown. Use auto, .*lru or"),
        ("EVICTION_POLICY", "my/policy.py", "eviction_policy.*is unknown"),
        ("TIERS", [{"type": "tape"}], "tiers.*'tape' is unknown. Use disk, remote or"),
        ("TIERS", [{"type": "disk", "path": "/data"}], "tiers: a disk takes"),
        ("TIERS", [{"type": "disk", "path": "/data", "size_gib": 1, "x": 1}], "a disk takes"),
        ("TIERS", [{"type": "remote"}], "tiers: a remote takes"),
        ("TIERS", [{"type": "remote", "url": f"valkey://:{SECRET}/@host"}], "a remote takes"),
        ("TIERS", [{"type": "remote", "url": "valkey://a", "tls_enable": "?"}], "tls_enable must"),
    ],
)
def test_a_wrong_name_or_option_stops_start_up(variable, value, words):
    text = value if isinstance(value, str) else json.dumps(value)
    with pytest.raises(SettingsError, match=words) as caught:
        load_settings({}, {f"LMCACHE_ASCEND_{variable}": text})
    assert SECRET not in str(caught.value)


def test_a_class_that_is_no_policy_or_no_tier_is_refused():
    with pytest.raises(ValueError, match="is not a subclass of EvictionPolicy"):
        make_policy(f"{HERE}.Table", PAGE)
    with pytest.raises(ValueError, match=r"cannot be made.*abstract"):
        make_policy("lmcache_ascend.store.policy.EvictionPolicy", PAGE)
    for entry, words in (
        ({"type": f"{HERE}.Recording"}, "is not a subclass of Tier"),
        ({"type": f"{HERE}.WithoutRead"}, "promise `read`"),
        (table(colour="red"), "unexpected keyword argument 'colour'"),
    ):
        with pytest.raises(ValueError, match=words):
            make_tiers(Settings(tiers=(entry,)))


def test_a_policy_hears_of_each_node_and_may_refuse_a_save_s_tail(local):
    store = local(3, eviction_policy=f"{HERE}.Recording")
    rank = store.rank()
    assert rank.save(A)[3] == NoOffset.NO_ROOM
    assert rank.hit(A[:2]) == (2, None)
    rank.save(B[:1])
    assert store.store.memory.policy.calls == [
        *(("insert", 0, None, PAGE), ("insert", 1, 0, PAGE), ("insert", 2, 1, PAGE)),
        *(("hit", 0, None, PAGE), ("hit", 1, 0, PAGE)),
        *(("remove", 2, 1, PAGE), ("insert", 0, None, PAGE)),
    ]
    roomy = local(64, eviction_policy=f"{HERE}.Recording").rank()
    roomy.save(A)
    assert roomy.hit(A) == (3, "no_room")


def test_no_policy_can_evict_a_head_before_its_tail_or_a_leased_chunk(local):
    rank = local(8, eviction_policy=f"{HERE}.HeadFirst").rank()
    rank.save(A)
    leased = rank.lease(A)
    rank.save(B)
    rank.save(C[:2])
    rank.verify(leased, A)
    assert (rank.hit(A), rank.hit(B)) == ((4, None), (2, "evicted"))


def test_a_policy_that_repeats_a_candidate_raises_and_does_not_hang_the_store(local):
    store = local(4, eviction_policy=f"{HERE}.Repeating")
    rank = store.rank()
    rank.save(A)
    rank.lease(A)
    with pytest.raises(RuntimeError, match=r"Repeating\.pop_candidate"):
        store.store.memory.allocator.allocate(PAGE, 1, store.store.memory._evict)


def test_built_in_tiers_by_name_are_those_of_their_own_settings():
    own = Settings(
        local_disk="/data", max_local_disk_size=2.0, remote_url="valkey://a?tls_enable=1"
    )
    disk = {"type": "disk", "path": "/data", "size_gib": 2}
    remote = {"type": "remote", "url": "valkey://a", "tls_enable": True}
    assert tier_specs(Settings(tiers=(disk, remote))) == tier_specs(own)
    assert [tier.spec.type for tier in make_tiers(Settings(tiers=(remote, disk)))] == [
        "disk",
        "remote",
    ]


def test_a_user_s_tier_is_the_same_place_whatever_its_password():
    entries = table(password="one"), table(password=SECRET), table("other", password=SECRET)
    first, second, third = tier_specs(Settings(tiers=entries))
    assert first.place == second.place != third.place and SECRET not in repr(second)


def test_clear_empties_every_tier_that_allows_it_and_no_other(local, tmp_path):
    can = {"can_list": True, "can_delete": True}
    disks = ({"type": "disk", "path": str(tmp_path / name), "size_gib": 1} for name in "ab")
    tables = table("own", **can), table("shared", **can, is_shared=True), table("unlisted")
    store = local(tiers=(*disks, *tables))
    rank = store.rank()
    rank.save(A)
    store.settle()
    assert len(list(tmp_path.rglob("*.kv"))) == 8
    rank.send(Clear())
    names = {tier.name: tier.can_clear for tier in rank.expect(Status).tiers[1:]}
    assert names == {
        "disk": True,
        "disk2": True,
        "remote": True,
        "remote2": False,
        "remote3": False,
    }
    assert [name for name, held in plugins.Table.tables.items() if held] == ["shared", "unlisted"]
    assert not list(tmp_path.rglob("*.kv"))
    assert os.path.isdir(store.settle().tiers[1].place)


def test_a_tier_is_asked_only_for_what_it_can_do(local):
    writer = local(tiers=(table(can_read=False),), local_cpu=False)
    rank = writer.rank()
    rank.save(A)
    writer.settle()
    assert rank.hit(A) == (0, "never_seen")

    reader = local(tiers=(table(can_write=False),), local_cpu=False)
    rank, objects = reader.rank(), plugins.Table.tables["table"]
    rank.save(B)
    assert rank.load(A).tiers == ["remote"] * 4
    objects.update(dict.fromkeys(objects, b"damaged"))
    assert rank.hit(A) == (0, "damaged")
    reader.settle()
    assert len(objects) == 4


@pytest.mark.parametrize(
    ("kind", "words"), [("Miscounting", "0 answers for"), ("Refusing", "bad password ***")]
)
def test_a_faulty_tier_costs_only_its_own_hits(local, kind, words):
    store = local(tiers=(table(kind=kind, password=SECRET),))
    store.settle()
    rank = store.rank()
    rank.save(A)
    assert (rank.hit(A), rank.hit(B)) == ((4, None), (0, "tier_down"))
    assert words in rank.usage().tier_problems["remote"]
