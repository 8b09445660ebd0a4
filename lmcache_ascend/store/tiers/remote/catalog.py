"""Purges a server that can list its keys, a page at a time, and finds which models it has."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from lmcache_ascend.core.keys import OWNER_BYTES
from lmcache_ascend.core.owners import Owners, model_of
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Removed
from lmcache_ascend.store.tiers.remote.connection import CANARY, Delete, Purger

_SAMPLE_OBJECTS = 32  # for each model
_MARKER_BYTES = 1 + format.TRAILER_2_BYTES


class Entry(NamedTuple):
    """One of our objects, as a listing gives it."""

    key: str  # in full, as the server knows it
    name: bytes
    nbytes: int | None = None


Page = list[Entry]


class Catalog(Purger, ABC):
    """A listing must give every object that was there throughout, even while others are deleted."""

    tells_sizes = True

    def __init__(self, delete_first: Delete | None) -> None:
        self._delete_first = delete_first

    @abstractmethod
    def list_owned(self, owners: Owners, skipped_models: Container[bytes] = ()) -> Iterator[Page]:
        """These owners' objects of format 2. Others' may be among them.

        It need not list `skipped_models`, to which the caller may add between pages.
        """

    @abstractmethod
    def list_ownerless(self) -> Iterator[Page]:
        """The objects of format 1, and no others."""

    @abstractmethod
    def remove(self, entries: Sequence[Entry]) -> None:
        """Some may have gone already."""

    @abstractmethod
    def read_tails(self, entries: Sequence[Entry], nbytes: int) -> list[bytes]:
        """Each object's last `nbytes`. Fewer if it is shorter, and none if it has gone."""

    def purge(self, owners: Owners, is_dry_run: bool) -> Removed:
        # Asked before anything is deleted, so that a failure here does not lose the count.
        has_ownerless = not owners.is_everyone and any(self._ownerless_but_canary())
        objects = nbytes = 0
        for page in filter(None, self._selected(owners)):
            if not is_dry_run:
                if self._delete_first:
                    self._delete_first([entry.name for entry in page])
                self.remove(page)
            objects += len(page)
            nbytes += sum(entry.nbytes or 0 for entry in page)
        return Removed(objects, nbytes if self.tells_sizes else None, has_ownerless)

    def models(self) -> set[tuple[bytes, str]]:
        found: set[tuple[bytes, str]] = set()
        for model, tail in self._sample_tails():
            provenance = format.provenance(tail[-format.TRAILER_2_BYTES :])
            if provenance and provenance.model:
                found.add((model, provenance.model))
        return found

    def _selected(self, owners: Owners) -> Iterator[Page]:
        for page in self.list_owned(owners):
            yield [entry for entry in page if owners.includes(entry.name[:OWNER_BYTES])]
        if owners.is_everyone:
            yield from self._ownerless_but_canary()

    def _ownerless_but_canary(self) -> Iterator[Page]:
        for page in self.list_ownerless():
            yield [entry for entry in page if entry.name != CANARY.name]

    def _sample_tails(self) -> Iterator[tuple[bytes, bytes]]:
        """Each model with the tails of its first objects that are not markers.

        A tail is longer than a whole marker, which tells the two apart if a listing has no sizes.
        """
        counts: Counter[bytes] = Counter()
        sampled: set[bytes] = set()
        for page in self.list_owned(Owners(), sampled):
            for model, unread in _candidates_by_model(page).items():
                while unread and (lacking := _SAMPLE_OBJECTS - counts[model]):
                    batch, unread = unread[:lacking], unread[lacking:]
                    for tail in self.read_tails(batch, _MARKER_BYTES + 1):
                        if len(tail) > _MARKER_BYTES:
                            counts[model] += 1
                            yield model, tail
                if counts[model] == _SAMPLE_OBJECTS:
                    sampled.add(model)


def _candidates_by_model(page: Page) -> dict[bytes, Page]:
    """Leaves out the objects that are known to be markers."""
    candidates: dict[bytes, Page] = {}
    for entry in page:
        if entry.nbytes is None or entry.nbytes > _MARKER_BYTES:
            candidates.setdefault(model_of(entry.name), []).append(entry)
    return candidates
