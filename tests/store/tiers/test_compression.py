"""The setting `compression`, in a store and on its disk."""

import dataclasses
import threading
from functools import partial
from pathlib import Path

import pytest

from lmcache_ascend.client.recipe import Recipe
from lmcache_ascend.config import Settings, load_settings
from lmcache_ascend.store.tiers import Owners, codec, format
from lmcache_ascend.store.tiers.disk import DiskTier, files
from tests.store import peers, plugins
from tests.store.peers import PAGE, dense, hybrid, prompt
from tests.store.test_plugins import manuals_modules as manuals_modules
from tests.store.tiers import compressible
from tests.store.tiers.compressible import kv, stored
from tests.store.tiers.remote.objects import DAMAGED, INTACT, MIB, OWNER, damaged, read

A, B, C = (prompt(name, 8) for name in "abc")
SIZE = 16 * PAGE
PLAIN_FILE, COMPRESSED_FILE = 17 * PAGE, 11 * PAGE


@pytest.fixture(autouse=True)
def kv_like_content(monkeypatch):
    monkeypatch.setattr(peers, "content", compressible.content)


@pytest.fixture
def start(local, tmp_path):
    def make(compression, limit=1 << 30, shard=None, **more):
        disk = {"local_disk": str(tmp_path), "max_local_disk_size": limit / 2**30}
        store = local(1024, compression=compression, tier_timeout=60.0, **disk, **more)
        store.settle()
        return store, store.rank(shard or dense(size=SIZE))

    return make


@pytest.fixture
def disk(tmp_path):
    tier = DiskTier(str(tmp_path), 1 << 30)
    tier.open_for_writes()
    return tier


def used_after_saving(store, rank, keys, **options):
    rank.save(keys, **options)
    return store.settle().tiers[-1].used_bytes


def test_the_setting_is_off_by_default_and_reaches_a_restarted_store():
    settings = load_settings(environ={"LMCACHE_ASCEND_COMPRESSION": "true"})
    recipe = Recipe.loads(Recipe.of(settings, 1).dumps(), Settings())
    assert (Settings().compression, recipe.settings.compression) == (False, True)


@pytest.mark.parametrize("reader_compresses", [False, True])
def test_any_store_reads_a_prefix_of_both_forms(start, reader_compresses):
    assert used_after_saving(*start(True), A[:4]) == 4 * COMPRESSED_FILE
    assert used_after_saving(*start(False), A) == 4 * (COMPRESSED_FILE + PLAIN_FILE)
    assert start(reader_compresses)[1].load(A).tiers == ["disk"] * 8


def test_resume_points_come_back_too(start):
    assert used_after_saving(*start(True, shard=hybrid(size=SIZE)), A) < 10 * SIZE / 1.4
    assert start(False, shard=hybrid(size=SIZE))[1].hit(A) == (8, None)


def test_the_limit_counts_stored_bytes(start):
    store, rank = start(True, limit=16 * COMPRESSED_FILE)
    used = [used_after_saving(store, rank, keys) for keys in (A, B, C)]
    assert used == [8 * COMPRESSED_FILE, 16 * COMPRESSED_FILE, 16 * COMPRESSED_FILE]
    _, rank = start(False)
    assert [rank.hit(keys)[0] for keys in (A, B, C)] == [0, 8, 8]


def test_a_tenant_s_quota_counts_stored_bytes(start):
    store, rank = start(True, limit=16 * COMPRESSED_FILE, tenant_quota=0.5)
    for salt, keys in ("quiet", A), ("busy", B), ("busy", C):
        used_after_saving(store, rank.of(salt), keys)
    _, rank = start(False)
    hits = [rank.of(salt).hit(keys)[0] for salt, keys in (("quiet", A), ("busy", B), ("busy", C))]
    assert hits == [8, 0, 8]


def test_a_damaged_object_is_a_miss_and_is_saved_again(start, tmp_path):
    used_after_saving(*start(True), A[:1])
    (path,) = tmp_path.rglob("*.kv")
    good = path.read_bytes()
    path.write_bytes(damaged(good)[0])
    store, rank = start(True)
    assert rank.hit(A[:1]) == (0, "damaged")
    assert used_after_saving(store, rank, A[:1]) == COMPRESSED_FILE
    assert start(False)[1].hit(A[:1]) == (1, None)


def test_the_work_is_done_on_the_tier_s_threads(start, monkeypatch):
    threads = {}

    def spy(real, *arguments):
        threads.setdefault(real.__name__, set()).add(threading.current_thread().name.split("_")[0])
        return real(*arguments)

    for function in codec.compress, codec.decompress_in_place:
        monkeypatch.setattr(codec, function.__name__, partial(spy, function))
    used_after_saving(*start(True), A)
    assert start(True)[1].hit(A) == (8, None)
    assert threads == {"compress": {"disk-write"}, "decompress_in_place": {"disk-read"}}


def test_a_tier_that_does_not_say_it_can_compress_gets_plain_objects(local, monkeypatch, log):
    monkeypatch.setattr(plugins.Table, "tables", {})
    monkeypatch.setattr(codec, "compress", lambda data: pytest.fail("compressed"))
    tiers = ({"type": f"{plugins.__name__}.Table", "table": "mine"},)
    writer, reader = (local(compression=True, tiers=tiers, tier_timeout=60.0) for _ in range(2))
    writer.rank().save(A)
    writer.settle()
    assert reader.rank().hit(A) == (8, None)
    assert sum("cannot compress" in line for line in log) == 2


@pytest.mark.slow
def test_the_manual_s_tier_compresses_in_a_store_that_an_engine_has_restarted(
    manuals_modules, private_store, join, tmp_path
):
    tiers = ({"type": "my_tier.Folder", "path": str(tmp_path / "kv")},)
    settings = private_store.settings(tiers=tiers, tier_timeout=60.0)
    first = join(dataclasses.replace(settings, compression=True))
    second = join(settings, engine="did not ask for it")
    first.close()
    for keys in A, B:
        private_store.kill()  # the second engine starts it again, from the recipe
        second.rejoin()
        second.attach(dense(size=SIZE)).save(keys)
        second.usage()
        private_store.wait_until_idle()
    assert second.load(A).tiers == ["disk"] * 8
    sizes = [file.stat().st_size for file in (tmp_path / "kv").iterdir()]
    assert (len(sizes), max(sizes) < SIZE / 1.4) == (16, True)


def test_a_tier_s_speed_is_that_of_the_kv_which_it_delivers(world):
    def speed(compression):
        tier = world.tier(can_compress=True)
        tier.spec = dataclasses.replace(tier.spec, wants_compression=compression)
        store = world.store(tier, pages=1024)
        store.rank(dense(size=SIZE)).save(A)
        store.settle()
        on_the_link = sum(map(len, tier.objects.values())) / (8 * SIZE)
        tier.read_rate = 1e6 / on_the_link  # the simulated link counts an item's own bytes
        store = world.store(tier, pages=1024)
        assert store.rank(dense(size=SIZE)).hit(A) == (8, None)
        return store.settle().tiers[-1].read_bytes_per_second

    assert speed(False) == pytest.approx(1e6, rel=0.02)
    assert speed(True) == pytest.approx(1.47e6, rel=0.02)


@pytest.mark.parametrize("is_first_compressed", [False, True])
def test_a_file_in_the_other_form_stays_and_counts_as_used(disk, is_first_compressed):
    item = kv(SIZE)
    first, second = (format.compressed(item), item)[:: 1 if is_first_compressed else -1]
    disk.write([dataclasses.replace(first, used_at=1)])
    disk.write([dataclasses.replace(second, used_at=2)])
    path = Path(disk.path(item.name))
    assert (path.read_bytes(), path.stat().st_mtime_ns) == (stored(first), 2)
    assert disk.used_bytes == files.blocks(len(stored(first)))


@pytest.mark.parametrize("rewrite", [format.compressed, lambda item: item], ids=["same", "other"])
def test_a_compressed_file_that_is_cut_short_is_replaced(disk, rewrite):
    item = kv(SIZE)
    disk.write([format.compressed(item)])
    path = Path(disk.path(item.name))
    path.write_bytes(path.read_bytes()[:-1])
    disk.write([rewrite(item)])
    assert path.read_bytes() == stored(rewrite(item))
    assert disk.used_bytes == files.blocks(path.stat().st_size)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_large_file_is_read_and_its_damage_is_found(disk, monkeypatch, is_cached):
    monkeypatch.setattr("lmcache_ascend.linux.read_would_wait", lambda fd, offset: not is_cached)
    item = kv(7 * MIB + 100)
    disk.write([format.compressed(item)])
    assert read(disk, [item]) == [INTACT]
    path = Path(disk.path(item.name))
    for bad in damaged(path.read_bytes()):
        path.write_bytes(bad)
        assert read(disk, [item]) == [DAMAGED]


def test_purges_and_expiry_know_a_compressed_file(disk):
    old, new = kv(SIZE), dataclasses.replace(kv(SIZE), computed_at=9)
    disk.write([format.compressed(old), format.compressed(new)])
    assert disk.models() == {(OWNER[:8], "served")}
    assert (disk.expire(8), disk.has([old.name, new.name])) == (1, [False, True])
    assert disk.purge(Owners(), False)[:2] == (1, COMPRESSED_FILE)
    assert disk.used_bytes == 0
