"""Says which KV is too old to keep, by `max_age` or because it has been cleared.

Every object carries the time at which its KV was computed. An NPU's own cache outlasts a clear and
`max_age`, and its engine saves from there again, so the store goes by that time and not the save's.
"""

from collections.abc import Callable
from pathlib import Path

import msgspec

from lmcache_ascend.core.owners import Owners, model_of, tenant_of
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

MAX_CLEARS = 16384  # beyond these, the oldest counts as a clear of everything
_ALL = ""


class Clears:
    """When each owner was last cleared. They are kept in a file, since engines outlive a store."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        self._times: dict[str, int] = {}  # by `_key`, oldest first
        if file is not None and file.exists():
            try:
                self._times = msgspec.json.decode(file.read_bytes(), type=dict[str, int])
            except msgspec.DecodeError:
                logger.warning("%s is damaged, so all earlier KV counts as cleared", file)
                self._times = {_key(_ALL, _ALL): file.stat().st_mtime_ns}

    def last(self, owner: bytes, served_name: str) -> int:
        """In nanoseconds since the epoch, or -1 if this owner has never been cleared."""
        if not self._times:
            return -1
        return max(
            self._times.get(_key(model, tenant), -1)
            for model in (_ALL, served_name, model_of(owner).hex())
            for tenant in (_ALL, tenant_of(owner).hex())
        )

    def add(self, owners: Owners, served_name: str | None, now: int) -> None:
        """The name covers an engine whose model's digest is not known yet."""
        times, tenant = self._times, (owners.tenant or b"").hex()
        if owners.is_everyone:
            times.clear()
        models = [_ALL] if owners.models is None else [model.hex() for model in owners.models]
        for model in models + ([served_name] if served_name else []):
            times[_key(model, tenant)] = max(now, times.pop(_key(model, tenant), now))
        everyone = _key(_ALL, _ALL)
        while len(times) > MAX_CLEARS:
            oldest = times.pop(next(key for key in times if key != everyone))
            times[everyone] = max(oldest, times.get(everyone, oldest))
        if self._file is not None:
            self._save(self._file)

    def _save(self, file: Path) -> None:
        partial = file.with_suffix(".partial")
        try:
            partial.write_bytes(msgspec.json.encode(self._times))
            partial.replace(file)
        except OSError as error:
            logger.warning("a restart of the store would forget this clear: %s", error)


class Cutoffs:
    def __init__(self, max_age: float | None, clears: Clears, time_ns: Callable[[], int]) -> None:
        self.max_age, self.clears, self.time_ns = max_age, clears, time_ns
        self.expired_before = 0  # KV of unknown age has the time 0, and expires with any `max_age`

    def advance(self) -> None:
        """Call it before each message and tick, which spares a look at the clock for each chunk."""
        if self.max_age is not None:
            self.expired_before = max(1, self.time_ns() - int(self.max_age * 1e9))

    def oldest_kept(self, owner: bytes, served_name: str) -> int:
        """The owner's KV is saved and written only if it was computed at this time or later."""
        return max(self.expired_before, self.clears.last(owner, served_name) + 1)

    def fresh_seconds(self, computed_at: int) -> float | None:
        return None if self.max_age is None else (computed_at - self.expired_before) / 1e9


def _key(model: str, tenant: str) -> str:
    return f"{tenant}/{model}"
