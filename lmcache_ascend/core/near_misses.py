"""Counts the tokens that a chunk of one block would have hit, so that `status` can advise on it.

They are the whole blocks past a prompt's last whole chunk, where a later prompt has the same.
"""

from collections.abc import Sequence

from cachetools import FIFOCache

from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.core.keys import KeyChain

_MAX_TAILS = 1 << 15


class NearMisses:
    def __init__(self, chunking: Chunking) -> None:
        self._chunk_tokens, self._block_tokens = chunking.tokens, chunking.boundary
        self._tails = FIFOCache[int, int](_MAX_TAILS)  # where each ends, by `_mark`

    def count(self, chain: KeyChain, tokens: Sequence[int], hit_end: int) -> int:
        """For a new request, whose hit ends at this token. It compares a tail's first block."""
        end = (len(tokens) - 1) // self._block_tokens * self._block_tokens
        if hit_end >= end or self._chunk_tokens == self._block_tokens or not chain.has_keys:
            return 0
        earlier_end = self._tails.get(self._mark(chain, tokens, hit_end), 0)
        if end % self._chunk_tokens:
            self._tails[self._mark(chain, tokens, end)] = end
        return max(0, min(earlier_end, end) - hit_end)

    def _mark(self, chain: KeyChain, tokens: Sequence[int], position: int) -> int:
        """Names the prefix up to the first block of the chunk that holds this position."""
        chunk = position // self._chunk_tokens
        start = chunk * self._chunk_tokens
        return hash((chain.key_before(tokens, chunk), *tokens[start : start + self._block_tokens]))
