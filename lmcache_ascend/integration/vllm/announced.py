"""Counts the announced chunks that have each block, so that routers hear of the first and the last.

Prompts that part inside a chunk share its first blocks, and the windows of nearby resume points
overlap. Some routers count a block's events and others keep a set, so each block is told once.
"""

from collections import defaultdict
from collections.abc import Iterable

from lmcache_ascend.integration.vllm.compat import kv_events
from lmcache_ascend.integration.vllm.compat.kv_events import BlockEvent


class AnnouncedBlocks:
    def __init__(self) -> None:
        # By medium and group, then by hash.
        self._counts: dict[tuple[str | None, int | None], dict[bytes | int, int]]
        self._counts = defaultdict(dict)

    def add(self, stored: Iterable[BlockEvent]) -> list[BlockEvent]:
        """Takes a chunk's `BlockStored`s. Returns them for the blocks that no other chunk has."""
        return [part for event in stored for part in self._count(event, 1)]

    def remove(self, stored: Iterable[BlockEvent]) -> list[BlockEvent]:
        """Takes what `add` took. Returns `BlockRemoved`s for the blocks that no other chunk has."""
        return [kv_events.removal(part) for event in stored for part in self._count(event, -1)]

    def _count(self, event: BlockEvent, change: int) -> list[BlockEvent]:
        counts, is_news = self._counts[event.medium, kv_events.group_of(event)], []
        for name in event.block_hashes:
            before = counts.pop(name, 0)
            if after := before + change:
                counts[name] = after
            is_news.append(not (before and after))
        if all(is_news):
            return [event]
        blocks = kv_events.split(event, len(is_news))
        return [block for block, is_told in zip(blocks, is_news, strict=True) if is_told]
