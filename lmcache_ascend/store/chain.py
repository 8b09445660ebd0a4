"""A doubly linked list whose items hold their own links, like vLLM's `FreeKVCacheBlockQueue`.

An `OrderedDict` will not do for a million items: it rebuilds its whole table from time to time,
and the garbage collector walks it. Either holds up the store for a tenth of a second.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import msgspec


class Link(msgspec.Struct, kw_only=True, eq=False, gc=False):
    """An item of at most one chain. Both neighbours are None while it is in none."""

    before: Any = None
    after: Any = None

    def __repr__(self) -> str:
        return object.__repr__(self)  # a struct's own would print the whole chain

    def link_before(self, after: "Link") -> None:
        """Puts this item, which must be in no chain, in front of that one."""
        self.before, self.after = after.before, after
        after.before.after = after.before = self

    def unlink(self) -> None:
        """Takes this item out of its chain, if it is in one."""
        if (after := self.after) is not None:
            after.before, self.before.after = self.before, after
            self.before = self.after = None


Item = TypeVar("Item", bound=Link)


class Chain(Generic[Item]):
    def __init__(self) -> None:
        self.end = Link()  # follows the last item and precedes the first
        self.end.before = self.end.after = self.end

    def __del__(self) -> None:
        """The garbage collector does not see links, so their cycles must be broken here."""
        link = self.end
        while (after := link.after) is not None:
            link.before = link.after = None
            link = after

    @property
    def is_empty(self) -> bool:
        return self.end.after is self.end

    def __iter__(self) -> Iterator[Item]:
        item = self.end.after
        while item is not self.end:
            yield item
            item = item.after

    def extend(self, items: Iterable[Item]) -> None:
        """Moves each item to the back, from whichever chain has it. Every save comes by here."""
        end = self.end
        for item in items:
            if (after := item.after) is not None:
                after.before = item.before
                item.before.after = after
            item.before = last = end.before
            item.after = end
            last.after = end.before = item

    def prepend(self, item: Item) -> None:
        """Moves the item to the front, from whichever chain has it."""
        item.unlink()
        item.link_before(self.end.after)

    def splice(self, first: Item, last: Item) -> None:
        """Moves a run of another chain's items to the back."""
        first.before.after, last.after.before = last.after, first.before
        first.before, last.after = self.end.before, self.end
        first.before.after, self.end.before = first, last

    def pop_many(self, count: int) -> list[Item]:
        """The first items, of which there must be that many."""
        end, items = self.end, []
        after = end.after
        for _ in range(count):
            item, after = after, after.after
            item.before = item.after = None
            items.append(item)
        end.after, after.before = after, end
        return items

    def pop_first(self) -> Item | None:
        end = self.end
        item: Item = end.after
        if item is end:
            return None
        end.after, item.after.before = item.after, end
        item.before = item.after = None
        return item
