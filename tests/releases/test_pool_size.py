"""The pool beside the device's cache: the warning at start, and `auto`."""

import re
from contextlib import closing

import pytest

from lmcache_ascend.testing.rig import DEEPSEEK, Caches, Rig
from lmcache_ascend.testing.rig.compat import since
from lmcache_ascend.testing.store import PrivateStore
from tests.releases.helpers import HIT, LONG, warm
from tests.releases.schedulers import DEFAULT

pytestmark = pytest.mark.slow

BLOCK_BYTES = 128 * 576 * 2  # of one MLA layer
POOL_BLOCKS = 2**27 // BLOCK_BYTES


def latent(num_blocks, **options):
    caches = Caches(num_blocks=num_blocks, layers=1)
    return {"model": DEEPSEEK, "caches": caches, "check_kv": False, **options}


def warnings(log):
    return [line for line in log if "is small beside" in line]


def test_a_pool_that_only_repeats_the_device_gets_one_warning_with_the_size_to_set(start, log):
    lru = {"LMCACHE_ASCEND_EVICTION_POLICY": "lru"}
    start(**latent(POOL_BLOCKS, tensor_parallel_size=2, environ=lru))
    assert not warnings(log)  # the two ranks hold the same bytes
    start(**latent(1000, tensor_parallel_size=2, environ=lru))
    (line,) = warnings(log)
    assert re.search(r"0.125 GiB .* 0.1373 GiB .*LMCACHE_MAX_LOCAL_CPU_SIZE=0.14 ", line)


def test_a_pool_that_adds_to_the_device_gets_none(start, log):
    start(**latent(1000))
    assert bool(warnings(log)) != since("0.22")


@pytest.mark.parametrize(("engines", "size"), [(1, "1.1"), (2, "0.55")])
def test_a_pool_under_a_quarter_of_the_devices_gets_one_all_the_same(start, log, engines, size):
    start(**latent(4000 // engines, data_parallel_size=engines))
    (line,) = warnings(log)
    assert re.search(rf"0.5493 GiB .*_SIZE={size} or more for each of the {engines} worker", line)
    assert ("adds few hits" in line) == (engines > 1 or since("0.22"))


def test_auto_sizes_the_pool_from_the_device_and_joins_a_store_of_any_size(npu, log, monkeypatch):
    def rig(num_blocks, **options):
        return Rig(**DEFAULT.options(monkeypatch, latent(num_blocks, environ=environ, **options)))

    with closing(PrivateStore()) as store:
        environ = store.env | {
            "LMCACHE_MAX_LOCAL_CPU_SIZE": "auto",
            "LMCACHE_ASCEND_LOOKUP_TIMEOUT": "20",
        }
        with rig(32, tensor_parallel_size=2) as first, rig(64) as second:
            warm(first)
            assert second.generate(LONG).restored == HIT
            assert store.status().tiers[0].limit_bytes == 4 * 32 * BLOCK_BYTES
    assert not warnings(log) and not any("stays at" in line for line in log)
