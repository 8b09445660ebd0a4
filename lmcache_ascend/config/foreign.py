"""What to say of keys that are no setting of ours: LMCache's, other programs' and misspelt ones."""

import difflib
import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from lmcache_ascend.config import ascend_store
from lmcache_ascend.config.classes import POLICIES
from lmcache_ascend.config.secrets import MAX_QUOTED, quoted
from lmcache_ascend.config.settings import FIELDS, SettingsError, variable
from lmcache_ascend.config.sources import ENVIRONMENT, LAUNCH_LINE, Entry
from lmcache_ascend.config.values import is_true
from lmcache_ascend.core.labels import Role

_ENGINE = 'LMCache\'s engine has this: set "kv_connector" to "LMCacheAscendEngineConnector"'

# Advice, and the keys of LMCache, the community plugin or AscendStore that get it. The first match
# counts.
_UNSUPPORTED = {
    "Whole chunks are loaded and saved in the background instead": "use_layerwise",
    "CacheBlend is not supported; prefixes are cached": "enable_blending blend_*",
    f"{_ENGINE}. Or, to share between hosts, set remote_url": (
        "enable_p2p p2p_* transfer_channel use_host_staging os_staging_bytes"
    ),
    "For prefill/decode, set kv_role and share a remote_url": (
        "enable_pd enable_xpyd enable_nixl pd_* nixl_*"
    ),
    f"{_ENGINE}. Or use `lmcache-ascend status` and `clear`, and vLLM's /metrics": (
        "enable_controller controller_* instance_id worker_* lmcache_worker_* lmcache_instance_id "
        "distributed_url lookup_url internal_api_server_* run_script_api_enabled "
        "script_allowed_imports enable_chunk_statistics chunk_statistics_* hit_miss_ratio"
    ),
    "Set compression to true, which is lossless": "remote_serde",
    "Use local_disk, an LMCache adapter in l2_adapters, or a class of your own in tiers": (
        "gds_* use_gds weka_path cufile_buffer_size"
    ),
    f"{_ENGINE}. Or use an LMCache adapter in l2_adapters, or a class of your own in tiers": (
        "maru_* storage_plugins remote_storage_plugins external_backends audit_actual_remote_url"
    ),
    _ENGINE: (
        "store_location retrieve_locations runtime_plugin_locations plugin_locations "
        "remote_config_url app_id"
    ),
    'To use an `lmcache server`, set "kv_connector" to "LMCacheMPConnector". This connector\'s '
    "engines share the host's own store": "mp mp.* mp_* mq_timeout server_url",
    "Engines share this host's own store; `lmcache-ascend store` runs it apart from them": (
        "external_lookup_client lookup_server_worker_ids enable_scheduler_bypass_lookup "
        "offload_rpc_port rpc_port"
    ),
    f"Set eviction_policy to one of {', '.join(POLICIES.built_in)}": "cache_policy eviction_policy",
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
        "ec_* enable_hidden_state_cache max_hidden_state_cpu_size hidden_state*"
    ),
    **ascend_store.UNSUPPORTED,
}
# Values that ask for what happens anyway.
_USUAL = {"remote_serde": "naive", "cache_policy": "lru", "discard_partial_chunks": "true"}

# Ignoring one of these would turn a prefill/decode pair into two engines that both prefill.
PREFILL_DECODE_SWITCHES = ("enable_pd", "enable_xpyd", "enable_nixl")
_CONNECTOR_MODULE = "lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1"

# Variables that LMCache or another part of this package reads, or that Kubernetes sets for a
# service whose name starts with "lmcache".
_OTHER_VARIABLES = (
    "config_file kernel_library track_usage usage_track_* disable_banner device_backend "
    "aerospike_* resp_* port port_* *_port *_port_[0-9]* service_* *_service_*"
)
# Keys that vLLM, vllm-ascend or a transfer connector reads from the same launch line.
_OTHER_LAUNCH_KEYS = (
    "connectors prefill decode use_ascend_direct transfer_mode store_threshold cpu_bytes_to_use "
    "block_size spec_name spec_module_path root_dir shared_storage_path"
)


def refuse_prefill_decode(entries: Mapping[str, Entry]) -> None:
    """Raises SettingsError, with the launch line to use, if LMCache's prefill/decode is on."""
    for name in PREFILL_DECODE_SWITCHES:
        if (entry := entries.get(name)) and _asks_for_something(entry):
            role = entries.get("pd_role") or entries.get("nixl_role")
            line = {
                "kv_connector": "LMCacheAscendConnectorV1Dynamic",
                "kv_role": Role.CONSUMER if role and role.value == "receiver" else Role.PRODUCER,
                "kv_connector_module_path": _CONNECTOR_MODULE,
                "kv_connector_extra_config": {"remote_url": "valkey://HOST:6379"},
            }
            raise SettingsError(
                f"{entry.key} in {entry.source} is not supported: prefill and decode engines meet "
                "in a remote tier, or through a transfer connector under MultiConnector. Remove "
                "it, and launch the prefill engine as kv_producer and the decode engine as "
                f"kv_consumer:\n--kv-transfer-config '{json.dumps(line, separators=(',', ':'))}'"
            )


def notes(entries: Mapping[str, Entry]) -> tuple[str, ...]:
    """One line for each unsupported feature that is asked for, then one for each unknown key."""
    by_advice: dict[str, list[Entry]] = {}
    unknown: list[str] = []
    for name, entry in entries.items():
        advice = next((text for text, keys in _UNSUPPORTED.items() if _is_among(name, keys)), None)
        if advice is None:
            unknown += _note_on_unknown(entry)
        elif _asks_for_something(entry):
            by_advice.setdefault(advice, []).append(entry)
    unsupported = [
        f"Ignoring {', '.join(quoted(entry.key) for entry in group)} ({group[0].source}): "
        f"not supported. {advice}."
        for advice, group in by_advice.items()
    ]
    return (*unsupported, *unknown)


def _note_on_unknown(entry: Entry) -> Iterator[str]:
    is_variable = entry.source == ENVIRONMENT
    # Without our prefix, a key on the launch line may be meant for anybody.
    is_shared = entry.source == LAUNCH_LINE and not entry.key.startswith("lmcache")
    others = _OTHER_VARIABLES if is_variable else _OTHER_LAUNCH_KEYS if is_shared else ""
    if _is_among(entry.name, others):
        return
    names = [key for keys in _UNSUPPORTED.values() for key in keys.split() if key.isidentifier()]
    names += [*FIELDS, "config_file"] if is_variable else FIELDS
    close = difflib.get_close_matches(entry.name[:MAX_QUOTED], names, 1, 0.8 if is_shared else 0.7)
    note = f"Ignoring {quoted(entry.key)} ({entry.source}): there is no such setting."
    if close:
        yield f"{note} Did you mean {variable(close[0]) if is_variable else close[0]}?"
    elif not is_shared:
        yield note


def _asks_for_something(entry: Entry) -> bool:
    value = entry.value
    word = "yes" if value and isinstance(value, list | dict) else str(value).strip().lower()
    if entry.name in ascend_store.USUALLY_ON:
        return not is_true(word)
    if entry.name in _USUAL:
        return word != _USUAL[entry.name]
    return is_true(word) and word not in ("none", "null", "[]", "{}")


def _is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
