"""Tells cache-aware routers what the host holds, as vLLM's KV events.

    a request gets blocks, or saves -> its chunks are described -> Watch
    Changed -> the chunk's media differ from those announced -> BlockStored or BlockRemoved

Routers know a block by its tokens and vLLM's hash, and the store knows only our keys. So an engine
remembers the description of each chunk that its requests have had, and the store says where those
chunks are, whoever has saved them.
"""

import itertools
import pickle
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec

from lmcache_ascend.core.transfers import Origin, Save
from lmcache_ascend.integration.vllm.announced import AnnouncedBlocks
from lmcache_ascend.integration.vllm.compat import kv_events
from lmcache_ascend.integration.vllm.compat.kv_events import CPU, STORAGE, BlockEvent
from lmcache_ascend.integration.vllm.compat.types import Request
from lmcache_ascend.integration.vllm.setup import Setup
from lmcache_ascend.protocol.messages import Changed, Held, Watch, Watched
from lmcache_ascend.transfer.links import StoreLinks

MAX_BYTES = 128 << 20  # of descriptions. Beyond it, the least recently requested are withdrawn
_ENTRY_BYTES = 600  # what an entry takes besides its description

# The most that one step does, which spreads out the work after a reset or a new store.
STEP_BYTES = 256 << 10  # of the descriptions that it publishes
_STEP_WATCHED = 1024

# Events leave only with a step, so an idle engine steps this long for its last saves.
_LINGER_SECONDS = 1.0

_Id = tuple[bytes, bool]  # a chunk's key, and whether this is the resume point at its end
_MEDIA = {
    (False, False): (),
    (True, False): (CPU,),
    (False, True): (STORAGE,),
    (True, True): (CPU, STORAGE),
}


class _Entry(msgspec.Struct, eq=False, gc=False):
    watched: Watched
    block_hash: bytes  # vLLM's. One key can have several, as under two names of one adapter
    description: bytes  # a `BlockStored` for each group, pickled: a list of tokens is 10 x larger
    media: tuple[str, ...] = ()  # that hold it
    announced: tuple[str, ...] = ()  # that routers think hold it

    @property
    def id(self) -> _Id:
        return self.watched.key, self.watched.is_resume_point


class EventLog:
    def __init__(self, setup: Setup, links: StoreLinks) -> None:
        self._chunking, self._links, self._clock = setup.chunking, links, setup.runtime.clock
        self._media_of_a_save = {*_MEDIA[setup.settings.local_cpu, setup.settings.has_lower_tier]}
        self._entries: OrderedDict[_Id, _Entry] = OrderedDict()  # least recently requested first
        self._bytes = 0
        self._unsent: OrderedDict[_Id, Watched] = OrderedDict()  # added or dropped
        self._unannounced: OrderedDict[_Entry, None] = OrderedDict()
        self._announced = AnnouncedBlocks()
        self._awaited: set[_Entry] = set()
        self._linger_until, self._is_sending = 0.0, False
        self._serial = 0  # of the store's last `Changed`

    @cached_property
    def _device(self) -> kv_events.DeviceEvents:
        return kv_events.DeviceEvents(self._chunking)

    @property
    def wants_step(self) -> bool:
        """Only work on a request or a step makes it true, since a paused engine must stay idle."""
        return self._clock() < self._linger_until

    def allocated(
        self, request: Request, keys: Sequence[bytes], origin: Origin | None, loaded: range
    ) -> None:
        """Takes the keys of all the request's chunks, and the tokens that it is going to load."""
        size = self._chunking.tokens
        start, end = loaded.start // size, min(loaded.stop // size, len(keys)) if loaded else 0
        entries = self._watch(request, dict(enumerate(keys)), origin, is_resume_point=False)
        self._await(entries[start:end])
        if end:
            last = {end - 1: keys[end - 1]}
            self._await(self._watch(request, last, origin, is_resume_point=True))

    def saving(self, request: Request, save: Save) -> None:
        for is_resume_point in False, True:
            groups = self._groups(is_resume_point)
            keys = {each.chunk: each.key for each in save.objects if each.group in groups}
            self._await(self._watch(request, keys, save.origin, is_resume_point))

    def send_watch(self) -> None:
        """Call it as each step is planned, so that the store hears of a chunk before its save."""
        self._is_sending = bool(self._unsent) and self._links.are_up
        if not self._is_sending:
            return
        watch = Watch([], [])
        for _ in range(min(len(self._unsent), _STEP_WATCHED)):
            entry_id, watched = self._unsent.popitem(last=False)
            (watch.added if entry_id in self._entries else watch.dropped).append(watched)
        if (welcome := self._links.all[0].welcome) and welcome.takes_watches:
            self._links.send_to_one(watch)

    def changed(self, changed: Changed) -> None:
        if changed.serial > self._serial + 1:  # a store drops news for an engine that is far behind
            self._watch_all_again()
        self._serial = changed.serial
        for held in (
            *(Held(key, False, True, False) for key in changed.stored),
            *(Held(key, False, False, False) for key in changed.evicted),
            *changed.held,
        ):
            if entry := self._entries.get((held.key, held.is_resume_point)):
                self._set_media(entry, _MEDIA[held.in_memory, held.in_storage])
                if held.in_storage and not entry.watched.asks_tiers:
                    entry.watched = msgspec.structs.replace(entry.watched, asks_tiers=True)

    def store_lost(self) -> None:
        """Withdraws all. The next store is asked what its lower tiers still have."""
        self._serial = 0
        for entry in self._entries.values():
            self._set_media(entry, ())
        self._watch_all_again()

    def remove_all(self) -> None:
        """Withdraws all, and forgets it."""
        for entry in list(self._entries.values()):
            self._drop(entry)

    def take(self) -> list[BlockEvent]:
        """The events that follow the device's own in this step."""
        if self._device.was_cleared():
            self._announce_all_again()
        stored: list[BlockEvent] = []
        removed: list[BlockEvent] = []
        room = STEP_BYTES
        while self._unannounced and room > 0:
            entry, _ = self._unannounced.popitem(last=False)
            room -= len(entry.description)
            # A router may drop a block's children with it, so a move is told as a copy first.
            events = stored if entry.media else removed
            for medium in entry.media:
                if medium not in entry.announced:
                    events += self._announced.add(_events(entry, medium))
            for medium in entry.announced:
                if medium not in entry.media:
                    events += self._announced.remove(_events(entry, medium))
            entry.announced = entry.media
        self._linger()
        return removed + stored

    def _groups(self, is_resume_point: bool) -> tuple[int, ...]:
        return self._chunking.tail_groups if is_resume_point else self._chunking.full_groups

    def _watch(
        self, request: Request, keys: dict[int, bytes], origin: Origin | None, is_resume_point: bool
    ) -> list[_Entry]:
        """Takes keys by chunk, head first. Returns the entries of those that vLLM has hashed."""
        if not (keys and origin and self._groups(is_resume_point) and self._links.are_up):
            return []
        entries, new, groups = [], {}, self._groups(is_resume_point)
        for chunk, key in keys.items():
            if (block_hash := self._device.chunk_hash(request, chunk)) is None:
                break
            entry = self._entries.get((key, is_resume_point))
            if entry is None or entry.block_hash != block_hash:
                watched = Watched(key, chunk, is_resume_point, origin.owner)
                entry = new[chunk] = _Entry(watched, block_hash, b"")
            elif entry.media == (STORAGE,):  # a remote tier does not tell of its evictions
                self._unsent[entry.id] = entry.watched
            entries.append(entry)
        for chunks in _runs(new):
            by_group = [self._device.describe(request, group, chunks) for group in groups]
            for chunk, events in zip(chunks, zip(*by_group, strict=True), strict=True):
                self._add(new[chunk], pickle.dumps(events))
        for entry in reversed(entries):  # a head is of use without its tail, so it goes last
            self._entries.move_to_end(entry.id)
        while self._bytes > MAX_BYTES:
            self._drop(next(iter(self._entries.values())))
        return entries

    def _add(self, entry: _Entry, description: bytes) -> None:
        if replaced := self._entries.get(entry.id):
            media = replaced.media
            self._drop(replaced)
            self._set_media(entry, media)
        entry.description = description
        self._entries[entry.id], self._unsent[entry.id] = entry, entry.watched
        self._bytes += len(description) + _ENTRY_BYTES

    def _drop(self, entry: _Entry) -> None:
        del self._entries[entry.id]
        self._bytes -= len(entry.description) + _ENTRY_BYTES
        self._unsent[entry.id] = entry.watched
        self._set_media(entry, ())
        self._awaited.discard(entry)

    def _set_media(self, entry: _Entry, media: tuple[str, ...]) -> None:
        entry.media = media
        if media == entry.announced:
            self._unannounced.pop(entry, None)
        else:
            self._unannounced[entry] = None
        if self._media_of_a_save.issubset(media):
            self._awaited.discard(entry)

    def _heads_first(self) -> list[_Entry]:
        """A router may ignore a block whose parent it does not know."""
        return sorted(self._entries.values(), key=lambda entry: entry.watched.chunk)

    def _watch_all_again(self) -> None:
        self._unsent.update((entry.id, entry.watched) for entry in self._heads_first())

    def _announce_all_again(self) -> None:
        """`AllBlocksCleared` names no medium, so routers have forgotten the host's blocks too."""
        self._announced = AnnouncedBlocks()
        self._unannounced.clear()
        for entry in self._heads_first():
            entry.announced = ()
            self._set_media(entry, entry.media)

    def _await(self, entries: Iterable[_Entry]) -> None:
        for entry in entries:
            is_kept = self._entries.get(entry.id) is entry
            if is_kept and not self._media_of_a_save.issubset(entry.media):
                self._awaited.add(entry)
                self._linger_until = self._clock() + _LINGER_SECONDS

    def _linger(self) -> None:
        """Each cause of a longer wait shrinks with each step, so the engine does fall idle."""
        if self._unannounced or self._is_sending:
            self._linger_until = self._clock() + _LINGER_SECONDS
            self._is_sending = False
        elif self._linger_until and not (self._awaited and self.wants_step):
            self._linger_until = 0.0
            self._awaited.clear()


def _events(entry: _Entry, medium: str) -> Sequence[BlockEvent]:
    events: Sequence[BlockEvent] = pickle.loads(entry.description)
    for event in events:
        event.medium = medium
    return events


def _runs(numbers: Iterable[int]) -> Iterable[range]:
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield range(run[0], run[-1] + 1)
