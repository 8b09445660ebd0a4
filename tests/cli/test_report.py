"""`lmcache-ascend doctor --report FILE`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from lmcache_ascend.cli import doctor
from lmcache_ascend.cli.doctor import checklist, inventory, probes, trials
from lmcache_ascend.config.secrets import find_secrets, hide_in_log, secrets_on_command_line
from lmcache_ascend.testing import simulation
from lmcache_ascend.testing.store import is_running, wait_until

COMMAND = [str(Path(sys.executable).with_name("lmcache-ascend")), "doctor"]

# Stands for a vendor's library that prints all it knows, writes CANN's log and then crashes.
CRASH = """
import os, pathlib
folder = pathlib.Path(os.environ["ASCEND_PROCESS_LOG_PATH"], "debug", "plog")
folder.mkdir(parents=True)
(folder / "plog-1_2.log").write_text("[INFO] calm\\n[ERROR] code 507035 {said}\\n")
print(dict(os.environ))
print("last words {said}", flush=True)
os.kill(os.getpid(), 11)
"""
HANG = """
import os, pathlib, time
print("last words", flush=True)
pathlib.Path({pid_file!r}).write_text(str(os.getpid()))
def stuck_in_the_driver():
    time.sleep(600)
stuck_in_the_driver()
"""


def named(rows, name):
    return [row for row in rows if row["name"] == name]


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.txt"


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The doctor's folder for temporary files."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    """Installs a torch_npu that is not the fake, and a torch that runs the given code in a step."""

    def install(code):
        (folder := tmp_path / "vendor").mkdir()
        (folder / "torch_npu.py").touch()
        (folder / "torch.py").write_text(
            f"import os\nif 'ASCEND_PROCESS_LOG_PATH' not in os.environ: raise ImportError\n{code}"
        )
        monkeypatch.delenv("ASCEND_PROCESS_LOG_PATH", raising=False)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    return install


@pytest.fixture
def run(report, monkeypatch, capsys):
    """Runs the doctor without its probes. Gives the status, the findings and the file's text."""
    monkeypatch.setattr(probes, "run", lambda *arguments: iter(()))

    def run(*arguments):
        status = doctor.main(["--json", "--report", str(report), *arguments])
        printed = capsys.readouterr()
        assert "hunter" not in printed.out + printed.err + report.read_text()
        return status, json.loads(printed.out)["findings"], report.read_text()

    return run


@pytest.mark.engine
@pytest.mark.fake_npu
def test_a_healthy_host_hits_in_memory_and_on_disk(report, scratch, private_store, tmp_path):
    variables = {
        "LMCACHE_LOCAL_DISK": str(tmp_path / "disk"),
        "LMCACHE_MAX_LOCAL_DISK_SIZE": "1",
        "LMCACHE_REMOTE_URL": f"fs://{tmp_path}/remote",
        "LMCACHE_FORCE_SKIP_SAVE": "true",
        "HF_TOKEN": "hunter2",
    }
    line = json.dumps({"kv_connector_extra_config": {"route": "bounce"}})
    command = [*COMMAND, "--json", "--report", str(report), "--kv-transfer-config", line]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    text = report.read_text()
    assert result.returncode == 0, text + result.stderr
    rows = json.loads(result.stdout)["findings"]
    hits = named(rows, "hit in host memory") + named(rows, "hit on disk")
    assert [row["name"] for row in hits] == ["hit in host memory"] * 3 + ["hit on disk"]
    for hit in hits:
        assert hit["detail"].startswith("the same answer") and "2,048 cached" in hit["detail"]
    assert named(rows, "copy route")[0]["detail"].startswith("bounce")
    assert "Route staged, kernel copier, load" in named(rows, "routes")[0]["detail"]
    for section in "Small engine", "Benchmark":
        assert "simulated" in next(row for row in rows if row["section"] == section)["detail"]
    assert "vllm-ascend==" in text.replace("_", "-") and "Max locked memory" in text
    assert all(line in text for row in rows for line in row["detail"].splitlines())
    assert text.splitlines()[-1].startswith("Caching will work here.")
    assert "hit on disk" in result.stderr and "hunter2" not in text

    assert not list(private_store.directory.rglob("*.log"))  # no store was started there
    assert not (tmp_path / "disk").exists() and not (tmp_path / "remote").exists()
    assert all("left alone" in named(rows, tier)[0]["detail"] for tier in ("disk", "remote"))
    assert not [*scratch.glob("lmcache-ascend-*"), *scratch.glob("bench-*")]


@pytest.mark.slow
def test_crashes_are_recorded_without_secrets_and_the_rest_still_runs(
    run, vendor, monkeypatch, tmp_path
):
    (settings := tmp_path / "lmcache.yaml").write_text("extra_config: {password: hunter-yaml}")
    variables = {
        "LMCACHE_CONFIG_FILE": str(settings),
        "LMCACHE_REMOTE_URL": "redis://:hunter%2Durl@127.0.0.1:1",
        "HF_TOKEN": "hunter-env",
        "VLLM_API_KEY": "hunter-vllm",
        "AWS_SECRET_ACCESS_KEY": 'hunter"aws\\',
        "https_proxy": "http://me:hunter-proxy@127.0.0.1:1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    line = json.dumps({"kv_connector_extra_config": {"other": {"secret": "hunter-line"}}})
    options = ["--api-key", "hunter-one", "hunter-two", "--hf-token=hunter-hf"]
    kinds = "yaml url env vllm proxy line one two hf"
    said = " ".join(f"hunter-{kind}" for kind in kinds.split()) + " password=hunter-log"
    vendor(CRASH.format(said=said))

    status, rows, text = run("--kv-transfer-config", line, "--model", "m", "--", *options)
    crashed = [(row["name"], row["level"]) for row in rows if "signal 11" in row["detail"]]
    assert crashed == [
        ("graph mode", "problem"),
        ("graph, no connector", "warning"),
        ("eager mode", "problem"),
        ("eager, no connector", "warning"),
        ("benchmark", "warning"),
    ]
    assert status == 1 and "Caching would not work here." in text
    assert text.count("last words *** ***") == text.count("[ERROR] code 507035 *** ***") == 5
    assert ["torch.py" in row["detail"] for row in named(rows, "where it crashed")] == [True] * 5
    assert "calm" not in text and "'LMCACHE_REMOTE_URL'" not in text


@pytest.mark.slow
def test_a_hang_is_ended_and_located(run, vendor, monkeypatch, tmp_path):
    vendor(HANG.format(pid_file=str(tmp_path / "pid")))
    monkeypatch.setattr(checklist._Checklist, "engines", lambda self: iter(()))
    _, rows, _ = run("--timeout", "2")
    assert named(rows, "benchmark")[-1]["detail"] == "it did not finish in 6 seconds"
    assert "stuck_in_the_driver" in named(rows, "where it hung")[0]["detail"]
    assert named(rows, "end of its log")[0]["detail"] == "last words"


@pytest.mark.slow
def test_an_interrupted_run_leaves_its_report_and_nothing_else(vendor, report, scratch, tmp_path):
    vendor(HANG.format(pid_file=str(pid_file := tmp_path / "pid")))
    command = [*COMMAND, "--json", "--report", str(report)]
    env = os.environ | {"LMCACHE_ASCEND_STORE_DIR": str(tmp_path / "sockets")}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        try:
            step = int(wait_until(lambda: pid_file.exists() and pid_file.read_text(), "the step"))
            so_far = report.read_text()
        finally:
            process.send_signal(signal.SIGTERM)
        assert not json.load(process.stdout)["ok"]
    assert "\nPackages\n" in so_far and "graph mode" in so_far.splitlines()[-1]
    assert process.returncode == 130 and not is_running(step)
    rest = report.read_text().removeprefix(so_far)
    assert "last words" in rest and "The run was interrupted." in rest
    assert not list(scratch.glob("lmcache-ascend-*"))


@pytest.mark.parametrize("path", ["missing/report.txt", ".", "pipe", "pipe/report.txt"])
def test_a_file_that_cannot_be_written_stops_before_any_check(path, tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    assert doctor.main(["--report", str(tmp_path / path)]) == 2
    printed = capsys.readouterr()
    assert printed.err.startswith(f"lmcache-ascend doctor: cannot write {tmp_path / path}: ")
    assert not printed.out


@pytest.mark.parametrize("seconds", ["0", "nan", "inf"])
def test_a_timeout_that_cannot_be_kept_is_refused(seconds, report, capsys):
    with pytest.raises(SystemExit, match="2"):
        doctor.main(["--report", str(report), "--timeout", seconds])
    assert "--timeout must be" in capsys.readouterr().err and not report.exists()


def test_the_inventory_needs_no_torch_npu(run, monkeypatch, tmp_path):
    monkeypatch.setattr(simulation, "has_real_torch_npu", lambda: False)
    monkeypatch.setattr(simulation, "is_simulated", lambda: False)
    (tool := tmp_path / "npu-smi").write_text('#!/bin/sh\necho "910B3 $*"; exit $(($# - 1))')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("HCCL_BUFFSIZE", "200")
    monkeypatch.setenv("VLLM_ODDLY_NAMED", "hunter2")
    _, rows, text = run()
    assert named(rows, "npu-smi")[0]["detail"] == "910B3 info"
    assert named(rows, "topology")[0]["detail"] == "910B3 info -t topo\nIt ended with status 2."
    assert "HCCL_BUFFSIZE=200" in text and "VLLM_ODDLY_NAMED is set" in text
    assert named(rows, "not run")


def test_a_command_that_hangs_is_left_behind():
    assert inventory._output_of(["sleep", "600"], 0.1) == "It did not finish in 0.1 seconds."


@pytest.mark.parametrize(
    ("change", "level"),
    [
        ({"seconds": 2.0}, "info"),
        ({"logprobs": [-0.6]}, "warning"),
        ({"token_ids": [8]}, "problem"),
        ({"cached_tokens": 1792}, "problem"),
    ],
)
def test_a_hit_must_be_whole_and_give_the_same_answer(change, level):
    expected = trials.Answer([7], [-0.5], trials.HIT_TOKENS, 1.0)
    assert trials.judge("hit", expected._replace(**change), expected).level == level


@pytest.mark.parametrize(
    ("variables", "line", "secrets"),
    [
        ({"FOO_BYPASS": "2", "URL": "redis://hunter2@host/0"}, "", {"hunter2"}),
        ({"REDISCLI_AUTH": "123456", "MYSQL_PWD": "a", "OBS_SK": "b"}, "", {"123456", "a", "b"}),
        ({"LMCACHE_EXTRA_CONFIG": '{"password": "a", "region": "b"}'}, "", {"a"}),
        ({"URL": "redis://me:p@ss@host?db=2&token=t"}, "", {"p@ss", "t"}),
        ({}, "--api_key a b -tp 2 --hf-token=c --x.password d", {"a", "b", "c", "d"}),
        ({"PWD": "/", "TOKENIZERS_PARALLELISM": "no", "VLLM_FUSE_PASS": "1"}, "", set()),
        ({"GIT_AUTHOR_NAME": "a"}, "--max-num-batched-tokens 4096 --tokenizer /m", set()),
    ],
)
def test_secrets_are_told_from_other_values(variables, line, secrets):
    assert {*find_secrets(variables), *secrets_on_command_line(line.split())} == secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("'api_key': ['one', 'two'], 'port': 1", "'api_key': ***, 'port': 1"),
        ("Authorization: Bearer abc", "Authorization: ***"),
        ("vllm serve --api-key abc --port 1", "vllm serve --api-key *** --port 1"),
        ("hf_token=abc max_tokens=4 token=None", "hf_token=*** max_tokens=4 token=None"),
        ('{"password": "***"}', '{"password": "***"}'),
        ('a "b/c, a \\"b/c and a%20%22b%2Fc', "***, *** and ***"),
        ("second line", "***"),
    ],
)
def test_a_log_is_cleared_of_labelled_and_escaped_secrets(text, shown):
    assert hide_in_log(text, ['a "b/c', "first line\nsecond line"]) == shown
