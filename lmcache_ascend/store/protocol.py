"""Keeps this import path for `Status`, which `lmcache_ascend.testing.store` takes and returns."""

from lmcache_ascend.protocol.messages import EngineStatus, Status, TierStatus

__all__ = ["EngineStatus", "Status", "TierStatus"]
