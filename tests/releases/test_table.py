"""The table's answers for the installed release."""

import pytest
import vllm

from lmcache_ascend.integration.vllm.compat.releases import (
    RELEASES,
    capabilities,
    installed_release,
)
from lmcache_ascend.testing.rig import FULL, STATE, WINDOW, Caches
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import LONG, each, needs, warm
from tests.releases.schedulers import ALL

pytestmark = pytest.mark.slow

IS_KNOWN = vllm.__version__.partition("+")[0] in {row.version for row in RELEASES}


def test_a_release_is_taken_for_the_last_known_one_up_to_it():
    assert installed_release() is [row for row in RELEASES if since(row.version)][-1]


def test_the_log_says_whether_the_release_is_tested(start, log):
    start()
    (line,) = [line for line in log if vllm.__version__.partition("+")[0] in line]
    assert ("untested" not in line) == IS_KNOWN


@each(ALL)
def test_the_mode_of_each_scheduler(start, scheduler):
    config = start(scheduler).vllm_config
    config.cache_config.enable_prefix_caching = False
    one, several = capabilities(config, [FULL]), capabilities(config, [FULL, WINDOW])
    mishandles_parking = scheduler.name in ("BalanceScheduler", "SchedulerDynamicBatch")
    is_async = since("0.23") or (since("0.18") and not mishandles_parking)
    assert one.load == ("async" if is_async else "sync")
    is_async &= since("0.23") or "Recompute" not in scheduler.name
    assert several.load == ("async" if is_async else "sync")
    assert one.defers_lookup == (since("0.11") and scheduler.name != "AscendScheduler")
    channels = one.failure_channel, several.failure_channel
    if since("0.30"):
        assert channels == ("request_ids", "request_ids")
    else:
        assert channels == ("block_ids" if since("0.18") else "none", "none")


@needs("0.18", "a connector for several groups")
@pytest.mark.skipif(since("0.23"), reason="these resume recurrent state")
def test_recurrent_state_is_served_uncached_where_a_hit_would_stop_the_engine(start, log):
    rig = start(caches=Caches([FULL, STATE]), disable_hybrid_kv_cache_manager=False)
    assert warm(rig).generate(LONG, 2).restored == 0
    assert any(line.startswith("WARNING") and "0.23.0 or later" in line for line in log)
