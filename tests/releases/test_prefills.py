"""Launch lines on which upstream cannot prefill after a hit."""

from pathlib import Path

import pytest

from lmcache_ascend.integration.vllm.compat.releases import SCHEDULER_0_9_2, minor_version
from lmcache_ascend.integration.vllm.launch.prefills import FAULTS
from lmcache_ascend.testing.rig import DEEPSEEK, DENSE
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import HIT, LONG, warm

pytestmark = pytest.mark.slow

ASCEND = {"enabled": True} | ({} if since("0.11") else {"scheduler_cls": SCHEDULER_0_9_2})
CHUNKED = ASCEND | {"enable_chunked_prefill": True}
TORCHAIR = {"enabled": True}
# Torchair takes only some types of model.
NO_MLA = DENSE | {"model_type": "deepseek_v3", "kv_lora_rank": None}


def line(model, scheduler=None, torchair=None, **extra):
    extra |= {"ascend_scheduler_config": scheduler} if scheduler else {}
    extra |= {"torchair_graph_config": torchair} if torchair else {}
    return {"model": model, "enforce_eager": not torchair, "additional_config": extra}


# For each fault, a line that has it, and that line after the cure.
LINES = {
    "MLA under AscendScheduler": (line(DEEPSEEK, ASCEND), line(DEEPSEEK, CHUNKED)),
    "MLA without chunked prefill": (
        line(DEEPSEEK) | {"enable_chunked_prefill": False},
        line(DEEPSEEK) | {"enable_chunked_prefill": True},
    ),
    "torchair's NZ cache": (
        line(DEEPSEEK, torchair=TORCHAIR | {"enable_kv_nz": True}),
        line(DEEPSEEK, torchair=TORCHAIR),
    ),
    "torchair without MLA": (line(NO_MLA, ASCEND, TORCHAIR), line(NO_MLA, ASCEND)),
    "torchair without MLA or AscendScheduler": (
        line(NO_MLA, torchair=TORCHAIR),
        line(NO_MLA, ASCEND, TORCHAIR),
    ),
    "int8 cache": (line(DENSE, kv_cache_dtype="int8"), line(DENSE)),
}


@pytest.mark.parametrize(
    "fault", [fault for fault in FAULTS if minor_version() in fault.releases], ids=lambda f: f.name
)
def test_the_engine_serves_without_hits_and_the_cure_in_its_log_brings_them(start, log, fault):
    faulty, cured = LINES[fault.name]
    assert warm(start(**faulty)).generate(LONG).restored == 0
    assert any("caching is off" in entry and fault.cure in entry for entry in log)
    assert warm(start(**cured)).generate(LONG).restored == HIT


@pytest.mark.skipif(since("0.18"), reason="later releases have no torchair")
def test_a_hit_leaves_two_tokens_where_torchair_cannot_mix_decodes_with_prefills(start, log):
    rig = start(**line(DEEPSEEK, torchair=TORCHAIR))
    assert any("both a prefill and a decode" in entry for entry in log) != since("0.11")
    for length, restored in (HIT + 1, HIT if since("0.11") else HIT - 256), (HIT + 2, HIT):
        assert warm(rig).generate(LONG[:length]).restored == restored


def test_the_manual_has_a_row_for_each_fault():
    manual = (Path(__file__).parents[2] / "docs/releases.md").read_text()
    assert [fault.name for fault in FAULTS if f"\n| {fault.name} |" not in manual] == []
