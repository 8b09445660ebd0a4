"""`PagedNpuConnector` under LMCache's own engine, with no vLLM."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lmcache_ascend.testing.store import wait_until
from tests.integration.lmcache.test_paged_cache import (
    BLOCK_SIZE,
    DENSE,
    MLA,
    on,
    random_layers,
    reference,
)

pytestmark = pytest.mark.slow

CHUNK = 2 * BLOCK_SIZE
TOKENS = list(range(2 * CHUNK + 5))
SOURCES, TARGETS = [9, 2, 3, 11, 5], [0, 7, 6, 1, 4]


def slots(block_ids):
    return [block * BLOCK_SIZE + n for block in block_ids for n in range(BLOCK_SIZE)][: len(TOKENS)]


@pytest.fixture
def start(npu, monkeypatch):
    monkeypatch.setenv("LMCACHE_TRACK_USAGE", "false")
    from lmcache.inprocess.v1.cache_engine import LMCacheEngineBuilder
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.metadata import LMCacheMetadata

    from lmcache_ascend.integration.lmcache.npu_connector import PagedNpuConnector

    def start(kv_caches, use_mla, dtype=None, **settings):
        connector = PagedNpuConnector(kv_caches, use_mla)
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=CHUNK, max_local_cpu_size=0.01, save_unfull_chunk=True, **settings
        )
        shape = connector.kv_shape(CHUNK)
        metadata = LMCacheMetadata("m", 1, 1, 0, 0, dtype or connector.dtype, shape, use_mla)
        engine = LMCacheEngineBuilder.get_or_create(
            "test", config, metadata, connector, lambda *_: None, lambda value, _: value
        )
        engine.post_init()
        return engine

    yield start
    LMCacheEngineBuilder.destroy("test")


@pytest.mark.parametrize("shapes", [DENSE, MLA], ids=["dense", "mla"])
def test_the_disk_gets_lmcaches_byte_order_from_a_device_that_lags(start, npu, tmp_path, shapes):
    layers = random_layers(shapes)
    disk = {"local_disk": str(tmp_path), "max_local_disk_size": 1, "local_cpu": False}
    engine = start(on(npu.device, layers), shapes is MLA, **disk)
    if npu.is_fake:
        npu.set(patience=2**40)  # nothing runs until the host waits for it
    engine.store(TOKENS, slot_mapping=torch.tensor(slots(SOURCES), device=npu.device))
    wait_until(lambda: engine.lookup(TOKENS) == len(TOKENS), "the disk", 30)
    entries = engine.storage_manager.storage_backends["LocalDiskBackend"].dict
    _, _, key = list(engine.token_database.process_tokens(TOKENS))[1]
    expected = reference(layers, shapes, SOURCES[2:4])
    assert Path(entries[key].path).read_bytes() == expected.view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("stacked", [False, True], ids=["pairs", "stacked"])
def test_a_retrieve_fills_the_caches_given_after_the_cached_tokens(start, npu, stacked):
    def registered(layers):
        return (
            [torch.stack(k_v).to(npu.device) for k_v in layers]
            if stacked
            else on(npu.device, layers)
        )

    sources, targets = random_layers(DENSE), random_layers(DENSE, seed=1)
    engine, on_device = start(registered(sources), False), registered(targets)
    assert engine.metadata.kv_shape == (3, 2, CHUNK, 2, 8)
    engine.store(TOKENS, slot_mapping=slots(SOURCES))
    options = {"kvcaches": on_device, "vllm_cached_tokens": 21}
    assert engine.retrieve(TOKENS, slot_mapping=slots(TARGETS), **options).all()
    for layers in zip(sources, targets, on_device, strict=True):
        for source, expected, found in zip(*layers, strict=True):
            expected.flatten(0, 1)[slots(TARGETS)[21:]] = source.flatten(0, 1)[slots(SOURCES)[21:]]
            assert torch.equal(found.cpu(), expected)


def test_wrong_arguments_are_named(start, npu):
    engine = start(on(npu.device, random_layers(MLA)), True, dtype=torch.float32)
    with pytest.raises(ValueError, match="slot_mapping is missing"):
        engine.store(TOKENS)
    with pytest.raises(ValueError, match="has 3 slots for 69 tokens"):
        engine.store(TOKENS, slot_mapping=[1, 2, 3])
    with pytest.raises(ValueError, match="kv_shape and dtype"):
        engine.store(TOKENS, slot_mapping=slots(SOURCES))


def test_the_example():
    example = Path(__file__).parents[3] / "examples/lmcache_engine.py"
    env = os.environ | {"LMCACHE_TRACK_USAGE": "false"}
    run = subprocess.run([sys.executable, example], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert (
        "Retrieved 512 tokens with the kernel copier.\nEqual to what was stored: True" in run.stdout
    )
