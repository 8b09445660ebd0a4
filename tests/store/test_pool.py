import ctypes
import errno
import mmap
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lmcache_ascend.store.process import pages
from lmcache_ascend.store.process import pool as pool_module
from lmcache_ascend.store.process.host_memory import HostMemory
from lmcache_ascend.store.process.pool import SharedPool

MIB, GIB = 1 << 20, 1 << 30
HUGE = "sys/kernel/mm/hugepages/hugepages-2048kB"
TRANSPARENT = "sys/kernel/mm/transparent_hugepage"


@pytest.fixture
def host(tmp_path):
    def make(available=100 * GIB, **files):
        files["proc/meminfo"] = f"MemTotal: 1 kB\nMemAvailable:   {available >> 10} kB\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        return HostMemory(tmp_path)

    return make


def test_auto_takes_half_of_the_room_up_to_four_device_caches(host):
    assert host().auto_pool_bytes() == host().auto_pool_bytes(50 * GIB) == 40 * GIB
    assert host().auto_pool_bytes(2 * GIB) == 8 * GIB
    assert host(**{f"{HUGE}/free_hugepages": 60 * 512}).auto_pool_bytes() == 60 * GIB


def backed_bytes(pool):
    return os.fstat(pool.fd).st_blocks * 512


@pytest.mark.parametrize("populate", [False, True])
def test_the_pool_is_preallocated_sealed_and_outside_dev_shm(host, populate):
    pool = SharedPool(4 * MIB, populate, host())
    assert (pool.size, backed_bytes(pool), pool.notes) == (4 * MIB, 4 * MIB, [])
    assert os.readlink(f"/proc/self/fd/{pool.fd}").startswith("/memfd:")
    with pytest.raises(PermissionError):
        os.ftruncate(pool.fd, 0)
    with mmap.mmap(pool.fd, pool.size) as other:
        pool.view[-3:] = b"end"
        pool.close()
        assert other[-3:] == b"end"


@pytest.mark.parametrize(
    "files",
    [
        {"available": GIB + 2 * MIB},
        {
            "proc/self/cgroup": "0::/pod/container\n",
            "sys/fs/cgroup/pod/container/memory.max": "max",
            "sys/fs/cgroup/pod/container/memory.current": GIB,
            "sys/fs/cgroup/pod/memory.max": 3 * GIB,
            "sys/fs/cgroup/pod/memory.current": 2 * GIB,
            "sys/fs/cgroup/pod/memory.stat": f"active_file {MIB}\ninactive_file {MIB}\nshmem 9\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/unseen\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB + 2 * MIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
        },
    ],
    ids=["host", "cgroup v2 ancestor", "cgroup v1 container"],
)
def test_a_pool_that_memory_cannot_hold_is_shrunk_with_a_note(host, files):
    pool = SharedPool(5 * GIB, host=host(**files))
    pool.close()
    assert pool.size == 2 * MIB
    assert "not 5 GiB" in pool.notes[0]


def test_memory_that_goes_while_the_pool_is_filled_shrinks_it(host, monkeypatch):
    monkeypatch.setattr(pool_module, "_STEP_BYTES", MIB)
    busy, answers = host(), iter([False, False])
    busy.is_short_of_memory = lambda: next(answers, True)
    pool = SharedPool(8 * MIB, host=busy)
    assert (pool.size, backed_bytes(pool), len(pool.notes)) == (2 * MIB, 2 * MIB, 1)
    pool.close()


def test_a_new_pool_waits_for_the_memory_of_the_old_one(host):
    busy, rooms = host(), iter([0, 0, 0])
    busy.room_for_pool = lambda: next(rooms, GIB)
    pool = SharedPool(MIB, host=busy, patience=1000)
    pool.close()
    assert (pool.size, pool.notes) == (MIB, [])


def test_a_new_pool_waits_for_the_huge_pages_of_the_old_one(host):
    busy, rooms = host(**{f"{HUGE}/nr_hugepages": 1}), iter([0, 0, 0, 0])
    busy.free_huge_bytes = lambda: next(rooms, 2 * MIB)
    SharedPool(MIB, host=busy, patience=1000).close()
    assert list(rooms) == []


def test_no_memory_at_all_is_an_error(host):
    with pytest.raises(MemoryError, match="no memory to spare"):
        SharedPool(MIB, host=host(available=100 * MIB))


def test_huge_pages_are_taken_if_the_kernel_gives_them_and_else_ordinary_ones(host):
    really_there = HostMemory(Path("/")).free_huge_bytes() >= 4 * MIB
    claimed = host(**{f"{HUGE}/free_hugepages": 5, f"{HUGE}/resv_hugepages": 2})
    assert claimed.free_huge_bytes() == 6 * MIB
    pool = SharedPool(3 * MIB, host=claimed)
    assert really_there or not pool.has_huge_pages
    assert pool.size == backed_bytes(pool) == (4 if pool.has_huge_pages else 3) * MIB
    pool.close()


@pytest.mark.parametrize(
    ("private", "populate", "is_tried"),
    [("[madvise]", True, True), ("[never]", True, False), ("[always]", False, False)],
)
def test_a_pool_for_lower_tiers_asks_for_huge_pages_unless_the_host_has_them_off(
    host, monkeypatch, private, populate, is_tried
):
    tries, make_huge = [], pages.make_huge
    monkeypatch.setattr(pages, "make_huge", lambda *args: tries.append(args) or make_huge(*args))
    files = {f"{TRANSPARENT}/enabled": private, f"{TRANSPARENT}/shmem_enabled": "advise [never]"}
    pool = SharedPool(5 * MIB, populate, host(**files))
    assert bool(tries) == is_tried
    assert (backed_bytes(pool), pool.view == bytes(5 * MIB)) == (5 * MIB, True)
    pool.close()


def test_a_host_with_no_huge_page_to_give_is_not_asked_for_each_step(host, monkeypatch):
    tries = []

    def refuse(*args):
        tries.append(args)
        raise OSError(errno.ENOMEM, "no huge page")

    monkeypatch.setattr(pages, "make_huge", refuse)
    monkeypatch.setattr(pool_module, "_STEP_BYTES", 2 * MIB)
    monkeypatch.setattr(pool_module, "_MAX_THREADS", 1)
    files = {f"{TRANSPARENT}/enabled": "[always]", f"{TRANSPARENT}/shmem_enabled": "[never]"}
    pool = SharedPool(8 * MIB, True, host(**files))
    assert (len(tries), backed_bytes(pool), pool.notes) == (1, 8 * MIB, [])
    pool.close()


@pytest.mark.parametrize("is_allowed", [True, False])
def test_the_pool_is_interleaved_over_numa_nodes_or_says_why_not(host, monkeypatch, is_allowed):
    asked = []
    monkeypatch.setattr(pages, "set_interleave", lambda n: asked.append(n) or is_allowed)
    pool = SharedPool(MIB, host=host(**{"sys/devices/system/node/has_memory": "0-2,64\n"}))
    pool.close()
    assert asked == [[0, 1, 2, 64]]
    assert ["CAP_SYS_NICE" in note for note in pool.notes] == ([] if is_allowed else [True])


def test_interleaving_sets_the_kernels_policy_for_its_thread():
    def policy_after():
        is_set, mode = pages.set_interleave([0]), ctypes.c_int(-1)
        get_mempolicy = {"x86_64": 239, "aarch64": 236}[platform.machine()]
        no = ctypes.c_ulong(0)
        ctypes.CDLL(None).syscall(get_mempolicy, ctypes.byref(mode), no, no, no, no)
        return is_set, mode.value

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(policy_after).result() in [
            (True, 3),
            (False, -1),
        ]  # or it forbids it
