"""What the copy path asks of the device and of the host's CPU, and how fast it is."""

import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from lmcache_ascend.cli.bench.contestants import Contestant, line_up, rival
from lmcache_ascend.cli.bench.host_costs import DEVICE_TOKENS, LONG_TOKENS, POOL_BYTES
from lmcache_ascend.cli.bench.results import Result, compare, interleave
from lmcache_ascend.cli.bench.shapes import BLOCK_TOKENS, DEEPSEEK_V3
from lmcache_ascend.cli.bench.store import running_store
from lmcache_ascend.npu import probe
from lmcache_ascend.testing import emulator, is_simulated
from lmcache_ascend.testing.device import Npu
from lmcache_ascend.testing.rig import prompt


def submissions(quick: bool) -> Iterator[Result]:
    """Only the fake NPU counts what it is given."""
    if not is_simulated():
        return
    with running_store(POOL_BYTES) as store:
        others = {"rival": rival(POOL_BYTES)}
        for route in "staged", "direct":
            with line_up(store, {"route": route}, others, DEEPSEEK_V3, DEVICE_TOKENS) as field:
                yield from _count_submissions(route, field)


def _count_submissions(route: str, field: dict[str, Contestant]) -> Iterator[Result]:
    npu, tokens = Npu(), prompt(LONG_TOKENS + 1, seed=int(route == "direct"))
    nbytes, counts, copied = DEEPSEEK_V3.bytes_of(LONG_TOKENS), {}, 0
    for name in "rival", "ours":
        npu.reset_counters()
        field[name].serve(tokens)
        field[name].forget()
        copied = _bytes_through_the_host()
        npu.reset_counters()
        field[name].time_hit(tokens)
        counts[name] = npu.counters()["submissions"]
    planes = LONG_TOKENS // BLOCK_TOKENS * DEEPSEEK_V3.layers * len(DEEPSEEK_V3.widths)
    baselines = {"rival": [counts["rival"]], "one for each block and plane": [planes]}
    name = f"32k-token load, submissions, {route}"
    yield compare(name, "", [counts["ours"]], baselines, at_most=1 / 50)
    if route == "staged":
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
    npu, nbytes = Npu(), (32 if quick else 128) << 20
    trials: dict[str, Any] = {
        "routes": lambda _: probe.survey(npu.device, nbytes),
        "plain": lambda _: _plain_copy_gbps(npu.device, nbytes),
    }
    samples = interleave(trials, rounds=3, warm_up=0)
    best = max(samples["routes"][0], key=lambda trial: trial.load_gbps)
    for taken in zip(*samples["routes"], strict=True):
        route, copier, problem = taken[0][:3]
        if problem:
            print(f"\n{route}/{copier} does not work here: {problem}", file=sys.stderr)
            continue
        target = 0.9 if taken[0] is best and not npu.is_fake else None
        for index, direction in enumerate(("save", "load")):
            rates = [getattr(trial, f"{direction}_gbps") for trial in taken]
            plain = {"a plain copy": [pair[index] for pair in samples["plain"]]}
            name = f"Route {route}, {copier} copier, {direction}"
            yield compare(name, "GB/s", rates, plain, at_least=target)


def _plain_copy_gbps(npu: torch.device, nbytes: int) -> tuple[float, float]:
    """One DMA to pinned memory, and one back."""
    on_device = torch.ones(nbytes, dtype=torch.uint8, device=npu)
    on_host = torch.ones(nbytes, dtype=torch.uint8, pin_memory=True)

    def gbps(target: torch.Tensor, source: torch.Tensor) -> float:
        torch.npu.synchronize()
        start = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.npu.synchronize()
        return nbytes / (time.perf_counter() - start) / 1e9

    gbps(on_host, on_device)
    return gbps(on_host, on_device), gbps(on_device, on_host)
