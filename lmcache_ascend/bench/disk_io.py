"""Measures the disk tier's own writes and reads, beside plain parallel I/O on the same files."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

from lmcache_ascend.bench.results import Invalid, Result, compare, interleave
from lmcache_ascend.bench.shapes import DEEPSEEK_V3
from lmcache_ascend.core.keys import OWNER_BYTES
from lmcache_ascend.store.process.pool import SharedPool
from lmcache_ascend.store.tiers import Item, ReadResult
from lmcache_ascend.store.tiers.disk import DiskTier

_OBJECT_BYTES = DEEPSEEK_V3.bytes_of(256)
_OURS = "ours"

_Move = Callable[[DiskTier, Item], None]


def disk_io(quick: bool) -> Iterator[Result]:
    """The files go in the temporary directory, so TMPDIR chooses the disk."""
    count, rounds = (16, 3) if quick else (32, 11)
    with (
        tempfile.TemporaryDirectory(prefix="bench-disk-io-") as directory,
        closing(SharedPool(count * _OBJECT_BYTES, populate=True)) as pool,
    ):
        tier, items = DiskTier(directory, 2 * count * _OBJECT_BYTES), _items(pool.view, count)
        tier.open()
        tier.open_for_writes()

        def measure(what: str, rate: Callable[..., float], moves: dict[str, _Move]) -> Result:
            trials = {label: partial(rate, tier, items, move) for label, move in moves.items()}
            rates = interleave(trials, rounds)
            name = f"Disk tier's {what}, beside plain parallel I/O"
            return compare(name, "GB/s", rates.pop(_OURS), rates, at_least=0.8)

        yield measure("writes", _write_rate, {_OURS: _write, "plain writes": _write_plainly})
        _write_rate(tier, items, _write, 0)  # the plain writes leave no trailers
        reads: dict[str, _Move] = {_OURS: _read, "plain reads": partial(_read_plainly, 0)}
        with suppress(OSError):  # not every file system has direct I/O
            _read_plainly(os.O_DIRECT, tier, items[0])
            reads["plain reads, O_DIRECT"] = partial(_read_plainly, os.O_DIRECT)
        yield measure("reads", _read_rate, reads)


def _items(memory: memoryview, count: int) -> list[Item]:
    if len(memory) < count * _OBJECT_BYTES:
        raise Invalid("this host has too little memory for the objects")
    items, content = [], os.urandom(_OBJECT_BYTES)
    for number in range(count):
        data = memory[number * _OBJECT_BYTES : (number + 1) * _OBJECT_BYTES]
        data[:] = content
        items.append(Item(bytes(OWNER_BYTES) + os.urandom(32), data))
    return items


def _write_rate(tier: DiskTier, items: Sequence[Item], move: _Move, _round: int) -> float:
    """Writes new files through the page cache, and stops the clock once the disk has them."""
    tier.clear()
    os.sync()
    start = time.perf_counter()
    _in_parallel(tier.capabilities.max_writes, partial(move, tier), items)
    _for_each_file(tier, items, os.fsync)
    return _rate(items, start)


def _read_rate(tier: DiskTier, items: Sequence[Item], move: _Move, _round: int) -> float:
    """Reads files that are not in the page cache."""
    _for_each_file(tier, items, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))
    start = time.perf_counter()
    _in_parallel(tier.capabilities.max_reads, partial(move, tier), items)
    return _rate(items, start)


def _rate(items: Sequence[Item], start: float) -> float:
    return len(items) * _OBJECT_BYTES / (time.perf_counter() - start) / 1e9


def _in_parallel(threads: int, move: Callable[[Item], None], items: Sequence[Item]) -> None:
    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(move, items))


def _for_each_file(tier: DiskTier, items: Sequence[Item], call: Callable[[int], None]) -> None:
    for item in items:
        with open(tier.path(item.name), "rb") as file:
            call(file.fileno())


def _write(tier: DiskTier, item: Item) -> None:
    tier.write([item])


def _read(tier: DiskTier, item: Item) -> None:
    if tier.read([item]) != [ReadResult.INTACT]:
        raise Invalid("the disk tier did not give back what was written")


def _write_plainly(tier: DiskTier, item: Item) -> None:
    path = tier.path(item.name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(item.data)


def _read_plainly(flags: int, tier: DiskTier, item: Item) -> None:
    fd = os.open(tier.path(item.name), os.O_RDONLY | flags)
    try:
        if os.readv(fd, [item.data]) != len(item.data):
            raise Invalid("a plain read was cut short")
    finally:
        os.close(fd)
