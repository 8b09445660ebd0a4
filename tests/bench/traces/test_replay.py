"""The replay's modules import vLLM, so each test imports what it needs."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from lmcache_ascend.bench.traces import report
from lmcache_ascend.bench.traces.sizes import Sizes
from lmcache_ascend.bench.traces.workload import make_trace
from lmcache_ascend.cli import bench
from tests.bench.test_command import COMMAND
from tests.bench.traces.helpers import BLOCK, trace_of


@pytest.mark.slow
def test_hits_and_steps_of_an_engine(npu):
    from lmcache_ascend.bench.traces import replay

    trace, sizes = trace_of("abcd", "xy", "abcd", outputs=12), Sizes(9, 5)
    assert replay.with_no_connector(trace, sizes, replay.Load()) == (2 * BLOCK, 3)
    assert replay.with_ours(trace, sizes, replay.Load(decodes=True), "lru") == (4 * BLOCK, 9)
    together = replay.Load(concurrency=3)
    assert replay.with_no_connector(trace, Sizes(9, 20), together) == (4 * BLOCK, 1)


@pytest.mark.slow
def test_64_requests_at_a_time_keep_the_hits_of_one_at_a_time(npu):
    from lmcache_ascend.bench.traces import replay

    trace, sizes = make_trace(400), Sizes(600, 200)
    alone = replay.with_ours(trace, sizes, replay.Load(), "auto").hit_tokens
    together = replay.with_ours(trace, sizes, replay.Load(concurrency=64), "auto").hit_tokens
    plain = replay.with_no_connector(trace, sizes, replay.Load(concurrency=64)).hit_tokens
    assert together >= 0.95 * alone > plain


@pytest.mark.slow
def test_the_sweep_agrees_with_every_engine_and_no_cache_beats_the_bound(tmp_path):
    options = "--json --quick --trace --requests 120 --pool 20% --pools 1% 50k --plot plot.svg"
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, "bench", *options.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr + done.stdout
    found = json.loads(done.stdout)
    *baselines, ours = checks = found["replay"]["checks"]
    assert len(checks) == 5 and ours["agrees"]
    assert [c["name"] for c in baselines if c["engine_hit_tokens"] != c["sweep_hit_tokens"]] == []
    assert ours["engine_hit_tokens"] > baselines[0]["engine_hit_tokens"] > 0
    for point in found["sweep"]["points"]:
        *caches, bound = [score["hit_tokens"] for score in point["scores"]]
        assert caches[0] == min(caches) < max(caches) < bound
    labels = {each.text for each in ElementTree.parse(tmp_path / "plot.svg").iter()}
    assert labels >= {"50k", "lmcache-ascend, lru", report.BELADY}


def test_the_text_flags_a_disagreement():
    trace = trace_of("abcd", "abcd")
    scores = [report.Score.of("ours", trace, 3 * BLOCK, 2), report.Score.of("theirs", trace, 0, 5)]
    checks = [report.Check.of(name, trace, 1536, hits) for name, hits in (("a", 1536), ("b", 0))]
    point = report.Point.of("5%", trace, Sizes(8, 4), scores)
    replay = report.Replay(report.Summary.of(trace), 1, False, point, "theirs", checks)
    text = " ".join(report.describe_replay(replay).split())
    assert "ours 35.8% 512 0.250 2 theirs 0.0% 2,048 1.000 5" in text
    assert "2 of the prompts are longer" in text
    assert "agrees for a: 1,536 hit, the engine 1,536. THE SWEEP DISAGREES for b: 0 hit" in text


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--pool 1%", "--pool needs --trace"),
        ("--only sweep", "needs --trace"),
        ("--trace --only miss", "does not go with --trace"),
        ("--trace --disk 10%", "needs --only curve"),
        ("--trace --pool 5GB", "not a size"),
        ("--trace --pools pool/2", "only --device"),
        ("--trace --concurrency 0", "from 1"),
        ("--trace --policy mru", "is unknown"),
    ],
)
def test_a_wrong_option_is_refused(capsys, options, cause):
    with pytest.raises(SystemExit, match="2"):
        bench.main(options.split())
    assert cause in capsys.readouterr().err


def test_a_bad_trace_stops_the_command(tmp_path, capsys):
    (tmp_path / "trace").write_text("{}")
    assert bench.main(["--trace", str(tmp_path / "trace")]) == 1
    assert "line 1: Object missing required field" in capsys.readouterr().err
