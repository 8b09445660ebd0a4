"""The scheduler's side: the tracker's lookups go to LMCache, and its transfers into the plan."""

import time
from functools import cached_property
from typing import Any, cast

from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.lookup_client.lmcache_async_lookup_client import LMCacheAsyncLookupClient
from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase

from lmcache_ascend.core.actions import (
    Action,
    CancelLookup,
    LookupResult,
    StartLookup,
    TrackedRequest,
)
from lmcache_ascend.core.tracker import Tracker
from lmcache_ascend.core.transfers import Load, Save
from lmcache_ascend.integration.lmcache.leases import FIRST_CHUNK
from lmcache_ascend.integration.vllm.compat import kv_events
from lmcache_ascend.integration.vllm.compat.scheduler_output import read_step
from lmcache_ascend.integration.vllm.compat.types import KVCacheBlocks, Request
from lmcache_ascend.integration.vllm.lmcache_engine.config import launch_line_value
from lmcache_ascend.integration.vllm.lmcache_engine.keys import HashChain, HashingReader
from lmcache_ascend.integration.vllm.lmcache_engine.plan import EnginePlan
from lmcache_ascend.integration.vllm.lmcache_engine.services import Services
from lmcache_ascend.integration.vllm.setup import START_SECONDS, Setup
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

# After a lookup has timed out, later ones miss at once for this long, since each stalls the engine.
PAUSE_SECONDS = 30.0
_UNKNOWN = -1  # `lookup_cache` has no answer for the id, and expects none


class EngineScheduler:
    def __init__(self, config: LMCacheEngineConfig, setup: Setup) -> None:
        self._config = config
        self._setup = setup
        extra_config = setup.access.vllm_config.kv_transfer_config.kv_connector_extra_config
        self._skipped_tail = launch_line_value(extra_config, "skip_last_n_tokens")
        self._max_load = launch_line_value(extra_config, "lmcache.max_tokens_per_load")
        self._reader = HashingReader(setup, ChunkedTokenDatabase(config))
        self._reader.wait_for_fingerprint(START_SECONDS)
        self._services = Services(config, setup)
        self._manager = self._services.start()
        self.tracker = Tracker(setup.chunking)
        self._requests: dict[str, tuple[Request, TrackedRequest]] = {}
        self._unanswered: dict[int, int] = {}  # each lookup's first chunk, by lease
        self._paused_until = 0.0
        self._plan = EnginePlan(step=1)
        self._events: list[kv_events.BlockEvent] = []

    def match(self, request: Request, local_tokens: int) -> int | None:
        """Tokens that can be loaded after the device's own hit, or None to be asked again."""
        request_id, tracker = request.request_id, self.tracker
        if self._known(request_id) is not request:
            self._track(request)
        for action in tracker.ask(request_id, local_tokens, self._setup.runtime.clock()):
            if isinstance(action, StartLookup):
                self._look_up(action, self._requests[request_id][1])
            else:
                self._carry_out([action])
        self._poll(request_id)
        while not self._setup.capabilities.defers_lookup and tracker.offer(request_id) is None:
            time.sleep(0.001)  # LMCache answers 0 once its timeout has passed
            self._poll(request_id)
        tokens, size = tracker.offer(request_id), self._config.chunk_size
        if tokens and self._max_load:
            tokens = min(tokens, self._max_load // size * size)
        return 0 if tokens and tokens < self._config.min_retrieve_tokens else tokens

    def allocated(self, request: Request, blocks: KVCacheBlocks, external_tokens: int) -> None:
        tables = blocks.get_block_ids() if external_tokens else ()
        self._carry_out(self.tracker.allocated(request.request_id, tables, external_tokens))

    def plan_step(self, scheduler_output: object) -> None:
        """Brings the tracker in line with the scheduler's output, whichever hooks were skipped."""
        step, tracker = read_step(scheduler_output), self.tracker
        for request_id in step.exits:
            if (request := self._known(request_id)) and step.has_left(request, tracker):
                self.finish(request)
        for request_id, computed_tokens, tables in step.admitted:
            self._carry_out(tracker.admitted(request_id, tables, computed_tokens))
        self._carry_out(tracker.advance(step.running(), step.scheduled_tokens, step.live_tables))
        self._carry_out(tracker.expire(self._setup.runtime.clock()))

    def take_plan(self) -> EnginePlan:
        plan, self._plan = self._plan, EnginePlan(self._plan.step + 1)
        plan.open_leases, plan.next_lease = self.tracker.open_leases, self.tracker.next_lease
        return plan

    def take_events(self) -> list[kv_events.BlockEvent]:
        events, self._events = self._events, []
        return events

    def finish(self, request: Request) -> None:
        if self._known(request.request_id) is request:
            del self._requests[request.request_id]
            self._carry_out(self.tracker.finish(request.request_id))

    def finish_all(self) -> None:
        self._requests.clear()
        self._carry_out(self.tracker.finish_all())

    def reset(self) -> None:
        """Makes every earlier entry miss. Running requests hold old KV, so they save no more."""
        self._reader.change_keys()
        self.finish_all()

    def close(self) -> None:
        self._services.stop(self._manager)

    def _known(self, request_id: str) -> Request | None:
        return self._requests[request_id][0] if request_id in self._requests else None

    def _track(self, request: Request) -> None:
        tracked, limit = self._reader.read(request), self._config.priority_limit
        if limit is not None and request.priority > limit:
            tracked.saves = False
        if self._skipped_tail:
            end = max(0, request.num_tokens - self._skipped_tail)
            tracked.hit_limit = end if tracked.hit_limit is None else min(end, tracked.hit_limit)
        self._requests[request.request_id] = request, tracked
        self._carry_out(self.tracker.track(request.request_id, tracked))

    def _look_up(self, lookup: StartLookup, request: TrackedRequest) -> None:
        client, lookup_id, now = self._manager.lookup_client, str(lookup.lease), time.monotonic()
        if client is None or now < self._paused_until:
            return self._answer(lookup.lease, lookup.first_chunk, 0)
        end_chunk = lookup.first_chunk + len(lookup.keys)
        ids = cast(HashChain, request.chain).hashed_ids(request.tokens, end_chunk)
        client.lookup_cache(lookup_id)  # starts the asynchronous client's timeout
        tokens = client.lookup(ids, lookup_id, {FIRST_CHUNK: str(lookup.first_chunk)})
        if tokens is None:
            self._unanswered[lookup.lease] = lookup.first_chunk
            return None
        if client.lookup_cache(lookup_id) == _UNKNOWN:
            logger.warning("LMCache does not answer. Lookups miss for %g s.", PAUSE_SECONDS)
            self._paused_until = time.monotonic() + PAUSE_SECONDS
        return self._answer(lookup.lease, lookup.first_chunk, tokens)

    def _poll(self, request_id: str) -> None:
        """Asks for this request's answer alone, since LMCache sleeps for each that is not there."""
        if (lease := self.tracker.lease_of(request_id)) in self._unanswered:
            tokens = self._manager.lookup_client.lookup_cache(str(lease))
            if tokens is not None:
                self._answer(lease, self._unanswered.pop(lease), tokens)

    def _answer(self, lease: int, first_chunk: int, tokens: int) -> None:
        end_chunk = max(first_chunk, tokens // self._config.chunk_size)
        self.tracker.found(LookupResult(lease, end_chunk))
        if client := self._manager.lookup_client:
            client.clear_lookup_status(str(lease))

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Load):
                self._plan.loads.append(action)
            elif isinstance(action, Save):
                self._plan.saves.append(action)
                self._announce(action)
            elif isinstance(action, CancelLookup) and action.lease in self._unanswered:
                del self._unanswered[action.lease]
                _unwrapped(self._manager.lookup_client).cancel_lookup(str(action.lease))

    def _announce(self, save: Save) -> None:
        if self._config.enable_kv_events and kv_events.HAS_MEDIUM:
            request, device = self._requests[save.request_id][0], self._device_events
            for each in save.objects:
                if device.chunk_hash(request, each.chunk) is not None:
                    chunks = range(each.chunk, each.chunk + 1)
                    self._events += device.describe(request, each.group, chunks)

    @cached_property
    def _device_events(self) -> kv_events.DeviceEvents:
        return kv_events.DeviceEvents(self._setup.chunking)


def _unwrapped(client: Any) -> LMCacheAsyncLookupClient:
    """LMCache's wrappers, for statistics and for a limit on hits, do not pass a cancel on."""
    while not isinstance(client, LMCacheAsyncLookupClient):
        client = client.actual_lookup_client
    return client
