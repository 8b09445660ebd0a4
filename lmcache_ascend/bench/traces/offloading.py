"""OffloadingConnector in the sweep: vLLM's real manager class, behind the model of the device."""

from collections.abc import Sequence

from vllm.v1.kv_offload.base import LookupResult, ReqContext, StoreTrigger, make_offload_key
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

from lmcache_ascend.bench.traces import sweep
from lmcache_ascend.bench.traces.prefix_cache import PrefixCache
from lmcache_ascend.bench.traces.sizes import Sizes
from lmcache_ascend.bench.traces.trace import Trace

# Its kv_connector_extra_config, by the name of the baseline.
SETTINGS: dict[str, dict[str, object]] = {
    "OffloadingConnector, lru": {"eviction_policy": "lru"},
    "OffloadingConnector, arc": {"eviction_policy": "arc"},
    "OffloadingConnector, store_threshold=2": {"eviction_policy": "lru", "store_threshold": 2},
}


def hit_tokens(trace: Trace, sizes: Sizes, name: str, engines: int = 1, seed: int = 0) -> int:
    """As `sweep.hit_tokens`. Its engines cannot share a pool, so each gets an equal part."""
    policy, threshold = SETTINGS[name]["eviction_policy"], SETTINGS[name].get("store_threshold", 0)
    managers = [
        CPUOffloadingManager(sizes.pool // engines, policy, store_threshold=threshold)
        for _ in range(engines)
    ]
    serves = [_Engine(PrefixCache(sizes.device), manager).serve for manager in managers]
    return sweep.route(trace, sizes, serves, seed)


class _Engine:
    """Calls the manager as OffloadingConnector's scheduler side does."""

    def __init__(self, device: PrefixCache, manager: CPUOffloadingManager) -> None:
        self._device, self._manager = device, manager

    def serve(self, blocks: Sequence[int]) -> int:
        manager, request = self._manager, ReqContext("request")
        keys = [make_offload_key(block.to_bytes(8, "little"), 0) for block in blocks]
        for position, key in enumerate(keys, 1):
            request.set_offload_key_position(key, position)
        manager.on_new_request(request)
        hit = local = self._device.take_hit(blocks)
        while hit < len(keys) and manager.lookup(keys[hit], request) is LookupResult.HIT:
            hit += 1
        offered = 0  # after a load it offers only what is computed; otherwise the whole prompt
        if hit > local:
            manager.prepare_load(keys[local:hit], request)
            manager.complete_load(keys[local:hit], request)
            offered = hit
        trigger = StoreTrigger.ON_COMPUTE
        for _, end in sweep.steps(hit, len(blocks)):
            if new_keys := keys[offered:end]:
                output = manager.prepare_store(new_keys, request, trigger=trigger)
                if output is not None:
                    manager.complete_store(output.keys_to_store, request, trigger=trigger)
                    offered += len(new_keys) - len(output.keys_to_retry)
        manager.on_request_finished(request)
        manager.get_stats()  # or its histograms would keep a sample of every chunk
        self._device.compute(blocks)
        return hit
