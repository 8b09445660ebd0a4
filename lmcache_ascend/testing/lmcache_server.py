"""LMCache's own `lmcache server` on loopback ports, driven from a test."""

import json
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmcache_ascend.testing.server import HOST, HttpProcess, as_flags, free_ports

# The recipe in vllm-ascend's manual, with a small pool.
_RECIPE = {"chunk_size": 128, "l1_size_gb": 0.25, "eviction_policy": "LRU"}


class LMCacheServer(HttpProcess):
    """Starts `lmcache server` and waits until it is healthy.

    Each of `arguments` becomes a flag, as for `Server`. `env` is added to this process's
    environment. `module` is what Python runs, and takes the arguments of `lmcache`.
    """

    NAME, HEALTH_PATH = "lmcache server", "/healthcheck"

    def __init__(
        self,
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        timeout_s: float = 600,
        module: str = "lmcache.cli.main",
        **arguments: Any,
    ) -> None:
        self.port, http_port = free_ports(2)
        addresses = {"host": HOST, "port": self.port, "http_host": HOST, "http_port": http_port}
        flags = as_flags(_RECIPE | arguments | addresses)
        command = [sys.executable, "-m", module, "server", *flags]
        super().__init__(command, http_port, log, env or {}, timeout_s)

    def transfer_config(self, **settings: object) -> dict[str, Any]:
        """The stock connector's launch line for this server. `settings` go under `lmcache.mp.`."""
        settings = {"host": f"tcp://{HOST}", "port": self.port, **settings}
        return {
            "kv_connector": "LMCacheMPConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {f"lmcache.mp.{k}": v for k, v in settings.items()},
        }

    def rig_options(self, **settings: object) -> dict[str, Any]:
        """Keywords for one `Rig`. The server takes requests with equal ids for one request."""
        return {"connector": self.transfer_config(**settings), "id_prefix": f"{uuid.uuid4().hex}-"}

    def status(self) -> dict[str, Any]:
        """The server's own report on its pool and its engines."""
        return dict(json.loads(self.get("/status")))

    def count_objects(self) -> int:
        """The chunks that a lookup can find, counted once for each rank that stores its own."""
        pool = self._pool()
        return int(pool["total_object_count"] - pool["staging_object_count"])

    def is_idle(self) -> bool:
        """Whether no object is being written, or is held for a reader."""
        pool = self._pool()
        return not (pool["staging_object_count"] or pool["read_locked_count"])

    def _pool(self) -> dict[str, Any]:
        return dict(self.status()["storage_manager"]["l1_manager"])
