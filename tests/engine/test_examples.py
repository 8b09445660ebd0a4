"""The examples and the demo, run as a user would run them."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from lmcache_ascend.testing.process import LoggedProcess
from lmcache_ascend.testing.remotes import valkey  # noqa: F401
from lmcache_ascend.testing.store import wait_until
from tests.engine.helpers import CHUNK, PATIENT, ROOT, importing_env

pytestmark = pytest.mark.engine

SMALL = ["--", "--enforce-eager", "--max-model-len", "2048", "--max-num-seqs", "4"]
SMALL += ["--kv-cache-memory-bytes", str(64 << 20)]
SMALL += ["--max-num-batched-tokens", "2048"]  # the courier sends a prompt after one step


@pytest.fixture
def run(private_store, tmp_path):
    def output_of(*arguments):
        env = os.environ | PATIENT | importing_env() | {"LMCACHE_ASCEND_TIER_TIMEOUT": "60"}
        process = LoggedProcess([sys.executable, *map(str, arguments)], tmp_path / "out.log", env)
        try:
            wait_until(lambda: not process.is_running(), "the example to end", 850)
        finally:
            process.end(0)
        assert process.returncode == 0, process.read_log()
        return process.read_log()

    return output_of


def turns(output):
    """For prefill, decode, prefill and decode: the tokens loaded, and those of the prompt."""
    lines = re.findall(r"^(\w+): loaded (\d+) of (\d+) tokens", output, re.MULTILINE)
    assert [name for name, *_ in lines] == ["prefill", "decode"] * 2
    return [int(loaded) for _, loaded, _ in lines], [int(total) for *_, total in lines]


def whole(size, tokens):
    assert tokens > size
    return (tokens - 1) // size * size


def test_the_offline_demo(run):
    output = run(Path(sys.executable).with_name("lmcache-ascend"), "demo", "--offline")
    assert "Tokens restored:  2,048 of" in output
    assert re.search(r"Copy route: +\w+, kernel copier", output)
    assert len(output.splitlines()) < 20


def test_a_repeated_prompt_with_prefix_caching_off(run, tiny_model):
    output = run(ROOT / "examples/repeated_prompt.py", tiny_model("dense"))
    first, second = map(int, re.findall(r"^(?:first|second): (\d+) tokens", output, re.MULTILINE))
    assert first == 0 and second >= 4 * CHUNK


def test_prefill_and_decode_on_separate_stores_meet_in_valkey(run, tiny_model, valkey):  # noqa: F811
    example = ROOT / "examples/prefill_decode.py"
    loaded, totals = turns(run(example, tiny_model("dense"), "--remote-url", valkey.url, *SMALL))
    first, second = whole(CHUNK, totals[0]), whole(CHUNK, totals[2])
    assert loaded == [0, first, first, second]


def test_prefill_and_decode_beside_a_transfer_connector(run, tiny_model, tmp_path):
    courier = {"kv_connector": "Courier", "kv_connector_module_path": "tests.engine.courier"}
    roles = json.loads((ROOT / "examples/mooncake.json").read_text())
    beside = tmp_path / "courier.json"
    beside.write_text(json.dumps({role: config | courier for role, config in roles.items()}))
    example = ROOT / "examples/prefill_decode.py"
    loaded, totals = turns(run(example, tiny_model("dense"), "--beside", beside, *SMALL))
    assert loaded == [0, whole(128, totals[0]), whole(CHUNK, totals[0]), whole(128, totals[2])]
