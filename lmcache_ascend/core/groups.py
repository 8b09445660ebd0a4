"""What each KV cache group needs in order to resume a request, and how it divides into objects."""

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

_GROUPS_PER_HEAD = 1 << 16


class Retention(enum.Enum):
    ALL = "all"  # every block of the prefix
    WINDOW = "window"  # the blocks of a trailing window
    SNAPSHOT = "snapshot"  # the one block that holds the state at the boundary
    NONE = "none"  # nothing: vLLM's own prefix cache resumes without it too


@dataclass(frozen=True)
class Group:
    """One of vLLM's KV cache groups."""

    span: int  # tokens that one block id stands for
    retention: Retention = Retention.ALL
    window: int = 0  # for WINDOW: tokens that a query attends to, itself included

    @property
    def tail_blocks(self) -> int | None:
        """Blocks needed just before a resume point, or None if all are."""
        if self.retention is Retention.WINDOW:
            return max(1, math.ceil((self.window - 1) / self.span))
        return {Retention.ALL: None, Retention.SNAPSHOT: 1, Retention.NONE: 0}[self.retention]


def head_group(group: int, head: int) -> int:
    """The number under which one KV head of vLLM's group is stored, as a group of its own.

    `head` counts the whole model's heads. The number is part of the stored format.
    """
    return group + (head + 1) * _GROUPS_PER_HEAD


def by_engine_group(stored_groups: Iterable[int]) -> dict[int, list[int]]:
    """For each of vLLM's groups, those that it is stored as: itself, or its heads."""
    found: dict[int, list[int]] = {}
    for stored in stored_groups:
        found.setdefault(stored % _GROUPS_PER_HEAD, []).append(stored)
    return found


@dataclass(frozen=True)
class ObjectExtent:
    """Which of a group's blocks make up its object for each chunk."""

    blocks_per_chunk: int
    tail_blocks: int | None = None  # None: an object for every chunk. Else one per resume point

    def positions(self, chunk: int) -> range:
        """The block table positions in the object of the chunk with this index."""
        end = (chunk + 1) * self.blocks_per_chunk
        count = self.blocks_per_chunk if self.tail_blocks is None else self.tail_blocks
        return range(end - count if end > count else 0, end)


@dataclass(frozen=True)
class Chunking:
    """The chunk length, and an extent for each group that is stored, by vLLM's group index."""

    tokens: int
    groups: tuple[Group, ...]
    extents: dict[int, ObjectExtent]

    @classmethod
    def of(cls, groups: Sequence[Group], wanted_tokens: int) -> "Chunking":
        """Rounds the wanted length up to a boundary that every group can resume from."""
        stored = {i: g for i, g in enumerate(groups) if g.retention is not Retention.NONE}
        boundary = math.lcm(*(group.span for group in stored.values()))
        tokens = math.ceil(wanted_tokens / boundary) * boundary
        if any(group.retention is Retention.SNAPSHOT for group in groups):
            # vLLM chooses where snapshots fall, and a longer chunk would step over them.
            tokens = boundary
        extents = {i: ObjectExtent(tokens // g.span, g.tail_blocks) for i, g in stored.items()}
        return cls(tokens, tuple(groups), extents)

    @cached_property
    def boundary(self) -> int:
        """Every stored group has a block boundary at each multiple of this many tokens."""
        return math.lcm(*(self.groups[i].span for i in self.extents))

    @cached_property
    def has_snapshots(self) -> bool:
        return any(group.retention is Retention.SNAPSHOT for group in self.groups)

    @cached_property
    def tail_groups(self) -> tuple[int, ...]:
        """The groups that store an object for each resume point, not for each chunk."""
        return tuple(i for i, extent in self.extents.items() if extent.tail_blocks is not None)

    @cached_property
    def full_groups(self) -> tuple[int, ...]:
        return tuple(i for i, extent in self.extents.items() if extent.tail_blocks is None)
