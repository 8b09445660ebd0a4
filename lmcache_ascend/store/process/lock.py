"""Settles which one process is the store at an address."""

import contextlib
import fcntl
import os

from lmcache_ascend.client.address import Address


class AddressLock:
    """A lock that ends with its process, and the socket that only its holder may listen on."""

    def __init__(self, address: Address) -> None:
        """Raises BlockingIOError if another store holds it."""
        address.create()
        self.address = address
        self._fd = os.open(address.file("lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.listener = address.listen()
        except OSError:
            os.close(self._fd)
            raise
        self._socket_inode = address.file("sock").stat().st_ino

    def release(self) -> None:
        """Lets another store start here. Connections that are open stay open."""
        with contextlib.suppress(OSError):
            # If the directory was removed meanwhile, the socket there is a newer store's.
            if self.address.file("sock").stat().st_ino == self._socket_inode:
                self.address.file("sock").unlink()
        os.close(self._fd)
