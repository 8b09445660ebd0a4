"""Counts each of a new request's tokens as a hit by its medium, or as a miss by its reason.

A near miss is a token that a chunk of one block would have hit: one in the whole blocks past an
earlier prompt's last whole chunk. `status` advises on the chunk size from those.
"""

from collections.abc import Sequence
from itertools import groupby

from cachetools import FIFOCache

from lmcache_ascend.core.actions import LookupResult, TokenCounts, TrackedRequest
from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.core.keys import KeyChain
from lmcache_ascend.core.labels import MissReason

_MAX_TAILS = 1 << 15


class TokenCounter:
    def __init__(self, chunking: Chunking) -> None:
        self._chunk_tokens, self._block_tokens = chunking.tokens, chunking.boundary
        self._tails = FIFOCache[int, int](_MAX_TAILS)  # where each ends, by `_mark`

    def count(
        self,
        request: TrackedRequest,
        result: LookupResult,
        first_chunk: int,
        hit: range,
        max_end_chunk: int,
    ) -> TokenCounts:
        """`hit` is the loaded tokens, which follow the device's. It notes the prompt's tail."""
        size, num_tokens, end = self._chunk_tokens, len(request.tokens), hit.stop
        missed: dict[str, int] = {}
        # Each reason explains the tokens from where the last one ended.
        for reason, until in (
            (MissReason.NOT_TAKEN, result.end_chunk * size),
            (result.miss_reason or MissReason.NEVER_SEEN, max_end_chunk * size),
            (MissReason.BYPASSED, (num_tokens - 1) // size * size),
            (MissReason.PARTIAL_CHUNK if num_tokens > size else MissReason.TOO_SHORT, num_tokens),
        ):
            if until > end:
                missed[reason], end = until - end, until
        by_medium = self.by_medium(result, first_chunk, hit)
        near_misses = 0 if request.hit_limit == 0 else self._near_misses(request, hit.stop)
        return TokenCounts(num_tokens - hit.start, by_medium, missed, hit.start, near_misses)

    def by_medium(self, result: LookupResult, first_chunk: int, hit: range) -> dict[str, int]:
        by_medium: dict[str, int] = {}
        run_end = first_chunk * self._chunk_tokens
        for medium, run in groupby(result.media):
            run_start, run_end = run_end, run_end + len(list(run)) * self._chunk_tokens
            if (loaded := min(hit.stop, run_end) - max(hit.start, run_start)) > 0:
                by_medium[medium] = by_medium.get(medium, 0) + loaded
        return by_medium

    def _near_misses(self, request: TrackedRequest, hit_end: int) -> int:
        """It compares only a tail's first block."""
        chain, tokens = request.chain, request.tokens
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
