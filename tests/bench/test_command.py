import json
import os
import subprocess
import sys

import pytest

from lmcache_ascend import install
from lmcache_ascend.cli import bench

COMMAND = "import sys; from lmcache_ascend.cli.main import main; sys.exit(main())"


@pytest.mark.slow
def test_a_part_as_json_and_no_store_call_on_a_step_with_nothing_to_do(tmp_path):
    operators_disk = tmp_path / "disk"
    env = {"LMCACHE_LOCAL_DISK": str(operators_disk), "LMCACHE_MAX_LOCAL_DISK_SIZE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, "bench", "--json", "--quick", "--only", "calls"],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    (result,) = report["results"]
    assert result.keys() >= {"name", "ours", "baseline", "ratio", "target", "met"}
    assert (result["ours"], result["met"], report["errors"]) == (0, True, {})
    assert "[1/1] calls" in done.stderr
    assert not operators_disk.exists()


@pytest.mark.parametrize("version, cure", [(None, "prepare"), ("0.9.2+empty", "0.35 or later")])
def test_without_a_vllm_that_the_benchmark_supports(monkeypatch, capsys, version, cure):
    monkeypatch.setattr(install, "installed_version", lambda name: version)
    assert bench.main([]) == 1
    assert cure in capsys.readouterr().err
