"""How the stores that share a directory tell each other what they have added and removed.

Each store has one empty file, and keeps its counts in that file's name. No two stores change the
same file, so no lock is needed. A rename is atomic on NFS too, and one listing reads every store's
counts however many stores there are.
"""

import operator
import os
import re
import secrets
from typing import NamedTuple

from lmcache_ascend.store.tiers.disk import files
from lmcache_ascend.store.tiers.disk.layout import Layout, create, remove_abandoned

_NAME = re.compile(r"([0-9a-f]{16})\.([0-9]{1,20})\.([0-9]{1,20})\.([0-9]{1,20})")


class Counts(NamedTuple):
    """Bytes. Each count only grows. A change is counted before it is made, and settled after."""

    added: int = 0
    removed: int = 0
    settled: int = 0

    @property
    def net(self) -> int:
        return self.added - self.removed

    @property
    def unsettled(self) -> int:
        return max(0, self.added + self.removed - self.settled)

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, self, other))

    def minus(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.sub, self, other))


class Ledger:
    """For one thread at a time."""

    def __init__(self, layout: Layout) -> None:
        self.total = Counts()  # of all stores, as of the last `refresh`
        self.added_by_others = 0
        # True once this store's file has been deleted. Others may have been deleted unread.
        self.has_gaps = False
        self._layout = layout
        self._id = secrets.token_hex(8)
        self._own = Counts()
        self._path: str | None = None
        self._others: dict[str, Counts] = {}  # never forgotten, since a listing can miss a rename
        self._listed: set[str] = set()

    @property
    def unsettled(self) -> int:
        return self._own.unsettled + sum(self._others[store].unsettled for store in self._listed)

    def refresh(self) -> None:
        """Reads the other stores' counts."""
        self._listed = set()
        for entry in files.entries(self._layout.ledgers):
            if (match := _NAME.fullmatch(entry.name)) and match[1] != self._id:
                store, counts = match[1], Counts(*map(int, match.groups()[1:]))
                known = self._others.get(store, Counts())
                self._others[store] = max(known, counts)  # a listing can show an old name too
                change = self._others[store].minus(known)
                self.total = self.total.plus(change)
                self.added_by_others += change.added
                self._listed.add(store)

    def record(self, change: Counts) -> None:
        """Counts a change, and shows it to the other stores unless the file system refuses.

        A refusal must not stop the eviction that would cure it. The next call shows both changes.
        """
        self.total, before = self.total.plus(change), self._own
        self._own = before.plus(change)
        try:
            if self._path and not self._rename(self._path):
                # A store that has started since would take the old counts for new changes.
                self._others[self._id] = before
                self._id, self._own, self._path = secrets.token_hex(8), change, None
                self.has_gaps = True
            if not self._path:
                self._layout.make_ledgers()
                with create(self._own_path()):
                    self._path = self._own_path()
        except OSError:
            return

    def remove_leftovers(self) -> None:
        remove_abandoned(self._layout.ledgers, _NAME)

    def _rename(self, path: str) -> bool:
        with files.ignoring(files.GONE):
            os.rename(path, self._own_path())
            self._path = self._own_path()
            return True
        return False

    def _own_path(self) -> str:
        return f"{self._layout.ledgers}/{self._id}.{'.'.join(map(str, self._own))}"
