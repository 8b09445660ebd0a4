"""One frozen record of the settings, from the launch line, `LMCACHE_*` and the YAML file."""

from lmcache_ascend.config.load import load_settings
from lmcache_ascend.config.secrets import hide_secrets, redact
from lmcache_ascend.config.settings import Settings, SettingsError

__all__ = ["Settings", "SettingsError", "hide_secrets", "load_settings", "redact"]
