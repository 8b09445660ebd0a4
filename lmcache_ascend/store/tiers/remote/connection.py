"""What the remote tier needs of a server's client, and the steps that several clients share."""

import importlib.util
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from lmcache_ascend.core.keys import digest
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.install import pip_command
from lmcache_ascend.store.tiers.base import Item, ReadResult, Removed
from lmcache_ascend.store.tiers.format import trailer_bytes

# Every host that may write keeps this object in the tier. Writing it tests that right, and reading
# it tells a miss from a refusal where the two look alike.
CANARY = Item(digest(b"canary"), memoryview(b"\0"))

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0

Has = Callable[[Sequence[bytes]], list[bool]]
Get = Callable[[Sequence[Item]], Sequence[ReadResult | None]]
Delete = Callable[[Sequence[bytes]], None]


class Purger(Protocol):
    """Finds objects by their owner, for one call of the tier's method of the same name."""

    def purge(self, owners: Owners, is_dry_run: bool) -> Removed: ...

    def models(self) -> set[tuple[bytes, str]]: ...


class Connection(Protocol):
    """A client of one server, for several threads.

    A call that fails raises, with the server's reason and the cure. However a call ends, it leaves
    nothing using the caller's memory, unless it raises `StillInUse`.
    """

    reconnects_itself: bool = False  # so it is kept when `check` fails

    def check(self) -> None:
        """Raises unless the server can be read."""

    def has(self, names: Sequence[bytes]) -> list[bool]: ...

    def touch(self, names: Sequence[bytes]) -> list[bool]:
        """As `has`, and counts as a use if the server evicts by use."""
        return self.has(names)

    def get(self, items: Sequence[Item]) -> list[ReadResult]: ...

    def put(self, items: Sequence[Item]) -> None: ...

    def delete(self, names: Sequence[bytes]) -> None: ...

    def purger(self, delete_first: Delete | None = None) -> Purger:
        """Where a purge knows the names that it deletes, it gives them to `delete_first`."""

    def close(self) -> None: ...


def require_client(module: str, package: str) -> None:
    if not importlib.util.find_spec(module):
        raise ImportError(f"its client is missing. Run: {pip_command(package)}")


def stored_bytes(item: Item) -> int:
    return len(item.data) + trailer_bytes(item.name)


def attempts(seconds: float) -> Iterator[float]:
    """Yields the seconds that are left before each attempt, after pauses that grow.

    The pauses vary at random, so that hosts which were throttled together do not return together.
    """
    deadline, longest = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    yield seconds
    while (left := deadline - time.monotonic()) > 2 * longest:
        pause = random.uniform(longest / 2, longest)
        time.sleep(pause)
        yield left - pause
        longest = min(2 * longest, _LONGEST_PAUSE_SECONDS)


def get_or_raise(
    get: Get,
    has: Has,
    items: Sequence[Item],
    seconds: float,
    failure: str = "the server has objects that it fails to return",
) -> list[ReadResult]:
    """Reads through a `get` that gives None for a miss and for an error alike.

    An object that `has` does not find is MISSING. The others are tried again, for `seconds`.
    """
    results, doubtful = [ReadResult.MISSING] * len(items), list(range(len(items)))
    for _ in attempts(seconds):
        unread = []
        for index, result in zip(doubtful, get([items[i] for i in doubtful]), strict=True):
            if result is None:
                unread.append(index)
            else:
                results[index] = result
        present = has([items[index].name for index in unread]) if unread else []
        if not (doubtful := list(itertools.compress(unread, present))):
            return results
    raise ConnectionError(failure)
