"""Measures the copy path: its submissions to the device, its copies by the CPU, and its speed."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from operator import attrgetter
from typing import Any, NamedTuple
from unittest import mock

import torch

from lmcache_ascend.bench.host_costs import DEVICE_TOKENS, LONG_TOKENS, POOL_BYTES
from lmcache_ascend.bench.metered import MeteredEngine, offloading_config, side_by_side
from lmcache_ascend.bench.results import Result, compare, interleave
from lmcache_ascend.bench.shapes import BLOCK_TOKENS, DEEPSEEK_V3
from lmcache_ascend.bench.store import running_store
from lmcache_ascend.config.load import pick_settings
from lmcache_ascend.npu import probe
from lmcache_ascend.npu.routes import Route
from lmcache_ascend.store.process.pool import SharedPool
from lmcache_ascend.testing import emulator, is_simulated
from lmcache_ascend.testing.device import Npu
from lmcache_ascend.testing.rig import prompt


class _Rates(NamedTuple):
    save_gbps: float
    load_gbps: float


def submissions(quick: bool) -> Iterator[Result]:
    """Yields nothing on a real NPU, because only the fake one counts submissions."""
    if not is_simulated():
        return
    with running_store(POOL_BYTES) as store:
        others = {"OffloadingConnector": offloading_config(POOL_BYTES)}
        for route in Route.STAGED, Route.DIRECT:
            with side_by_side(
                store, {"route": route.value}, others, DEEPSEEK_V3, DEVICE_TOKENS
            ) as engines:
                yield from _count_submissions(route, engines)


def _count_submissions(route: Route, engines: dict[str, MeteredEngine]) -> Iterator[Result]:
    npu, tokens = Npu(), prompt(LONG_TOKENS + 1, seed=int(route is Route.DIRECT))
    nbytes, counts, copied = DEEPSEEK_V3.bytes_of(LONG_TOKENS), {}, 0
    calls: dict[str, int] = {}
    for name in "OffloadingConnector", "ours":
        npu.reset_counters()
        engines[name].serve(tokens)
        engines[name].forget()
        copied = _bytes_through_the_host()
        npu.reset_counters()
        batch = torch.ops._C_ascend.swap_blocks_batch
        with mock.patch.object(torch.ops._C_ascend, "swap_blocks_batch", wraps=batch) as batched:
            engines[name].time_hit(tokens)
        counts[name] = npu.counters()["submissions"]
        # A call of our launcher is two submissions: the upload of its table, and the launch.
        calls[name] = batched.call_count or counts[name] - npu.counters()["launches"]
    planes = LONG_TOKENS // BLOCK_TOKENS * DEEPSEEK_V3.layers * len(DEEPSEEK_V3.widths)
    baselines = {
        "OffloadingConnector, each entry of its batched call": [counts["OffloadingConnector"]],
        "one for each block and plane": [planes],
    }
    name = f"32k-token load, submissions, {route}"
    yield compare(name, "", [counts["ours"]], baselines, at_most=1 / 50)
    theirs = {"OffloadingConnector, its batched calls": [calls["OffloadingConnector"]]}
    yield compare(f"32k-token load, calls that submit, {route}", "", [calls["ours"]], theirs)
    if route is Route.STAGED:
        sizes = [d.nbytes for d in emulator.load().dmas() if d.host_memory == emulator.REGISTERED]
        name = "32k-token load, smallest DMA of KV, staged"
        yield compare(name, "MiB", [min(sizes) / 2**20], {"4 MiB": [4]}, at_least=1.0)
    copies = (copied + _bytes_through_the_host()) / (2 * nbytes)
    yield compare(f"Host copies of each byte, {route}", "", [copies], {"one": [1]}, at_most=0)


def _bytes_through_the_host() -> int:
    """KV that the device moved to or from memory other than the pool, which the CPU must copy."""
    runtime = emulator.load()
    sizes = sorted(d.nbytes for d in runtime.dmas() if d.host_memory != emulator.REGISTERED)
    return sum(sizes[runtime.get("launches") :])  # each launch fetches its small table first


def routes(quick: bool) -> Iterator[Result]:
    """Each route and copier beside a plain copy. Only the fastest on a real NPU has a target."""
    npu, nbytes = Npu(), (32 if quick else 128) << 20
    cores = [pick_settings(["copy_cores"], {}).copy_cores]
    with closing(SharedPool(nbytes)) as pool:
        trials: dict[str, Any] = {
            "routes": lambda _: probe.survey(npu.device, pool.fd, pool.size, cores=cores),
            "plain": lambda _: _plain_copy_gbps(npu.device, nbytes),
        }
        samples = interleave(trials, rounds=3, warm_up=0)
    best = max(samples["routes"][0], key=lambda trial: trial.load_gbps)
    for taken in zip(*samples["routes"], strict=True):
        route, copier = taken[0].route, taken[0].copier
        if problem := taken[0].problem:
            print(f"\n{route}/{copier} does not work here: {problem}", file=sys.stderr)
            continue
        target = 0.9 if taken[0] is best and not npu.is_fake else None
        for direction in "save", "load":
            gbps = attrgetter(f"{direction}_gbps")
            plain = {"a plain copy": [gbps(rates) for rates in samples["plain"]]}
            name = f"Route {route}, {copier} copier, {direction}"
            yield compare(name, "GB/s", [gbps(trial) for trial in taken], plain, at_least=target)


def _plain_copy_gbps(npu: torch.device, nbytes: int) -> _Rates:
    """One DMA to pinned memory, and one back."""
    on_device = torch.ones(nbytes, dtype=torch.uint8, device=npu)
    on_host = torch.ones(nbytes, dtype=torch.uint8, pin_memory=True)

    def gbps(target: torch.Tensor, source: torch.Tensor) -> float:
        torch.npu.synchronize()
        start = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.npu.synchronize()
        return nbytes / (time.perf_counter() - start) / 1e9

    gbps(on_host, on_device)  # a warm-up
    return _Rates(save_gbps=gbps(on_host, on_device), load_gbps=gbps(on_device, on_host))
