"""A model of vLLM's prefix cache on the device, for one request at a time."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class BlockHash(NamedTuple):
    """A new object each time that a block is filled, as in vLLM."""

    number: int  # of the trace's block


class Block:
    """The members of vLLM's KVCacheBlock that a connector reads."""

    __slots__ = ("block_hash", "block_id", "next_free_block", "prev_free_block")

    def __init__(self, block_id: int) -> None:
        self.block_id = block_id
        self.block_hash: BlockHash | None = None
        self.prev_free_block: Block | None = None
        self.next_free_block: Block | None = None


class FreeQueue:
    """Free blocks in the order in which they will be taken, linked as vLLM links them."""

    def __init__(self) -> None:
        self.fake_free_list_head = self.last = Block(-1)

    def insert_after(self, before: Block, block: Block) -> None:
        self._link(block, before.next_free_block)
        self._link(before, block)

    def remove(self, block: Block) -> None:
        assert block.prev_free_block is not None
        self._link(block.prev_free_block, block.next_free_block)

    def _link(self, block: Block, after: Block | None) -> None:
        block.next_free_block = after
        if after is None:
            self.last = block
        else:
            after.prev_free_block = block


class PrefixCache:
    """For each request call `take_hit`, `allocate` as it grows, `fill` and then `free`."""

    def __init__(self, num_blocks: int) -> None:
        self.blocks = [Block(block_id) for block_id in range(num_blocks + 1)]  # 0 is the null one
        self.free_block_queue = queue = FreeQueue()
        for block in self.blocks[1:]:
            queue.insert_after(queue.last, block)
        self.table: list[int] = []  # the ids of the request's blocks
        self._cached: dict[int, Block] = {}  # by the number of the trace's block

    def find_hit(self, numbers: Sequence[int]) -> int:
        """The length of the longest cached prefix of these blocks. Changes nothing."""
        return sum(1 for _ in itertools.takewhile(self._cached.__contains__, numbers))

    def take_hit(self, numbers: Sequence[int]) -> int:
        """Gives the request that prefix, and returns its length."""
        for number in numbers[: self.find_hit(numbers)]:
            block = self._cached[number]
            self.free_block_queue.remove(block)
            self.table.append(block.block_id)
        return len(self.table)

    def allocate(self, num_blocks: int) -> list[int]:
        """Evicts until the request has this many blocks, and returns the ids of the new ones."""
        queue, start = self.free_block_queue, len(self.table)
        for _ in range(start, num_blocks):
            block = queue.fake_free_list_head.next_free_block
            assert block is not None, "the prompt is longer than the device's cache"
            queue.remove(block)
            if block.block_hash is not None:
                del self._cached[block.block_hash.number]
                block.block_hash = None
            self.table.append(block.block_id)
        return self.table[start:]

    def fill(self, numbers: Sequence[int]) -> None:
        """The request's first blocks now hold these blocks of the trace."""
        for number, block_id in zip(numbers, self.table, strict=False):
            if (block := self.blocks[block_id]).block_hash is None:
                block.block_hash, self._cached[number] = BlockHash(number), block

    def free(self) -> None:
        """Frees the request's blocks tail first. One that caches nothing is taken next."""
        queue = self.free_block_queue
        while self.table:
            block = self.blocks[self.table.pop()]
            is_empty = block.block_hash is None
            queue.insert_after(queue.fake_free_list_head if is_empty else queue.last, block)

    def compute(self, numbers: Sequence[int]) -> None:
        """Ends a request at once: allocates, for its partial last block too, fills and frees."""
        self.allocate(len(numbers) + 1)
        self.fill(numbers)
        self.free()
