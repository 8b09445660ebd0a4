"""Which way the connector picks on each kind of host, and what it refuses."""

import subprocess
import sys

import pytest
import torch

from lmcache_ascend.npu import acl, build, kernel, probe
from lmcache_ascend.npu.connector import Copy, CopyPathError, NpuConnector
from lmcache_ascend.npu.planes import GroupPlanes, Plane
from tests.npu.bench import WAYS, finish, survey

COPIES = [Copy(0, range(40, 10, -1), 100)]


def assert_works(b):
    b.check(b.save(COPIES))
    b.overwrite_cache(7)
    b.check(b.load(COPIES))


def test_it_picks_a_way_says_so_once_and_leaves_the_caches_alone(bench, logged):
    state = torch.get_rng_state()
    b = bench()
    route, copier = b.connector.route, b.connector.copier
    assert len(logged) == 1
    assert f"the {route} route with the {copier} copier" in logged[0]
    assert b.cache_is_right()
    assert torch.equal(torch.get_rng_state(), state)
    assert_works(b)


@pytest.mark.fake_npu
@pytest.mark.parametrize("chip", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("switches", "route", "copier", "reason"),
    [
        ({}, None, "kernel", ""),
        ({"cores": 40}, None, "kernel", ""),
        ({"old_runtime": 1}, "bounce", "kernel", "CANN 8.5"),
        ({"already_registered": 1}, "staged", "kernel", ""),
        ({"refuse_register": 1}, "bounce", "kernel", "does not register"),
        ({"register_limit": 0}, "bounce", "kernel", "out of memory"),
        ({"silent_launch": 1}, "staged", "torch", "rebuild it"),
        ({"silent_launch": 1, "refuse_register": 1}, "bounce", "torch", "rebuild it"),
    ],
)
def test_awkward_hosts(npu, bench, logged, chip, switches, route, copier, reason):
    npu.set(chip=chip, **switches)
    b = bench()
    usual = {2: "staged", 3: "direct"}[chip]
    assert (b.connector.route, b.connector.copier) == (route or usual, copier)
    assert [reason in line for line in logged] == [True]
    assert_works(b)


@pytest.mark.slow
@pytest.mark.fake_npu
@pytest.mark.parametrize(("route", "copier"), WAYS)
def test_everything_works_during_a_graph_capture(npu, bench, route, copier):
    b = bench(mapped=False)
    npu.set(capturing=1)
    with pytest.raises(RuntimeError, match="107030"):
        b.connector.record_event().query()
    b.connector.close()
    b.connector = NpuConnector(b.groups, route, copier, buffer_bytes=8192)
    b.map_pool()
    transfers = [b.save(COPIES), b.load([Copy(0, range(50, 60), 100_000)])]
    finish(*transfers)
    with pytest.raises(RuntimeError, match="107030"):  # the thread is left as it was found
        b.connector.record_event().query()
    npu.set(capturing=0)
    assert b.pool.refusal is None
    b.check(*transfers)


@pytest.mark.fake_npu
def test_a_runtime_without_the_newer_calls(bench, monkeypatch):
    library, missing = acl._library(), list(acl.SIGNATURES)[-3:]

    class Cann81:
        def __getattr__(self, name):
            return getattr(object() if name in missing else library, name)

    monkeypatch.setattr(acl, "_library", Cann81)
    b = bench("direct")
    assert b.connector.route == "bounce"
    assert_works(b)


@pytest.mark.parametrize(
    ("library", "note", "reason"),
    [
        (None, None, "has not been built. Build it"),
        (None, "cmake was not found", "has not been built (cmake was not found)"),
        (b"not a library", None, "does not load"),
    ],
)
def test_without_a_kernel_library_torch_copies_and_the_log_says_why(
    bench, logged, monkeypatch, tmp_path, library, note, reason
):
    monkeypatch.delenv(kernel.LIBRARY_VARIABLE, raising=False)
    monkeypatch.setattr(build, "LIBRARY_DIR", tmp_path)
    if library:
        (tmp_path / build.LAUNCHER).write_bytes(library)
    if note:
        (tmp_path / build.FAILURE_NOTE).write_text(note)
    b = bench()
    assert b.connector.copier == "torch"
    assert reason in logged[0]
    assert logged[0].count("python -m lmcache_ascend.npu.build") == 1
    assert_works(b)


def test_a_library_of_another_release_is_not_launched(bench, monkeypatch):
    monkeypatch.setattr(kernel, "_ABI", 0)
    with pytest.raises(CopyPathError, match="another release"):
        bench(copier="kernel")


def test_a_library_path_that_is_wrong(monkeypatch, tmp_path):
    monkeypatch.setenv(kernel.LIBRARY_VARIABLE, str(tmp_path))
    with pytest.raises(kernel.KernelUnavailable, match="is not a file"):
        kernel.find_library()


@pytest.mark.slow
def test_importing_loads_no_kernel_library(npu):
    program = "import lmcache_ascend.npu.connector; print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert b"libtorch" in maps
    assert build.LAUNCHER.encode() not in maps


@pytest.mark.fake_npu
def test_a_way_that_was_asked_for_is_not_swapped_for_another(npu, bench):
    npu.set(refuse_register=1)
    with pytest.raises(CopyPathError, match=r"\[direct/kernel\] the driver does not register"):
        bench("direct")


@pytest.mark.fake_npu
def test_a_device_that_hangs_at_start_up(npu, bench, monkeypatch):
    monkeypatch.setattr(probe, "TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr("lmcache_ascend.npu.streams._CLOSE_SECONDS", 0.01)
    npu.set(patience=10**15)
    with pytest.raises(CopyPathError, match="not finish"):
        bench("bounce")


@pytest.mark.parametrize(
    ("route", "copier", "message"),
    [
        ("fast", "auto", "route must be"),
        ("auto", "gpu", "copier must be"),
        ("direct", "torch", "needs the kernel"),
    ],
)
def test_settings_that_make_no_sense(bench, route, copier, message):
    with pytest.raises(CopyPathError, match=message):
        bench(route, copier)


@pytest.mark.parametrize("groups", [{}, {0: GroupPlanes((Plane(torch.empty(2, 2)),))}])
def test_caches_that_are_not_on_an_npu(groups):
    with pytest.raises(CopyPathError, match="one NPU"):
        NpuConnector(groups)


def test_a_bad_copy_is_refused_before_anything_is_queued(bench):
    b = bench()
    for bad, message in [
        (Copy(1, [0], 0), "no group 1"),
        (Copy(0, [64], 0), "block id"),
        (Copy(0, [3, -1], 0), "block id"),
        (Copy(0, [0], -1), "outside a pool"),
        (Copy(0, [0], b.pool.size - 2047), "outside a pool"),
    ]:
        for start in (b.connector.save, b.connector.load):
            with pytest.raises(ValueError, match=message):
                start(b.pool, [Copy(0, [5], 8192), bad], b.connector.record_event())
    torch.npu.synchronize()
    b.check(b.save([]), b.load([Copy(0, [], 0)]))


@pytest.mark.slow
def test_the_survey_times_every_way(npu):
    trials = survey(npu.device)
    assert sorted(trial[:2] for trial in trials) == sorted(WAYS)
    assert [trial.problem for trial in trials] == [None] * len(WAYS)
    assert all(trial.save_gbps > 0 < trial.load_gbps for trial in trials)


@pytest.mark.slow
@pytest.mark.fake_npu
def test_the_survey_says_why_not(npu):
    npu.set(silent_launch=1)
    trials = survey(npu.device)
    assert all((trial.copier == "kernel") == ("wrong" in (trial.problem or "")) for trial in trials)
