"""Counts the messages that an engine sends to the store."""

from collections import Counter
from collections.abc import Iterator

from lmcache_ascend.bench.metered import TransferConfig, metered_engine, our_config
from lmcache_ascend.bench.results import Invalid, Result, compare
from lmcache_ascend.bench.shapes import TINY
from lmcache_ascend.bench.store import BenchStore, running_store
from lmcache_ascend.client.store_client import StoreClient
from lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1 import (
    LMCacheAscendConnectorV1Dynamic,
)
from lmcache_ascend.integration.vllm.setup import Runtime
from lmcache_ascend.protocol.messages import Message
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


def counting_config(store: BenchStore) -> TransferConfig:
    """Our connector, with each of its messages to the store counted in `sent`."""
    names = {"kv_connector": CountingConnector.__name__, "kv_connector_module_path": __name__}
    return our_config(store) | names


def calls(quick: bool) -> Iterator[Result]:
    """Counts in decode steps in which no request comes, goes or fills a chunk."""
    tokens = _REQUESTS * 1024
    with (
        running_store(TINY.bytes_of(tokens)) as store,
        metered_engine(
            counting_config(store), TINY, tokens, store, max_num_seqs=_REQUESTS
        ) as engine,
    ):
        prompts = [prompt(_PROMPT_TOKENS, seed) for seed in range(_REQUESTS)]
        requests = [engine.add(engine.request(tokens, _MAX_TOKENS)) for tokens in prompts]
        engine.run(lambda: all(request.output for request in requests))
        # The prompts' saves and the report of their misses must not be counted, so wait for them.
        engine.run(lambda: store.status().asked_tokens >= _REQUESTS * _PROMPT_TOKENS, 0.05)
        store.wait_until_idle()
        before = sent.total()
        engine.steps(_STEPS)
        count = sent.total() - before
        if not before or any(request.finish_reason for request in requests):
            raise Invalid("these were not steps of running requests with nothing to do")
    name = "Store calls in a decode step with nothing to do"
    yield compare(name, "", [count / _STEPS], {"one": [1]}, at_most=0)
