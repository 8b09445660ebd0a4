"""Accepts new clients, and pauses while the process cannot take another."""

import errno
import math
import resource
import select
import socket
import time

from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

_PAUSE_SECONDS = 0.1
_LOG_SECONDS = 60.0  # between two warnings


class Acceptor:
    """A client that cannot be accepted keeps the listener readable, so polling it would spin."""

    def __init__(self, listener: socket.socket, poller: select.epoll) -> None:
        self.fd = listener.fileno()
        self.resume_time: float | None = None  # while it pauses: when to call `resume_if_due`
        self._listener, self._poller = listener, poller
        self._log_time = -math.inf
        poller.register(listener, select.EPOLLIN)

    def accept(self) -> socket.socket | None:
        try:
            return self._listener.accept()[0]
        except (BlockingIOError, ConnectionError):  # the client has given up
            return None
        except OSError as error:
            self._pause(error)
            return None

    def resume_if_due(self) -> None:
        if self.resume_time is not None and time.monotonic() >= self.resume_time:
            self.resume_time = None
            self._poller.modify(self._listener, select.EPOLLIN)

    def close(self) -> None:
        self._poller.unregister(self._listener)
        self._listener.close()
        self.fd, self.resume_time = -1, None

    def _pause(self, error: OSError) -> None:
        now = time.monotonic()
        self.resume_time = now + _PAUSE_SECONDS
        self._poller.modify(self._listener, 0)
        if now >= self._log_time + _LOG_SECONDS:
            self._log_time = now
            logger.warning(
                "new clients must wait, since the store cannot accept them (%s): %s",
                error.strerror,
                _cure(error),
            )


def _cure(error: OSError) -> str:
    if error.errno == errno.EMFILE:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return (
            f"raise its limit of {limit} open files, with `prlimit --nofile` now, and with "
            "`ulimit -Hn` or the container's `--ulimit nofile` for its next start"
        )
    if error.errno == errno.ENFILE:
        return "raise the host's limit of open files, `sysctl fs.file-max`"
    return "check that the host and the store's cgroup have free memory"
