"""A hit on files that no cache holds: neither the pool nor the kernel's."""

import gc
import mmap
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lmcache_ascend.cli.bench import device
from lmcache_ascend.cli.bench.contestants import Contestant, contestant, ours, rival
from lmcache_ascend.cli.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.cli.bench.shapes import DEEPSEEK_V3
from lmcache_ascend.cli.bench.store import Store, running_store, wait_until
from lmcache_ascend.store.pool import Pool
from lmcache_ascend.testing.rig import prompt

_TOKENS = 4096
_PROMPT_BYTES = DEEPSEEK_V3.bytes_of(_TOKENS)
_POOL_BYTES = _PROMPT_BYTES * 5 // 4  # so that each prompt evicts the one before it
_DEVICE_TOKENS = _TOKENS + 512
_PROMPTS = 3


def disk(quick: bool) -> Iterator[Result]:
    """The files go in the temporary directory, so TMPDIR chooses the disk."""
    prompts = [prompt(_TOKENS + 1, seed) for seed in range(_PROMPTS)]
    with tempfile.TemporaryDirectory(prefix="bench-disk-") as name, ExitStack() as running:
        folders = {key: Path(name, key) for key in ("ours", "128", "256")}
        # A slow disk is to be measured, not given up on.
        tier = {"local_disk": str(folders["ours"]), "max_local_disk_size": 8, "tier_timeout": 60}
        # Only half of a pool may wait for the disk.
        with running_store(2 * _POOL_BYTES, **tier) as store, _engine(ours(store), store) as each:
            files, written = _write(each, prompts, folders["ours"])
        del each
        gc.collect()
        store = running.enter_context(running_store(_POOL_BYTES, **tier))
        field = {"ours": running.enter_context(_engine(ours(store), store))}
        field["ours"].check_restores(prompts[-1], written)
        # The rival names its files after the rig's model folder, so it is spared the restart.
        for tokens in ("256",) if quick else ("128", "256"):
            each = running.enter_context(_engine(_rival_with_files(folders[tokens], int(tokens))))
            _, written = _write(each, prompts, folders[tokens])
            each.check_restores(prompts[-1], written)
            field[f"rival's file tier, {tokens}-token chunks"] = each
        del written
        # Memory like the store's, since scattered pages would slow the plain read down.
        buffer = running.enter_context(closing(Pool(_POOL_BYTES, populate=True))).view

        def cold(trial: Any, inputs: list[Any], number: int) -> float:
            _drop_from_page_cache(Path(name))
            return _PROMPT_BYTES / float(trial(inputs[number % _PROMPTS])) / 1e9

        trials = {n: partial(cold, partial(_hit_seconds, e), prompts) for n, e in field.items()}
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
    yield compare(f"{name} the rival", "GB/s", mine, rates, at_least=1.0)


def _engine(connector: Mapping[str, Any], store: Store | None = None) -> Any:
    return contestant(connector, DEEPSEEK_V3, _DEVICE_TOKENS, store)


def _rival_with_files(folder: Path, chunk_tokens: int) -> dict[str, Any]:
    tiers = [{"type": "fs", "root_dir": str(folder)}]
    spec = "TieringOffloadingSpec"
    return rival(_POOL_BYTES, spec_name=spec, secondary_tiers=tiers, block_size=chunk_tokens)


def _write(each: Contestant, prompts: list[list[int]], folder: Path) -> tuple[list[Any], Any]:
    """Returns each prompt's files, and the last one's KV."""
    files: list[list[Path]] = []
    for count, tokens in enumerate(prompts, 1):
        written = each.fill(tokens)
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


def _hit_seconds(each: Contestant, tokens: list[int]) -> float:
    return each.time_hit(tokens).seconds


def _read_seconds(buffer: memoryview, flags: int, files: list[Path]) -> float:
    """One file after another, each in one call, into memory that is ready."""
    start, offset = time.perf_counter(), 0
    for path in files:
        fd = os.open(path, os.O_RDONLY | flags)
        try:
            offset += os.readv(fd, [buffer[offset:]]) // mmap.PAGESIZE * mmap.PAGESIZE
        finally:
            os.close(fd)
    return time.perf_counter() - start
