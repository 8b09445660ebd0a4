"""`fs://` URLs, and LMCache's adapters for files, which the same code checks."""

import concurrent.futures

import pytest

from lmcache_ascend.store.tiers.remote.keys import file_name
from tests.store.tiers.remote.objects import (
    DAMAGED,
    INTACT,
    MIB,
    MISSING,
    blank,
    damaged,
    make_tier,
    names,
    objects,
    read,
    reason,
)


@pytest.fixture(
    params=["url", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("fs", "fs_native"))]
)
def tier(request, opened, tmp_path):
    spec = {"type": request.param, "base_path": str(tmp_path), "num_read_workers": 2}
    return opened(f"fs://localhost:0{tmp_path}" if request.param == "url" else spec)


def test_wrong_bytes_are_damage_and_heal(tier, tmp_path):
    items = objects(2)
    tier.write(items[:1])
    path = tmp_path / file_name(items[0].name)
    good = path.read_bytes()
    for bad in damaged(good):
        if bad.startswith(good):
            continue  # an adapter reads no further than the trailer, and those bytes are right
        path.write_bytes(bad)
        assert read(tier, items) == [DAMAGED, MISSING]
        tier.delete(names(items))
        tier.write(items[:1])
        assert path.read_bytes() == good


def test_a_file_that_cannot_be_read_is_neither_damaged_nor_missing(tier, tmp_path):
    (item,) = objects(1)
    path = tmp_path / file_name(item.name)
    path.symlink_to(path)
    assert "symbolic links" in reason(tier, "read", blank([item]))
    assert "symbolic links" in reason(tier, "has", [item.name])


def test_a_folder_that_cannot_be_written_gives_its_hits(opened, tmp_path):
    items = objects(2)
    opened(f"fs://{tmp_path}").write(items[:1])
    (tmp_path / "blocked").touch()  # root may write whatever the permissions are
    tier = opened(f"fs://{tmp_path}?fs_connector_relative_tmp_dir=blocked")
    assert "File exists" in reason(tier, "open_for_writes")
    assert "File exists" in reason(tier, "write", items)
    assert read(tier, items) == [INTACT, MISSING]
    assert "Not a directory" in reason(make_tier(f"fs://{tmp_path}/blocked/below"), "open")


def test_several_folders_share_the_objects(opened, tmp_path):
    url, items = f"fs://localhost:0{tmp_path}/a, {tmp_path}/b", objects(64)
    opened(url).write(items)
    counts = [len(list((tmp_path / folder).iterdir())) for folder in "ab"]
    assert (sum(counts), all(counts)) == (64, True)
    assert read(opened(url), items) == [INTACT] * 64


def test_hosts_that_write_the_same_objects_damage_none(opened, tmp_path):
    tiers, items = [opened(f"fs://{tmp_path}") for _ in range(4)], objects(32, MIB)

    def write_and_read(tier):
        tier.write(items)
        return read(tier, items)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(write_and_read, tiers)) == [[INTACT] * 32] * 4
    assert len(list(tmp_path.iterdir())) == 32
