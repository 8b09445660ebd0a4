"""Keys that are not ours: LMCache's and the community plugin's, and other programs'."""

import json
from fnmatch import fnmatchcase

# What to say of a key, and the keys to say it of. The first match counts.
_UNSUPPORTED = {
    "Whole chunks are loaded and saved in the background instead": "use_layerwise",
    "CacheBlend is not supported; prefixes are cached": "enable_blending blend_*",
    "To share between hosts, set remote_url": (
        "enable_p2p p2p_* transfer_channel use_host_staging os_staging_bytes"
    ),
    "For prefill/decode, set kv_role and share a remote_url": (
        "enable_pd enable_xpyd enable_nixl pd_* nixl_*"
    ),
    "Use `lmcache-ascend status` and `clear`, and vLLM's /metrics": (
        "enable_controller controller_* instance_id worker_* lmcache_worker_* lmcache_instance_id "
        "distributed_url lookup_url internal_api_server_* run_script_api_enabled "
        "script_allowed_imports enable_chunk_statistics chunk_statistics_* hit_miss_ratio"
    ),
    "KV is stored as it is, never compressed": "remote_serde",
    "Use local_disk, or pass an LMCache adapter in l2_adapters": (
        "gds_* use_gds weka_path cufile_buffer_size maru_* storage_plugins remote_storage_plugins "
        "external_backends audit_actual_remote_url"
    ),
    "Engines share this host's own store; `lmcache-ascend store` runs it apart from them": (
        "mp.* mp_* mq_timeout server_url external_lookup_client lookup_server_worker_ids "
        "enable_scheduler_bypass_lookup offload_rpc_port rpc_port"
    ),
    "Every tier is written and read": "store_location retrieve_locations",
    "The least recently used chunk is evicted": "cache_policy",
    "Set lookup_timeout and tier_timeout, in seconds": "lookup_timeout_ms blocking_timeout_secs",
    "Only whole chunks are saved; a smaller chunk_size saves more of a prompt": (
        "save_unfull_chunk discard_partial_chunks skip_last_n_tokens"
    ),
    "Send lmcache.skip_save with requests that are not to be saved": "priority_limit",
    "Use vLLM's --kv-events-config": "enable_kv_events",
    "The pool sizes and places itself, within max_local_cpu_size": (
        "reserve_local_cpu_size local_cpu_use_hugepages numa_mode enable_lazy_memory_allocator "
        "lazy_memory_* first_rank_max_local_cpu_size"
    ),
    "It is not needed": (
        "enable_async_loading store_async store_async_max_queue_size save_only_first_rank "
        "pre_caching_hash_algorithm local_disk_path_sharding py_enable_gc use_gpu_connector_v3 "
        "use_experimental use_native"
    ),
    "Set VLLM_LOGGING_LEVEL": "log_level",
    "There is no such feature": (
        "runtime_plugin_locations plugin_locations remote_config_url app_id ec_* "
        "enable_hidden_state_cache max_hidden_state_cpu_size hidden_state*"
    ),
}
# Values that ask for what happens anyway.
_USUAL = {"remote_serde": "naive", "cache_policy": "lru", "discard_partial_chunks": "true"}
_OFF = ("", "false", "0", "no", "off", "none", "null", "[]", "{}")

# Ignoring one of these would turn a prefill/decode pair into two engines that both prefill.
PREFILL_DECODE_SWITCHES = ("enable_pd", "enable_xpyd", "enable_nixl")

# Variables that LMCache or another part of this package reads, or that Kubernetes sets for a
# service whose name starts with "lmcache".
_OTHER_VARIABLES = (
    "config_file kernel_library track_usage usage_track_* disable_banner device_backend "
    "aerospike_* resp_* port port_* *_port *_port_[0-9]* service_* *_service_*"
)
# Keys that vLLM, vllm-ascend or a transfer connector reads from the same launch line.
_OTHER_LAUNCH_KEYS = (
    "connectors prefill decode backend use_ascend_direct transfer_mode lookup_rpc_port "
    "mooncake_rpc_port load_async consumer_is_to_* store_threshold cpu_bytes_to_use block_size "
    "spec_name spec_module_path root_dir shared_storage_path"
)


def names() -> list[str]:
    """The keys that a misspelt one may have been meant as."""
    return [key for keys in _UNSUPPORTED.values() for key in keys.split() if "*" not in key]


def advice(name: str) -> str | None:
    return next((text for text, keys in _UNSUPPORTED.items() if _is_among(name, keys)), None)


def asks_for_something(name: str, value: object) -> bool:
    word = str(value).strip().lower() if not isinstance(value, list | dict) or not value else "yes"
    return word != _USUAL[name] if name in _USUAL else word not in _OFF


def is_others_variable(name: str) -> bool:
    return _is_among(name, _OTHER_VARIABLES)


def is_others_launch_key(name: str) -> bool:
    return _is_among(name, _OTHER_LAUNCH_KEYS)


def prefill_decode_launch_line(is_decode: bool) -> str:
    line = {
        "kv_connector": "LMCacheAscendConnectorV1Dynamic",
        "kv_role": "kv_consumer" if is_decode else "kv_producer",
        "kv_connector_module_path": "lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1",
        "kv_connector_extra_config": {"remote_url": "valkey://HOST:6379"},
    }
    return f"--kv-transfer-config '{json.dumps(line, separators=(',', ':'))}'"


def _is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
