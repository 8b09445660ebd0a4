"""A stand-in model: it writes KV as a function of the prefix, and checks all that it reads.

It finds blocks from the tensors alone, sharing no code with the connector's planes. Its methods
touch device memory, so they are run by the fake NPU, in the order of the compute stream.
"""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmcache_ascend.core.groups import Group, Retention
from lmcache_ascend.testing.rig.batch import Work
from lmcache_ascend.testing.rig.caches import RankCaches
from lmcache_ascend.testing.rig.requests import digest

POISON = 0xA5


@dataclass(frozen=True)
class WrongRead:
    work: Work
    layer: str
    position: int
    block: int

    def __str__(self) -> str:
        return (
            f"{self.work.request} read wrong KV for token {self.position} from block {self.block} "
            f"of {self.layer}, in a step that starts at token {self.work.start}"
        )


class _Tensor:
    """One cache tensor. Each byte of a block stands for one of the block's tokens."""

    def __init__(self, blocks: np.ndarray, layer: str, span: int, seeds: Sequence[int]) -> None:
        """Each token's bytes are in as many equal parts as there are seeds."""
        self.blocks, self.layer, self.span = blocks, layer, span
        offsets = np.arange(blocks[0].size)
        self._token_of_byte = offsets * span // offsets.size
        self._hash_byte = self._token_of_byte * 8 + offsets % 8
        size = offsets.size // len(seeds)
        parts = [
            np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8) for seed in seeds
        ]
        rows = span if len(seeds) > 1 else 1
        self._noise = np.hstack([part.reshape(rows, -1) for part in parts]).ravel()

    def first_wrong(self, table: list[int], hashes: np.ndarray, start: int) -> int | None:
        """Returns the first token from `start` on whose KV does not match its hash, if any."""
        ids, expected, extent = self._bytes_for(table, hashes, start)
        wrong = self.blocks[ids].reshape(-1)[extent] != expected[extent]
        if not wrong.any():
            return None
        index, offset = divmod(extent.start + int(wrong.argmax()), self._noise.size)
        return (start // self.span + index) * self.span + int(self._token_of_byte[offset])

    def write(self, table: list[int], hashes: np.ndarray, start: int) -> None:
        ids, expected, extent = self._bytes_for(table, hashes, start)
        blocks = np.ascontiguousarray(self.blocks[ids])
        blocks.reshape(-1)[extent] = expected[extent]
        # Block 0 pads the tables of groups that do not keep a position.
        held = np.array(ids) != 0
        self.blocks[np.array(ids)[held]] = blocks[held]

    def _bytes_for(
        self, table: list[int], hashes: np.ndarray, start: int
    ) -> tuple[list[int], np.ndarray, slice]:
        first, lead = divmod(start, self.span)
        count = -(-(lead + len(hashes)) // self.span)
        padded = np.zeros(count * self.span, dtype=np.uint64)
        padded[lead : lead + len(hashes)] = hashes
        expected = padded.view(np.uint8).reshape(count, -1).take(self._hash_byte, 1) ^ self._noise
        begin, end = (-(-n * self._noise.size // self.span) for n in (lead, lead + len(hashes)))
        return table[first : first + count], expected.reshape(-1), slice(begin, end)


class Model:
    """One rank's layers."""

    def __init__(self, caches: RankCaches) -> None:
        self.wrong_reads: list[WrongRead] = []
        self._groups = caches.groups
        self._target: list[tuple[int, _Tensor]] = []
        self._draft: list[tuple[int, _Tensor]] = []
        for index, group in enumerate(caches.groups):
            if group.retention is Retention.NONE:
                continue
            span = 1 if group.retention is Retention.SNAPSHOT else group.span
            part = caches.slices[index]
            parts = part if isinstance(part, range) else [part]
            for layer, member, blocks in _group_blocks(caches, index):
                tensor = _Tensor(blocks, layer, span, [digest(layer, member, p) for p in parts])
                is_draft = layer in caches.draft_layers
                (self._draft if is_draft else self._target).append((index, tensor))

    def fill(self, value: int, block_ids: Sequence[int] | slice = slice(None)) -> None:
        for _, tensor in self._target + self._draft:
            tensor.blocks[block_ids] = value

    def block_0_is_untouched(self) -> bool:
        return all((t.blocks[0] == POISON).all() for _, t in self._target + self._draft)

    def prepare(self, output: Any, batch: list[Work]) -> None:
        """Zeroes and copies blocks as a model runner does before a connector's loads start."""
        self.fill(0, getattr(output, "new_block_ids_to_zero", None) or [])
        for source, target in getattr(output, "kv_cache_block_copies", None) or []:
            for _, tensor in self._target + self._draft:
                tensor.blocks[target] = tensor.blocks[source]
        for index, tensor in self._target:
            group = self._groups[index]
            for work in batch:
                if group.retention is Retention.SNAPSHOT and work.start:
                    table = work.tables[index]
                    previous = table[(work.previous_end - 1) // group.span]
                    running = table[(work.scheduled_end - 1) // group.span]
                    tensor.blocks[running] = tensor.blocks[previous]

    def forward(self, batch: list[Work]) -> None:
        # A prompt may read blocks that an earlier one of the same batch has just written.
        for work in batch:
            self._run(work, self._target, work.request.text.hashes)

    def draft(self, batch: list[Work]) -> None:
        for work in batch:
            self._run(work, self._draft, work.request.text.hashes[1:])  # sees the following token

    def _run(self, work: Work, tensors: list[tuple[int, _Tensor]], hashes: np.ndarray) -> None:
        for index, tensor in tensors:
            wrong = _read(work, tensor, self._groups[index], work.tables[index], hashes)
            if wrong:
                self.wrong_reads.append(wrong)
                hashes = ~hashes  # what is computed from wrong KV is wrong
                break
        for index, tensor in tensors:
            _write(work, tensor, self._groups[index], work.tables[index], hashes)


def _read(
    work: Work, tensor: _Tensor, group: Group, table: list[int], hashes: np.ndarray
) -> WrongRead | None:
    if not work.start:
        return None
    if group.retention is Retention.SNAPSHOT:
        block = table[(work.scheduled_end - 1) // group.span]
        if tensor.first_wrong([block], hashes[work.start - 1 : work.start], 0) is None:
            return None
        return WrongRead(work, tensor.layer, work.start - 1, block)
    first = max(0, work.start - group.window + 1) if group.window else 0
    position = tensor.first_wrong(table, hashes[first : work.start], first)
    if position is None:
        return None
    return WrongRead(work, tensor.layer, position, table[position // group.span])


def _write(work: Work, tensor: _Tensor, group: Group, table: list[int], hashes: np.ndarray) -> None:
    if group.retention is not Retention.SNAPSHOT:
        written = hashes[work.start : work.scheduled_end].copy()
        written[work.end - work.start :] ^= np.uint64(2**64 - 1)  # rejected drafts
        tensor.write(table, written, work.start)
        return
    running = table[(work.scheduled_end - 1) // group.span]
    tensor.write([running], hashes[work.end - 1 : work.end], 0)
    boundary = work.end // group.span * group.span
    if work.has_drafts and boundary > work.start:  # runners keep the state at a crossed boundary
        tensor.write([table[boundary // group.span - 1]], hashes[boundary - 1 : boundary], 0)


def _group_blocks(caches: RankCaches, group: int) -> Iterator[tuple[str, int, np.ndarray]]:
    """The bytes of each of a group's tensors by block, without views of earlier ones."""
    num_blocks = caches.config.num_blocks
    seen: list[np.ndarray] = []
    for layer in sorted(caches.config.kv_cache_groups[group].layer_names):
        for member, tensor in enumerate(_members([caches.tensors[layer]], num_blocks)):
            blocks = _as_blocks(tensor, num_blocks)
            if not any(np.shares_memory(blocks[0], other) for other in seen):
                seen.append(blocks[0])
                yield layer, member, blocks


def _members(values: Iterable[Any], num_blocks: int) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list) or len(value) == 2 < num_blocks:
            yield from _members(value, num_blocks)
        elif value.numel():
            yield value


def _as_blocks(tensor: Any, num_blocks: int) -> np.ndarray:
    item = tensor.element_size()
    strides = [stride * item for stride in tensor.stride()]
    extent = item + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
    memory = (ctypes.c_uint8 * extent).from_address(tensor.data_ptr())
    rows = len(tensor) // num_blocks
    shape = (num_blocks, rows, *tensor.shape[1:], item)
    return np.ndarray(shape, np.uint8, memory, strides=(rows * strides[0], *strides, 1))
