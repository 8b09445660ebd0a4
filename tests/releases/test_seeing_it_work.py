"""What an operator can see: why there are no hits."""

import pytest

from lmcache_ascend.cli import status
from lmcache_ascend.testing.rig import Caches, prompt
from tests.releases.helpers import HIT, LONG, eventually, needs, warm

pytestmark = pytest.mark.slow


def assert_status_says(store, words):
    eventually(lambda: any(words in line for line in status.findings(store.status())))


def unsupported(vllm_config):
    caches = Caches()(vllm_config)
    layer = max(caches.tensors)
    caches.tensors[layer] = tuple(part[..., ::2] for part in caches.tensors[layer])
    return caches


@needs("0.18", "the handshake that brings a worker's problem to `status`")
def test_five_ways_of_getting_no_hits_can_each_be_read_off(private_store, start, log, tmp_path):
    (tmp_path / "file").touch()
    environ = private_store.env | {
        "LMCACHE_MAX_LOCAL_CPU_SIZE": "4MB",
        "LMCACHE_LOCAL_DISK": str(tmp_path / "file/kv"),
        "LMCACHE_MAX_LOCAL_DISK_SIZE": "1",
    }
    rig = start(environ=environ)

    assert warm(rig, prompt(100)).generate(prompt(100)).restored == 0
    assert_status_says(private_store, "shorter than a chunk")

    assert_status_says(private_store, "The disk tier is out of use")
    eventually(lambda: rig.generate(prompt(6)) and any("its disk tier" in line for line in log))

    warm(rig)
    assert start(environ=environ, tensor_parallel_size=2).generate(LONG).restored == 0
    assert_status_says(private_store, "cache layout differs")

    first = prompt(4000, seed=1)
    warm(rig, first)
    (shape,) = rig.workers[0].connector.worker._shard.groups
    for seed in range(2, 3 + (4 << 20) // (15 * shape.object_bytes(0))):  # 15 chunks each
        warm(rig, prompt(4000, seed=seed))
    for _ in range(3):
        assert rig.generate(first, kv_transfer_params={"lmcache.skip_save": True}).restored == 0
        rig.forget()
    assert_status_says(private_store, "the pool is too small")

    assert start(environ=environ, caches=unsupported).generate(LONG).restored == 0
    assert any("KV caching is off" in line and "not dense" in line for line in log)
    assert_status_says(private_store, "not dense")


def test_nothing_is_logged_for_each_request(start, log):
    rig = start()
    del log[:]
    assert warm(rig).generate(LONG).restored == HIT
    assert log == []


@pytest.mark.parametrize(
    ("setting", "value", "restored"),
    [
        ("LMCACHE_FORCE_SKIP_SAVE", "true", 0),
        ("LMCACHE_MIN_RETRIEVE_TOKENS", "1025", 0),
        ("LMCACHE_MIN_RETRIEVE_TOKENS", "1024", 1024),
        ("LMCACHE_SAVE_DECODE_CACHE", "false", 768),
        ("LMCACHE_CHUNK_SIZE", "384", 768),
    ],
)
def test_lmcaches_usual_settings_keep_their_meaning(start, setting, value, restored):
    rig = start(environ={setting: value})
    first = rig.generate(LONG, 30)
    rig.forget()
    assert rig.generate(first.prompt + first.output).restored == restored
