"""The benchmark's own trace: chats that share a few system prompts, among one-off prompts."""

import heapq
import itertools
import random
from collections.abc import Iterator

from lmcache_ascend.bench.traces.trace import TRACE_BLOCK_TOKENS, Line, Trace

_SYSTEM_PROMPT_TOKENS = 512, 1024, 1024, 2048, 4096
_ONE_OFF_SHARE = 0.4  # of the users, who send one long document and leave
_DOCUMENT_TOKENS = 2000, 16000
_MESSAGE_TOKENS = 100, 2000
_ANSWER_TOKENS = 100, 800
_MEAN_TURNS, _MAX_TURNS = 5, 20
_MEAN_PAUSE = 60  # between a chat's turns, in the time between two users' arrivals


def make_trace(num_requests: int, seed: int = 0) -> Trace:
    """A shorter trace is the start of a longer one with the same seed."""
    return Trace.of(itertools.islice(_lines(random.Random(seed)), num_requests))


def _lines(rng: random.Random) -> Iterator[Line]:
    due: list[tuple[float, int, int, Line]] = []  # the time, the user and the turn
    for user in itertools.count():
        time = float(user)
        for turn, line in enumerate(_turns(rng, user)):
            heapq.heappush(due, (time, user, turn, line))
            time += rng.expovariate(1 / _MEAN_PAUSE)
        while due and due[0][0] <= user:
            yield heapq.heappop(due)[-1]


def _turns(rng: random.Random, user: int) -> Iterator[Line]:
    system = rng.randrange(len(_SYSTEM_PROMPT_TOKENS))
    tokens = _SYSTEM_PROMPT_TOKENS[system]
    shared: list[int | str] = [f"system {system}"] * (tokens // TRACE_BLOCK_TOKENS)
    is_one_off = rng.random() < _ONE_OFF_SHARE
    for _ in range(_MAX_TURNS):
        tokens += rng.randint(*(_DOCUMENT_TOKENS if is_one_off else _MESSAGE_TOKENS))
        answer = rng.randint(*_ANSWER_TOKENS)
        yield Line(tokens, shared + [user] * (tokens // TRACE_BLOCK_TOKENS - len(shared)), answer)
        tokens += answer
        if is_one_off or rng.random() < 1 / _MEAN_TURNS:
            return
