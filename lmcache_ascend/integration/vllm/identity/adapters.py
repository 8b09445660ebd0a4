"""Identifies LoRA adapters by their content.

A worker reads an adapter's files when it first needs them, and from then on goes by the adapter's
integer id. So the files show what the workers hold only for as long as they stay unchanged.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lmcache_ascend.core.keys import digest
from lmcache_ascend.integration.vllm.compat import options
from lmcache_ascend.integration.vllm.compat.request import Adapter
from lmcache_ascend.integration.vllm.compat.types import VllmConfig
from lmcache_ascend.integration.vllm.identity import weights
from lmcache_ascend.integration.vllm.identity.content import UnknownContent, content_digest
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)


class _Stamp(NamedTuple):
    """Changes whenever a file is written or replaced."""

    inode: int
    size: int
    changed_ns: int


@dataclass(frozen=True)
class _AdapterFiles:
    """An adapter's files as they were when its first request arrived."""

    path: str
    files: list[Path]
    stamps: list[_Stamp]
    digest: bytes


class Adapters:
    """The adapters that one engine has been asked for."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        dtype = options.lora_dtype(vllm_config)
        self._options = content_digest([dtype, options.of_lora(vllm_config)])
        self._started_ns = time.time_ns()
        self._by_id: dict[int, _AdapterFiles | None] = {}  # None: what the workers hold is unknown
        self._first_content: dict[str, bytes] = {}  # by name

    def digest(self, adapter: Adapter) -> bytes:
        """Stands for the weights that the workers hold. Raises UnknownContent if in doubt.

        The first call for an id fingerprints the files. Later calls cost a `stat` for each file.
        """
        known = self._by_id.get(adapter.id)
        if known is not None and _is_current(known, adapter):
            return known.digest
        if adapter.id not in self._by_id or adapter.reloads:
            try:
                self._by_id[adapter.id] = known = self._read(adapter)
                return known.digest
            except weights.NotDownloaded:
                raise  # a worker is about to download it, so the next request tries again
            except (UnknownContent, OSError) as error:
                self._give_up(adapter, f"cannot be read ({error!r})")
        elif known is not None:
            self._give_up(adapter, "changed while it was loaded")
        raise UnknownContent("the adapter's weights are unknown")

    def _give_up(self, adapter: Adapter, reason: str) -> None:
        has_warned = adapter.id in self._by_id and self._by_id[adapter.id] is None
        if not has_warned:
            logger.warning(
                "LoRA adapter %.200r %s. Its requests are not cached until it is unloaded and "
                "loaded again.",
                adapter.name,
                reason,
            )
        self._by_id[adapter.id] = None

    def _read(self, adapter: Adapter) -> _AdapterFiles:
        folder = weights.locate(adapter.path)
        files = weights.checkpoint_files(folder)
        stamps = _stamps(files)
        content = digest(self._options, weights.fingerprint(folder), b"%d" % adapter.is_3d)
        # If the files were written after the engine started, a worker may hold their older content.
        # If the name has stood for other content, vLLM's prefix cache may hold KV of that content.
        # In both cases a random digest keeps this adapter's KV from being shared.
        written_ns = max(folder.lstat().st_ctime_ns, *(stamp.changed_ns for stamp in stamps))
        first_content = self._first_content.setdefault(adapter.name, content)
        if written_ns > self._started_ns or content != first_content:
            content = os.urandom(32)
        return _AdapterFiles(adapter.path, files, stamps, content)


def _is_current(known: _AdapterFiles, adapter: Adapter) -> bool:
    try:
        return known.path == adapter.path and _stamps(known.files) == known.stamps
    except OSError:
        return False


def _stamps(files: list[Path]) -> list[_Stamp]:
    return [_Stamp(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(os.stat, files)]
