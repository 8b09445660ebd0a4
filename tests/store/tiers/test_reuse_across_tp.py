"""KV that is stored by head comes back from lower tiers, to engines of other TP sizes."""

from contextlib import closing

import pytest

from lmcache_ascend.testing.remotes import valkey as valkey
from lmcache_ascend.testing.store import PrivateStore

pytestmark = [pytest.mark.slow, pytest.mark.fake_npu]

SETTINGS = {
    "LMCACHE_ASCEND_REUSE_ACROSS_TP": "1",
    "LMCACHE_ASCEND_STRICT": "1",
    # A busy machine must not turn hits into misses.
    "LMCACHE_ASCEND_LOOKUP_TIMEOUT": "20",
    "LMCACHE_ASCEND_TIER_TIMEOUT": "20",
}


def test_four_ranks_save_and_two_and_eight_hit_with_empty_stores(npu, tmp_path, valkey):
    from lmcache_ascend.testing.rig import DENSE, Rig, prompt

    def serve(ranks, tiers, hit_tokens):
        options = {"model": DENSE | {"num_key_value_heads": 4}, "tensor_parallel_size": ranks}
        with (
            closing(PrivateStore()) as store,
            Rig(environ=store.env | SETTINGS | tiers, **options) as rig,
        ):
            assert rig.generate(prompt(1000), 3).restored == sum(hit_tokens.values())
            rig.settle()
            store.wait_until_idle()
            store.wait_for(lambda status: status.hit_tokens == hit_tokens, "the engine's counts")

    disk = {"LMCACHE_LOCAL_DISK": str(tmp_path / "kv"), "LMCACHE_MAX_LOCAL_DISK_SIZE": "1"}
    remote = {"LMCACHE_REMOTE_URL": valkey.url}
    serve(4, disk | remote, {})
    serve(2, disk, {"disk": 768})
    serve(8, remote, {"remote": 768})
