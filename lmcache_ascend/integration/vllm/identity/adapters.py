"""LoRA adapters by content.

Workers read an adapter's files when they first need it and then go by its integer id, so the
files tell what a worker holds only while they stay as they were.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmcache_ascend.core.keys import digest
from lmcache_ascend.integration.vllm.identity import weights
from lmcache_ascend.integration.vllm.identity.content import UnknownContent, content_digest
from lmcache_ascend.integration.vllm.identity.model import chosen_options
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

_LORA_OPTIONS = (
    "target_modules",
    "enable_tower_connector_lora",
    "enable_mixed_moe_lora_format",
    "enable_moe_shared_loras",
)


@dataclass(frozen=True)
class _Load:
    lora_path: str
    files: list[Path]
    stamps: list[tuple[int, int, int]]
    digest: bytes


class Adapters:
    def __init__(self, lora_config: Any) -> None:
        dtype = str(getattr(lora_config, "lora_dtype", None))
        self._options = content_digest([dtype, chosen_options(lora_config, _LORA_OPTIONS)])
        self._started_ns = time.time_ns()
        self._loads: dict[int, _Load | None] = {}  # None: what the workers hold is unknown
        self._first_content: dict[str, bytes] = {}

    def digest(self, lora: Any) -> bytes:
        """Costs a `stat` for each file, but for the first request after a load."""
        number = lora.lora_int_id
        load = self._loads.get(number)
        if load is not None and _is_current(load, lora):
            return load.digest
        if number not in self._loads or getattr(lora, "load_inplace", False):
            try:
                self._loads[number] = load = self._read(lora)
                return load.digest
            except weights.NotDownloaded:
                raise  # a worker is about to fetch it
            except (UnknownContent, OSError) as error:
                self._give_up(lora, f"cannot be read ({error!r})")
        elif load is not None:
            self._give_up(lora, "changed while it was loaded")
        raise UnknownContent("the adapter's weights are unknown")

    def _give_up(self, lora: Any, reason: str) -> None:
        if self._loads.get(lora.lora_int_id, True) is not None:
            logger.warning(
                "LoRA adapter %.200r %s. Its requests are not cached until it is unloaded and "
                "loaded again.",
                lora.lora_name,
                reason,
            )
        self._loads[lora.lora_int_id] = None

    def _read(self, lora: Any) -> _Load:
        folder = weights.locate(lora.lora_path)
        files = weights.checkpoint_files(folder)
        stamps = _stamps(files)
        is_fused = getattr(lora, "is_3d_lora_weight", False)
        content = digest(self._options, weights.fingerprint(folder), b"%d" % is_fused)
        # Workers may have read the files before they were last written, and vLLM's own prefix
        # cache goes by the name. KV that may stem from other weights stays with this one load.
        written_ns = max(folder.lstat().st_ctime_ns, *(stamp[-1] for stamp in stamps))
        first_content = self._first_content.setdefault(lora.lora_name, content)
        if written_ns > self._started_ns or content != first_content:
            content = os.urandom(32)
        return _Load(lora.lora_path, files, stamps, content)


def _is_current(load: _Load, lora: Any) -> bool:
    try:
        return load.lora_path == lora.lora_path and _stamps(load.files) == load.stamps
    except OSError:
        return False


def _stamps(files: list[Path]) -> list[tuple[int, int, int]]:
    return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(os.stat, files)]
