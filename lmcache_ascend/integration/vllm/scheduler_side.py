"""Decides what moves: turns vLLM's scheduler hooks into the tracker's events."""

import concurrent.futures
import itertools
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from lmcache_ascend.core.groups import Retention
from lmcache_ascend.core.keys import Inputs, KeyChain, digest, root_key
from lmcache_ascend.core.tracker import Subject, Tracker
from lmcache_ascend.core.transfers import NULL_BLOCK, BlockTables, Load, Part
from lmcache_ascend.integration.vllm import identity, steps
from lmcache_ascend.integration.vllm.events import EventLog
from lmcache_ascend.integration.vllm.lookups import Lookups
from lmcache_ascend.integration.vllm.metadata import Handshake, StepPlan
from lmcache_ascend.integration.vllm.metrics import Tally
from lmcache_ascend.integration.vllm.setup import SPANS_HOSTS, START_SECONDS, CachingOff, Setup
from lmcache_ascend.log import get_logger
from lmcache_ascend.store.protocol import Detach, Report

logger = get_logger(__name__)

# A healthy store answers from memory well within these, which spares the request a whole step.
# They bound all of one step's waiting, with and without other requests to hold up.
BUSY_WAIT_SECONDS = 0.005
IDLE_WAIT_SECONDS = 0.02
REPORT_SECONDS = 1.0


class SchedulerSide:
    def __init__(self, setup: Setup, tally: Tally) -> None:
        config = setup.vllm_config
        self._setup = setup
        self._tally = tally
        self._clock = setup.runtime.clock
        self._chunking = setup.chunking
        self._capabilities = setup.capabilities
        self._identity = identity.model_identity(config, setup.settings)
        self._inputs = identity.RequestInputs(config)
        self._lookahead_tokens = _lookahead_tokens(config)
        self._reset_salt = b""
        self._root: bytes | None = None
        self._has_snapshots = any(g.retention is Retention.SNAPSHOT for g in setup.chunking.groups)
        self.tracker = Tracker(setup.chunking, first_lease=random.SystemRandom().getrandbits(48))
        self._requests: dict[str, Any] = {}
        self.events = EventLog.if_wanted(setup)
        self.lookups = Lookups(setup, self.tracker, tally, self.events)
        self.loads_async = setup.capabilities.load == "async"
        self._steps = itertools.count(1)
        self._wait_seconds = IDLE_WAIT_SECONDS
        self._local_tokens: dict[str, int] = {}  # of this step's offers
        self._allocations: dict[str, tuple[Any, int]] = {}  # this step's: blocks, tokens from us
        self._unreported: Counter[tuple[str, str]] = Counter()
        self._report_at = 0.0
        self._off = False
        self.lookups.wait_for_store()
        concurrent.futures.wait([self._identity], START_SECONDS)

    def meet_workers(self, handshakes: Sequence[Handshake]) -> None:
        for handshake in handshakes:
            if handshake.problem is not None:
                raise CachingOff(f"rank {handshake.rank} cannot cache: {handshake.problem}")
        if not self._capabilities.spans_hosts and any(
            handshake.host != self._setup.host for handshake in handshakes
        ):
            raise CachingOff(SPANS_HOSTS)
        self.lookups.find_hosts(handshakes)

    def may_hit(self, request: Any) -> bool:
        return self.loads_async and not self._off and request.num_tokens > self._chunking.tokens

    def match(self, request: Any, local_tokens: int) -> int | None:
        if self._off:
            return 0
        request_id, tracker, lookups = request.request_id, self.tracker, self.lookups
        if self._requests.get(request_id) is not request:
            self._requests[request_id] = request
            tracker.track(request_id, self._subject(request))
        lookups.poll()
        now = self._clock()
        tokens = tracker.match(request_id, local_tokens, now)
        if tracker.errands and lookups.run_errands():
            if self._capabilities.defers_lookup:
                lookups.wait(self._wait_seconds)
                self._wait_seconds -= self._clock() - now
            else:
                lookups.wait(self._setup.settings.lookup_timeout + 0.1)
            tokens = tracker.match(request_id, local_tokens, now)
        if tokens is None:
            return None if self._capabilities.defers_lookup else 0
        self._local_tokens[request_id] = local_tokens
        if tokens < self._setup.settings.min_retrieve_tokens:
            return 0
        if self._has_snapshots:
            self._ask_for_snapshot(request, local_tokens + tokens)
        return tokens

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        self._allocations[request.request_id] = blocks, external_tokens
        if not self._off:
            tables = blocks.get_block_ids() if external_tokens else ()
            self.tracker.allocated(request.request_id, tables, external_tokens)

    def hit_tiers(self, request_id: str, external_tokens: int) -> Counter[str]:
        hit, tiers = self.tracker.hit(request_id), Counter[str]()
        # From the end, since the device may have held the start of the first chunk.
        for tier in reversed(hit.tiers if hit else ()):
            tiers[tier] += min(self._chunking.tokens, external_tokens - tiers.total())
        return +tiers

    def plan_step(self, output: Any) -> StepPlan:
        if self._off:
            return self.plan_last_loads()
        plan = StepPlan(next(self._steps), bool(output.num_scheduled_tokens))
        self._follow(output, plan)
        self._note_allocations(output.num_scheduled_tokens, plan)
        self._keep_house(plan)
        for request_id, save in self.tracker.saves:
            plan.saves.append(save)
            if self.events:
                self.events.saving(self._requests[request_id], save)
        self.tracker.saves.clear()
        self._wait_seconds = BUSY_WAIT_SECONDS if plan.runs_model else IDLE_WAIT_SECONDS
        return self._hand_over(plan)

    def plan_last_loads(self) -> StepPlan:
        """The plan once caching is off. A promised load that a bug has lost is made to fail."""
        planned = {load.request_id for load in self.tracker.loads}
        for request_id, (blocks, tokens) in self._allocations.items():
            if tokens and request_id not in planned:
                # Not by the tracker's arithmetic, where the bug may well be.
                start = self._local_tokens.get(request_id, 0)
                unfilled = Part(0, 0, 0, self._blocks_after(blocks.get_block_ids(), start))
                self.tracker.loads.append(Load(request_id, -1, {}, [unfilled]))
        return self._hand_over(StepPlan(next(self._steps), foreign_blocks=None))

    def finish(self, request_id: str) -> None:
        if self._requests.pop(request_id, None) is not None:
            self.tracker.finish(request_id)
            if self.tracker.errands:
                self.lookups.run_errands()

    def reset(self) -> None:
        """Makes every earlier entry miss. Running requests hold old KV, so they save no more."""
        logger.info("The KV cache was reset: this engine now hits only on what it saves from here.")
        self._reset_salt, self._root = self._setup.runtime.random_bytes(32), None
        self._forget_requests()
        if self.events:
            self.events.forget_all()

    def switch_off(self, problem: str) -> None:
        """From now on, only sees to it that loads already promised are carried out or fail."""
        self._off = True
        self._forget_requests()
        self.lookups.tell(Detach(problem))

    def close(self) -> None:
        self.lookups.close()

    def _hand_over(self, plan: StepPlan) -> StepPlan:
        plan.mail = self.lookups.take_mail()
        plan.loads, self.tracker.loads = self.tracker.loads, []
        plan.loads_block = not self.loads_async
        plan.first_open_lease = self.tracker.first_open_lease
        self._allocations.clear()
        self._local_tokens.clear()
        return plan

    def _forget_requests(self) -> None:
        self._requests.clear()
        self.tracker.finish_all()
        self.lookups.run_errands()

    def _subject(self, request: Any) -> Subject:
        if self._root is None and self._identity.done():
            model = self._identity.result()
            if self._reset_salt:
                model = digest(model, self._reset_salt)
            self._root = root_key(model, self._chunking.tokens, self._lookahead_tokens)
        inputs = self._inputs.of(request)
        settings, is_consumer = self._setup.settings, self._setup.role == "kv_consumer"
        if self._root is None:
            inputs = Inputs(limit=0)
        elif not settings.save_decode_cache:
            limit = request.num_prompt_tokens
            if inputs.limit is None or inputs.limit > limit:
                inputs = Inputs(inputs.head, inputs.items, limit)
        saves = not settings.force_skip_save and (settings.consumer_saves or not is_consumer)
        return Subject(
            request._all_token_ids,  # the public view of it cannot be read without copying
            KeyChain(self._root or b"", inputs, self._chunking.tokens, self._lookahead_tokens),
            saves=saves and not identity.skips_save(request),
            hit_limit=self._hit_limit(request, inputs),
            # Unless a transfer connector is about to bring it.
            expected=is_consumer and not identity.comes_from_prefill(request),
        )

    def _hit_limit(self, request: Any, inputs: Inputs) -> int | None:
        if identity.needs_real_prefill(request):
            return 0
        if self._capabilities.hit_must_leave_image and inputs.items:
            return max(item.offset + item.length for item in inputs.items) - 1
        return None

    def _ask_for_snapshot(self, request: Any, hit_tokens: int) -> None:
        """Has vLLM end a step, and so leave a state, where this prompt leaves the known ones."""
        hit = self.tracker.hit(request.request_id)
        if hit and hasattr(request, "shared_prefix_boundary"):
            known_tokens = hit.known_chunk * self._chunking.tokens
            if known_tokens > max(hit_tokens, request.shared_prefix_boundary):
                request.shared_prefix_boundary = known_tokens

    def _follow(self, output: Any, plan: StepPlan) -> None:
        """Brings the tracker in line with the scheduler's output, whichever hooks it skipped."""
        scheduled = output.num_scheduled_tokens
        for request_id in steps.exits(output):
            # A new request may have taken the id of one that has left.
            request = self._requests.get(request_id)
            is_new = request_id in scheduled or request_id in self._local_tokens
            if request is not None and (request.is_finished() or not is_new):
                self.finish(request_id)
        step = steps.read_step(output)
        plan.fresh_blocks += steps.prepared_blocks(output)
        for tables in filter(None, step.new_blocks):
            for block_ids in tables:
                plan.fresh_blocks += block_ids
        for request_id, tokens, tables in step.admitted:
            self.tracker.admitted(request_id, tables, tokens)
            shared_tokens = min(tokens, self._local_tokens.get(request_id, tokens))
            plan.fresh_blocks += self._blocks_after(tables, shared_tokens)
        running = itertools.chain(
            zip(step.request_ids, step.computed_tokens, step.new_blocks, strict=True),
            [(request_id, tokens, None) for request_id, tokens, _ in step.admitted],
        )
        state = getattr(output, "kv_connector_block_state", None)
        if state is None:
            self.tracker.advance(running, scheduled)
            return
        for request_id, offers in state.boundary_state_offloads.items():
            if saver := self.tracker.saver(request_id):
                for offer in offers:
                    saver.offer_snapshot(*offer)
        self.tracker.advance(running, scheduled, state.get_block_ids)

    def _note_allocations(self, scheduled: dict[str, int], plan: StepPlan) -> None:
        """Requests that got blocks and yet do not run are parked on a load, ours or another's."""
        for request_id, (blocks, external_tokens) in self._allocations.items():
            if request_id in scheduled:
                continue
            tables = blocks.get_block_ids() if blocks is not None else ()
            taken = self._blocks_after(tables, self._local_tokens.get(request_id, 0))
            if external_tokens:
                plan.fresh_blocks += taken
            elif not taken:
                plan.foreign_blocks = None
            elif plan.foreign_blocks is not None:
                plan.foreign_blocks += taken

    def _blocks_after(self, tables: BlockTables, tokens: int) -> list[int]:
        blocks: list[int] = []
        for group, table in zip(self._chunking.groups, tables, strict=False):
            # A group that keeps nothing may be a ring, whose positions say nothing of tokens.
            blocks += table[0 if group.retention is Retention.NONE else tokens // group.span :]
        return [block_id for block_id in blocks if block_id != NULL_BLOCK]

    def _keep_house(self, plan: StepPlan) -> None:
        tracker, lookups, now = self.tracker, self.lookups, self._clock()
        lookups.poll()
        if tracker.counts:
            for (name, label), count in tracker.counts.items():
                self._tally.add(name, label, count)
            self._unreported += tracker.counts
            tracker.counts.clear()
        # The last step before the engine falls idle runs no model.
        if now >= self._report_at or not (plan.runs_model or self._requests):
            self._report_at = now + REPORT_SECONDS
            tracker.expire(now)
            self._tally.add("store_up", "", int(lookups.is_up))
            if self._unreported:
                lookups.tell(_report(self._unreported))
                self._unreported.clear()
        if tracker.errands:
            lookups.run_errands()


def _lookahead_tokens(vllm_config: Any) -> int:
    """How many following tokens a draft model's KV depends on."""
    if (tokens := getattr(vllm_config, "num_hash_lookahead_tokens", None)) is not None:
        return int(tokens)
    drafter = vllm_config.speculative_config
    if drafter is None or not drafter.use_eagle():
        return 0
    return int(getattr(vllm_config, "num_prefill_lookahead_tokens", 1))


def _report(counts: Counter[tuple[str, str]]) -> Report:
    def by_label(name: str) -> dict[str, int]:
        return {label: count for (key, label), count in counts.items() if key == name}

    return Report(counts["asked_tokens", ""], by_label("hit_tokens"), by_label("missed_tokens"))
