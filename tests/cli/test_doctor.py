import json
import os
import socket
import subprocess
import sys

import pytest

from lmcache_ascend import testing
from lmcache_ascend.cli import doctor
from lmcache_ascend.cli.doctor import device, findings, host, lmcache_stack, model, packages, probes
from lmcache_ascend.cli.doctor.options import Options
from lmcache_ascend.config import Settings
from lmcache_ascend.npu.probe import Trial
from lmcache_ascend.testing.store import wait_until

COMMAND = [os.path.join(os.path.dirname(sys.executable), "lmcache-ascend"), "doctor", "--json"]


def by_name(found):
    return {finding.name: finding for finding in found}


def probe(name, timeout=600, **settings):
    options = Options(device=0, timeout_seconds=timeout)
    return by_name(probes.run(name, Settings(**settings), options))


@pytest.fixture
def shadow(tmp_path, monkeypatch):
    """Puts a file ahead of what is installed."""

    def write(name, content=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
        return str(tmp_path / name)

    monkeypatch.syspath_prepend(tmp_path)
    return write


@pytest.fixture
def without_probes(monkeypatch):
    monkeypatch.setattr(probes, "run", lambda *arguments: iter(()))


def test_the_driver_and_cann_versions_are_read(shadow, tmp_path, monkeypatch):
    shadow("driver.info", "Version=25.2.0\nascendhal_version=7.35\n")
    shadow("cann/aarch64-linux/ascend_toolkit_install.info", "package_name=x\nversion=8.5.1\n")
    monkeypatch.setattr(host, "DRIVER_VERSION_FILE", tmp_path / "driver.info")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    found = by_name(host.machine())
    assert (found["driver"].detail, found["CANN"].detail) == ("25.2.0", f"8.5.1 in {tmp_path}/cann")


def test_a_pool_that_does_not_fit_is_a_warning():
    assert by_name(host.memory(Settings(max_local_cpu_size=1e6)))["room for a pool"].cure
    auto = by_name(host.memory(Settings(max_local_cpu_size="auto")))["room for a pool"]
    assert "auto takes at most" in auto.detail
    assert not by_name(host.memory(Settings(max_local_cpu_size=0.01)))["room for a pool"].cure


def test_the_last_errors_come_from_the_newest_log_that_has_any(shadow, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_PROCESS_LOG_PATH", str(tmp_path))
    logs = ["[ERROR] old\n", "".join(f"[ERROR] {n}\n[INFO] x\n" for n in range(9)), "[INFO] new\n"]
    for age, content in enumerate(logs):
        os.utime(shadow(f"debug/plog/plog-{age}_1.log", content), (age, age))
    (found,) = host.logged_errors()
    assert found.detail.splitlines()[1:] == [f"[ERROR] {n}" for n in range(4, 9)]


def test_versions_that_do_not_go_together(shadow):
    assert by_name(packages.check())["versions"].level == "info"
    requirements = "Requires-Dist: torch==2.9.0\nRequires-Dist: torch-npu==2.9.0.post1\n"
    shadow("vllm_ascend-0.18.0.dist-info/METADATA", f"Version: 0.18.0\n{requirements}")
    shadow("lmcache-0.4.4.dist-info/METADATA", "Version: 0.4.4\n")
    found = by_name(packages.check())
    wanted = [
        line.split(" goes with ")[1].split(",")[0] for line in found["versions"].detail.split("\n")
    ]
    assert wanted == ["vllm 0.18.0", "torch 2.9.0", "torch-npu 2.9.0"]
    assert found["lmcache"].level == "problem"
    assert found["lmcache"].cure.endswith("pip install --no-deps lmcache==0.5.7.post1")


def test_leftovers_of_the_community_plugin(shadow, tmp_path):
    assert by_name(packages.check())["community plugin"].detail == "no leftovers"
    library = shadow("lmcache_ascend/c_ops.cpython-311-aarch64-linux-gnu.so")
    shadow("lmcache_ascend-0.4.4.dist-info/METADATA", "Name: lmcache-ascend\nVersion: 0.4.4\n")
    shadow("vllm_ascend/__init__.py")
    patched = shadow("vllm_ascend/worker/worker.py", "    from lmcache.v1.compute import x\n")
    sys.path_importer_cache.pop(str(tmp_path), None)
    os.utime(tmp_path, (0, 0))  # importlib remembers a folder's listing by its time
    found = by_name(packages.check())
    assert found["community plugin"].detail == f"{library}\nlmcache-ascend 0.4.4 in {tmp_path}"
    assert found["patched vllm-ascend"].detail == patched


def test_settings_are_shown_with_their_sources_and_no_secret(without_probes, monkeypatch, capsys):
    monkeypatch.setenv("LMCACHE_REMOTE_URL", "redis://:hunter2@cache.invalid")
    ours = {
        "kv_connector": "LMCacheAscendConnector",
        "kv_connector_extra_config": {"chunk_size": 64},
    }
    line = json.dumps({"kv_connector_extra_config": {"connectors": [{}, ours]}})
    assert doctor.main(["--kv-transfer-config", line]) == 0
    output = capsys.readouterr().out
    assert "redis://***@cache.invalid (LMCACHE_REMOTE_URL)" in output
    assert "64 (kv_connector_extra_config)" in output
    assert "Caching will work here." in output


@pytest.mark.parametrize(
    ("variables", "line"),
    [({"LMCACHE_CHUNK_SIZE": "big"}, "{}"), ({"LMCACHE_LOCAL_CPU": "false"}, "{}"), ({}, "[")],
)
def test_settings_that_cannot_work_fail(without_probes, monkeypatch, capsys, variables, line):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert doctor.main(["--json", "--kv-transfer-config", line]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"]
    assert [row["section"] for row in report["findings"] if row["level"] == "problem"] == [
        "Settings"
    ]


OURS = {"kv_connector": "LMCacheAscendConnectorV1Dynamic", "kv_role": "kv_producer"}
OTHER = {"kv_connector": "OffloadingConnector", "kv_role": "kv_producer"}
ENGINE = OURS | {"kv_connector": "LMCacheAscendEngineConnector"}
SERVER = OURS | {"kv_connector": "LMCacheMPConnector"}


def multi(*children, role="kv_producer"):
    extra = {"connectors": children}
    return {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": extra}


@pytest.mark.parametrize(
    ("line", "name", "role"),
    [
        (OURS, "info", "info"),
        (multi(OTHER, OURS), "info", "info"),
        (OURS | {"kv_connector": "LMCacheAscendConnector"}, "info", "info"),
        (OURS | {"kv_connector": "LMCacheConnectorV1"}, "info", "info"),
        (multi(OTHER, ENGINE), "info", "info"),
        (SERVER, "info", "info"),
        (ENGINE | {"kv_connector_module_path": "lmcache"}, "problem", "info"),
        (SERVER | {"kv_connector_module_path": "my.connector"}, "problem", "info"),
        (OTHER | {"kv_role": "kv_bothh"}, "problem", "problem"),
        (OURS | {"kv_role": ["kv_both"]}, "info", "problem"),
        ({"kv_connector": OURS["kv_connector"]}, "info", "problem"),
        (OURS | {"kv_connector": "LMCacheAscendConnectorV1"}, "problem", "info"),
        (OURS | {"kv_connector_module_path": "lmcache_ascend"}, "problem", "info"),
        ({"kv_role": "kv_bothh"}, "warning", "problem"),
        (multi(OTHER), "problem", "info"),
        (multi(OTHER, OURS | {"kv_role": "both"}), "info", "problem"),
        (multi(OTHER, OURS | {"kv_role": "kv_both"}), "info", "warning"),
    ],
)
def test_the_connectors_name_and_role_are_checked(without_probes, capsys, line, name, role):
    status = doctor.main(["--json", "--kv-transfer-config", json.dumps(line)])
    levels = {row["name"]: row["level"] for row in json.loads(capsys.readouterr().out)["findings"]}
    assert (levels["kv_connector"], levels["kv_role"]) == (name, role)
    assert status == ("problem" in (name, role))


@pytest.mark.parametrize(
    ("line", "has_store"),
    [(OURS, True), (ENGINE, False), (multi(SERVER), False), (multi(ENGINE, OURS), True)],
)
def test_lmcaches_settings_are_ignored_only_by_the_host_store(
    without_probes, monkeypatch, capsys, line, has_store
):
    monkeypatch.setenv("LMCACHE_ENABLE_CONTROLLER", "true")
    assert doctor.main(["--kv-transfer-config", json.dumps(line)]) == 0
    output = capsys.readouterr().out
    assert ("Ignoring" in output, "\nStore\n" in output) == (has_store, has_store)


@pytest.mark.slow
def test_a_stock_connector_that_does_not_fit_vllm_gets_the_line_to_use():
    (found,) = lmcache_stack.check(SERVER | {"kv_role": "kv_both"})
    assert found.level == "problem" and "get_kv_cache_spec_kind" in found.detail
    assert found.cure.endswith(f"--kv-transfer-config '{json.dumps(OURS)}'")


@pytest.mark.slow
@pytest.mark.fake_npu
@pytest.mark.parametrize(
    ("key", "levels"),
    [
        ("local_cpu", ["info", "info"]),
        ("use_layerwise", ["info", "info", "warning"]),
        ("enable_blending", ["info", "problem"]),
    ],
)
def test_lmcaches_engine_is_imported_and_reads_its_settings(key, levels):
    line = ENGINE | {"kv_connector_extra_config": {f"lmcache.{key}": True}}
    assert [found.level for found in lmcache_stack.check(multi(OTHER, line))] == levels


@pytest.mark.slow
def test_every_package_that_lmcaches_engine_lacks_is_named(shadow):
    # A None in sys.modules makes Python take the module for absent.
    shadow("sitecustomize.py", "import sys\nsys.modules.update(aiofile=None, numba=None)")
    options = Options(device=0, timeout_seconds=600, transfer_config=ENGINE)
    found = by_name(probes.run("engine", Settings(), options))["LMCache's engine"]
    assert found.level == "problem" and found.cure.endswith("pip install aiofile numba")


@pytest.fixture
def examine(monkeypatch, capsys):
    """Gives the doctor's exit status, and its findings on the model other than plain facts."""
    run = probes.run
    monkeypatch.setattr(
        probes, "run", lambda name, *rest: run(name, *rest) if name == "model" else ()
    )

    def examine(*arguments):
        status = doctor.main(["--json", "--model", *map(str, arguments)])
        output = capsys.readouterr().out
        assert "hunter2" not in output
        rows = json.loads(output)["findings"]
        return status, [r for r in rows if r["section"] == "Model" and r["level"] != "info"]

    return examine


@pytest.mark.slow
def test_a_model_gets_the_verdicts_of_start_up(examine, tiny_model):
    status, (c8,) = examine(tiny_model("dense", quantization="C8"))
    assert (status, c8["name"], c8["level"]) == (1, "C8", "problem")
    assert "without C8" in c8["cure"]

    mix = tiny_model("dense", quantization="W8A8_MIX")
    assert examine(mix) == (0, [])
    status, (static,) = examine(
        mix, "--kv-transfer-config", json.dumps(OURS | {"kv_role": "kv_both"})
    )
    assert (status, static["level"]) == (0, "warning")
    assert "W8A8_MIX" in static["detail"] and "kv_producer" in static["cure"]


@pytest.mark.slow
def test_what_upstream_refuses_of_the_engines_options_is_a_problem(examine, tiny_model):
    balance = json.dumps({"scheduler_config": {"enable_balance_scheduling": True}})
    status, (refusal,) = examine(tiny_model("dense"), "--", "--additional-config", balance)
    assert status == 1 and "kv_both" in refusal["detail"]


@pytest.mark.slow
def test_a_whole_serve_line_is_read_and_an_engine_that_would_not_cache_is_a_problem(
    examine, tiny_model
):
    drafts = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
    line = "--port 8000 --api-key=hunter2 --pipeline_parallel_size 2 --no-async-scheduling"
    status, (off,) = examine(tiny_model("mtp"), "--", *line.split(), "--speculative-config", drafts)
    assert status == 1 and off["detail"].startswith("Caching would be off: with pipeline stages")


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["kv_conector_module_path", "kv_load_failure_policy"])
def test_vllm_reads_the_rest_of_the_launch_line(wrong):
    assert list(model.check_transfer_config(OURS)) == []
    (found,) = model.check_transfer_config(OURS | {wrong: "recomput"})
    assert found.level == "problem" and wrong in found.detail


def test_secrets_quoted_by_other_libraries_are_hidden():
    settings = Settings(
        remote_url="redis://:p%40ssword@host",
        extra_config={"aws_secret_access_key": "hunter2", "s3_region": "moon"},
        l2_adapters=({"type": "x", "options": {"password": "sesame"}},),
    )
    quoted = findings.info("x", "p@ssword hunter2 sesame moon https://a:b@host/?sig=1")
    assert findings.scrub(quoted, settings).detail == "*** *** *** moon https://***@host/?***"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("torch", "timeout", "detail"),
    [
        ("raise RuntimeError('no backend') from ImportError('libhccl.so')", 600, "libhccl.so"),
        ("import os; print('last words', flush=True); os._exit(139)", 600, "139\nlast words"),
        ("import os; os.kill(os.getpid(), 11)", 600, 'Segmentation fault\n  File "TORCH", line 1'),
        ("import time; time.sleep(600)", 3, 'did not finish in 3 seconds\n  File "TORCH", line 1'),
    ],
)
def test_a_torch_that_raises_crashes_or_hangs(shadow, torch, timeout, detail):
    path = shadow("torch.py", torch)
    (found,) = probe("device", timeout).values()
    assert found.level == "problem"
    assert detail.replace("TORCH", path) in found.detail
    assert "set_env.sh" in found.cure


@pytest.mark.slow
def test_a_doctor_that_is_terminated_leaves_no_log(shadow, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    shadow("torch.py", f"import time; open({str(tmp_path / 'began')!r}, 'w'); time.sleep(600)")
    env = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(COMMAND, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until((tmp_path / "began").exists, "the first probe")
            assert list(scratch.rglob("log"))
        finally:
            process.terminate()
    assert process.returncode == 130 and not list(scratch.iterdir())


@pytest.mark.slow
@pytest.mark.fake_npu
def test_a_host_that_refuses_registration_works_unless_a_route_is_forced(monkeypatch):
    switches = testing.environment(refuse_register=1)["FAKE_NPU_SWITCHES"]
    monkeypatch.setenv("FAKE_NPU_SWITCHES", switches)
    monkeypatch.delenv("LMCACHE_ASCEND_KERNEL_LIBRARY")
    found = probe("device")
    assert "lmcache_ascend.npu.build" in found["kernel library"].detail
    assert "does not register" in found["staged, torch"].detail
    assert "ulimit" not in str(found)
    assert found["engines will use"] == findings.info("engines will use", "bounce, torch")
    forced = probe("device", route="staged")["engines will use"]
    assert forced.level == "problem"
    assert "LMCACHE_ASCEND_ROUTE" in forced.cure


@pytest.mark.slow
@pytest.mark.fake_npu
def test_a_fault_in_one_trial_spoils_no_other(monkeypatch):
    """The 13th submission of each process faults, and only the direct route makes fewer."""
    switches = testing.environment(fail_copies=1, fail_after=12)["FAKE_NPU_SWITCHES"]
    monkeypatch.setenv("FAKE_NPU_SWITCHES", switches)
    found = probe("device")
    assert all("507" in found[f"{route}, kernel"].detail for route in ("staged", "bounce"))
    assert "byte-exact" in found["direct, kernel"].detail


@pytest.mark.parametrize(
    ("speeds", "advice"),
    [
        ([5, 10, 19, 20], "4, the fewest that reach 90% of the best speed"),
        ([5, 10, 17, 20], "Set LMCACHE_ASCEND_COPY_CORES=8; it is 4"),
        ([20, 10, 17, 19], "Set LMCACHE_ASCEND_COPY_CORES=1; it is 4"),
    ],
)
def test_the_fewest_cores_that_are_nearly_as_fast_are_recommended(speeds, advice):
    trials = {2**i: Trial("direct", "kernel", None, 1, gbps) for i, gbps in enumerate(speeds)}
    assert by_name(device.recommend_cores(trials, 4))["recommended cores"].detail.endswith(advice)
    trials[8] = Trial("direct", "kernel", "the bytes saved are wrong")
    (found,) = device.recommend_cores(trials, 4)
    assert (found.level, found.detail) == ("warning", "with 8: the bytes saved are wrong")


@pytest.mark.slow
def test_tiers_that_do_not_work(tmp_path):
    (tmp_path / "file").touch()
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        found = probe(
            "store",
            store_dir=str(tmp_path),
            local_cpu=False,
            local_disk=str(tmp_path / "file"),
            max_local_disk_size=1,
            remote_url=f"valkey://:hunter2@127.0.0.1:{closed_port.getsockname()[1]}",
        )
    levels = [found[name].level for name in ("storage manager", "disk", "remote", "tiers")]
    assert levels == ["info", "warning", "warning", "problem"]
    assert "Not a directory" in found["disk"].detail
    assert found["remote"].detail.startswith("valkey at 127.0.0.1:")
    assert "No module" not in found["remote"].detail
    assert "hunter2" not in str(found)


@pytest.mark.slow
def test_a_healthy_host(tmp_path):
    variables = {
        "LMCACHE_ASCEND_STORE_DIR": str(tmp_path / "sockets"),
        "LMCACHE_LOCAL_DISK": str(tmp_path / "disk"),
        "LMCACHE_MAX_LOCAL_DISK_SIZE": "1",
    }
    result = subprocess.run(COMMAND, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = json.loads(result.stdout)["findings"]
    found = {row["name"]: row["detail"] for row in rows}
    assert found["release"].endswith("is tested")
    assert found["storage manager"] == "starts"
    assert "byte-exact" in found[found["engines will use"]]
    assert found["load by vector cores"].count(":") >= 6 and found["recommended cores"]
    assert "byte-exact" in found["disk"]
    assert not list(tmp_path.rglob("*.kv"))
    assert all(row["cure"] for row in rows if row["level"] != "info")
