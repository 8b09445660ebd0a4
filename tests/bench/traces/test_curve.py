import json
import subprocess
import sys

import pytest

from lmcache_ascend.bench.traces import report
from lmcache_ascend.bench.traces.curve import predictions
from lmcache_ascend.bench.traces.sizes import Sizes
from lmcache_ascend.bench.traces.workload import make_trace
from tests.bench.test_command import COMMAND
from tests.bench.traces.helpers import trace_of


@pytest.mark.parametrize(
    "sizes, policy, engines, points",
    [
        (Sizes(200, 100), "auto", 1, 3),  # exclusive, on a device that a few prompts fill
        (Sizes(200, 100), "auto", 2, 2),
        (Sizes(200, 100), "lru", 1, 2),
        pytest.param(Sizes(200, 100, disk=300), "lru", 2, 2, marks=pytest.mark.slow),
    ],
)
def test_predictions_are_near_the_runs(sizes, policy, engines, points):
    found = list(predictions(make_trace(400), sizes, policy, engines))
    assert len(found) == (10 if sizes.disk else 5)
    assert found[-1].measured_hit_rate > found[-5].measured_hit_rate + 0.1
    assert [each for each in found if abs(each.error_points) > points] == []
    assert all(each.error_points == 0 for each in found if each.factor == 1)


def describe(trace, found):
    check = report.CurveCheck.of(trace, 1, Sizes(8, 4, 16), list(found))
    return " ".join(report.describe_curve(check).split())


def test_the_text_flags_a_miss():
    text = describe(trace_of("ab"), [report.Prediction("lru", "disk", 0.5, 0.1, 0.125)])
    assert "the disk 8,192" in text
    assert "lru, 0.5 times the disk 10.0% 12.5% -2.5" in text and "MISSED" in text


def test_a_short_trace_has_no_curve():
    trace = trace_of("ab", "ab")
    assert "too short" in describe(trace, predictions(trace, Sizes(8, 4), "lru"))


@pytest.mark.slow
def test_the_command(tmp_path):
    lines = [{"input_length": 1100, "hash_ids": [n % 20, 0]} for n in range(200)]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    options = "--json --trace trace --only curve --pool 20% --disk 60% --device 2k --policy lru"
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, "bench", *options.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr + done.stdout
    found = json.loads(done.stdout)
    assert found["replay"] is found["sweep"] is None
    *_, largest = points = found["curve"]["predictions"]
    assert [point["medium"] for point in points] == ["memory"] * 5 + ["disk"] * 5
    assert largest["predicted_hit_rate"] == pytest.approx(largest["measured_hit_rate"]) == 0.72
