"""`lmcache-ascend store`: the host store in the foreground, so that it outlives engines."""

import argparse
import sys
import time
from collections.abc import Sequence

from lmcache_ascend.config import Settings, SettingsError, load_settings
from lmcache_ascend.store import admin, service
from lmcache_ascend.store.address import Address
from lmcache_ascend.store.protocol import AskStatus, StepDown

_TAKE_OVER_SECONDS = 120.0


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lmcache-ascend store",
        description="Run the host store until SIGTERM. It reads the same LMCACHE_* settings as an "
        "engine, and takes the place of a store that an engine has started.",
    )
    parser.add_argument(
        "--workers",
        type=int,
        default=1,
        help="NPUs that it serves: the pool is LMCACHE_MAX_LOCAL_CPU_SIZE times this (default: 1)",
    )
    workers = parser.parse_args(argv).workers
    if workers < 1:
        parser.error("--workers must be 1 or more")
    try:
        settings = load_settings()
        for note in settings.notes:
            print(note, file=sys.stderr)
        seat = _take_seat(settings)
    except (SettingsError, OSError) as error:
        print(f"lmcache-ascend store: {error}", file=sys.stderr)
        return 1
    pool_bytes = int(settings.max_local_cpu_size * workers * 2**30)
    service.leave(service.run(settings, pool_bytes, seat, foreground=True))


def _take_seat(settings: Settings) -> service.Seat:
    """While this store restarts, engines start one of their own. That one has to make way."""
    address = Address.of(settings)
    deadline = time.monotonic() + _TAKE_OVER_SECONDS
    while time.monotonic() < deadline:
        try:
            return service.Seat(address)
        except BlockingIOError:
            status = admin.ask(settings, [StepDown(), AskStatus()], _TAKE_OVER_SECONDS)
        if status and status.foreground:
            raise OSError(f"process {status.pid} runs the store in {address.directory} already")
        time.sleep(0.005)
    raise OSError(f"another process holds {address.file('lock')}, and does not answer")
