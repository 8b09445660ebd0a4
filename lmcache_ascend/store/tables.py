"""Dictionaries that are split by the last byte of a chunk's key.

A dictionary rebuilds its whole table as it grows, and again after many deletions. With a million
entries that takes a tenth of a second. Keys are digests, so each part holds a steady share of them.
"""

import math
from collections.abc import Iterator, Mapping
from typing import TypeVar

from lmcache_ascend.store.objects import NodeId

Key = TypeVar("Key")
Value = TypeVar("Value")

Parts = dict[bytes, dict[Key, Value]]  # by `key[-1:]`, which is empty for an empty key

# More parts would miss the CPU's cache more often. The largest takes twice as many last bytes as
# the smallest, so that they are not all rebuilt at the same moment.
_NUM_PARTS = 32
_PART_OF = {b"": 0} | {bytes([n]): int(_NUM_PARTS * math.log2(1 + n / 256)) for n in range(256)}


def empty_parts() -> Parts[Key, Value]:
    parts: list[dict[Key, Value]] = [{} for _ in range(_NUM_PARTS)]
    return {last_byte: parts[part] for last_byte, part in _PART_OF.items()}


def each_part(parts: Parts[Key, Value]) -> list[dict[Key, Value]]:
    """Each once, though several last bytes share it."""
    return list({id(part): part for part in parts.values()}.values())


class NodeTable(Mapping[NodeId, Value]):
    """Reads like one dictionary. Its owner writes to `parts`."""

    def __init__(self) -> None:
        self.parts: Parts[NodeId, Value] = empty_parts()

    def get(self, node_id: NodeId, default: Value | None = None) -> Value | None:  # type: ignore[override]
        return self.parts[node_id.key[-1:]].get(node_id, default)

    def __contains__(self, node_id: NodeId) -> bool:  # type: ignore[override]
        return node_id in self.parts[node_id.key[-1:]]

    def __getitem__(self, node_id: NodeId) -> Value:
        return self.parts[node_id.key[-1:]][node_id]

    def __iter__(self) -> Iterator[NodeId]:
        return (node_id for part in each_part(self.parts) for node_id in part)

    def __len__(self) -> int:
        return sum(map(len, each_part(self.parts)))

    def take_parts(self) -> list[dict[NodeId, Value]]:
        """Empties the table at once, and returns what it held."""
        parts, self.parts = self.parts, empty_parts()
        return each_part(parts)
