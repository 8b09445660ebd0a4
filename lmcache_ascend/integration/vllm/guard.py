"""Keeps the connector's errors out of the engine: an error in a hook switches caching off."""

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from lmcache_ascend.config import SettingsError
from lmcache_ascend.core.errors import CachingOff
from lmcache_ascend.integration.vllm.compat.fields import MissingField
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu import acl
from lmcache_ascend.npu.connector import CopyPathError
from lmcache_ascend.npu.planes import UnsupportedLayout
from lmcache_ascend.transfer.stats import Metric, StatsCollector

logger = get_logger(__name__)

Hook = TypeVar("Hook", bound=Callable[..., Any])

_FORESEEN = (CachingOff, CopyPathError, MissingField, UnsupportedLayout)
_NO_THREAD = "can't start new thread"  # Python raises a plain RuntimeError for this


class Guard:
    """A context manager that swallows errors. When strict, as in tests, it lets bugs through.

    The guard holds its process's record of whether caching is off. The news spreads from a rank to
    the store, from the store to the scheduler, and from the scheduler to every rank.
    """

    def __init__(self, stats: StatsCollector, strict: bool, rank: int | None = None) -> None:
        self._stats = stats
        self._strict = strict
        self._where = "" if rank is None else f"on rank {rank}, "
        self._unraised: BaseException | None = None
        self.problem: str | None = None  # why caching is off
        self.on_switch_off: Callable[[str], None] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        is_handled = isinstance(error, Exception) and not isinstance(error, SettingsError)
        if is_handled:
            self.note_error()
        if self._unraised is not None:
            bug, self._unraised = self._unraised, None
            raise bug
        return is_handled

    def note_error(self) -> None:
        """Logs the exception that is being handled, and switches caching off. From any thread."""
        error = sys.exc_info()[1]
        cause = _outside_cause(error)
        if cause is None:
            self._stats.record(Metric.BUGS)
            if self._strict:
                self._unraised = error
        if self.problem is None:
            problem = self._where + (cause or f"a bug in lmcache-ascend: {error!r}")
            log = logger.exception if cause is None else logger.warning
            log("KV caching is off, and the engine serves without it: %s", problem)
            self.switch_off(problem)

    def switch_off(self, problem: str) -> None:
        """Lasts until the engine restarts. Logs nothing, and keeps the first problem."""
        if self.problem is not None:
            return
        self.problem = problem
        self._stats.record(Metric.STORE_UP, 0)  # the scheduler no longer reports on the store
        if self.on_switch_off is not None:
            try:
                self.on_switch_off(problem)
            except Exception as error:
                if _outside_cause(error) is None:
                    self._stats.record(Metric.BUGS)


def _outside_cause(error: BaseException | None) -> str | None:
    """What went wrong, in words, or None if it is a bug in this package."""
    if isinstance(error, _FORESEEN):
        return str(error)
    if error is not None and acl.is_device_error(error):
        return f"the NPU reported an error: {acl.describe(error)}"
    if isinstance(error, OSError | MemoryError) or str(error) == _NO_THREAD:
        return f"the system reported an error: {str(error) or 'out of memory'}"
    return None


def guarded(fallback: Any) -> Callable[[Hook], Hook]:
    """Runs a method under its object's `guard`. After an error it returns the fallback."""

    def decorate(method: Hook) -> Hook:
        @functools.wraps(method)
        def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
            with self.guard:
                return method(self, *args, **kwargs)
            return fallback

        return cast(Hook, hook)

    return decorate
