"""One frozen record of the settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


class SettingsError(ValueError):
    """A setting is wrong. The only error of ours that may stop start-up."""


@dataclass(frozen=True)
class Settings:
    chunk_size: int = 256
    max_local_cpu_size: float = 5.0  # GiB per worker
    local_cpu: bool = True
    local_disk: str | None = None
    max_local_disk_size: float = 0.0  # GiB for the whole directory
    remote_url: str | None = None
    l2_adapters: tuple[Mapping[str, Any], ...] = ()  # LMCache's own adapter specs
    save_decode_cache: bool = True
    store: str = "default"  # LMCACHE_ASCEND_STORE
    store_dir: str | None = None  # LMCACHE_ASCEND_STORE_DIR: holds one socket directory per name
    lookup_timeout: float = 1.0  # seconds that a request may wait for the host store
    tier_timeout: float = 2.0  # further seconds that it may wait for lower tiers
    consumer_saves: bool = False
    route: str = "auto"  # auto, direct, staged or bounce
    copier: str = "auto"  # auto, kernel or torch
    weights_id: str | None = None
    strict: bool = False  # a bug of ours raises, and does not just switch caching off


def load_settings(
    extra_config: Mapping[str, Any] | None = None, environ: Mapping[str, str] | None = None
) -> Settings:
    environ = os.environ if environ is None else environ
    return Settings(
        chunk_size=int(environ.get("LMCACHE_CHUNK_SIZE", 256)),
        max_local_cpu_size=float(environ.get("LMCACHE_MAX_LOCAL_CPU_SIZE", 5)),
        store=environ.get("LMCACHE_ASCEND_STORE", "default"),
        store_dir=environ.get("LMCACHE_ASCEND_STORE_DIR"),
        route=environ.get("LMCACHE_ASCEND_ROUTE", "auto"),
        copier=environ.get("LMCACHE_ASCEND_COPIER", "auto"),
        strict=environ.get("LMCACHE_ASCEND_STRICT") == "1",
    )
