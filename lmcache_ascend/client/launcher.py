"""Starts a store for engines that find none."""

import fcntl
import os
import pickle
import socket
import subprocess
import sys

from lmcache_ascend.client.address import Address
from lmcache_ascend.client.recipe import Recipe

_START_SECONDS = 60
# Without the working directory on its path, so that it imports the very code that the engine has.
_PROGRAM = (
    "import sys; sys.path = [entry for entry in sys.path if entry]; "
    "from lmcache_ascend.store.process.service import start_for_engine; start_for_engine()"
)


def connect_or_start(recipe: Recipe) -> socket.socket | None:
    """A connection to the store, or None while another process is starting it."""
    address = Address.of(recipe.settings)
    if connection := address.connect():
        return connection
    address.create()
    # This lock only saves work, since stores settle among themselves which one stays. It is
    # a POSIX lock because a worker that the engine forks meanwhile does not inherit those.
    with open(address.file("start"), "a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return None
        if connection := address.connect():
            return connection
        _start(recipe)
    if connection := address.connect():
        return connection
    raise ConnectionError(f"some process holds {address.file('lock')}, and does not listen")


def _start(recipe: Recipe) -> None:
    """Returns once a store listens, which is well before it has imported LMCache."""
    import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    try:
        result = subprocess.run(
            [sys.executable, "-c", _PROGRAM],
            input=pickle.dumps(recipe),  # not as arguments, which `ps` shows
            env={**recipe.environment(), "PYTHONPATH": import_path},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
            timeout=_START_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"the store did not listen within {_START_SECONDS} s") from None
    if result.returncode:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        raise OSError(lines[-1] if lines else f"the store exited with {result.returncode}")
