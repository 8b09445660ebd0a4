"""The store's process, whether an engine starts it or an operator.

It takes the lock and listens before it imports anything heavy, so that clients have a socket to
wait on from the first moment and nobody starts a second store.
"""

import contextlib
import fcntl
import gc
import importlib
import logging
import os
import pickle
import resource
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from lmcache_ascend.client.address import Address
from lmcache_ascend.config import StoreSettings
from lmcache_ascend.config.classes import POLICIES
from lmcache_ascend.log import PREFIX, get_logger
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import Lost
from lmcache_ascend.store.cutoffs import Clears
from lmcache_ascend.store.policy import EvictionPolicy
from lmcache_ascend.store.process.environment import prepare_for_lmcache
from lmcache_ascend.store.process.host_memory import HostMemory
from lmcache_ascend.store.process.lock import AddressLock
from lmcache_ascend.store.process.pool import SharedPool
from lmcache_ascend.store.tiers import Tier
from lmcache_ascend.store.tiers.factory import make_tiers

logger = get_logger(__name__)

_FINISH_SECONDS = 25.0
_REFUSE_SECONDS = 0.5
_MEMORY_SECONDS = 5.0
_MAX_LOG_BYTES = 1 << 20


class _LogFormatter(logging.Formatter):
    """Puts the package's name on every line, also on a traceback's and on another library's."""

    def format(self, record: logging.LogRecord) -> str:
        head = f"{self.formatTime(record)} {record.levelname} {PREFIX}"
        lines = super().format(record).splitlines()
        return "\n".join(head + line.removeprefix(PREFIX) for line in lines)


def run(
    settings: StoreSettings,
    pool_bytes: int | None,
    lock: AddressLock,
    foreground: bool,
    device_bytes: int = 0,
) -> int:
    """Serves until the store should leave. End the process with `leave` afterwards.

    With no `pool_bytes`, the pool is sized from the free memory and from `device_bytes`.
    """
    _configure_logging()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
    stop_signals: list[int] = []

    def stop(number: int, frame: object) -> None:
        stop_signals.append(number)
        os.eventfd_write(wake_fd, 1)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    gc.disable()  # imports make much to walk, and little garbage
    try:
        pool, tiers = _make_pool_and_tiers(settings, pool_bytes, device_bytes, lock.address)
        from lmcache_ascend.store.process.server import Server
        from lmcache_ascend.store.store import Store

        clears = Clears(lock.address.file("clears"))
        store = Store(
            settings, pool, tiers=tiers, wake=lambda: os.eventfd_write(wake_fd, 1), clears=clears
        )
        store.notes += pool.notes + _address_notes(lock.address)
    except Exception as error:
        logger.error("the store cannot start: %s", error)
        _refuse(lock.listener, f"the store cannot start: {error}")
        lock.release()
        return 1
    store.foreground = foreground
    for note in store.notes:
        logger.warning("%s", note)
    memory = f"a pool of {pool.size / 2**30:.3g} GiB under the policy {settings.eviction_policy}"
    parts = [memory, *(tier.spec.description for tier in tiers)]
    logger.info("the store is ready in %s, with %s", lock.address.directory, "; ".join(parts))
    gc.freeze()  # or each full collection would walk every module
    gc.set_threshold(20_000, 20, 50)
    gc.enable()
    sys.setswitchinterval(0.001)  # a lookup waits this long behind a tier's thread
    server = Server(store, pool.fd, lock.listener, wake_fd)
    server.serve(until=lambda: bool(stop_signals))
    lock.release()
    server.finish_writes(_FINISH_SECONDS)
    if store.lower.is_writing:
        logger.warning("giving up the writes that did not finish within %g s", _FINISH_SECONDS)
    store.lower.close()
    logger.info("the store has stopped")
    return 0


def leave(status: int) -> NoReturn:
    """Exits without waiting for threads, which a hung disk may hold for ever."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    get_logger("lmcache_ascend").setLevel(logging.INFO)


def _make_pool_and_tiers(
    settings: StoreSettings, pool_bytes: int | None, device_bytes: int, address: Address
) -> tuple[SharedPool, list[Tier]]:
    prepare_for_lmcache()
    POLICIES.load(settings.eviction_policy, EvictionPolicy)  # fail before the pool is filled
    tiers = make_tiers(settings)
    # The memory of an earlier store must be free before it can be counted.
    follows = _follows_a_leaving_store(address, _FINISH_SECONDS if pool_bytes is None else 0)
    patience = _MEMORY_SECONDS + (_FINISH_SECONDS if follows else 0)
    if pool_bytes is None:
        time.sleep(_MEMORY_SECONDS if follows else 0)  # its workers let go of the pool after it
        pool_bytes = HostMemory(Path("/")).auto_pool_bytes(device_bytes)
    with ThreadPoolExecutor(1) as executor:
        pool = executor.submit(SharedPool, pool_bytes, populate=bool(tiers), patience=patience)
        if settings.l2_adapters:  # importing LMCache takes seconds, and so does filling the pool
            importlib.import_module("lmcache_ascend.store.tiers.remote.adapter")
    return pool.result(), tiers


def _address_notes(address: Address) -> list[str]:
    return [*filter(None, [address.note])] + [
        f"a store of another release (protocol {version}) runs in {address.directory}, so this "
        "one runs beside it with a pool of its own"
        for version in address.other_versions()
    ]


def _follows_a_leaving_store(address: Address, wait_seconds: float) -> bool:
    """Whether an earlier store still had its pool. Every store shares this lock until it exits."""
    fd = os.open(address.file("pool"), os.O_RDWR | os.O_CREAT, 0o600)  # open until we exit
    deadline, follows = time.monotonic() + wait_seconds, False
    try:
        while not follows or time.monotonic() < deadline:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                follows = True
                time.sleep(0.05)
    finally:
        fcntl.flock(fd, fcntl.LOCK_SH)
    return follows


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
    """What `client.launcher` runs. It reads a pickled `Recipe` from standard input."""
    recipe = pickle.load(sys.stdin.buffer)
    address = Address.of(recipe.settings)
    try:
        lock = AddressLock(address)
    except BlockingIOError:
        return
    _detach(address)
    try:
        leave(
            run(
                recipe.settings,
                recipe.pool_bytes,
                lock,
                foreground=False,
                device_bytes=recipe.device_bytes,
            )
        )
    except BaseException:
        logger.exception("the store has failed")
        leave(1)
