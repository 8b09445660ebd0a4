"""A burst of prompts that are all on disk, with default settings, on each release."""

from contextlib import closing

import pytest

from lmcache_ascend.testing.rig import FULL, OURS, STATE, WINDOW, Caches, Rig, prompt
from lmcache_ascend.testing.rig.compat import since
from lmcache_ascend.testing.store import PrivateStore
from tests.releases.schedulers import DEFAULT

pytestmark = pytest.mark.slow

KINDS = {"dense": [FULL]}
if since("0.18"):
    KINDS["window"] = [FULL, WINDOW]
if since("0.23"):
    KINDS["recurrent"] = [FULL, STATE]
COUNT, WHOLE = 200, 512


def engine(store, kind, folders, monkeypatch):
    environ = store.env | {
        "LMCACHE_LOCAL_DISK": ",".join(map(str, folders)),
        "LMCACHE_MAX_LOCAL_DISK_SIZE": "4",
        "LMCACHE_ASCEND_LOOKUP_TIMEOUT": "20",  # a busy machine must not turn hits into misses
        "LMCACHE_ASCEND_STRICT": "1",
    }
    options = {
        "connector": OURS | {"kv_role": "kv_producer" if since("0.30") else "kv_both"},
        "caches": Caches(KINDS[kind], 20 * len(KINDS[kind]), layers=1),
        "environ": environ,
    }
    if kind != "dense":
        options["disable_hybrid_kv_cache_manager"] = False
    return Rig(**DEFAULT.options(monkeypatch, options))


@pytest.mark.parametrize("kind", KINDS)
def test_200_stored_prompts_at_once_with_a_pool_for_a_sixth_of_them(
    kind, npu, tmp_path, monkeypatch
):
    prompts, folders = (
        [prompt(WHOLE + 20, seed) for seed in range(COUNT)],
        [tmp_path / "a", tmp_path / "b"],
    )
    with closing(PrivateStore(0.5)) as store, engine(store, kind, folders, monkeypatch) as rig:
        for tokens in prompts:
            rig.generate(tokens)
            rig.settle()
        status = store.wait_until_idle()
    assert status.counts.keys() == {"lookups", "saved_objects"}
    sizes = [tier.used_bytes for tier in status.tiers[1:]]
    assert min(sizes) > 0.4 * sum(sizes)

    with (
        closing(PrivateStore(status.tiers[0].used_bytes / 6 / 2**30)) as store,
        engine(store, kind, folders, monkeypatch) as rig,
    ):
        burst = [rig.add(tokens, 4) for tokens in prompts]
        rig.run(timeout=300)
        assert all(request.answered for request in burst)
        assert [request.restored for request in burst] == [WHOLE] * COUNT
