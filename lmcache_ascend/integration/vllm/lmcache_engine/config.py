"""Reads LMCache's configuration with LMCache's own code, and fits it to this engine."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from lmcache.inprocess.v1.config import LMCacheEngineConfig, load_engine_config_with_overrides
from lmcache.inprocess.v1.config_base import apply_remote_configs, fetch_remote_config
from lmcache.inprocess.v1.storage_backend.connector import ConnectorManager

from lmcache_ascend.config import Settings, SettingsError, sources
from lmcache_ascend.config.load import pick_settings
from lmcache_ascend.core.groups import Retention
from lmcache_ascend.integration.vllm import names
from lmcache_ascend.integration.vllm.compat.config import hosts_per_engine, world_size
from lmcache_ascend.integration.vllm.setup import Setup

# The settings of ours that apply. LMCache reads all the others, or has no use for them.
_OUR_SETTINGS = (
    "copier",
    "copy_cores",
    "weights_id",
    "strict",
    "prefill_only",
    "consumer_saves",
    "force_skip_save",
)
# These limit what users' KV may do, so nobody must believe that they hold here.
_STORES_LIMITS = "max_age", "tenant_quota", "max_pinned"
_READ_HERE = (*_OUR_SETTINGS, *_STORES_LIMITS, "max_tokens_per_load")  # LMCache would warn of these
_REFUSED = {
    "enable_blending": "blending changes answers",
    "enable_pd": "put a transfer connector beside this one, under MultiConnector",
}
# These are put back to LMCache's defaults, for these reasons.
_IGNORED = {
    "use_layerwise": "whole chunks are copied",
    "save_unfull_chunk": "only whole chunks are saved",
    "enable_scheduler_bypass_lookup": "each rank must fetch a hit before it is offered",
    "external_lookup_client": "each rank must fetch a hit before it is offered",
    "lookup_server_worker_ids": "each rank must fetch a hit before it is offered",
}


def our_settings(extra_config: Mapping[str, Any]) -> Settings:
    return pick_settings(_OUR_SETTINGS, extra_config)


def read_config(extra_config: Mapping[str, Any]) -> tuple[LMCacheEngineConfig, Settings]:
    """LMCache's configuration, and the settings that follow from it. Raises SettingsError."""
    settings = our_settings(extra_config)
    try:
        config = _load(extra_config)
    except Exception as error:  # LMCache checks some values with `assert`
        file = os.environ.get(sources.FILE_VARIABLE)
        raise SettingsError(
            f"LMCache refuses its configuration{f' ({file})' if file else ''}: {error!r}"
        ) from error
    _check(config)
    return config, dataclasses.replace(
        settings,
        chunk_size=config.chunk_size,
        save_decode_cache=config.save_decode_cache,
        min_retrieve_tokens=config.min_retrieve_tokens,
        blocking_loads=True,
        notes=(*_reset_ignored(config), *_ignored_limits(extra_config)),
    )


def fit_to_engine(config: LMCacheEngineConfig, setup: Setup) -> None:
    """Changes `config` in the same way in every process. Raises SettingsError for other engines."""
    if [group.retention for group in setup.chunking.groups] != [Retention.ALL]:
        raise needs_default_connector(
            "its cache has sliding windows, recurrent state or several groups of blocks"
        )
    config.chunk_size = setup.chunking.tokens
    # LMCache's default for MLA is True, which puts a broadcast into the model's step.
    first_rank_only = bool(
        config.get_extra_config_value("save_only_first_rank", False)
        and setup.vllm_config.model_config.use_mla
    )
    if hosts_per_engine(setup.vllm_config) > 1 and not first_rank_only:
        raise needs_default_connector("its ranks span hosts, which LMCache's lookups cannot")
    config.extra_config = {**(config.extra_config or {}), "save_only_first_rank": first_rank_only}
    ranks = 1 if first_rank_only else world_size(setup.vllm_config)
    config.lookup_server_worker_ids = list(range(ranks))
    # A lookup includes the fetch, for which LMCache has a limit of its own.
    if not config.enable_async_loading:
        config.lookup_timeout_ms += int(1000 * config.blocking_timeout_secs)


def needs_default_connector(reason: str) -> SettingsError:
    return SettingsError(
        f"{names.ENGINE_NAME} cannot serve this model: {reason}. "
        f'Use the default connector: set "kv_connector" to "{names.NAME}".'
    )


def launch_line_value(extra_config: Mapping[str, Any], name: str) -> int:
    """A count of tokens that LMCache takes from the launch line alone, or 0."""
    value = {entry.key: entry.value for entry in sources.read(extra_config, {})}.get(name, 0)
    if not str(value).isdecimal():
        raise SettingsError(f"{name} is {value!r:.40}. It must be a number of tokens.")
    return int(str(value))


def _load(extra_config: Mapping[str, Any]) -> LMCacheEngineConfig:
    overrides = {
        entry.name: entry.value
        for entry in sources.read(extra_config, {})
        if entry.key.startswith("lmcache.") or entry.key == "save_decode_cache"  # AscendStore's
        if entry.name not in _READ_HERE
    }
    config = load_engine_config_with_overrides(overrides=overrides)
    url = config.remote_config_url
    if url and (answer := fetch_remote_config(url, config.app_id, config)):
        config = apply_remote_configs(config, answer)
    return config


def _check(config: LMCacheEngineConfig) -> None:
    for name, reason in _REFUSED.items():
        if getattr(config, name):
            raise SettingsError(f"Remove {name}, which is not supported: {reason}.")
    if config.remote_serde not in (None, "naive"):
        raise SettingsError("Remove remote_serde, which is not supported: it changes answers.")
    for name, unit in ("chunk_size", "tokens"), ("max_local_cpu_size", "GiB"):
        if not isinstance(value := getattr(config, name), int | float) or not value > 0:
            raise SettingsError(
                f"{name} must be a number of {unit} above 0, with no unit after it."
            )
    if url := config.remote_url:
        adapters = ConnectorManager(url, None, None, config).adapters
        if not any(adapter.can_parse(url) for adapter in adapters):
            scheme = url.partition("://")[0][:20] if "://" in url else ""
            raise SettingsError(f"LMCache has no backend for remote_url's scheme, '{scheme}://'.")


def _reset_ignored(config: LMCacheEngineConfig) -> Iterator[str]:
    if config.get_extra_config_value("force_store_wait", False):
        config.extra_config = config.extra_config | {"force_store_wait": False}
        yield "Ignoring force_store_wait: a save would wait for room that only a later step frees."
    for name, reason in _IGNORED.items():
        if value := getattr(config, name):
            setattr(config, name, False if value is True else None)
            yield f"Ignoring {name}: {reason}."


def _ignored_limits(extra_config: Mapping[str, Any]) -> Iterator[str]:
    given = {entry.name for entry in sources.read(extra_config, os.environ) if entry.value}
    for name in _STORES_LIMITS:
        if name in given:
            yield f'Ignoring {name}: it holds only if "kv_connector" is "{names.NAME}".'
