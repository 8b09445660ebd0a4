"""`lmcache-ascend store`: the host store in the foreground, so that it outlives engines."""

import argparse
import sys
import time
from collections.abc import Sequence

from lmcache_ascend.client import admin
from lmcache_ascend.client.address import Address
from lmcache_ascend.config import Settings, SettingsError, load_settings
from lmcache_ascend.protocol.messages import AskStatus, StepDown
from lmcache_ascend.store.process import exporter, service
from lmcache_ascend.store.process.lock import AddressLock

_TAKE_OVER_SECONDS = 120.0
_LOOPBACK = "127.0.0.1"


def main(argv: Sequence[str]) -> int:
    options = _parse(argv)
    try:
        settings = load_settings()
        for note in settings.notes:
            print(f"lmcache-ascend store: {note}", file=sys.stderr)
        # The port comes first, so that a failure to get it costs a running store nothing.
        if options.metrics_port:
            _serve_metrics(settings, options.metrics_host or _LOOPBACK, options.metrics_port)
        lock = _take_lock(settings)
    except (SettingsError, OSError) as error:
        print(f"lmcache-ascend store: {error}", file=sys.stderr)
        return 1
    pool_bytes = settings.pool_bytes(options.workers)
    service.leave(service.run(settings, pool_bytes, lock, foreground=True))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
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
    parser.add_argument(
        "--metrics-port",
        type=int,
        metavar="PORT",
        help="serve /metrics and /health over HTTP on this port (default: no port is opened)",
    )
    parser.add_argument(
        "--metrics-host",
        metavar="HOST",
        help=f"the address to serve them on, such as 0.0.0.0 (default: {_LOOPBACK})",
    )
    options = parser.parse_args(argv)
    if options.workers < 1:
        parser.error("--workers must be 1 or more")
    if options.metrics_port is not None and not 0 < options.metrics_port < 65536:
        parser.error("--metrics-port must be from 1 to 65535")
    if options.metrics_host and not options.metrics_port:
        parser.error("--metrics-host needs --metrics-port")
    return options


def _serve_metrics(settings: Settings, host: str, port: int) -> None:
    try:
        exporter.start(settings, host, port)
    except OSError as error:
        raise OSError(
            f"cannot serve metrics on port {port} of {host}: {error.strerror}. "
            "Choose another --metrics-port or --metrics-host"
        ) from None
    print(
        f"lmcache-ascend store: /metrics and /health are on port {port} of {host}", file=sys.stderr
    )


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
