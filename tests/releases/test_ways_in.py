"""The benchmark of the three ways in, which stops unless each restores exactly and hits."""

import json
import subprocess
import sys

import pytest

from lmcache_ascend.testing.rig.compat import since
from tests.bench.test_command import COMMAND

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not since("0.23") or since("0.30"), reason="all three ways run on 0.23"),
]


def test_each_cost_is_measured_beside_both_of_lmcaches_ways():
    command = [sys.executable, "-c", COMMAND, "bench", "--json", "--quick", "--only", "ways_in"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    others = [result["name"].rpartition("beside ")[2] for result in report["results"]]
    assert others == ["LMCacheAscendEngineConnector", "lmcache server"] * 3
    assert all(result["ours"] > 0 and result["ratio"] > 0 for result in report["results"])
    assert report["notes"] == []
