"""`lmcache-ascend store`: the host store in the foreground, so that it outlives engines."""

import argparse
import sys
import time
from collections.abc import Sequence

from lmcache_ascend.client import admin
from lmcache_ascend.client.address import Address
from lmcache_ascend.config import Settings, SettingsError, load_settings
from lmcache_ascend.protocol.messages import AskStatus, StepDown
from lmcache_ascend.store.process import service
from lmcache_ascend.store.process.lock import AddressLock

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
        help="NPUs that it serves: the pool is LMCACHE_MAX_LOCAL_CPU_SIZE times this, unless that "
        "is auto (default: 1)",
    )
    workers = parser.parse_args(argv).workers
    if workers < 1:
        parser.error("--workers must be 1 or more")
    try:
        settings = load_settings()
        for note in settings.notes:
            print(f"lmcache-ascend store: {note}", file=sys.stderr)
        lock = _take_lock(settings)
    except (SettingsError, OSError) as error:
        print(f"lmcache-ascend store: {error}", file=sys.stderr)
        return 1
    service.leave(service.run(settings, settings.pool_bytes(workers), lock, foreground=True))


def _take_lock(settings: Settings) -> AddressLock:
    """Takes the address, after asking a store that an engine has started there to exit.

    Engines start such a store whenever this one is down, as during a restart.
    """
    address = Address.of(settings)
    deadline = time.monotonic() + _TAKE_OVER_SECONDS
    while time.monotonic() < deadline:
        try:
            return AddressLock(address)
        except BlockingIOError:
            status = admin.ask(settings, [StepDown(), AskStatus()], _TAKE_OVER_SECONDS)
        if status and status.foreground:
            raise OSError(f"process {status.pid} runs the store in {address.directory} already")
        time.sleep(0.005)
    raise OSError(f"another process holds {address.file('lock')}, and does not answer")
