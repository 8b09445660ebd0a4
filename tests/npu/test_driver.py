"""What the real driver and runtime ask of the copy path. The fake's switches stand for them."""

import os
import platform
import resource

import pytest
import torch

from lmcache_ascend import linux
from lmcache_ascend.npu import acl, canary, kernel
from lmcache_ascend.npu.connector import Copy, CopyPathError
from lmcache_ascend.testing import emulator
from tests.npu.bench import SEGMENT, finish, interleaved

pytestmark = pytest.mark.fake_npu

EVERYTHING = [Copy(0, range(128), 0)]  # four segments
MIB = 1 << 20


@pytest.fixture
def host(bench):
    return lambda *way, **options: bench(*way, num_blocks=128, pool_bytes=4 * SEGMENT, **options)


def assert_works(b):
    b.check(b.save(EVERYTHING))
    b.overwrite_cache(7)
    b.pool_bytes[:100] = b.pool_model[:100] = 3
    b.check(b.load(EVERYTHING))


def way(b):
    return b.connector.route, b.connector.copier


def dma_bytes_to_the_pool():
    return sum(d.nbytes for d in emulator.load().dmas() if d.host_memory == emulator.REGISTERED)


# Pinning and mapping


def test_the_staged_route_pins_and_maps_nothing(npu, host):
    b = host()
    npu.reset_counters()
    assert_works(b)
    counters = npu.counters()
    assert way(b) == ("staged", "kernel")
    assert (counters["registered_bytes"], counters["mapped_bytes"]) == (4 * SEGMENT, 0)
    assert counters["blocking_copies"] == 0


@pytest.mark.parametrize("limit", ["ours", "the driver's"])
def test_what_is_not_mapped_is_staged(npu, host, logged, limit):
    npu.set(chip=3)
    b = host(mapped=False, **({"max_mapped_bytes": 3 * SEGMENT + 1} if limit == "ours" else {}))
    if limit != "ours":
        npu.set(map_limit=3 * SEGMENT)
    b.map_pool()
    npu.reset_counters()
    assert_works(b)
    counters = npu.counters()
    assert way(b) == ("direct", "kernel")
    assert (counters["mapped_bytes"], counters["blocking_copies"]) == (3 * SEGMENT, 0)
    assert dma_bytes_to_the_pool() == 2 * SEGMENT
    assert ("1 of the host pool's 4 segments take the staged" in logged[-1]) == (limit != "ours")


@pytest.mark.parametrize("route", ["auto", "direct", "staged"])
def test_a_runtime_that_cannot_pin_bounces_and_maps_nothing(npu, host, logged, route):
    npu.set(chip=3, old_runtime=1, map_limit=0)
    b = host(route)
    assert way(b) == ("bounce", "kernel")
    assert "CANN 8.5" in logged[0] and "ulimit" not in logged[0]
    assert_works(b)


@pytest.mark.parametrize("route", ["auto", "direct"])
def test_direct_is_not_tried_unless_the_driver_says_that_it_can(npu, host, logged, route):
    npu.set(chip=3, maps_host=0)
    b = host(route)
    assert way(b) == ("staged", "kernel")
    assert "the driver does not say" in logged[0]
    assert_works(b)


def test_a_mapping_with_no_address_is_staged(npu, host, monkeypatch):
    npu.set(chip=3)
    b, map_for_kernels = host(mapped=False), acl.map_for_kernels
    monkeypatch.setattr(acl, "map_for_kernels", lambda *segment: 0 * map_for_kernels(*segment))
    assert_works(b.map_pool())
    assert set(b.pool.routes) == {"staged"}


def test_an_a3_gets_a_mapping_that_is_aligned(npu, bench):
    npu.set(chip=3)
    for pages in range(33, 41):
        b = bench("direct", pool_bytes=pages * 4096)
        assert b.pool.address % (2 * MIB) == 0
    b.check(b.save([Copy(0, range(64), 0)]))


# Linux


@pytest.mark.parametrize(
    ("release", "moved_pages", "route"),
    [
        ("4.19.90-vhulk2211.3.0.h1543.eulerosv2r10.aarch64", 2, "staged"),
        ("5.10.0-182.0.0.95.oe2203sp3.aarch64", 2, "staged"),
        ("5.15.0-25-generic", 1, "direct"),
        ("6.6.0", 0, "direct"),
    ],
)
def test_an_old_linux_moves_no_page_under_the_kernel(
    npu, host, monkeypatch, release, moved_pages, route
):
    monkeypatch.setattr(platform, "release", lambda: release)
    npu.set(chip=3)
    b = host()
    npu.set(moved_pages=moved_pages)
    assert_works(b)
    assert b.connector.route == route


def test_pages_that_need_a_lock_and_get_none_are_staged(npu, host, logged, monkeypatch):
    def refuse(address, nbytes):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(platform, "release", lambda: "5.15.0")
    npu.set(chip=3)
    b = host(mapped=False)
    monkeypatch.setattr(linux, "lock_pages", refuse)  # root may lock any amount
    b.map_pool()
    npu.set(moved_pages=1)
    assert_works(b)
    assert npu.counters()["mapped_bytes"] == 0
    assert "ulimit -l" in logged[-1]


def test_the_locked_memory_limit_matters_to_nothing_else(npu, host):
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, limits[1]))
    try:
        npu.set(chip=3)
        b = host()
        assert npu.counters()["mapped_bytes"] == 4 * SEGMENT
        assert "\nVmLck:\t       0 kB" in open("/proc/self/status").read()  # noqa: SIM115
        assert_works(b)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)


# Chips


def test_an_a5_takes_what_needs_least_unless_it_is_told_otherwise(npu, host, logged):
    npu.set(chip=5)
    b = host()
    assert way(b) == ("bounce", "torch")
    assert "A5" in logged[0]
    assert_works(b)
    assert npu.counters()["launches"] == npu.counters()["registrations"] == 0
    assert way(host("staged")) == ("staged", "torch")
    assert "A5" not in logged[-1]


# Cores and streams


@pytest.mark.parametrize(
    ("num_blocks", "options", "cores"),
    [(1, {}, 1), (10, {}, 3), (64, {}, 4), (64, {"cores": 12}, 12), (256, {"cores": 99}, 48)],
)
def test_a_launch_takes_few_cores_and_fewer_for_few_bytes(npu, bench, num_blocks, options, cores):
    npu.set(strict=0)
    sizes = {"pool_bytes": 16 * MIB, "buffer_bytes": 16 * MIB, "segment_bytes": 16 * MIB}
    b = bench(layout=interleaved(29 << 10), num_blocks=256, **sizes, **options)
    npu.reset_counters()
    b.check(b.save([Copy(0, range(num_blocks), 0)]))
    assert npu.counters()["most_cores"] == cores


@pytest.mark.parametrize("route", ["direct", "staged"])
def test_a_long_load_is_queued_a_little_at_a_time(npu, host, route):
    """So a step that waits for the whole device waits for 8 batches at most."""
    b = host(route)
    npu.reset_counters()
    transfer, launched = b.load(EVERYTHING), [0]
    while not transfer.ended:
        torch.npu.synchronize()
        launched.append(npu.counters()["launches"])
        transfer.poll()
    assert launched == [0, 8, 16, 24, 32, 32][: len(launched)] and launched[-1] == 32
    b.check(transfer)


@pytest.mark.parametrize(("route", "streams"), [("direct", 1), ("staged", 2)])
def test_direct_takes_one_stream_and_each_waits_once_for_the_model(npu, host, route, streams):
    """After each wait the host must empty torch_npu's task queue, which holds the model's work."""
    b = host(route)
    npu.reset_counters()
    finish(b.load(EVERYTHING))
    assert npu.counters()["waits"] == streams


def test_our_streams_are_none_of_those_that_the_model_and_hccl_share(host):
    theirs = {torch.npu.Stream().npu_stream for _ in range(32)}
    connector = host().connector
    ours = {s.handle for queue in (connector._saves, connector._loads) for s in queue.streams}
    assert len(ours) == 4 and not ours & theirs


# The probe


@pytest.mark.parametrize(
    ("stale_cache", "expected"), [(1, ("staged", "kernel")), (2, ("staged", "torch"))]
)
def test_the_probe_sees_a_stale_cache(npu, host, logged, stale_cache, expected):
    npu.set(chip=3, stale_cache=stale_cache)
    b = host(buffer_bytes=MIB)
    assert way(b) == expected
    assert "are wrong" in logged[0]
    assert_works(b)


# Faults


@pytest.fixture
def in_every_process(npu, monkeypatch):
    """Sets switches here and for subprocesses, whose earlier verdicts no longer hold."""

    def set_switches(**switches):
        npu.set(**switches)
        given = "".join(f",{name}={value}" for name, value in switches.items())
        monkeypatch.setenv("FAKE_NPU_SWITCHES", os.environ["FAKE_NPU_SWITCHES"] + given)
        canary.run.cache_clear()

    yield set_switches
    canary.run.cache_clear()


@pytest.mark.parametrize(
    ("faulty_kernel", "expected"), [(1, ("staged", "torch")), (2, ("staged", "kernel"))]
)
def test_a_kernel_that_would_fault_is_never_launched_in_the_worker(
    npu, host, logged, in_every_process, faulty_kernel, expected
):
    in_every_process(chip=3, faulty_kernel=faulty_kernel)
    b = host()
    assert way(b) == expected
    assert "507035" in logged[0]
    assert_works(b)
    assert npu.counters()["faults"] == 0


def test_nor_for_lmcaches_objects(npu, in_every_process):
    from lmcache_ascend.npu.mover import BlockMover

    in_every_process(faulty_kernel=1)
    assert BlockMover(npu.device, 2, buffer_bytes=MIB).copier == "torch"
    assert npu.counters()["faults"] == 0


@pytest.mark.parametrize("route", ["auto", "direct"])
def test_a_second_process_that_gets_no_device_rules_out_only_direct(
    npu, host, logged, in_every_process, route
):
    kernel._warn_untried.cache_clear()
    in_every_process(devices=0)
    npu.set(chip=3, devices=2)
    assert way(host(route)) == ("staged", "kernel")
    assert sum("used untried" in line for line in logged) == 1


def test_a_trial_process_that_hangs_is_left_behind(
    npu, host, logged, in_every_process, monkeypatch
):
    monkeypatch.setattr(canary, "_TIMEOUT_SECONDS", 1)
    in_every_process(chip=3, hold_register=1)
    npu.set(hold_register=0)
    assert way(host()) == ("staged", "kernel")
    assert "did not end in 1 seconds" in logged[-1]


@pytest.mark.parametrize(
    ("code", "is_fault"), [(507011, True), (507017, True), (507035, True), (507002, False)]
)
def test_which_errors_are_faults(code, is_fault):
    assert acl.is_fault(f"NPU function error: x, error code is {code}") == is_fault


def test_a_fault_ends_every_stream_and_no_other_route_helps(npu, host):
    b = host()
    npu.set(fail_copies=1)
    transfers = [b.load(EVERYTHING), b.save(EVERYTHING[:1])]
    finish(*transfers)
    transfers.append(b.load(EVERYTHING, fallback=True))
    finish(transfers[-1])
    assert [transfer.is_fault for transfer in transfers] == [True] * 3
    with pytest.raises(RuntimeError, match="507013"):
        b.cache.sum().item()


def test_after_a_fault_at_start_up_nothing_more_is_tried(npu, host):
    npu.set(fail_copies=1)
    with pytest.raises(CopyPathError, match=r"^[^[]*\[staged/kernel\] [^[]*restart"):
        host()
