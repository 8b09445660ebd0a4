"""The life of every request, as a state machine: events in, actions out.

    track      the request is new
    ask        the scheduler wants to know of a hit    -> StartLookup or DeviceHit; see `offer`
    found      the stores have answered
    allocated  the request has blocks                  -> Load or CancelLookup, and TokenCounts
    admitted   the request runs, on fresh block tables
    reuse      blocks get new owners in this step
    advance    a step is scheduled                     -> Save
    leaving    the request is about to leave           -> Save
    finish     the request has left                    -> CancelLookup

A preempted request starts again at `ask`. Any event may be skipped, repeated or name an unknown
request. A lease belongs to the tracker until a `Load` hands it to the workers.

A request's tokens, as half-open ranges:

    0 ...... local_tokens ...... + loaded_tokens ...... len(tokens)
      the device's own hit    loaded from the lease    computed
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from lmcache_ascend.core.actions import (
    Action,
    CancelLookup,
    DeviceHit,
    LookupResult,
    StartLookup,
    TokenCounts,
    TrackedRequest,
)
from lmcache_ascend.core.ages import Ages, DeviceAges
from lmcache_ascend.core.counting import TokenCounter
from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.core.labels import MissReason
from lmcache_ascend.core.resume_points import inner_points
from lmcache_ascend.core.saving import Saver
from lmcache_ascend.core.transfers import (
    BlockTables,
    Load,
    Origin,
    Save,
    blocks_after,
    objects_to_load,
)

# An offer is cancelled when the scheduler has not asked about it for this long, since its lease
# pins host memory.
OFFER_SECONDS = 10.0

_UNANSWERED = LookupResult(None, 0, miss_reason=MissReason.DEADLINE)


@dataclass(slots=True)
class _Lookup:
    lease: int | None  # None if the stores were not asked
    first_chunk: int
    result: LookupResult | None = None
    found_in_step: int = 0
    loaded_tokens: int | None = None  # None until blocks are allocated


@dataclass(slots=True)
class _State:
    request: TrackedRequest
    # These three are from the last `ask`.
    local_tokens: int = 0
    asked_at: float = 0.0
    asked_in_step: int | None = None
    num_lookups: int = 0
    lookup: _Lookup | None = None  # while the request waits to be admitted
    saver: Saver | None = None  # while it runs
    ages: Ages | None = None  # while it has blocks
    has_run: bool = False


class Tracker:
    def __init__(
        self, chunking: Chunking, first_lease: int = 0, device_ages: DeviceAges | None = None
    ) -> None:
        """Without `device_ages`, its saves do not say when their KV was computed."""
        self._chunking, self._device_ages = chunking, device_ages
        self._counter = TokenCounter(chunking)
        self._step = 0
        self._next_lease = first_lease
        self._states: dict[str, _State] = {}
        self._leases: dict[int, _State] = {}  # those that are still the tracker's, oldest first

    # Queries. They change nothing.

    def __len__(self) -> int:
        return len(self._states)

    @property
    def first_open_lease(self) -> int:
        """No earlier lease will become a load from now on."""
        return next(iter(self._leases), self._next_lease)

    @property
    def open_leases(self) -> frozenset[int]:
        """Of the leases before `next_lease`, only these may yet become loads."""
        return frozenset(self._leases)

    @property
    def next_lease(self) -> int:
        return self._next_lease

    def lease_of(self, request_id: str) -> int | None:
        """The lease of the waiting request's last lookup."""
        state = self._states.get(request_id)
        return state.lookup.lease if state and state.lookup else None

    def offer(self, request_id: str) -> int | None:
        """Tokens that can be loaded after the device's own, or None until the stores answer."""
        state = self._states.get(request_id)
        if state is None:
            return 0
        if state.lookup is None or state.lookup.result is None:
            return None
        if state.local_tokens % self._chunking.boundary:
            return 0  # the device's hit ends inside a block, which other requests share
        return max(0, state.lookup.result.end_chunk * self._chunking.tokens - state.local_tokens)

    def offered_keys(self, request_id: str) -> list[bytes]:
        """The keys of the chunks that `offer` would load."""
        tokens, size = self.offer(request_id), self._chunking.tokens
        if not tokens:
            return []
        state = self._states[request_id]
        start, request = state.local_tokens, state.request
        return request.chain.keys(request.tokens, start // size, (start + tokens) // size)

    def local_tokens(self, request_id: str) -> int | None:
        """The device's own hit, or None unless the request was asked about in this step."""
        state = self._states.get(request_id)
        return state.local_tokens if state and state.asked_in_step == self._step else None

    def wanted_states(self, request_id: str) -> list[int]:
        """The token counts at which the waiting request's prefill should leave a recurrent state.

        One is where the prompt parts from the stored prefixes, since later prompts may do so too.
        """
        state = self._states.get(request_id)
        result = state and state.lookup and state.lookup.result
        if not (state and result and state.request.saves):
            return []
        points = result.known_chunk, *inner_points(self._max_end_chunk(state.request))
        return [point * self._chunking.tokens for point in points]

    def keys(self, request_id: str) -> list[bytes]:
        """The keys of the request's whole chunks so far."""
        if (state := self._states.get(request_id)) is None:
            return []
        chain, tokens = state.request.chain, state.request.tokens
        return chain.keys(tokens, 0, chain.num_chunks(len(tokens)))

    def saved_keys(self, request_id: str) -> list[bytes]:
        """The keys of the request's chunks so far, or none if it is not being saved."""
        state = self._states.get(request_id)
        return state.saver.saved_keys() if state and state.saver else []

    def provenance(self, request_id: str) -> tuple[Origin | None, Ages | None]:
        """Whose the request's KV is, and when it was computed."""
        state = self._states.get(request_id)
        return (state.request.origin, state.ages) if state else (None, None)

    def hit_tokens(self, request_id: str, tokens: int) -> dict[str, int]:
        """How a load of this many tokens divides between the media that held them."""
        state = self._states.get(request_id)
        if not (state and (lookup := state.lookup) and lookup.result):
            return {}
        hit = range(state.local_tokens, state.local_tokens + tokens)
        return self._counter.by_medium(lookup.result, lookup.first_chunk, hit)

    # Events.

    def track(self, request_id: str, request: TrackedRequest) -> list[Action]:
        """Replaces any earlier request with this id."""
        actions = self.finish(request_id)
        self._states[request_id] = _State(request)
        return actions

    def ask(self, request_id: str, local_tokens: int, now: float) -> list[Action]:
        """Starts a lookup, unless the request's last one still covers all that the device lacks."""
        state = self._states.get(request_id)
        if state is None:
            return []
        state.local_tokens, state.asked_at, state.asked_in_step = local_tokens, now, self._step
        first_chunk, lookup = local_tokens // self._chunking.tokens, state.lookup
        if lookup and lookup.loaded_tokens is None and lookup.first_chunk <= first_chunk:
            return self._look_up(state, first_chunk) if self._may_do_better(state, lookup) else []
        if lookup and lookup.loaded_tokens:
            # The request is back without having run, so its load failed. It gets no further hit,
            # since that load might fail as well, for ever.
            state.request.hit_limit = 0
        return self._look_up(state, first_chunk)

    def found(self, result: LookupResult) -> None:
        """Ignores the answer to a lookup that has been cancelled."""
        if result.lease in self._leases and (lookup := self._leases[result.lease].lookup):
            lookup.result, lookup.found_in_step = result, self._step
            if result.end_chunk <= lookup.first_chunk:
                del self._leases[result.lease]

    def allocated(self, request_id: str, tables: BlockTables, external_tokens: int) -> list[Action]:
        """vLLM has given the request blocks, and waits for `external_tokens` to be loaded."""
        state = self._states.get(request_id)
        lookup = state and state.lookup
        if state and lookup and lookup.loaded_tokens is None:
            return self._settle(request_id, state, lookup, tables, external_tokens)
        if external_tokens and not (lookup and lookup.loaded_tokens == external_tokens):
            # Nothing was offered, but vLLM waits for this load, so the workers must report it.
            unfilled = blocks_after(self._chunking, tables, state.local_tokens if state else 0)
            if state:
                state.lookup = _Lookup(None, 0, loaded_tokens=external_tokens)
            return [Load.failing(request_id, unfilled)]
        return []

    def admitted(self, request_id: str, tables: BlockTables, computed_tokens: int) -> list[Action]:
        """The request is scheduled with these tables, which replace any earlier ones."""
        state = self._states.get(request_id)
        if state is None:
            return []
        state.saver, lookup = None, state.lookup
        if lookup is None:
            return []
        actions: list[Action] = []
        foreign_tokens = computed_tokens - state.local_tokens - (lookup.loaded_tokens or 0)
        # What another connector loads inside this step is not saved, since that load may yet fail.
        is_unproven = state.asked_in_step == self._step and foreign_tokens >= self._chunking.tokens
        if lookup.loaded_tokens is None:
            actions = self._settle(request_id, state, lookup, tables, 0)
        if state.request.saves and not is_unproven:
            state.saver = self._new_saver(state, lookup, tables)
        state.lookup, state.has_run = None, True
        return actions

    def offer_snapshot(self, request_id: str, group: int, block_id: int, tokens: int) -> None:
        """The block holds the recurrent state after that many tokens, once this step has run."""
        if (state := self._states.get(request_id)) and state.saver:
            state.saver.offer_snapshot(group, block_id, tokens)

    def reuse(self, blocks: Iterable[int] | None) -> None:
        """These blocks get new owners in this step; None if any may. Call it before `advance`."""
        reused = None if blocks is None else frozenset(blocks)
        for state in self._states.values():
            if (points := state.saver and state.saver.resume_points) and points.spare_blocks:
                if reused is None:
                    points.forget(points.spare_blocks)
                elif not reused.isdisjoint(points.spare_blocks):
                    points.forget(reused)

    def advance(
        self,
        requests: Iterable[tuple[str, int, BlockTables | None]],
        scheduled_tokens: Mapping[str, int],
        live_tables: Callable[[str], BlockTables | None] | None = None,
    ) -> list[Action]:
        """Ends the step. Takes each request's id, its tokens computed so far, and its new blocks.

        Those are plain tuples, since every decode step has hundreds.
        """
        self._step += 1
        saves: list[Action] = []
        states = self._states
        for request_id, computed, new_blocks in requests:
            state = states.get(request_id)
            if state is None or (saver := state.saver) is None:
                continue
            if new_blocks:
                saver.append_blocks(new_blocks)
            scheduled = scheduled_tokens[request_id]
            if computed + scheduled >= saver.next_save_at:
                tables = live_tables(request_id) if live_tables else None
                if objects := saver.collect(computed, scheduled, tables):
                    saves.append(Save(request_id, objects, state.request.origin))
        return saves

    def leaving(self, request_id: str) -> Save | None:
        """The request's last resume point. Drop the save if the next step reuses a block of it."""
        state = self._states.get(request_id)
        objects = state.saver.collect_last() if state and state.saver else []
        return Save(request_id, objects, state.request.origin) if state and objects else None

    def finish(self, request_id: str) -> list[Action]:
        state = self._states.pop(request_id, None)
        if state is None:
            return []
        self._leave_device(state)
        return self._forget_lookup(state)

    def finish_all(self) -> list[Action]:
        return [action for request_id in list(self._states) for action in self.finish(request_id)]

    def expire(self, now: float) -> list[Action]:
        """Cancels stale offers. Their requests are looked up again at the next `ask`."""
        stale = [state for state in self._leases.values() if now - state.asked_at > OFFER_SECONDS]
        return [action for state in stale for action in self._forget_lookup(state)]

    def _may_do_better(self, state: _State, lookup: _Lookup) -> bool:
        """Whether the answer was not final, and the request has waited since for other reasons.

        Others overtake a request while it is looked up, so each repeat comes twice as late.
        An answer whose KV has expired meanwhile is never kept.
        """
        if lookup.result is not None and state.asked_at >= lookup.result.expires_at:
            return True
        if lookup.result is None or lookup.result.is_final:
            return False
        return self._step - lookup.found_in_step >= 1 << state.num_lookups

    def _look_up(self, state: _State, first_chunk: int) -> list[Action]:
        request, lease = state.request, self._next_lease
        end_chunk = self._max_end_chunk(request)
        all_keys = request.chain.keys(request.tokens, 0, end_chunk) if end_chunk > 0 else []
        on_device = len(all_keys) if request.is_transferred else first_chunk
        device_keys, keys = all_keys[:on_device], all_keys[on_device:]
        is_repeat = state.num_lookups > 0
        state.num_lookups += 1
        actions = self._forget_lookup(state)
        self._leave_device(state)
        if not keys:
            state.lookup = _Lookup(None, first_chunk, LookupResult(None, first_chunk))
            if device_keys and not is_repeat:
                actions.append(DeviceHit(device_keys))
            return actions
        self._next_lease += 1
        self._leases[lease], state.lookup = state, _Lookup(lease, first_chunk)
        expected, request.expected = request.expected, False
        actions.append(
            StartLookup(lease, first_chunk, keys, expected, device_keys, is_repeat, request.origin)
        )
        return actions

    def _max_end_chunk(self, request: TrackedRequest) -> int:
        """Where the longest possible hit ends. It must leave a token to compute."""
        limit = len(request.tokens) - 1
        if request.hit_limit is not None:
            limit = min(limit, request.hit_limit)
        return min(limit // self._chunking.tokens, request.chain.num_chunks(len(request.tokens)))

    def _settle(
        self, request_id: str, state: _State, lookup: _Lookup, tables: BlockTables, tokens: int
    ) -> list[Action]:
        """Turns the lease into a load of `tokens`, or cancels it.

        The state changes last, so that after a bug here the lease can still be cancelled.
        """
        counts = self._count(state, lookup, tokens)
        load = self._load(request_id, state, lookup, tables, tokens) if tokens else None
        state.ages = self._ages(state, lookup, tokens)
        lookup.loaded_tokens, state.request.is_transferred = tokens, False
        if load and load.lease is not None:
            del self._leases[load.lease]
        return [*([load] if load else []), *self._cancel(lookup), counts]

    def _load(
        self, request_id: str, state: _State, lookup: _Lookup, tables: BlockTables, tokens: int
    ) -> Load:
        chunking, result = self._chunking, lookup.result or _UNANSWERED
        start, end = state.local_tokens, state.local_tokens + tokens
        leased_end = result.end_chunk * chunking.tokens
        # Window and state groups can resume only where the lease ends.
        fits = end == leased_end or (end < leased_end and not chunking.tail_groups)
        if not (fits and lookup.lease in self._leases):
            return Load.failing(request_id, blocks_after(chunking, tables, start))
        objects = objects_to_load(chunking, tables, lookup.first_chunk, start, end)
        return Load(request_id, lookup.lease, result.offsets, list(objects))

    def _ages(self, state: _State, lookup: _Lookup, loaded_tokens: int) -> Ages | None:
        """A chunk that is partly computed counts as new, unless the device has its last block too.

        vLLM computes a prompt's last block again in any case.
        """
        if (device_ages := self._device_ages) is None:
            return None
        request, size, local_tokens = state.request, self._chunking.tokens, state.local_tokens
        keys, on_device = request.chain.all_keys(request.tokens), local_tokens // size
        if local_tokens and len(request.tokens) - local_tokens <= self._chunking.boundary:
            on_device += any(map(device_ages.knows, keys[on_device:]))
        loaded_end = -(-(local_tokens + loaded_tokens) // size) if loaded_tokens else 0
        loaded_at = (lookup.result or _UNANSWERED).computed_at
        return device_ages.admit(keys, on_device, loaded_end, loaded_at)

    def _leave_device(self, state: _State) -> None:
        """The request has given up its blocks, which stay in the device's cache."""
        if self._device_ages and state.ages and state.has_run:
            self._device_ages.note(state.request.chain.all_keys(state.request.tokens), state.ages)
        state.saver = state.ages = None

    def _new_saver(self, state: _State, lookup: _Lookup, tables: BlockTables) -> Saver:
        request, result = state.request, lookup.result or _UNANSWERED
        # The store was not asked for the chunks that the device has, and may lack them.
        stored_chunks = result.end_chunk if lookup.first_chunk == 0 else 0
        wanted_points = [result.known_chunk, end_chunk := self._max_end_chunk(request)]
        if self._chunking.has_snapshots:
            wanted_points += inner_points(end_chunk)
        return Saver(
            self._chunking,
            request.chain,
            request.tokens,
            tables,
            stored_chunks,
            wanted_points,
            state.ages,
        )

    def _count(self, state: _State, lookup: _Lookup, tokens: int) -> TokenCounts:
        if state.has_run:
            return TokenCounts(0, {}, {}, resumed=tokens)
        if state.request.is_transferred:  # it was not looked up, so it neither hit nor missed
            return TokenCounts(0, {}, {})
        request, result = state.request, lookup.result or _UNANSWERED
        hit = range(state.local_tokens, state.local_tokens + tokens)
        return self._counter.count(
            request, result, lookup.first_chunk, hit, self._max_end_chunk(request)
        )

    def _cancel(self, lookup: _Lookup) -> list[Action]:
        if lookup.lease is None or self._leases.pop(lookup.lease, None) is None:
            return []
        return [CancelLookup(lookup.lease)]

    def _forget_lookup(self, state: _State) -> list[Action]:
        lookup, state.lookup = state.lookup, None
        return self._cancel(lookup) if lookup else []
