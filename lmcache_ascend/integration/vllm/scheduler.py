"""The connector's scheduler side, which decides what moves.

vLLM's hooks become the tracker's events. The tracker's actions go to the stores at once, or to the
workers in the step's plan.
"""

import math
import random
from collections.abc import Sequence

from lmcache_ascend.core.actions import Action, CancelLookup, DeviceHit, LookupResult, StartLookup
from lmcache_ascend.core.ages import DeviceAges
from lmcache_ascend.core.errors import CachingOff
from lmcache_ascend.core.tracker import Tracker
from lmcache_ascend.core.transfers import BlockTables, Load, Save
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.allocations import Allocation, Allocations
from lmcache_ascend.integration.vllm.compat.config import schedules_async
from lmcache_ascend.integration.vllm.compat.releases import LoadMode
from lmcache_ascend.integration.vllm.compat.request import adapter
from lmcache_ascend.integration.vllm.compat.scheduler_output import Step, read_step
from lmcache_ascend.integration.vllm.compat.types import BlockPool, KVCacheBlocks, Request
from lmcache_ascend.integration.vllm.device_cache import DeviceCache
from lmcache_ascend.integration.vllm.events import EventLog
from lmcache_ascend.integration.vllm.guard import Guard
from lmcache_ascend.integration.vllm.hints import Hints
from lmcache_ascend.integration.vllm.metadata import Handshake, StepPlan
from lmcache_ascend.integration.vllm.prefill_stops import PrefillStops
from lmcache_ascend.integration.vllm.requests import RequestReader
from lmcache_ascend.integration.vllm.setup import SPANS_HOSTS, START_SECONDS, Setup
from lmcache_ascend.integration.vllm.shared_loads import SharedLoads
from lmcache_ascend.log import get_logger
from lmcache_ascend.protocol.messages import Changed, Lost, OnDevice, SwitchOff, Usage
from lmcache_ascend.transfer.links import StoreLinks
from lmcache_ascend.transfer.lookups import Lookups, News
from lmcache_ascend.transfer.stats import Reporter, StatsCollector

logger = get_logger(__name__)

# The most that one step waits for lookups, while the model runs and while it does not. A healthy
# store answers from memory well within these, which spares the request a whole step.
BUSY_WAIT_SECONDS = 0.005
IDLE_WAIT_SECONDS = 0.02


class ConnectorScheduler:
    def __init__(self, setup: Setup, stats: StatsCollector, guard: Guard) -> None:
        self._setup = setup
        self._guard = guard
        self._reader = RequestReader(setup)
        self._requests: dict[str, Request] = {}  # vLLM's object for each tracked request
        self.tracker = Tracker(
            setup.chunking,
            first_lease=random.SystemRandom().getrandbits(48),
            device_ages=DeviceAges(setup.device_chunks, setup.runtime.time_ns)
            if setup.saves
            else None,
        )
        self.links = StoreLinks(
            setup.access.connect(
                watch=setup.publishes_events, device_chunks=setup.exclusive_chunks
            ),
            setup.access.store_id,
            layout.world_size(setup.vllm_config),
            missing_ranks_hint=SPANS_HOSTS,
        )
        self.events = EventLog(setup, self.links) if setup.publishes_events else None
        self._lookups = Lookups(
            self.links,
            setup.chunking,
            setup.settings,
            setup.runtime.clock,
            can_defer=setup.capabilities.defers_lookup,
            pipeline_stages=setup.vllm_config.parallel_config.pipeline_parallel_size,
            is_async=schedules_async(setup.vllm_config),
        )
        max_tokens = setup.vllm_config.model_config.max_model_len
        self._hints = Hints(self.links, max_tokens, setup.runtime.clock)
        self._shared_loads = SharedLoads(setup.chunking) if setup.shares_loads else None
        self._device_cache: DeviceCache | None = None
        self._stops = PrefillStops()
        self._last_saves: list[Save] = []  # of the requests that have left since the last step
        self._reporter = Reporter(stats)
        # These three belong to the step that is being scheduled.
        self._plan = StepPlan(step=1)
        self._allocations = Allocations(setup.chunking)
        self._wait_seconds = IDLE_WAIT_SECONDS

    @property
    def loads_async(self) -> bool:
        return self._setup.capabilities.load is LoadMode.ASYNC

    @property
    def wants_step(self) -> bool:
        """Whether an engine with no requests should still step."""
        return self.links.have_messages_to_relay or bool(self.events and self.events.wants_step)

    @property
    def _is_off(self) -> bool:
        return self._guard.problem is not None

    def start(self) -> None:
        """Waits for the store and for the weights' fingerprint, each up to `START_SECONDS`."""
        self.links.wait_for_local_store(START_SECONDS, self._setup.runtime.clock)
        self._reader.wait_for_fingerprint(START_SECONDS)

    def meet_workers(self, handshakes: Sequence[Handshake]) -> None:
        """Learns which store each rank uses. Raises CachingOff if some rank cannot cache."""
        for handshake in handshakes:
            if handshake.problem is not None:
                raise CachingOff(handshake.problem)
        locations = [handshake.location for handshake in handshakes]
        is_local = all(each.store_id == self._setup.access.store_id for each in locations)
        if not (is_local or self._setup.capabilities.spans_hosts):
            raise CachingOff(SPANS_HOSTS)
        self.links.locate_ranks(locations)

    def bind_block_pool(self, pool: BlockPool) -> None:
        if self._setup.exclusive_chunks:
            self._device_cache = DeviceCache(pool, self._setup.chunking)

    def arrive(self, request: Request) -> None:
        """Acts on the request's hints now, and not when it reaches the head of the queue.

        An adapter's files may change until then, so such a request's keys are not settled early.
        """
        if not self._is_off and self._hints.are_in(request) and adapter(request) is None:
            self._handle_news(self._lookups.poll())
            self._track(request)

    def may_hit(self, request: Request) -> bool:
        is_long_enough = request.num_tokens > self._setup.chunking.tokens
        return self.loads_async and is_long_enough and not self._is_off

    def match(self, request: Request, local_tokens: int) -> int | None:
        """Tokens that can be loaded after the device's own hit, or None to be asked again.

        The tokens stay leased until `allocated` or `finish`, or until the offer expires.
        """
        if self._is_off:
            return 0
        tokens = self._offer(request, local_tokens)
        if tokens is not None:
            self._save_leaving(request.num_tokens - local_tokens)
        return tokens

    def _offer(self, request: Request, local_tokens: int) -> int | None:
        request_id, tracker, setup = request.request_id, self.tracker, self._setup
        self._handle_news(self._lookups.poll())
        if self._requests.get(request_id) is not request:
            self._track(request)
        actions = tracker.ask(request_id, local_tokens, setup.runtime.clock())
        self._carry_out(actions)
        if actions and isinstance(lookup := actions[-1], StartLookup):
            self._wait_for(lookup)
            # This starts another lookup only if the store was lost just after it had answered.
            self._carry_out(tracker.ask(request_id, local_tokens, setup.runtime.clock()))
        tokens = tracker.offer(request_id)
        if tokens is None:
            return None if setup.capabilities.defers_lookup else 0
        if tokens < setup.settings.min_retrieve_tokens:
            tokens = 0
        if tokens and self._shared_loads:
            keys, now = tracker.offered_keys(request_id), setup.runtime.clock()
            if self._shared_loads.must_wait(request, local_tokens, keys, now):
                return None
        if setup.chunking.has_snapshots and self.links.are_up:
            self._stops.ask(request, local_tokens + tokens, tracker.wanted_states(request_id))
        return tokens

    def _track(self, request: Request) -> None:
        self._requests[request.request_id] = request
        tracked = self._reader.read(request)
        self._carry_out(self.tracker.track(request.request_id, tracked))
        self._hints.arrive(request, tracked)

    def allocated(self, request: Request, blocks: KVCacheBlocks, external_tokens: int) -> None:
        """Adds the request's load to this step's plan, or cancels its lease."""
        request_id = request.request_id
        local_tokens = self.tracker.local_tokens(request_id) or 0
        self._allocations.add(request_id, Allocation(blocks, local_tokens, external_tokens))
        if not self._is_off:
            tables = blocks.get_block_ids() if external_tokens else ()
            self._carry_out(self.tracker.allocated(request_id, tables, external_tokens))
            if self.events:
                origin, _ = self.tracker.provenance(request_id)
                loaded = range(local_tokens, local_tokens + external_tokens)
                self.events.allocated(request, self.tracker.keys(request_id), origin, loaded)

    def plan_step(self, scheduler_output: object) -> StepPlan:
        """Ends the step, and returns what the workers must do in it."""
        if self._is_off:
            self._finish_all()
            return self.plan_with_caching_off()
        step, plan = read_step(scheduler_output), self._plan
        plan.runs_model = bool(step.scheduled_tokens)
        self._lookups.note_step(step.scheduled_tokens, bool(plan.loads) and not self.loads_async)
        plan.reused_blocks = self._allocations.reused_blocks(step, self.tracker.local_tokens)
        plan.foreign_blocks = self._allocations.foreign_blocks(step, self.tracker.local_tokens)
        self._sync_tracker(step)
        if plan.reused_blocks:  # the next step may well take as many
            self._save_leaving(len(plan.reused_blocks) * self._setup.chunking.boundary)
        self._handle_news(self._lookups.poll())
        if self.events:
            self.events.send_watch()
        # The last step before the engine falls idle has no request, and must not keep its counts.
        self._report(at_once=not (plan.runs_model or self._requests))
        self._wait_seconds = BUSY_WAIT_SECONDS if plan.runs_model else IDLE_WAIT_SECONDS
        return self._take_plan()

    def plan_with_caching_off(self) -> StepPlan:
        """Holds only the promised loads. One that a bug has lost is made to fail."""
        step, loads = self._plan.step, self._plan.loads
        loads += self._allocations.failing_loads({load.request_id for load in loads})
        self._plan = StepPlan(step, self._guard.problem, foreign_blocks=None, loads=loads)
        return self._take_plan()

    def finish(self, request: Request, tables: BlockTables) -> None:
        """Call it while the request holds its blocks. Cancels a lease that no load has taken."""
        request_id = request.request_id
        is_tracked = self._requests.get(request_id) is request and not self._is_off
        if self._device_cache and self.links.are_exclusive and is_tracked and tables:
            saved = self.tracker.saved_keys(request_id)
            keys = self._device_cache.add(saved, tables[0], *self.tracker.provenance(request_id))
            if keys:
                self.links.send_to_all(OnDevice(keys))
        self._forget(request_id)

    def reset(self) -> None:
        """Makes every earlier entry miss. Running requests hold old KV, so they save no more."""
        logger.info("The KV cache was reset: this engine now hits only on what it saves from here.")
        self._reader.change_keys()
        self._plan.second_saves.clear()
        if self._device_cache:
            self._device_cache.clear()
        self._finish_all()
        if self.events:
            self.events.remove_all()

    def switch_off(self, problem: str) -> None:
        """Cancels every offer and tells the store. Promised loads still go to the workers."""
        self._cancel_offers()
        self.links.send_to_one(SwitchOff(problem))
        if self.events:
            self.events.remove_all()

    def close(self) -> None:
        self.links.close()

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, StartLookup):
                self._lookups.start(action)
            elif isinstance(action, DeviceHit):
                self._lookups.tell_of(action)
            elif isinstance(action, CancelLookup):
                self._lookups.cancel(action.lease)
            elif isinstance(action, Load):
                self._plan.loads.append(action)
            elif isinstance(action, Save):
                self._plan.saves.append(action)
                if self.events:
                    self.events.saving(self._requests[action.request_id], action)
            else:
                self._reporter.count(action)

    def _handle_news(self, news: News) -> None:
        for each in news:
            if isinstance(each, LookupResult):
                self.tracker.found(each)
            elif isinstance(each, Usage):
                self._reporter.observe(each)
            elif isinstance(each, Changed) and self.events:
                self.events.changed(each)
            elif isinstance(each, Lost):
                self._cancel_offers()
                if self.events:
                    self.events.store_lost()

    def _wait_for(self, lookup: StartLookup) -> None:
        setup = self._setup
        if setup.capabilities.defers_lookup:
            start = setup.runtime.clock()
            self._handle_news(self._lookups.wait(lookup.lease, self._wait_seconds))
            self._wait_seconds -= setup.runtime.clock() - start
        else:  # this scheduler cannot ask again, so only the lookup's own deadline ends the wait
            self._handle_news(self._lookups.wait(lookup.lease, math.inf))

    def _sync_tracker(self, step: Step) -> None:
        """Brings the tracker in line with the scheduler's output, whichever hooks were skipped."""
        tracker = self.tracker
        for request_id in step.exits:
            if (request := self._requests.get(request_id)) and step.has_left(request, tracker):
                self._forget(request_id)
        if self._setup.chunking.tail_groups:
            self._check_freed_blocks()
            self._stops.advance(step)
        for request_id, computed_tokens, tables in step.admitted:
            self._carry_out(tracker.admitted(request_id, tables, computed_tokens))
        for snapshot in step.snapshots:
            tracker.offer_snapshot(*snapshot)
        self._carry_out(tracker.advance(step.running(), step.scheduled_tokens, step.live_tables))

    def _save_leaving(self, new_tokens: int) -> None:
        if self._device_cache:
            self._plan.second_saves += self._device_cache.take_leaving(new_tokens)

    def _check_freed_blocks(self) -> None:
        """A resume point may be saved from blocks that vLLM has freed, until they are reused."""
        plan = self._plan
        reused = (
            None if plan.foreign_blocks is None else {*plan.reused_blocks, *plan.foreign_blocks}
        )
        if reused is None or reused:
            self.tracker.reuse(reused)
        for save in self._last_saves:
            if reused is not None and all(reused.isdisjoint(o.block_ids) for o in save.objects):
                plan.saves.append(save)
        self._last_saves.clear()

    def _report(self, at_once: bool) -> None:
        """About once a second, cancels stale offers and sends the store this engine's counts."""
        now = self._setup.runtime.clock()
        if at_once or self._reporter.is_due(now):
            self._carry_out(self.tracker.expire(now))
            if report := self._reporter.take_report(now, self.links.are_up):
                self.links.send_to_one(report)

    def _take_plan(self) -> StepPlan:
        plan, self._plan = self._plan, StepPlan(self._plan.step + 1)
        plan.relayed = self.links.end_step()
        plan.blocking_loads = not self.loads_async
        plan.first_open_lease = self.tracker.first_open_lease
        self._allocations.clear()
        return plan

    def _cancel_offers(self) -> None:
        self._carry_out(self.tracker.expire(math.inf))

    def _forget(self, request_id: str) -> None:
        if (request := self._requests.pop(request_id, None)) is not None:
            self._stops.forget(request_id)
            self._hints.finish(request_id)
            if self._setup.saves_last_point and (save := self.tracker.leaving(request_id)):
                self._last_saves.append(save)
                if self.events:
                    self.events.saving(request, save)
            self._carry_out(self.tracker.finish(request_id))

    def _finish_all(self) -> None:
        self._requests.clear()
        self._stops.clear()
        self._hints.clear()
        self._last_saves.clear()
        self._carry_out(self.tracker.finish_all())
