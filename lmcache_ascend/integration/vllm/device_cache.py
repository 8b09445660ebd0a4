"""The scheduler's half of exclusive caching: saves a prompt again before the device drops it.

    vLLM's free queue:  head |-- taken next --|-- margin --|------ newer prompts ------| tail
                             |        saved again          |  the store may evict these |

docs/eviction.md says when a store asks for this. vLLM frees a request's blocks tail first, so a
prompt's last chunk is the first to near the head. The whole prompt is saved then, since a chunk is
of no use without those before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lmcache_ascend.core.ages import Ages
from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.core.transfers import ObjectToSave, Origin, Save
from lmcache_ascend.integration.vllm.compat.types import BlockPool

# Prompts are saved between one and two such shares of the device before their blocks are taken,
# which lets most of these copies end in the background.
MARGIN_SHARE = 1 / 16


@dataclass(slots=True, eq=False)
class _Chunk:
    parent: "_Chunk | None"
    to_save: ObjectToSave
    origin: Origin | None
    hashes: list[object]  # vLLM's for each block, as they were when the request finished


class DeviceCache:
    """The chunks that finished requests have left in vLLM's prefix cache. For a single group."""

    def __init__(self, pool: BlockPool, chunking: Chunking) -> None:
        self._pool = pool
        self._block_tokens = chunking.groups[0].span
        self._blocks_per_chunk = chunking.extents[0].blocks_per_chunk
        self._margin = max(1, int(MARGIN_SHARE * len(pool.blocks)))
        self._chunks: dict[int, _Chunk] = {}  # by the id of their last block
        self._checked = 0  # blocks at the queue's head that hold none of those chunks

    def add(
        self,
        keys: list[bytes],
        block_ids: Sequence[int],
        origin: Origin | None = None,
        ages: Ages | None = None,
    ) -> list[bytes]:
        """Call it while the request holds its blocks. Returns the keys that vLLM has cached."""
        size, blocks, parent = self._blocks_per_chunk, self._pool.blocks, None
        for index, key in enumerate(keys):
            ids = block_ids[index * size : (index + 1) * size]
            hashes = [blocks[block_id].block_hash for block_id in ids]
            if len(ids) < size or None in hashes:
                return keys[:index]
            chunk = self._chunks.get(ids[-1])
            is_known = chunk and chunk.parent is parent and chunk.to_save.key == key
            if not (chunk and is_known and self._is_intact(chunk)):
                previous, time = keys[index - 1] if index else b"", ages.of(index) if ages else None
                to_save = ObjectToSave(key, index, 0, previous, ids, time)
                chunk = self._chunks[ids[-1]] = _Chunk(parent, to_save, origin, hashes)
            parent = chunk
        return keys

    def take_leaving(self, new_tokens: int) -> list[Save]:
        """Call it before vLLM allocates for that many tokens. Returns the prompts to save now.

        Their blocks are intact until this step's first write.
        """
        taken = -(-new_tokens // self._block_tokens)
        self._checked -= taken
        if self._checked >= self._margin or not self._chunks:
            return []
        prompts, self._checked = [], -taken
        block = self._pool.free_block_queue.fake_free_list_head.next_free_block
        while block is not None and self._checked < 2 * self._margin:
            chunk = self._chunks.get(block.block_id)
            if chunk and (objects := self._take_prompt(block.block_id)):
                prompts.append(Save("", objects, chunk.origin))
            block = block.next_free_block
            self._checked += 1
        return prompts

    def clear(self) -> None:
        self._chunks.clear()

    def _take_prompt(self, block_id: int) -> list[ObjectToSave]:
        """Forgets this chunk and those before it, and returns the intact ones, head first."""
        chunk: _Chunk | None = self._chunks.pop(block_id)
        if chunk is None or not self._is_intact(chunk):
            return []  # the block has had another owner, and the chunks before may be far from here
        objects: list[ObjectToSave] = []
        while chunk is not None:
            if self._chunks.get(last_block := chunk.to_save.block_ids[-1]) is chunk:
                del self._chunks[last_block]
            if self._is_intact(chunk):
                objects.append(chunk.to_save)
            chunk = chunk.parent
        return objects[::-1]

    def _is_intact(self, chunk: _Chunk) -> bool:
        """Compares by identity: vLLM makes a new hash object whenever it fills a block anew."""
        blocks = self._pool.blocks
        pairs = zip(chunk.to_save.block_ids, chunk.hashes, strict=True)
        return all(blocks[block_id].block_hash is block_hash for block_id, block_hash in pairs)
