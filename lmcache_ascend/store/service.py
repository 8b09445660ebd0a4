"""The store's process, whether an engine starts it or an operator.

It takes the lock and listens before it imports anything heavy, so that clients have a socket to
wait on from the first moment and nobody starts a second store.
"""

import contextlib
import fcntl
import gc
import logging
import os
import pickle
import resource
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn

from lmcache_ascend.config import Settings
from lmcache_ascend.log import get_logger
from lmcache_ascend.store import wire
from lmcache_ascend.store.address import Address
from lmcache_ascend.store.environment import prepare_for_lmcache
from lmcache_ascend.store.pool import Pool
from lmcache_ascend.store.protocol import Lost
from lmcache_ascend.store.tiers.specs import describe_tiers, make_backends

if TYPE_CHECKING:
    from lmcache_ascend.store.store import Store

logger = get_logger(__name__)

_FINISH_SECONDS = 25.0
_REFUSE_SECONDS = 0.5
_MEMORY_SECONDS = 5.0
_MAX_LOG_BYTES = 1 << 20


class Seat:
    """The right to be the store at an address: a lock that goes with its process, and a socket."""

    def __init__(self, address: Address) -> None:
        """Raises BlockingIOError if another store has it."""
        address.create()
        self.address = address
        self._lock = os.open(address.file("lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.listener = address.listen()
        except OSError:
            os.close(self._lock)
            raise
        self._socket_inode = address.file("sock").stat().st_ino

    def vacate(self) -> None:
        with contextlib.suppress(OSError):
            # If the directory was removed meanwhile, the socket there is a newer store's.
            if self.address.file("sock").stat().st_ino == self._socket_inode:
                self.address.file("sock").unlink()
        os.close(self._lock)


def run(settings: Settings, pool_bytes: int, seat: Seat, foreground: bool) -> int:
    """Serves until the store should leave. End the process with `leave` afterwards."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    get_logger("lmcache_ascend").setLevel(logging.INFO)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
    stop_signals: list[int] = []

    def stop(number: int, frame: object) -> None:
        stop_signals.append(number)
        os.eventfd_write(wake_fd, 1)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    gc.disable()  # importing torch makes much to walk, and little garbage
    try:
        store = _build(settings, pool_bytes, seat.address, wake_fd)
    except Exception as error:
        logger.error("the store cannot start: %s", error)
        _refuse(seat.listener, f"the store cannot start: {error}")
        seat.vacate()
        return 1
    from lmcache_ascend.store.server import Server

    store.foreground = foreground
    for note in store.notes:
        logger.warning("%s", note)
    tiers = "; ".join([f"a pool of {store.pool.size / 2**30:.3g} GiB", *describe_tiers(settings)])
    logger.info("the store is ready in %s, with %s", seat.address.directory, tiers)
    gc.freeze()  # or each full collection would walk all of torch
    gc.set_threshold(20_000, 20, 50)
    gc.enable()
    sys.setswitchinterval(0.001)  # a lookup waits this long behind a tier's thread
    server = Server(store, seat.listener, wake_fd)
    server.serve(until=lambda: bool(stop_signals))
    seat.vacate()
    server.finish_writes(_FINISH_SECONDS)
    if store.is_writing:
        logger.warning("giving up the writes that did not finish within %g s", _FINISH_SECONDS)
    store.close_tiers()
    logger.info("the store has stopped")
    return 0


def leave(status: int) -> NoReturn:
    """Exits without waiting for threads, which a hung disk may hold for ever."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)


def _build(settings: Settings, pool_bytes: int, address: Address, wake_fd: int) -> "Store":
    prepare_for_lmcache()
    backends = make_backends(settings)
    patience = _MEMORY_SECONDS + (_FINISH_SECONDS if _follows_a_leaving_store(address) else 0)
    with ThreadPoolExecutor(1) as executor:
        pool = executor.submit(Pool, pool_bytes, populate=bool(backends), patience=patience)
        from lmcache_ascend.store.store import Store

    store = Store(
        settings, pool.result(), backends=backends, wake=lambda: os.eventfd_write(wake_fd, 1)
    )
    store.notes += filter(None, [address.note])
    store.notes += (
        f"a store of another release (protocol {version}) runs in {address.directory}, so this "
        "one runs beside it with a pool of its own"
        for version in address.other_versions()
    )
    return store


def _follows_a_leaving_store(address: Address) -> bool:
    """That one keeps its pool, and its share of this lock, until it has finished its writes."""
    fd = os.open(address.file("pool"), os.O_RDWR | os.O_CREAT, 0o600)  # open until we exit
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        fcntl.flock(fd, fcntl.LOCK_SH)
    return False


def _refuse(listener: socket.socket, reason: str) -> None:
    """Tells the clients that are waiting, and those just behind them, why there is no store."""
    deadline = time.monotonic() + _REFUSE_SECONDS
    listener.settimeout(_REFUSE_SECONDS / 5)
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(wire.frame(Lost(reason)), socket.MSG_NOSIGNAL)


def _detach(address: Address) -> None:
    """Leaves the engine's process tree, which vLLM kills, and the CPUs that it is bound to."""
    log = address.file("log")
    is_long = log.exists() and log.stat().st_size > _MAX_LOG_BYTES
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if is_long else 0)
    log_fd, null_fd = os.open(log, flags, 0o600), os.open(os.devnull, os.O_RDONLY)
    if os.fork():
        os._exit(0)
    for source, target in (null_fd, 0), (log_fd, 1), (log_fd, 2):
        os.dup2(source, target)
    os.close(null_fd)
    os.close(log_fd)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))


def start_for_engine() -> None:
    """What `launcher` runs."""
    settings, pool_bytes = pickle.load(sys.stdin.buffer)
    address = Address.of(settings)
    try:
        seat = Seat(address)
    except BlockingIOError:
        return
    _detach(address)
    try:
        leave(run(settings, pool_bytes, seat, foreground=False))
    except BaseException:
        logger.exception("the store has failed")
        leave(1)
