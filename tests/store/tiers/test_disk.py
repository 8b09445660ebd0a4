import dataclasses
import errno
import os
import shutil
import threading
from pathlib import Path

import pytest

from lmcache_ascend.protocol.messages import CancelLease, Clear, LookupReply, Status
from lmcache_ascend.store.objects import ObjectSpec
from lmcache_ascend.store.tiers.disk import DiskTier
from tests.store.peers import OWNER, PAGE, dense, hybrid, prompt

A, B, C = (prompt(name, 8) for name in "abc")
FILE_BYTES = 2 * PAGE  # an object of one page, and its trailer


@pytest.fixture
def start(local, tmp_path):
    """Starts a store on the one directory, with room there for that many objects."""

    def make(files=1000, pages=64, shard=None, role="kv_both", **more):
        more = {"local_disk": str(tmp_path), "tier_timeout": 60.0} | more
        store = local(pages, max_local_disk_size=files * FILE_BYTES / 2**30, **more)
        store.settle()
        return store, store.rank(shard, role=role)

    return make


def fill(start, *prompts, **options):
    store, rank = start(**options)
    for keys in prompts:
        rank.save(keys)
        store.settle()


def path_of(directory, key):
    name = ObjectSpec.of(dense(), dense().groups[0]).object_name(key)
    return Path(DiskTier(str(directory), 0).path(OWNER + name))


def on_disk(directory, keys):
    return [path_of(directory, key).exists() for key in keys]


def test_a_new_store_is_warm_and_keeps_what_it_read(start):
    fill(start, A[:6])
    store, rank = start()
    assert rank.load(A[:2]).tiers == ["disk"] * 2
    found = rank.load(A)
    assert (found.tiers, found.miss_reason) == (["memory"] * 2 + ["disk"] * 4, "never_seen")
    assert rank.usage().used_bytes["disk"] == 6 * FILE_BYTES
    assert store.settle().counts["fetched_objects"] == 6


def test_lookups_for_one_prefix_share_its_reads(start):
    fill(start, A)
    store, rank = start()
    leases = [rank.ask(A) for _ in range(3)]
    rank.send(CancelLease(leases[0]))
    for _ in range(2):
        found = rank.expect(LookupReply)
        rank.verify(found, A)
        assert found.end_chunk == 8
    assert store.settle().counts["fetched_objects"] == 8


def test_a_hybrid_reads_only_the_resume_point_that_it_uses(start):
    store, rank = start(shard=hybrid())
    rank.save(A, resume_points=[2, 5])
    store.settle()
    store, rank = start(shard=hybrid())
    found = rank.load(A)
    assert (found.end_chunk, found.known_chunk, found.miss_reason) == (6, 8, "no_resume_point")
    assert store.settle().objects == 7
    assert start(pages=7, shard=hybrid())[1].hit(A) == (3, "no_room")


def test_a_prefix_larger_than_the_free_pool_gives_the_part_that_fits(start):
    fill(start, A)
    _, rank = start(pages=7)
    rank.reserve(B[:2])
    assert rank.hit(A) == (5, "no_room")


def test_without_local_cpu_the_pool_only_stages(start):
    store, rank = start(pages=8, local_cpu=False)
    for keys in A, B, C:
        rank.save(keys)
        assert store.settle().objects == 0
    assert rank.load(A).tiers == ["disk"] * 8
    assert store.settle().tiers[0].used_bytes == 0


def test_the_limit_holds_across_restarts_and_between_two_stores(start, tmp_path):
    for run in range(2):
        stores = [start(files=20) for _ in range(2)]
        for number in range(8):
            stores[number % 2][1].save(prompt((run, number), 6))
        for store, _ in stores:
            store.settle()
        assert len(list(tmp_path.rglob("*.kv"))) == 20
    start(files=5)
    assert len(list(tmp_path.rglob("*.kv"))) == 5


@pytest.mark.parametrize("restart", [False, True])
def test_the_least_recently_used_goes_first_and_tail_first(start, tmp_path, restart):
    store, rank = start(files=16)
    for keys in A, B:
        rank.save(keys)
    store.settle()
    if restart:
        store, rank = start(files=16)
    rank.load(A)
    store.settle()
    rank.save(C[:5])
    store.settle()
    assert on_disk(tmp_path, A + B) == [True] * 11 + [False] * 5


@pytest.mark.parametrize("local_cpu", [True, False])
def test_a_prefix_saved_in_pieces_keeps_its_head(start, tmp_path, local_cpu):
    store, rank = start(files=5, local_cpu=local_cpu)
    for chunk in range(8):
        rank.save(A, [chunk], request=0)
        store.settle()
    assert on_disk(tmp_path, A) == [True] * 5 + [False] * 3
    rank.save(B[:2])
    store.settle()
    assert on_disk(tmp_path, A) == [True] * 3 + [False] * 5


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


DAMAGES = {
    "flipped": lambda path, data, other: path.write_bytes(flip(data, 100)),
    "flipped trailer": lambda path, data, other: path.write_bytes(flip(data, len(data) - 50)),
    "truncated": lambda path, data, other: path.write_bytes(data[:-1]),
    "empty": lambda path, data, other: path.touch(),
    "extended": lambda path, data, other: path.write_bytes(data + b"\0"),
    "swapped": lambda path, data, other: shutil.copy(other, path),
    "foreign": lambda path, data, other: path.write_bytes(b"x" * len(data)),
    "link": lambda path, data, other: path.symlink_to(other),
    "pipe": lambda path, data, other: os.mkfifo(path),
    "folder": lambda path, data, other: path.mkdir(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_a_miss_is_counted_and_heals(start, tmp_path, damage):
    fill(start, A[:4])
    path = path_of(tmp_path, A[2])
    data = path.read_bytes()
    path.unlink()
    DAMAGES[damage](path, data, path_of(tmp_path, A[0]))
    store, rank = start()
    assert rank.hit(A[:4]) == (2, "damaged")
    assert rank.usage().damaged_objects == 1
    rank.save(A[:4])
    assert store.settle().tiers[1].problem is None
    assert start()[1].hit(A[:4]) == (4, None)


def test_a_missing_disk_leaves_memory_serving_and_is_taken_up_when_it_comes(start, tmp_path, log):
    (tmp_path / "mount").touch()
    store, rank = start(local_disk=str(tmp_path / "mount/cache"))
    rank.save(A)
    for _ in range(3):
        store.advance(10)
        store.settle()
    assert (rank.hit(A), rank.hit(B)) == ((8, None), (0, "never_seen"))
    assert "Not a directory; make LMCACHE_LOCAL_DISK" in rank.usage().tier_problems["disk"]
    assert "".join(log).count("not writing to the disk tier") == 1
    (tmp_path / "mount").unlink()
    store.advance(10)
    store.wait_for(lambda status: not status.tiers[1].problem)
    rank.load(A)
    store.settle()
    assert all(on_disk(tmp_path / "mount/cache", A))


def test_files_removed_under_a_running_store_come_back_with_their_next_hit(start, tmp_path):
    store, rank = start()
    rank.save(A)
    store.settle()
    path_of(tmp_path, A[0]).unlink()
    store.advance(10)
    assert rank.load(A).tiers == ["memory"] * 8
    store.settle()
    assert all(on_disk(tmp_path, A))


def test_a_disk_that_cannot_be_written_still_gives_its_hits(start, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "read-only")

    fill(start, A)
    store, rank = start()
    monkeypatch.setattr("lmcache_ascend.store.tiers.disk.files.write", refuse)
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    rank.save(B)
    status = store.settle()
    assert "Read-only file system; make LMCACHE_LOCAL_DISK" in status.tiers[1].problem
    assert status.counts["unwritten_objects"] == 8
    assert (rank.load(A).tiers, rank.load(B).tiers) == (["disk"] * 8, ["memory"] * 8)


@pytest.fixture
def hang(monkeypatch):
    """`hang(method)` blocks a method of the disk, and gives the blocked calls and their release."""
    release, blocked = threading.Event(), []

    def install(method, when=lambda *arguments: True):
        real = getattr(DiskTier, method)

        def wait(*arguments):
            if when(*arguments):
                blocked.append(arguments)
                release.wait()
            return real(*arguments)

        monkeypatch.setattr(DiskTier, method, wait)
        return blocked, release

    yield install
    release.set()


def test_hits_in_memory_do_not_wait_behind_a_hung_disk(start, hang):
    store, rank = start()
    rank.save(A[:4])
    store.settle()
    blocked, release = hang("has")
    rank.ask(B, seconds=1000)
    store.wait_for(lambda status: blocked)
    rank.ask(A[:4], seconds=100)
    assert rank.take(LookupReply).end_chunk == 4
    store.advance(11)
    rank.ask(A, seconds=100)
    assert rank.take(LookupReply).end_chunk == 4
    store.advance(301)
    assert "no answer within 300 s" in rank.usage().tier_problems["disk"]
    rank.ask(C)
    assert rank.take(LookupReply).miss_reason == "tier_down"
    release.set()
    store.settle()
    store.advance(10)
    store.wait_for(lambda status: not status.tiers[1].problem)


def test_the_deadline_gives_what_has_arrived_and_a_stuck_read_keeps_its_memory(
    start, hang, monkeypatch, tmp_path
):
    fill(start, A)
    one_by_one = dataclasses.replace(DiskTier.capabilities, max_reads=8, batch_bytes=1)
    monkeypatch.setattr(DiskTier, "capabilities", one_by_one)
    store, rank = start()
    head = [path_of(tmp_path, key) for key in A[:3]]
    blocked, release = hang("read", lambda disk, items: Path(disk.path(items[0].name)) not in head)
    rank.ask(A, seconds=100)
    store.wait_for(lambda status: status.objects == 3 and len(blocked) == 5)
    store.advance(100)
    found = rank.expect(LookupReply)
    assert (found.end_chunk, found.miss_reason) == (3, "deadline")
    store.advance(1000)
    assert min(rank.save(A)[3:]) >= 8 * PAGE
    release.set()
    store.settle()
    assert rank.hit(A) == (8, None)


def test_serving_does_not_wait_for_the_first_scan(start, local, tmp_path, hang):
    fill(start, A)
    hang("open_for_writes")
    rank = local(local_disk=str(tmp_path), max_local_disk_size=1.0, tier_timeout=60.0).rank()
    assert rank.hit(A) == (8, None)


def test_a_decode_engine_is_told_when_the_prefill_layout_differs(start):
    fill(start, A, role="kv_producer")
    assert start(shard=dense("other"))[1].hit(A) == (0, "layout_differs")


SAMPLE_SHARD = hybrid("sample", 24)


@pytest.mark.parametrize("sample", ["sample", "sample_2"])
def test_the_stored_sample_of_each_format_is_still_read(start, tmp_path, sample):
    shutil.copytree(Path(__file__).with_name(sample), tmp_path, dirs_exist_ok=True)
    _, rank = start(shard=SAMPLE_SHARD)
    assert rank.load(prompt("sample", 2)).tiers == ["disk", "disk"]


def test_clear_empties_both_formats(start, tmp_path):
    store, rank = start()
    rank.save(A)
    rank.owner = None
    rank.save(B)
    store.settle()
    assert [len(list(tmp_path.glob(files))) for files in ("*/*/*.kv", "*/v2/**/*.kv")] == [8, 8]
    rank.send(Clear())
    assert [each.used_bytes for each in rank.expect(Status).tiers] == [0, 0]
    assert not list(tmp_path.rglob("*.kv"))


def test_every_directory_is_used_and_a_lost_one_costs_its_share(start, tmp_path):
    folders, prompts = [tmp_path / name for name in "abcd"], [prompt(n, 4) for n in range(12)]
    options = {"local_disk": ",".join(map(str, folders)), "files": 32}
    fill(start, *prompts, **options)
    assert [len(list(folder.rglob("*.kv"))) for folder in folders] == [8] * 4
    shutil.rmtree(folders[0])
    folders[0].touch()
    store, rank = start(**options)
    assert sorted(rank.hit(keys)[0] for keys in prompts[4:]) == [0] * 2 + [4] * 6
    rank.save(A[:4])
    assert [bool(tier.problem) for tier in store.settle().tiers[1:]] == [True, False, False, False]
    assert start(**options)[1].hit(A[:4]) == (4, None)
