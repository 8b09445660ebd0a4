"""One frozen record of the settings, from the launch line, `LMCACHE_*` and the YAML file."""

from lmcache_ascend.config.load import load_settings
from lmcache_ascend.config.settings import Settings, SettingsError
from lmcache_ascend.config.values import redact

__all__ = ["Settings", "SettingsError", "load_settings", "redact"]
