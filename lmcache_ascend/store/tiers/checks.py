"""Asks a lower tier whether it has the watched chunks that are in doubt. See `store/events.py`."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence

from lmcache_ascend.store.events import KVEvents, Subscriber, WatchedNode
from lmcache_ascend.store.slices import Slices
from lmcache_ascend.store.tiers.items import BATCH_OBJECTS
from lmcache_ascend.store.tiers.runner import Queue, Task, TierRunner, one_each


class TierCheck:
    """Makes one call at a time, and not on the threads that lookups wait for."""

    def __init__(
        self, runner: TierRunner, events: KVEvents, slices: Slices, wake: Callable[[], None]
    ) -> None:
        self._runner, self._events, self._slices, self._wake = runner, events, slices, wake
        self._doubts: OrderedDict[WatchedNode, Subscriber] = OrderedDict()
        self._deleted: deque[Sequence[bytes]] = deque()
        self._is_asking = self._was_down = False
        events.doubts[runner.bit] = self._doubts
        runner.tier.on_deleted = self._note_deleted

    def pump(self) -> None:
        """Call it after each message and each tick, while any engine watches."""
        runner = self._runner
        while self._deleted:
            self._events.note_deleted(self._deleted.popleft(), runner.bit)
        if runner.is_down != self._was_down:
            self._was_down = runner.is_down
            self._slices.run(self._events.note_tier(runner.bit, is_up=not runner.is_down))
        while self._doubts and runner.is_down:
            watched, subscriber = self._doubts.popitem()
            subscriber.name(watched)  # so that it is asked for when the tier is back
            subscriber.set_tier(watched, runner.bit, has_it=False)
        if self._doubts and not self._is_asking:
            self._ask()

    def _note_deleted(self, names: Sequence[bytes]) -> None:
        """Runs on a tier's thread."""
        if self._events.has_subscribers:
            self._deleted.append(names)
            self._wake()

    def _ask(self) -> None:
        runner = self._runner
        names: list[bytes] = []
        asked: list[tuple[WatchedNode, Subscriber, slice]] = []
        while self._doubts and max(len(names), len(asked)) < BATCH_OBJECTS:
            watched, subscriber = self._doubts.popitem(last=False)
            owner = b"" if watched.ownerless_bits & runner.bit else watched.owner
            start = len(names)
            names += [owner + name for name in subscriber.name(watched)]
            asked.append((watched, subscriber, slice(start, len(names))))

        def end(task: Task) -> None:
            self._is_asking = False
            for watched, subscriber, objects in asked:
                if task.future.cancelled() and subscriber.watches(watched):
                    self._doubts[watched] = subscriber  # another call's failure cancelled this one
                else:
                    found = (task.result or [])[objects]
                    subscriber.set_tier(watched, runner.bit, bool(found) and all(found))

        self._is_asking = True
        runner.submit(Queue.TOUCH, lambda: one_each(runner.tier.has(names), names), end)
