"""The keys of vllm-ascend's AscendStoreConnector, which a launch line may keep."""

from lmcache_ascend.config.sources import LAUNCH_LINE, Entry
from lmcache_ascend.config.values import is_true

# Advice, and the keys that get it, as in `foreign.py`.
UNSUPPORTED = {
    "For Mooncake Store, set remote_url to mooncakestore://. Memcache and Yuanrong have no tier": (
        "backend"
    ),
    "To load inside the step, set blocking_loads": "load_async",
    "Every request is looked up, except one that a transfer connector will bring": (
        "enable_lookup consumer_is_to_load"
    ),
    "To share a dense model's KV between TP sizes, set reuse_across_tp on every engine": (
        "prefill_tp_size decode_tp_size store_tp_size"
    ),
    "Engines share KV only with equal pipeline stages and context parallelism": (
        "prefill_pp_size prefill_pp_layer_partition prefill_?cp_size decode_?cp_size"
    ),
    "To keep a deployment's KV apart, give it its own weights_id": "cache_prefix",
    "It tunes a part of AscendStore that this connector does not have": (
        "lookup_rpc_port mooncake_rpc_port use_scheduler_lookup qos_priority store_lease_ttl_ms "
        "coalesce_prefix_reads shared_pool_prefetch parallel_prefix_group_lookup register_buffer "
        "layerwise_* h2d_stagger_us memcache_dp_init_barrier"
    ),
}
# These ask for what happens anyway, unless they are false.
USUALLY_ON = ("load_async", "enable_lookup", "consumer_is_to_load")


def settings_named_by(entry: Entry) -> tuple[str, ...]:
    """The entry's own name, or what it means to AscendStore.

    LMCache has `save_decode_cache` too, and there it does not make a consumer save. Its users write
    it in a variable, in the file or with a prefix, and AscendStore's never do.
    """
    if entry.source == LAUNCH_LINE and entry.key == "consumer_is_to_put":
        return ("consumer_saves",)
    if entry.source == LAUNCH_LINE and entry.key == "save_decode_cache" and is_true(entry.value):
        return entry.name, "consumer_saves"
    return (entry.name,)
