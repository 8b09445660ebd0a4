"""Runs the stock `lmcache server` with a thread beside it that reads the benchmark's clocks."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path

from lmcache_ascend.bench import clocks, device
from lmcache_ascend.testing.lmcache_server import LMCacheServer

_ADDRESS_VARIABLE = "BENCH_METER_ADDRESS"
_READ_CLOCK, _MOVE_NO_BYTES = "read the clock", "move no bytes"
_EVICTS_ABOVE = 0.8  # the share of its pool at which the server starts to evict


class MeteredServer(LMCacheServer):
    def __init__(self, folder: Path, pool_bytes: int, chunk_tokens: int) -> None:
        address = str(folder / "meter")
        with Listener(address) as listener:
            super().__init__(
                log=folder / "server.log",
                env={_ADDRESS_VARIABLE: address},
                module=__name__,
                chunk_size=chunk_tokens,
                l1_size_gb=pool_bytes / _EVICTS_ABOVE / 2**30,
            )
            self._meter = listener.accept()

    def cpu_seconds(self) -> float:
        return self._ask(_READ_CLOCK)

    def move_no_bytes(self) -> None:
        """As `device.moving_no_bytes`, for the rest of the server's life."""
        self._ask(_MOVE_NO_BYTES)

    def close(self) -> None:
        with closing(self._meter):
            super().close()

    def _ask(self, request: str) -> float:
        self._meter.send(request)
        return float(self._meter.recv())


@contextmanager
def running_server(pool_bytes: int, chunk_tokens: int) -> Iterator[MeteredServer]:
    """Starts a server that holds `pool_bytes` without evicting."""
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        MeteredServer(Path(folder), pool_bytes, chunk_tokens) as server,
    ):
        yield server


def _answer() -> None:
    with Client(os.environ[_ADDRESS_VARIABLE]) as meter, ExitStack() as modes, suppress(EOFError):
        while True:
            if meter.recv() == _MOVE_NO_BYTES:
                modes.enter_context(device.moving_no_bytes())
                modes.enter_context(clocks.leaving_out_copies_and_sharing())
            meter.send(clocks.process_cpu())


if __name__ == "__main__":
    from lmcache.cli.main import main

    threading.Thread(target=_answer, daemon=True).start()
    main()
