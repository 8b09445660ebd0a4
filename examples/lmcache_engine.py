"""Stores and retrieves a DeepSeek-shaped KV cache through `LMCacheEngine`, with no vLLM.

python examples/lmcache_engine.py
lmcache-ascend simulate -- python examples/lmcache_engine.py    # with no NPU
"""

import torch
import torch_npu  # noqa: F401
from lmcache.inprocess.v1.cache_engine import LMCacheEngineBuilder
from lmcache.inprocess.v1.config import load_engine_config_with_overrides
from lmcache.inprocess.v1.metadata import LMCacheMetadata

from lmcache_ascend.integration.lmcache.npu_connector import PagedNpuConnector

LAYERS, BLOCKS, BLOCK_SIZE = 4, 16, 128
LATENT_WIDTH, ROPE_WIDTH = 512, 64


def slots_of(block_ids):
    return (torch.tensor(block_ids)[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()


def random_plane(width):
    return torch.randn(BLOCKS, BLOCK_SIZE, 1, width).to("npu", torch.bfloat16)


if __name__ == "__main__":
    torch.npu.set_device(0)
    kv_caches = [(random_plane(LATENT_WIDTH), random_plane(ROPE_WIDTH)) for _ in range(LAYERS)]
    connector = PagedNpuConnector(kv_caches, use_mla=True)

    config = load_engine_config_with_overrides(overrides={"max_local_cpu_size": 0.1})
    metadata = LMCacheMetadata(
        model_name="example",
        world_size=1,
        local_world_size=1,
        worker_id=0,
        local_worker_id=0,
        kv_dtype=connector.dtype,
        kv_shape=connector.kv_shape(config.chunk_size),
        use_mla=True,
        chunk_size=config.chunk_size,
    )
    # The last two broadcast between ranks, and there is only one.
    engine = LMCacheEngineBuilder.get_or_create(
        "example", config, metadata, connector, lambda *_: None, lambda value, _: value
    )
    engine.post_init()

    tokens, computed, free = list(range(512)), [3, 9, 4, 1], [12, 7, 15, 2]
    engine.store(tokens, slot_mapping=slots_of(computed))
    retrieved = engine.retrieve(tokens, slot_mapping=slots_of(free))
    LMCacheEngineBuilder.destroy("example")

    planes = [plane.cpu() for layer in kv_caches for plane in layer]
    is_equal = all(torch.equal(plane[free], plane[computed]) for plane in planes)
    print(f"Retrieved {retrieved.sum()} tokens with the {connector.copier} copier.")
    print(f"Equal to what was stored: {is_equal}")
