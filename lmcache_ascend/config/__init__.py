"""The settings, from the launch line, `LMCACHE_*` and the YAML file."""

from lmcache_ascend.config.load import load_settings
from lmcache_ascend.config.secrets import hide_secrets, redact
from lmcache_ascend.config.settings import EngineSettings, Settings, SettingsError, StoreSettings
from lmcache_ascend.config.values import is_true

__all__ = [
    "EngineSettings",
    "Settings",
    "SettingsError",
    "StoreSettings",
    "hide_secrets",
    "is_true",
    "load_settings",
    "redact",
]
