"""Measures a hit on files that are neither in the pool nor in Linux's page cache."""

import gc
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from lmcache_ascend.bench import device
from lmcache_ascend.bench.metered import (
    MeteredEngine,
    TransferConfig,
    metered_engine,
    offloading_config,
    our_config,
)
from lmcache_ascend.bench.results import OFFLOADING_IN_JSON, Invalid, Result, compare, interleave
from lmcache_ascend.bench.shapes import DEEPSEEK_V3
from lmcache_ascend.bench.store import BenchStore, running_store, wait_until
from lmcache_ascend.store.process.pool import SharedPool
from lmcache_ascend.testing.rig import prompt

_TOKENS = 4096
_PROMPT_BYTES = DEEPSEEK_V3.bytes_of(_TOKENS)
_POOL_BYTES = _PROMPT_BYTES * 5 // 4  # so that each prompt evicts the one before it
_DEVICE_TOKENS = _TOKENS + 512
_PROMPTS = 3

T = TypeVar("T")


def disk(quick: bool) -> Iterator[Result]:
    """The files go in the temporary directory, so TMPDIR chooses the disk."""
    prompts = [prompt(_TOKENS + 1, seed) for seed in range(_PROMPTS)]
    with tempfile.TemporaryDirectory(prefix="bench-disk-") as name, ExitStack() as running:
        folders = {key: Path(name, key) for key in ("ours", "128", "256")}
        # With the default `tier_timeout`, a disk that is too slow gives a miss, and so no figure.
        tier = {"local_disk": str(folders["ours"]), "max_local_disk_size": 8}
        # This pool is doubled, because only half of a pool may be waiting to be written to disk.
        with (
            running_store(2 * _POOL_BYTES, **tier) as store,
            _engine(our_config(store), store) as engine,
        ):
            files, written = _write(engine, prompts, folders["ours"])
        del engine
        gc.collect()
        store = running.enter_context(running_store(_POOL_BYTES, **tier))
        engines = {"ours": running.enter_context(_engine(our_config(store), store))}
        engines["ours"].check_restores(prompts[-1], written)
        # OffloadingConnector is not restarted, because it names its files after the model's
        # folder, and each rig has a new one.
        for tokens in ("256",) if quick else ("128", "256"):
            engine = running.enter_context(
                _engine(_offloading_with_files(folders[tokens], int(tokens)))
            )
            _, written = _write(engine, prompts, folders[tokens])
            engine.check_restores(prompts[-1], written)
            engines[f"OffloadingConnector's file tier, {tokens}-token chunks"] = engine
        del written
        # The plain read gets memory like the store's, since scattered pages would slow it down.
        buffer = running.enter_context(closing(SharedPool(_POOL_BYTES, populate=True))).view

        def cold(trial: Callable[[T], float], inputs: list[T], number: int) -> float:
            _drop_from_page_cache(Path(name))
            return _PROMPT_BYTES / trial(inputs[number % _PROMPTS]) / 1e9

        trials = {n: partial(cold, partial(_hit_seconds, e), prompts) for n, e in engines.items()}
        plain = {"a plain read": 0, "a plain read, O_DIRECT": os.O_DIRECT}
        for label, flags in plain.items():
            with suppress(OSError):  # not every file system has direct I/O
                _read_seconds(buffer, flags, files[0])
                trials[label] = partial(cold, partial(_read_seconds, buffer, flags), files)
        with device.moving_no_bytes():
            rates = interleave(trials, 3 if quick else 11)
        if store.status().hit_tokens.keys() - {"disk"}:
            raise Invalid(f"not every hit came from the disk: {store.status().hit_tokens}")
    mine, name = rates.pop("ours"), "Disk hit after a restart, beside"
    reads = {label: rates.pop(label) for label in plain if label in rates}
    yield compare(f"{name} a plain read", "GB/s", mine, reads, at_least=0.7)
    yield compare(f"{name} {OFFLOADING_IN_JSON}", "GB/s", mine, rates, at_least=1.0)


def _engine(
    connector: TransferConfig, store: BenchStore | None = None
) -> AbstractContextManager[MeteredEngine]:
    return metered_engine(connector, DEEPSEEK_V3, _DEVICE_TOKENS, store)


def _offloading_with_files(folder: Path, chunk_tokens: int) -> TransferConfig:
    tiers = [{"type": "fs", "root_dir": str(folder)}]
    spec = "TieringOffloadingSpec"
    return offloading_config(
        _POOL_BYTES, spec_name=spec, secondary_tiers=tiers, block_size=chunk_tokens
    )


def _write(
    engine: MeteredEngine, prompts: list[list[int]], folder: Path
) -> tuple[list[list[Path]], list[torch.Tensor]]:
    """Gets the prompts onto the disk. Returns each one's files, and the last one's KV."""
    files: list[list[Path]] = []
    for count, tokens in enumerate(prompts, 1):
        written = engine.fill(tokens)
        wait_until(partial(_holds, folder, count * _PROMPT_BYTES), "the files to be written")
        files.append(sorted(set(_files(folder)).difference(*files)))
    os.sync()
    return files, written


def _holds(folder: Path, nbytes: int) -> bool:
    with suppress(FileNotFoundError):  # a temporary file has just been renamed
        return sum(file.stat().st_size for file in _files(folder)) >= nbytes
    return False


def _files(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.suffix in (".kv", ".bin")]


def _drop_from_page_cache(folder: Path) -> None:
    for path in _files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _hit_seconds(engine: MeteredEngine, tokens: list[int]) -> float:
    return engine.time_hit(tokens).seconds


def _read_seconds(buffer: memoryview, flags: int, files: list[Path]) -> float:
    """Times reading the files one after another, each in one call, into populated memory."""
    start, offset = time.perf_counter(), 0
    for path in files:
        fd = os.open(path, os.O_RDONLY | flags)
        try:
            offset += os.readv(fd, [buffer[offset:]]) // mmap.PAGESIZE * mmap.PAGESIZE
        finally:
            os.close(fd)
    return time.perf_counter() - start
