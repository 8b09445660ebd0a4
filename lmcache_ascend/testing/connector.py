"""For tests and the demo: the connector's launch line, and a look at it inside an `Engine`."""

from collections.abc import Iterator
from typing import Any

from lmcache_ascend.testing.engine import Engine

KV_TRANSFER_CONFIG = {
    "kv_connector": "LMCacheAscendConnectorV1Dynamic",
    "kv_role": "kv_producer",
    "kv_connector_module_path": "lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1",
}
ENGINE_CONNECTOR = KV_TRANSFER_CONFIG | {"kv_connector": "LMCacheAscendEngineConnector"}


def wipe_device_cache(engine: Engine) -> None:
    """Empties vLLM's prefix cache and overwrites its memory, so a later hit must be a load."""
    if not engine.reset_prefix_cache():
        raise RuntimeError("vLLM would not reset its prefix cache: some block is still held")
    engine.collective_rpc(overwrite_caches)


def copy_path(engine: Engine) -> tuple[str, str] | None:
    """The first rank's route and copier, or None if it does not cache."""
    return engine.collective_rpc(_copy_path)[0]


# What follows runs in a worker, given to `Engine.collective_rpc`.


def worker_side() -> Any:
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    connector = get_kv_transfer_group()
    children = getattr(connector, "_connectors", [connector])
    return next((child.worker for child in children if hasattr(child, "worker_start")), None)


def cache_tensors(worker: Any) -> Iterator[Any]:
    """Every tensor of the KV cache, as the model's layers hold them."""
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    pending = [getattr(layer, "kv_cache", None) for layer in layers]
    while pending:
        item = pending.pop(0)
        if isinstance(item, list | tuple):
            pending[:0] = item
        elif item is not None and item.numel():
            yield item


def overwrite_caches(worker: Any) -> None:
    import torch

    # This write is not vLLM's, so the connector would not know to order it behind a save.
    if side := worker_side():
        side.drain()
    for tensor in cache_tensors(worker):
        tensor.fill_(7)
    torch.npu.synchronize()


def _copy_path(worker: Any) -> tuple[str, str] | None:
    side = worker_side()
    return side and (str(side.npu.route), str(side.npu.copier))
