"""Measures the Mooncake tier over TCP. A second host, in a network namespace, lends all memory."""

import dataclasses
import json
import mmap
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import psutil

from lmcache_ascend import linux
from lmcache_ascend.bench.metered import CHUNK_TOKENS
from lmcache_ascend.bench.paced_engine import new_host, new_prompts, restored_tokens, serve
from lmcache_ascend.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.bench.shapes import DEEPSEEK_V3
from lmcache_ascend.bench.store import wait_until
from lmcache_ascend.bench.tiers import Paced, TierUnderLoad, under_load
from lmcache_ascend.bench.valkey import SMALL_SHARDS
from lmcache_ascend.core.keys import OWNER_BYTES
from lmcache_ascend.store.tiers.format import TRAILER_2_BYTES
from lmcache_ascend.store.tiers.remote.keys import mooncake_key
from lmcache_ascend.store.tiers.remote.mooncake_direct import WAITER_NICENESS
from lmcache_ascend.testing.mooncake import MasterView, find_master, lending
from lmcache_ascend.testing.network import SWITCH_ADDRESS, Host, Network

_MASTER, _HTTP_PORT = f"{SWITCH_ADDRESS}:50051", 9003
_SETTINGS: dict[str, Any] = {"remote_url": f"mooncakestore://{_MASTER}"}
_LENT_BYTES = 10 << 30  # so that nothing is evicted. Up to 7 GiB of it are touched
# A quarter of the layers, so that memory holds every prompt and two cores can outrun the prefill.
_QUARTER = dataclasses.replace(DEEPSEEK_V3, model={**DEEPSEEK_V3.model, "num_hidden_layers": 15})
# As when a model runs. An idle engine's polling takes as much CPU as Mooncake takes to receive.
_STEP_SECONDS = 0.01
_NICED = "its own client, waiting at the priority of ours"
_BATCH_KEYS = 128  # the chunks of a 32k-token prompt


def main(rows: str, quick: str = "") -> None:
    """Writes a line of JSON for each result."""
    with closing(Network()) as network, open(rows, "w") as file:
        for result in _measure(network.add_host(), bool(quick)):
            print(json.dumps(dataclasses.asdict(result)), file=file, flush=True)


def _measure(other: Host, quick: bool) -> Iterator[Result]:
    @contextmanager
    def empty() -> Iterator[Paced]:
        def paced(read_rate: float | None = None, write_rate: float | None = None) -> Any:
            other.pace(sends=read_rate, receives=write_rate)
            return _SETTINGS

        with _cluster(other):
            yield paced

    yield from _hit(other, length=8192 if quick else 16384, rounds=3 if quick else 9)
    yield from _master(other, count=20_480 if quick else 204_800)
    yield from _small_objects(other, length=16384 if quick else 131072)
    yield from under_load(TierUnderLoad("Mooncake host", _QUARTER, empty), quick)


def _hit(other: Host, length: int, rounds: int) -> Iterator[Result]:
    """Ours includes the lookup, the checksums and the engine's steps. Its own client only reads."""
    (tokens,), nbytes = new_prompts(1, length), DEEPSEEK_V3.bytes_of(length)
    size = DEEPSEEK_V3.bytes_of(CHUNK_TOKENS) + TRAILER_2_BYTES
    # The pool keeps nothing, and a hit is waited for however slow it is.
    settings: dict[str, Any] = {**_SETTINGS, "local_cpu": False, "tier_timeout": 60}
    with (
        _cluster(other) as (view, _),
        new_host(DEEPSEEK_V3, 2 * nbytes, length + 8192, 8192, **settings) as (engine, store),
        _own_client() as client,
    ):
        store.wait_until_idle()
        engine.serve(tokens)
        engine.forget()
        store.wait_until_idle()
        keys = [key for key in view.keys() if client.get_size(key) == size]  # noqa: SIM118
        memory = mmap.mmap(-1, len(keys) * size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        addresses = [linux.address_of(memory) + index * size for index in range(len(keys))]

        def ours(_: int) -> float:
            store.wait_until_idle()
            before = store.status().counts.get("fetched_objects", 0)
            request, start = engine.request(tokens), time.monotonic()
            engine.add(request)
            while not request.computed:
                engine.step()
                time.sleep(0 if request.restored else _STEP_SECONDS)
            seconds = time.monotonic() - start
            engine.forget()
            fetched = store.status().counts.get("fetched_objects", 0) - before
            if (request.restored, fetched) != (length, len(keys)):
                raise Invalid("the hit did not come from the other host")
            return nbytes / seconds / 1e9

        def own(threads: int, niceness: int, _: int) -> float:
            def read(first: int) -> list[int]:
                mine = keys[first::threads]
                return client.batch_get_into(mine, addresses[first::threads], [size] * len(mine))

            start = time.monotonic()
            with ThreadPoolExecutor(threads, initializer=partial(os.nice, niceness)) as executor:
                if {n for sizes in executor.map(read, range(threads)) for n in sizes} != {size}:
                    raise Invalid("Mooncake's own client did not read every object")
            return nbytes / (time.monotonic() - start) / 1e9

        trials: dict[str, Callable[[int], float]] = {"ours": ours}
        trials["its own client, in one batch"] = partial(own, 1, 0)
        trials["its own client, on two threads"] = partial(own, 2, 0)
        trials[_NICED] = partial(own, 1, WAITER_NICENESS)
        rates = interleave(trials, rounds)
    name = f"A {length // 1024}k-token DeepSeek-V3 hit from another Mooncake host"
    mine, niced = rates.pop("ours"), {_NICED: rates.pop(_NICED)}
    yield compare(name, "GB/s", mine, rates, at_least=0.8)
    yield compare(f"{name}, at equal priority", "GB/s", mine, niced)


def _master(other: Host, count: int) -> Iterator[Result]:
    """What a key costs the master. A save asks for it and writes it, and a hit asks and reads."""
    owner, memory = os.urandom(OWNER_BYTES), mmap.mmap(-1, mmap.PAGESIZE)
    batches = [
        [mooncake_key(owner + os.urandom(32)) for _ in range(_BATCH_KEYS)]
        for _ in range(count // _BATCH_KEYS)
    ]
    places = [linux.address_of(memory)] * _BATCH_KEYS, [8] * _BATCH_KEYS
    with _cluster(other) as (_, master), _own_client() as client:

        def keys_per_cpu_second(move: Callable[..., list[int]]) -> float:
            start = sum(master.cpu_times()[:2])
            for keys in batches:
                if min(client.batch_is_exist(keys) + move(keys, *places)) < 0:
                    raise Invalid("Mooncake has refused a key")
            return count / (sum(master.cpu_times()[:2]) - start)

        before = master.memory_info().rss
        saves = keys_per_cpu_second(client.batch_put_from)
        key_bytes = (master.memory_info().rss - before) / count
        hits = keys_per_cpu_second(client.batch_get_into)
    needed = {"100 hosts at 10,000 tokens/s, a key for each chunk": [1e6 / CHUNK_TOKENS]}
    for kind, rate in ("saved", saves), ("hit", hits):
        yield compare(f"Keys {kind} on one core of Mooncake's master", "keys/s", [rate], needed)
    chunk = {"a DeepSeek-V3 chunk": [DEEPSEEK_V3.bytes_of(CHUNK_TOKENS)]}
    yield compare("Memory of Mooncake's master for a key", "bytes", [key_bytes], chunk)


def _small_objects(other: Host, length: int) -> Iterator[Result]:
    shape, prompts, tokens = SMALL_SHARDS, new_prompts(4, length), 4 * length
    sizes = 2 * shape.shards * shape.bytes_of(tokens), length + 8192, 8192
    with _cluster(other) as (view, _):

        def requests() -> float:
            names = "batch_exist_key", "batch_get_replica_list"
            return sum(view.metric(f"{name}_requests_total") for name in names)

        with new_host(shape, *sizes, **_SETTINGS) as (engine, store):
            for each in prompts:
                engine.serve(each)
                store.wait_until_idle()
        with new_host(shape, *sizes, **_SETTINGS) as (engine, store):
            serve(engine, new_prompts(1, 4096))
            store.wait_until_idle()
            before = requests()
            restored = restored_tokens(serve(engine, prompts))
            store.wait_until_idle()
            after = requests()
            engine.rig.add(new_prompts(1, 4096)[0], kv_transfer_params={"lmcache.skip_save": True})
            engine.settle()
            for_a_miss = requests() - after
    name = f"Restored of four {length // 1024}k-token hits from Mooncake"
    yield compare(name, "tokens", [restored], {"all": [tokens]}, at_least=1.0)
    objects = {"objects": [shape.shards * tokens // CHUNK_TOKENS]}
    name = "Requests to its master for them, at 8 shards"
    yield compare(name, "requests", [after - before], objects, at_most=1.2)
    name = "Round trips to its master for a miss"
    yield compare(name, "round trips", [for_a_miss], {"one": [1]}, at_most=1.0)


@contextmanager
def _cluster(other: Host) -> Iterator[tuple[MasterView, psutil.Process]]:
    """A new master, to which the other host lends."""
    view, quiet = MasterView(SWITCH_ADDRESS, _HTTP_PORT), subprocess.DEVNULL
    command = [str(find_master()), f"-rpc_address={SWITCH_ADDRESS}", f"-metrics_port={_HTTP_PORT}"]

    def is_up() -> bool:
        with suppress(OSError):
            return view.lent_bytes() == 0
        return False

    other.pace()
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as master:
        try:
            wait_until(is_up, "Mooncake's master to start")
            with lending(other, _MASTER, _LENT_BYTES):
                yield view, psutil.Process(master.pid)
        finally:
            master.kill()


@contextmanager
def _own_client() -> Iterator[Any]:
    os.environ.update(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR")
    from mooncake.store import MooncakeDistributedStore

    with closing(MooncakeDistributedStore()) as client:
        if client.setup(SWITCH_ADDRESS, "P2PHANDSHAKE", 0, 0, "tcp", "", _MASTER):
            raise Invalid("Mooncake's own client did not start")
        yield client
