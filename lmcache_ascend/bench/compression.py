"""Measures `compression` on a real model's KV: what it saves, and below which speed it pays."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers

from lmcache_ascend.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.core.keys import OWNER_BYTES
from lmcache_ascend.store.tiers import Item, ReadResult, format
from lmcache_ascend.testing.engine import DEFAULT_MODEL

_CHUNK_TOKENS = 256


def compression(quick: bool) -> Iterator[Result]:
    """A tier pays while it takes longer over the bytes saved than a core takes to save them."""
    chunks, rounds = (1, 5) if quick else (4, 21)
    plain = [Item(bytes(OWNER_BYTES) + os.urandom(32), data) for data in _real_kv(chunks)]
    stored = [_stored(format.compressed(item)) for item in plain]
    read = [Item(item.name, memoryview(bytearray(len(item.data)))) for item in plain]
    plain_bytes, stored_bytes = sum(len(_stored(item)) for item in plain), sum(map(len, stored))

    def compress() -> None:
        for item in plain:
            format.compressed(item)

    def decompress() -> None:
        if set(map(format.unpack, stored, read)) != {ReadResult.INTACT}:
            raise Invalid("a compressed object was not intact")

    trials = {"writes": partial(_cpu_seconds, compress), "reads": partial(_cpu_seconds, decompress)}
    seconds = interleave(trials, rounds)
    if [item.data for item in read] != [item.data for item in plain]:
        raise Invalid("decompression did not give back the KV")

    name, held = "bf16 KV that a GB of a tier holds, compressed", plain_bytes / stored_bytes
    yield compare(name, "GB", [held], {"plain": [1.0]}, at_least=1.4)
    for calls, work in ("reads", "decompression"), ("writes", "compression"):
        yield compare(
            f"Tier speed below which compressed {calls} are faster, for each core",
            "GB/s",
            [(plain_bytes - stored_bytes) / each / 1e9 for each in seconds[calls]],
            {f"one core's {work}": [plain_bytes / each / 1e9 for each in seconds[calls]]},
        )


def _real_kv(chunks: int) -> list[memoryview]:
    """An object for each chunk of Python's own manual: each layer's keys, then its values."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokens = tokenizer(topics["execmodel"]).input_ids[: chunks * _CHUNK_TOKENS]
    # bfloat16 can be slow on a CPU, so only the results are rounded to it.
    model = transformers.AutoModel.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    with torch.no_grad():
        layers = model(torch.tensor([tokens]), use_cache=True).past_key_values.layers
    kv = torch.cat([each for layer in layers for each in (layer.keys, layer.values)])
    by_token = kv.transpose(1, 2).to(torch.bfloat16)
    objects = by_token.split(_CHUNK_TOKENS, dim=1)
    return [each.flatten().view(torch.uint8).numpy().data for each in objects]


def _stored(item: Item) -> memoryview:
    return memoryview(bytes(item.data) + format.trailer(item))


def _cpu_seconds(work: Callable[[], None], _round: int) -> float:
    start = time.thread_time()
    work()
    return time.thread_time() - start
