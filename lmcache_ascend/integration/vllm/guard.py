"""Keeps our troubles out of the engine: whatever goes wrong in a hook switches caching off."""

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from lmcache_ascend.integration.vllm.metrics import Tally
from lmcache_ascend.integration.vllm.setup import CachingOff
from lmcache_ascend.log import get_logger
from lmcache_ascend.npu.connector import CopyPathError
from lmcache_ascend.npu.planes import UnsupportedLayout

logger = get_logger(__name__)

Hook = TypeVar("Hook", bound=Callable[..., Any])

_FORESEEN = (CachingOff, CopyPathError, UnsupportedLayout)


class Guard:
    """A context manager that swallows errors. When strict, as in tests, it lets bugs through."""

    def __init__(self, tally: Tally, strict: bool) -> None:
        self._tally = tally
        self._strict = strict
        self._unraised: BaseException | None = None
        self.problem: str | None = None  # why caching is off
        self.on_off: Callable[[str], None] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if isinstance(error, Exception):
            self.note_error()
        if self._unraised is not None:
            bug, self._unraised = self._unraised, None
            raise bug
        return isinstance(error, Exception)

    def note_error(self) -> None:
        """Deals with the exception being handled, on any thread."""
        error = sys.exc_info()[1]
        is_bug = not isinstance(error, _FORESEEN)
        if is_bug:
            self._tally.add("bugs")
            if self._strict:
                self._unraised = error
        if self.problem is not None:
            return
        self.problem = f"a bug in lmcache-ascend: {error!r}" if is_bug else str(error)
        log = logger.exception if is_bug else logger.warning
        log("KV caching is off, and the engine serves without it: %s", self.problem)
        if self.on_off is not None:
            try:
                self.on_off(self.problem)
            except Exception:
                self._tally.add("bugs")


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
