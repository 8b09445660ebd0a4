"""The disk tier, called directly."""

import collections
import contextlib
import errno
import fcntl
import hashlib
import itertools
import mmap
import multiprocessing
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lmcache_ascend.store.tiers import Item, NoRoom, ReadResult, Use, format
from lmcache_ascend.store.tiers.disk import DiskTier, files, full, layout, space
from lmcache_ascend.testing.remotes import skip_outside_ci

V1, V2 = "lmcache-ascend-v1", "lmcache-ascend-v1/v2"
OWNER = b"m" * 8 + b"t" * 16
DATA_BYTES, FILE_BYTES = 4096, 8192
WRITERS = DiskTier.capabilities.max_writes
INTACT, MISSING, DAMAGED = ReadResult.INTACT, ReadResult.MISSING, ReadResult.DAMAGED
both_formats = pytest.mark.parametrize("owner", [b"", OWNER], ids=["format 1", "format 2"])


def item(number, owner=OWNER, used_at=None, size=DATA_BYTES):
    """A higher number is a later use."""
    digest = hashlib.sha256(str(number).encode()).digest()
    data = memoryview(digest * (size // len(digest)))
    return Item(owner + digest, data, number + 1 if used_at is None else used_at)


def items(*numbers, **options):
    return [item(number, **options) for number in range(*numbers)]


def opened(directory, limit_files=1000):
    disk = DiskTier(str(directory), limit_files * FILE_BYTES)
    disk.open()
    disk.open_for_writes()
    return disk


def has(disk, wanted):
    return disk.has([each.name for each in wanted])


def read(disk, wanted):
    into = [Item(each.name, memoryview(bytearray(len(each.data)))) for each in wanted]
    results = disk.read(into)
    for result, got, each in zip(results, into, wanted, strict=True):
        assert result is not INTACT or got.data == each.data
    return results


def plant(disk, planted):
    """Writes files that no ledger shows, as the first release does."""
    for each in planted:
        path = Path(disk.path(each.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(each.data) + format.trailer(each))
        os.utime(path, ns=(each.used_at, each.used_at))


def count(directory):
    return len(list(Path(directory).rglob("*.kv")))


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def error(number):
    return OSError(number, os.strerror(number))


def failing(number):
    def fail(*arguments, **keywords):
        raise error(number)

    return fail


def before_first(monkeypatch, owner, name, action):
    """Runs `action` just before the next call of a function, as another thread or store might."""
    real = getattr(owner, name)

    def call(*arguments):
        monkeypatch.setattr(owner, name, real)
        action()
        return real(*arguments)

    monkeypatch.setattr(owner, name, call)


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls that reach the file system."""
    counts = collections.Counter()

    def counted(name, real):
        def call(*arguments, **keywords):
            counts[name] += 1
            return real(*arguments, **keywords)

        return call

    for name in ("stat", "lstat", "scandir", "open", "write", "utime", "rename", "unlink"):
        monkeypatch.setattr(os, name, counted(name, getattr(os, name)))
    for name in ("link", "mkdir", "rmdir", "chmod"):
        monkeypatch.setattr(os, name, counted(name, getattr(os, name)))
    return counts


# Reading


@pytest.mark.slow
@both_formats
@settings(
    max_examples=500, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.binary(min_size=1, max_size=80), st.integers(0, 350), st.integers(0, 9), st.binary())
def test_the_readers_accept_only_what_was_written(tmp_path, owner, data, start, length, patch):
    disk, name = DiskTier(str(tmp_path), 2**20), owner + bytes(32)
    good = data + format.trailer(Item(name, memoryview(data)))
    stored = good[:start] + patch + good[start + length :]
    Path(disk.path(name)).parent.mkdir(parents=True, exist_ok=True)
    Path(disk.path(name)).write_bytes(stored)
    into, expected = Item(name, memoryview(bytearray(len(data)))), DAMAGED
    if stored == good:
        expected = INTACT
    assert disk.read([into]) == [expected]
    assert format.unpack(memoryview(stored), into) is expected


def test_an_object_of_many_pieces_reads_back_with_its_time(tmp_path):
    disk, name, data = opened(tmp_path), item(0).name, os.urandom(2 * files.PIECE_BYTES + 5)
    disk.write([Item(name, memoryview(data), computed_at=7)])
    into = Item(name, memoryview(bytearray(len(data))))
    assert (disk.read([into]), into.data, into.computed_at) == ([INTACT], data, 7)


@pytest.mark.parametrize("misalignment", [0, 8])
@pytest.mark.parametrize("flipped", [None, 0, -1])
def test_a_large_file_outside_the_page_cache(tmp_path, monkeypatch, misalignment, flipped):
    monkeypatch.setattr("lmcache_ascend.linux.read_would_wait", lambda fd, offset: True)
    disk, name, data = opened(tmp_path), item(0).name, os.urandom((5 << 20) + 100)
    disk.write([Item(name, memoryview(data))])
    if flipped is not None:
        with open(disk.path(name), "r+b") as file:
            file.seek(flipped % len(data))
            file.write(bytes([data[flipped] ^ 1]))
    into = memoryview(mmap.mmap(-1, len(data) + misalignment))[misalignment:]

    assert disk.read([Item(name, into)]) == [INTACT if flipped is None else DAMAGED]
    assert (into == data) == (flipped is None)


def test_a_direct_read_does_not_leave_the_file_looking_cached(tmp_path, monkeypatch):
    disk, big = opened(tmp_path), Item(item(0).name, memoryview(mmap.mmap(-1, 5 << 20)))
    disk.write([big])
    with open(disk.path(big.name), "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    answers, ask = [], files.linux.read_would_wait
    monkeypatch.setattr(
        files.linux, "read_would_wait", lambda *a: answers.append(ask(*a)) or answers[-1]
    )
    assert [disk.read([big]) for _ in range(3)] == [[INTACT]] * 3
    assert answers == answers[:1] * 3


def test_a_later_release_s_compressed_file_is_a_miss_and_not_damage(tmp_path):
    disk, wanted = opened(tmp_path), item(0)
    disk.write([wanted])
    fields = format._Fields(*format._FIELDS_2.unpack_from(format.trailer(wanted)))
    packed = format._FIELDS_2.pack(*fields._replace(codec=2, stored_size=5))
    Path(disk.path(wanted.name)).write_bytes(b"small" + packed + format._seal(packed))
    assert read(disk, [wanted]) == [MISSING]


@pytest.mark.parametrize("call", ["open", "fstat", "preadv", "pread"])
def test_a_file_that_another_host_has_deleted_is_missing(tmp_path, monkeypatch, call):
    disk = opened(tmp_path)
    disk.write(items(1))
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing(errno.ESTALE))
        assert read(disk, items(1)) == [MISSING]


def test_a_file_that_may_not_be_opened_is_not_damaged(tmp_path, monkeypatch):
    disk = opened(tmp_path)
    disk.write(items(1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", failing(errno.EACCES))
        assert read(disk, items(1)) == [MISSING]


# Layout and safety


def test_each_format_has_its_place(tmp_path):
    old, new = item(0, b""), item(0)
    opened(tmp_path).write([old, new])
    digest = old.name.hex()
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.kv")} == {
        f"lmcache-ascend-v1/{digest[:2]}/{digest}.kv",
        f"lmcache-ascend-v1/v2/{'6d' * 8}/{'74' * 16}/{digest[:2]}/{digest}.kv",
    }


def test_the_stored_sample_of_format_1_is_read_and_written_byte_for_byte(tmp_path):
    sample = Path(__file__).with_name("sample")
    old, new, paths = DiskTier(str(sample), 0), opened(tmp_path), list((sample / V1).glob("*/*.kv"))
    assert len(paths) == 3
    for path in paths:
        each = Item(bytes.fromhex(path.stem), memoryview(bytearray(path.stat().st_size - 64)))
        assert old.read([each]) == [INTACT]
        new.write([each])
        assert Path(new.path(each.name)).read_bytes() == path.read_bytes()


def test_an_owner_s_folders_go_with_the_last_file(tmp_path):
    disk = opened(tmp_path, 3)
    salted = [item(number, b"m" * 8 + bytes([number]) * 16) for number in range(20)]
    disk.write(salted)
    assert len(list((tmp_path / V2).glob("6d*/*"))) == 3
    disk.delete([each.name for each in salted])
    assert os.listdir(tmp_path / V2) == ["ledgers"]
    Path(disk.path(salted[0].name)).parent.mkdir(parents=True)  # as a killed store may leave it
    opened(tmp_path)
    assert os.listdir(tmp_path / V2) == ["ledgers"]


@both_formats
def test_files_are_private_and_those_of_others_are_never_touched(tmp_path, owner):
    disk = opened(tmp_path)
    disk.write([item(0, owner)])
    ours = Path(disk.path(item(0, owner).name))
    assert {mode(path) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    root = tmp_path / (V2 if owner else V1)
    others = [tmp_path / ours.name, root / ours.name, root / "usage", root / "incoming.txt"]
    others += [ours.with_name("x.kv"), ours.with_suffix(".old"), ours.with_name("0" * 64 + ".kv")]
    others += [tmp_path / V2 / "ledgers/notes"]
    for path in others:
        path.write_bytes(b"theirs")
        os.utime(path, (0, 0))
    disk = opened(tmp_path, 2)
    assert disk.used_bytes == FILE_BYTES
    disk.write(items(1, 9, owner=owner))
    disk.clear()
    assert disk.used_bytes == 0
    assert [path.read_bytes() for path in others] == [b"theirs"] * len(others)


IMPOSTORS = {
    "link": lambda path, target: path.symlink_to(target),
    "pipe": lambda path, target: os.mkfifo(path),
    "folder": lambda path, target: path.mkdir(),
    "empty": lambda path, target: path.touch(),
}


@both_formats
@pytest.mark.parametrize("impostor", IMPOSTORS)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_something_else_under_our_name_is_replaced(tmp_path, owner, impostor, is_deleted):
    disk, wanted, target = opened(tmp_path), item(0, owner), tmp_path / "theirs"
    disk.write([wanted])
    path = Path(disk.path(wanted.name))
    path.rename(target)
    IMPOSTORS[impostor](path, target)
    assert read(disk, [wanted]) == [DAMAGED]
    disk.touch([Use(wanted.name, 99)])
    if is_deleted:
        disk.delete([wanted.name])
        assert has(disk, [wanted]) == [False]
    disk.write([wanted])
    assert (read(disk, [wanted]), target.stat().st_mtime_ns) == ([INTACT], wanted.used_at)


def test_a_folder_of_somebody_s_files_under_our_name_is_left_alone(tmp_path):
    disk = opened(tmp_path, 2)
    theirs = Path(disk.path(item(0).name), "theirs")
    theirs.mkdir(parents=True)
    disk.write(items(5))
    assert has(disk, items(1, 5)) == [False, False, True, True]
    disk.clear()
    assert theirs.exists()


def test_a_root_that_was_opened_to_a_group_opens_what_is_made_in_it(tmp_path):
    (tmp_path / V1).mkdir()
    (tmp_path / V1).chmod(0o2770)
    opened(tmp_path).write([item(0), item(1, b"")])
    assert {mode(path) for path in tmp_path.rglob("*")} == {0o2770, 0o660}


@contextlib.contextmanager
def as_user(user, group):
    groups = os.getgroups()
    os.setgroups([group])
    os.setegid(user)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
@pytest.mark.parametrize("parent_mode", [0o755, 0o1777])
def test_two_users_share_a_directory_whose_root_was_opened_to_their_group(parent_mode):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, parent_mode)
        os.mkdir(root := Path(directory, V1))
        os.chown(root, 0, 5000)
        root.chmod(0o2770)
        with as_user(5001, 5000):
            opened(directory, 4).write(items(4))
        with as_user(5002, 5000):
            disk = DiskTier(directory, 4 * FILE_BYTES)
            assert read(disk, items(4)) == [INTACT] * 4
            assert disk.touch([Use(item(0).name, 2)]) == [True]
            disk.open_for_writes()
            disk.write(items(4, 6))
            assert has(disk, items(6)) == [False] * 2 + [True] * 4
        with as_user(5003, 5003), pytest.raises(PermissionError):
            DiskTier(directory, 0).open()


def test_leftovers_go_once_no_store_can_be_using_them(tmp_path, monkeypatch):
    opened(tmp_path).write([item(0), item(1, b"")])
    leftovers = [tmp_path / V1 / "incoming", tmp_path / V1 / f"incoming.{'0' * 32}"]
    for path in leftovers:
        path.write_bytes(b"half")
    opened(tmp_path)
    assert all(path.exists() for path in leftovers)
    monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() + 2 * 3600 * 10**9)
    assert opened(tmp_path).used_bytes == 2 * FILE_BYTES
    assert not any(path.exists() for path in leftovers)
    assert len(os.listdir(tmp_path / V2 / "ledgers")) == 1


def test_open_changes_nothing_and_needs_no_directory(tmp_path):
    (tmp_path / "file").touch()
    for directory in tmp_path / "absent", tmp_path / "file/cache":
        disk = DiskTier(str(directory), 2**20)
        disk.open()
        assert (has(disk, items(1)), read(disk, items(1))) == ([False], [MISSING])
    assert os.listdir(tmp_path) == ["file"]
    with pytest.raises(OSError) as raised:
        disk.open_for_writes()
    assert disk.explain(raised.value).startswith("Not a directory; make LMCACHE_LOCAL_DISK")


# The limit, and the order of eviction


@pytest.mark.parametrize("restart", [False, True])
def test_both_formats_share_one_limit_and_one_order(tmp_path, restart):
    disk, mixed = opened(tmp_path, 6), [item(n, OWNER if n % 2 else b"") for n in range(6)]
    disk.write(mixed)
    if restart:
        disk = opened(tmp_path, 6)
    disk.touch([Use(each.name, 50) for each in mixed[:2]])
    disk.write(items(10, 13))
    assert has(disk, mixed) == [True, True, False, False, False, True]
    assert disk.used_bytes == 6 * FILE_BYTES
    disk.clear()
    assert (count(tmp_path), disk.used_bytes) == (0, 0)


def test_a_lower_limit_evicts_at_the_start(tmp_path):
    opened(tmp_path).write(items(8))
    assert has(opened(tmp_path, 3), items(8)) == [False] * 5 + [True] * 3


def test_touch_makes_one_call_an_object(tmp_path, calls):
    disk = opened(tmp_path)
    disk.write(items(2))
    calls.clear()
    assert disk.touch([Use(each.name, 77) for each in items(3)]) == [True, True, False]
    assert calls == {"utime": 3}
    assert os.stat(disk.path(item(0).name)).st_mtime_ns == 77


def test_an_item_that_is_there_is_stamped_and_not_written_again(tmp_path, calls):
    disk, before = opened(tmp_path), time.time_ns()
    disk.write([item(0)])
    calls.clear()
    disk.write([item(0, used_at=0), item(0, used_at=5)])
    assert calls == {"lstat": 2, "utime": 2}
    assert os.stat(disk.path(item(0).name)).st_mtime_ns >= before


def test_a_tail_never_evicts_its_head(tmp_path):
    disk, prefix = opened(tmp_path, 5), [item(n, used_at=100 - n) for n in range(8)]
    with pytest.raises(NoRoom) as raised:
        disk.write(prefix)
    assert (raised.value.written, has(disk, prefix)) == (5, [True] * 5 + [False] * 3)
    disk.write(items(200, 202))
    assert has(disk, prefix) == [True] * 3 + [False] * 5


@pytest.mark.parametrize("large", [item(9, size=2**20), item(9, used_at=3, size=3 * FILE_BYTES)])
def test_nothing_is_evicted_for_an_item_that_gets_no_room(tmp_path, large):
    disk = opened(tmp_path, 5)
    disk.write(items(5))
    with pytest.raises(NoRoom):
        disk.write([large])
    assert all(has(disk, items(5)))


def test_a_time_in_the_far_future_does_not_keep_a_file(tmp_path):
    opened(tmp_path).write([item(0, used_at=2 * time.time_ns()), item(1)])
    disk = opened(tmp_path, 2)
    disk.write([item(2)])
    assert has(disk, items(3)) == [False, True, True]


def test_files_that_the_first_release_adds_are_counted_by_the_next_scan(tmp_path):
    disk = opened(tmp_path, 10)
    disk.write(items(100, 110))
    plant(disk, items(10, owner=b""))
    disk.write(items(110, 117))
    assert (count(tmp_path), count(tmp_path / V2)) == (10, 10)


@pytest.mark.parametrize("is_all", [False, True])
def test_the_room_of_files_deleted_by_hand_is_used_again(tmp_path, is_all):
    opened(tmp_path).write(items(10))
    disk = opened(tmp_path, 10)
    for each in items(8):
        os.unlink(disk.path(each.name))
    if is_all:
        shutil.rmtree(tmp_path)
    disk.write(items(10, 18))
    assert count(tmp_path) == disk.used_bytes // FILE_BYTES == (8 if is_all else 10)


def test_ten_times_the_files_cost_the_same_for_each_write(tmp_path, calls):
    def calls_for_each_write(size):
        disk = opened(tmp_path / str(size), size)
        disk.write(items(size))
        calls.clear()
        disk.write(items(size, 3 * size))
        assert disk.used_bytes == size * FILE_BYTES
        return calls.total() / (2 * size)

    assert calls_for_each_write(1500) <= 1.5 * calls_for_each_write(150)


def test_no_write_waits_for_a_whole_scan(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(space, "_STEP_FILES", 8)
    disk, most = opened(tmp_path, 200), 0
    for each in items(600):
        calls.clear()
        disk.write([each])
        most = max(most, calls["lstat"])
    assert 8 < most < 24
    assert has(disk, items(600)) == [False] * 400 + [True] * 200


def test_other_calls_do_not_wait_for_the_first_scan(tmp_path, monkeypatch):
    opened(tmp_path).write(items(4))
    disk = DiskTier(str(tmp_path), 4 * FILE_BYTES)

    def use():
        disk.write([item(4)])
        assert read(disk, items(5)) == [INTACT] * 5

    before_first(monkeypatch, layout.File, "of", use)
    disk.open_for_writes()
    assert has(disk, [item(0), item(4)]) == [False, True]


def test_writers_move_their_bytes_at_the_same_time(tmp_path, monkeypatch):
    disk, barrier, real = opened(tmp_path), threading.Barrier(WRITERS, timeout=60), files.write
    monkeypatch.setattr(files, "write", lambda *arguments: (barrier.wait(), real(*arguments)))
    with ThreadPoolExecutor(WRITERS) as threads:
        list(threads.map(disk.write, [[each] for each in items(WRITERS)]))
    assert read(disk, items(WRITERS)) == [INTACT] * WRITERS


# Several stores


def test_a_store_evicts_another_s_older_files_before_its_own(tmp_path):
    opened(tmp_path).write(items(9))
    first, second, cold = opened(tmp_path, 10), opened(tmp_path, 10), item(9, used_at=0)
    second.write([cold])
    first.touch([Use(each.name, time.time_ns()) for each in items(9)])
    first.write([item(10, used_at=0)])
    assert has(first, items(11)) == [True] * 9 + [False, True]


@pytest.mark.parametrize("has_links", [True, False])
def test_two_stores_that_write_one_object_at_once_count_it_once(tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    first, second = opened(tmp_path), opened(tmp_path)
    before_first(monkeypatch, files, "write", lambda: second.write(items(1)))
    first.write(items(1))
    assert (read(first, items(1)), first.used_bytes) == ([INTACT], FILE_BYTES)
    assert not list(tmp_path.rglob("incoming*"))


def test_two_stores_that_choose_one_victim_keep_the_limit(tmp_path, monkeypatch):
    opened(tmp_path).write(items(4))
    first, second = opened(tmp_path, 4), opened(tmp_path, 4)
    before_first(monkeypatch, files, "unlink", lambda: second.write([item(5)]))
    first.write([item(4)])
    assert has(first, items(6)) == [False] * 2 + [True] * 4


@pytest.mark.parametrize("call", ["stamp", "write"])
def test_a_write_survives_the_loss_of_its_file(tmp_path, monkeypatch, call):
    def lose():
        next(tmp_path.rglob("incoming*")).unlink()
        if call == "write":
            raise error(errno.ESTALE)

    disk = opened(tmp_path)
    before_first(monkeypatch, files, call, lose)
    disk.write(items(1))
    assert (read(disk, items(1)), disk.used_bytes) == ([INTACT], FILE_BYTES)


def test_a_store_whose_ledger_was_removed_while_it_was_idle_counts_again(tmp_path):
    idle = opened(tmp_path, 10)
    idle.write(items(5))
    opened(tmp_path, 10).write(items(5, 10))
    for path in (tmp_path / V2 / "ledgers").iterdir():
        path.unlink()
    later = opened(tmp_path, 10)
    idle.write(items(10, 12))
    later.write(items(12, 13))
    assert has(later, items(13)) == [False] * 3 + [True] * 10


def write_as_a_host(directory, limit_files, host, flock, barrier, peak):
    """Each fourth object is one that the other hosts write too.

    `peak` holds the number of files in the directory, and the most that there have been.
    """

    def write(number):
        each = item(number if number % 4 == 0 else 1000 * host + number, used_at=0)
        with contextlib.suppress(NoRoom):
            disk.write([each])
        assert read(disk, [each]) != [DAMAGED]

    def tallied(real, change):
        def call(*arguments):
            with peak.get_lock():
                is_done = real(*arguments)
                peak[0] += change * is_done
                peak[1] = max(peak)
            return is_done

        return call

    fcntl.flock = failing(errno.ENOSYS) if flock == "absent" else lambda *arguments: None
    files.link, layout.Layout.remove = tallied(files.link, 1), tallied(layout.Layout.remove, -1)
    disk = opened(directory, limit_files)
    barrier.wait(60)
    with ThreadPoolExecutor(WRITERS) as threads:
        list(threads.map(write, range(300)))


@pytest.mark.parametrize("flock", ["local", "absent"])
def test_hosts_with_no_common_lock_damage_nothing_and_keep_the_limit(tmp_path, flock):
    context, limit_files = multiprocessing.get_context("spawn"), 100
    barrier, peak = context.Barrier(3), context.Array("i", 2)
    arguments = [(tmp_path, limit_files, host, flock, barrier, peak) for host in (1, 2, 3)]
    hosts = [context.Process(target=write_as_a_host, args=each) for each in arguments]
    for host in hosts:
        host.start()
    for host in hosts:
        host.join()

    assert [host.exitcode for host in hosts] == [0] * 3
    in_flight = len(hosts) * WRITERS
    assert limit_files - in_flight <= count(tmp_path) <= limit_files
    assert peak[1] <= limit_files + 2 * in_flight
    results = read(opened(tmp_path), items(3300))
    assert results.count(INTACT) == count(tmp_path) and DAMAGED not in results


# A full file system


@pytest.fixture(params=[errno.ENOSPC, errno.EDQUOT], ids=["ENOSPC", "EDQUOT"])
def room(request, tmp_path, monkeypatch):
    """The file system holds `room[0]` files."""
    room = [1000]

    def unless_full(real):
        def call(*arguments):
            if count(tmp_path) >= room[0]:
                raise error(request.param)
            return real(*arguments)

        return call

    for name in ("write", "posix_fallocate"):
        monkeypatch.setattr(os, name, unless_full(getattr(os, name)))
    return room


def test_a_full_file_system_evicts_the_oldest_and_goes_on(tmp_path, room):
    room[0] = 5
    disk = opened(tmp_path)
    disk.write(items(20))
    assert (has(disk, items(20)), disk.used_bytes) == ([False] * 15 + [True] * 5, 5 * FILE_BYTES)
    with pytest.raises(NoRoom):
        disk.write([item(0)])
    assert count(tmp_path) == 5


def test_a_store_starts_on_a_full_file_system(tmp_path, room):
    opened(tmp_path).write(items(8))
    room[0] = 8
    assert has(opened(tmp_path), items(8)) == [False] + [True] * 7


@pytest.mark.parametrize(("stored", "kept"), [(4, 2), (30, 26)])
def test_a_disk_that_something_else_keeps_full_is_not_emptied(tmp_path, room, stored, kept):
    disk = opened(tmp_path)
    disk.write(items(stored))
    room[0] = 0
    for call in [lambda: disk.write([item(99)]), disk.open_for_writes] * 20:
        with pytest.raises(OSError) as raised:
            call()
        assert disk.explain(raised.value).endswith("or lower LMCACHE_MAX_LOCAL_DISK_SIZE")
    assert read(disk, items(stored)) == [MISSING] * (stored - kept) + [INTACT] * kept
    assert not list(tmp_path.rglob("incoming*"))


def test_eviction_is_tried_again_after_a_pause(tmp_path, room, monkeypatch):
    disk = opened(tmp_path)
    disk.write(items(30))
    room[0] = 0
    with pytest.raises(OSError):
        disk.write([item(30)])
    room[0] = count(tmp_path)
    pause = full._FIRST_PAUSE_SECONDS
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + pause)
    disk.open_for_writes()
    disk.write(items(30, 40))
    assert all(has(disk, items(30, 40)))


def fill_a_small_file_system(directory):
    disk, size, numbers = opened(directory, 2**20), 128 << 10, itertools.count()

    def write(_):
        with contextlib.suppress(NoRoom):
            disk.write([item(next(numbers), size=size)])

    with ThreadPoolExecutor(WRITERS) as threads:
        list(threads.map(write, range(300)))
    kept = count(directory)
    assert 40 <= kept < 64 and not any(has(disk, items(200)))
    with pytest.raises(OSError, match="No space left"):
        disk.write([item(300, size=16 << 20)])
    assert count(directory) == kept
    assert read(disk, items(300, size=size)).count(INTACT) == kept


def test_a_real_file_system_that_is_smaller_than_the_limit(tmp_path):
    mount = 'mount -t tmpfs -o size=8m small "$0" && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        skip_outside_ci("this host allows no private mounts")
    code = f"import {__name__} as tests; tests.fill_a_small_file_system({str(tmp_path)!r})"
    result = subprocess.run(
        [*private, sys.executable, "-c", code], cwd=Path(__file__).parents[3], capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
