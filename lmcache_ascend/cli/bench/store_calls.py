"""Counts the messages that an engine sends to the store."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from lmcache_ascend.cli.bench.contestants import contestant, ours
from lmcache_ascend.cli.bench.results import Invalid, Result, compare
from lmcache_ascend.cli.bench.shapes import TINY
from lmcache_ascend.cli.bench.store import Store, running_store
from lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1 import (
    LMCacheAscendConnectorV1Dynamic,
)
from lmcache_ascend.integration.vllm.setup import Runtime
from lmcache_ascend.store.client import StoreClient
from lmcache_ascend.store.protocol import Message
from lmcache_ascend.testing.rig import prompt

_REQUESTS, _STEPS = 256, 100
_PROMPT_TOKENS, _MAX_TOKENS = 260, 250  # together, short of a second chunk

sent: Counter[str] = Counter()  # by the message's name


class _CountingClient(StoreClient):
    def send(self, message: Message) -> None:
        sent[type(message).__name__] += 1
        super().send(message)


class CountingConnector(LMCacheAscendConnectorV1Dynamic):
    runtime = Runtime(connect=_CountingClient)


def counting(store: Store) -> dict[str, Any]:
    names = {"kv_connector": CountingConnector.__name__, "kv_connector_module_path": __name__}
    return ours(store) | names


def calls(quick: bool) -> Iterator[Result]:
    """In decode steps in which no request comes, goes or fills a chunk."""
    tokens = _REQUESTS * 1024
    with (
        running_store(TINY.bytes_of(tokens)) as store,
        contestant(counting(store), TINY, tokens, store, max_num_seqs=_REQUESTS) as each,
    ):
        prompts = [prompt(_PROMPT_TOKENS, seed) for seed in range(_REQUESTS)]
        requests = [each.add(each.request(tokens, _MAX_TOKENS)) for tokens in prompts]
        each.run(lambda: all(request.output for request in requests))
        # Their saves, and the report of their misses, are still to come.
        each.run(lambda: store.status().asked_tokens >= _REQUESTS * _PROMPT_TOKENS, 0.05)
        store.wait_until_idle()
        before = sent.total()
        each.steps(_STEPS)
        count = sent.total() - before
        if not before or any(request.finish_reason for request in requests):
            raise Invalid("these were not steps of running requests with nothing to do")
    name = "Store calls in a decode step with nothing to do"
    yield compare(name, "", [count / _STEPS], {"one": [1]}, at_most=0)
