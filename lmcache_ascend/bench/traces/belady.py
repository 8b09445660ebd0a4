"""The most that any cache of a given size could hit, if it knew the requests to come."""

import heapq

from lmcache_ascend.bench.traces.trace import TRACE_BLOCK_TOKENS, Trace


def best_hit_tokens(trace: Trace, num_blocks: int) -> int:
    """After each request, keeps the blocks that are needed soonest: Belady's rule.

    A block is never needed sooner than the one before it in its prompt. Of two that are needed
    together the later one goes first, so what is kept is always whole prefixes.
    """
    kept: set[int] = set()
    # Latest use first, then deepest. The entry of a block that has been hit since is in the past,
    # and so lies below those of all kept blocks.
    victims: list[tuple[int, int, int]] = []
    hits = 0
    for request, next_uses in zip(trace.requests, _next_uses(trace), strict=True):
        hits += len(kept.intersection(request.blocks))
        kept.difference_update(request.blocks)
        for depth, (block, next_use) in enumerate(zip(request.blocks, next_uses, strict=True)):
            if next_use is not None:
                kept.add(block)
                heapq.heappush(victims, (-next_use, -depth, block))
        while len(kept) > num_blocks:
            kept.remove(heapq.heappop(victims)[-1])
    return hits * TRACE_BLOCK_TOKENS


def _next_uses(trace: Trace) -> list[list[int | None]]:
    """For each block of each request, the index of the next request that has it."""
    upcoming: dict[int, int] = {}
    uses = []
    for index, request in reversed(list(enumerate(trace.requests))):
        uses.append([upcoming.get(block) for block in request.blocks])
        upcoming.update(dict.fromkeys(request.blocks, index))
    return uses[::-1]
