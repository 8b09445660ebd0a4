"""The connector's worker side, which carries out each step's plan on one NPU.

In each step the model's thread calls `begin_step`, `protect_blocks`, `start_loads`, `start_saves`,
then `step_is_queued` and `report_loads`. It only queues work. A transfer thread listens to the
store and polls the copies until they end, since an idle engine calls no hook.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import msgspec

from lmcache_ascend.core.labels import DropReason
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.compat import connector_api
from lmcache_ascend.integration.vllm.compat.releases import FailureChannel
from lmcache_ascend.integration.vllm.guard import Guard
from lmcache_ascend.integration.vllm.metadata import StepPlan
from lmcache_ascend.integration.vllm.setup import START_SECONDS, Setup
from lmcache_ascend.npu.connector import NpuConnector
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.protocol.messages import (
    NO_FD,
    Attach,
    Channel,
    Leased,
    Lost,
    Message,
    Reserved,
    Shard,
    Share,
    SwitchOff,
    Welcome,
)
from lmcache_ascend.transfer.loads import Loads
from lmcache_ascend.transfer.mapped_pools import MappedPools
from lmcache_ascend.transfer.saves import PendingSave, Saves
from lmcache_ascend.transfer.stats import StatsCollector

POLL_SECONDS, SLOWEST_POLL_SECONDS = 0.002, 0.02
DEVICE_SECONDS = 60.0  # a device that has not finished a copy by then has hung
# A load queues behind earlier steps, which may wait for a peer for as long as vLLM lets them.
BLOCKING_SECONDS = 600.0
CLOSE_SECONDS = 5.0
IDLE_SECONDS = 60.0  # with no copy to poll, the transfer thread sleeps until it is woken
MAX_RELAYED_MESSAGES = 4096
_ROOM_SHARE = 0.05  # of `lookup_timeout`: the longest that a step waits for a reservation


class LoadFailed(RuntimeError):
    """The model is about to read blocks that could not be filled, and cannot be told so."""


@dataclass
class LoadReport:
    """The loads that have ended, with their failures in both of the forms that releases take."""

    finished: set[str] = field(default_factory=set)  # request ids, those that failed included
    failed: set[str] = field(default_factory=set)
    invalid_blocks: set[int] = field(default_factory=set)


class ConnectorWorker:
    def __init__(
        self,
        setup: Setup,
        planes: Mapping[int, GroupPlanes],
        shard: Shard,
        channel: Channel,
        stats: StatsCollector,
        guard: Guard,
    ) -> None:
        self._setup = setup
        self._shard = shard
        self._channel = channel
        self._guard = guard
        self.rank = layout.worker_rank(setup.vllm_config)
        settings = setup.settings
        self.npu = NpuConnector(
            planes,
            settings.route,
            settings.copier,
            cores=settings.copy_cores,
            max_mapped_bytes=int(settings.max_mapped_size * 2**30),
            # Without that hook the worker starts before graphs are captured, and registering
            # memory meanwhile could spoil a capture.
            holds_registration=not connector_api.HAS_HOOK_AFTER_WARM_UP,
        )
        self.pools = MappedPools(self.npu)
        clock = setup.runtime.clock
        self.loads = Loads(self.npu, self.pools, channel, shard, stats, clock, guard.note_error)
        self.saves = Saves(self.npu, self.pools, channel, shard, stats, clock)
        self._lock = threading.Lock()
        self._protected: StepPlan | None = None
        self._store_has_answered = False  # it has attached this rank, or will not
        self._sleeps_unannounced = setup.may_sleep and not connector_api.ANNOUNCES_SLEEP
        self._closed = False
        self._first_open_lease = 0
        self._store_is_late = False
        self.welcome: Welcome | None = None
        # What the store has said for the scheduler. Bounded, since some releases never collect it.
        self.relayed: deque[Message] = deque(maxlen=MAX_RELAYED_MESSAGES)
        self._thread = threading.Thread(target=self._run, name="kv-transfers", daemon=True)

    def start(self, wait_for_store: bool) -> None:
        """Starts the transfer thread, after waiting up to `START_SECONDS` if told to."""
        clock = self._setup.runtime.clock
        deadline = clock() + START_SECONDS
        try:
            self.pump()
            while wait_for_store and not self._store_has_answered and clock() < deadline:
                self.pump(0.1)
        finally:  # a rank that cannot cache still relays messages, and tells each new store why
            if self._setup.runtime.threaded:
                self._thread.start()

    def begin_step(self) -> None:
        """Raises LoadFailed if a request would otherwise wait for ever on a faulted device."""
        if self.loads.is_stranded:
            raise LoadFailed("the NPU has faulted, and this vLLM cannot be told of a failed load")
        if self.npu.holds_registration:
            with self._lock:
                self.npu.register_pools()

    def protect_blocks(self, plan: StepPlan) -> None:
        """Fences or drops each save whose blocks this step overwrites.

        Must precede the step's first write, and may be called any number of times.
        """
        if plan is self._protected:
            return
        self._protected = plan
        if self._guard.problem is None:
            for save in plan.second_saves:
                self.saves.reserve(save.objects, save.origin, is_second=True)
        if not self.saves:
            return
        self._queue_saves()  # the last step may have had no `wait_for_save`, or had it too soon
        if self._sleeps_unannounced:
            self.drain()
        if plan.foreign_blocks != [] and (saves := self.saves.reading(plan.foreign_blocks)):
            with self._lock:
                self.saves.drop(saves, DropReason.BLOCKS_REUSED)
        if plan.reused_blocks and (saves := self.saves.reading(plan.reused_blocks)):
            self._wait_for_room(saves)
            with self._lock:
                self.saves.fence(saves)

    def _wait_for_room(self, saves: list[PendingSave]) -> None:
        """A second save is worth a short wait for its reservation, without which it is dropped."""
        clock = self._setup.runtime.clock
        deadline = clock() + _ROOM_SHARE * self._setup.settings.lookup_timeout
        while self.saves.await_room(saves) and not self._store_is_late:
            if clock() > deadline:
                self._store_is_late = True
            elif self._thread.is_alive():
                time.sleep(0.0001)
            else:
                self.pump(0.0001)

    def start_loads(self, plan: StepPlan) -> None:
        """Queues the plan's loads. Waits for blocking ones, and raises LoadFailed if one fails."""
        can_report = self._setup.capabilities.failure_channel is not FailureChannel.NONE
        may_fail = plan.blocking_loads or can_report
        try:
            after = self.npu.record_event()
        except Exception:
            self._guard.note_error()
            after = None
        with self._lock:
            for load in plan.loads:
                self.loads.start(load, after, may_fail)
        if plan.blocking_loads:
            self._finish_loads()
        else:
            self._channel.wake()

    def _finish_loads(self) -> None:
        """A failure raises, since a report would not stop other ranks saving this step's KV."""
        deadline = time.monotonic() + BLOCKING_SECONDS
        while True:
            with self._lock:  # the transfer thread may be ending one
                self.loads.pump()
                results, is_done = self.loads.take_results(), not self.loads
            if not all(result.succeeded for result in results):
                raise LoadFailed("KV that this step needs was not loaded; see the errors above")
            if is_done:
                return
            if time.monotonic() > deadline:
                raise LoadFailed(f"the NPU has not run a load of KV in {BLOCKING_SECONDS:g} s")
            time.sleep(0.0001)

    def start_saves(self, plan: StepPlan) -> None:
        """Passes on the plan's messages, and reserves room for its saves while the model runs."""
        self._first_open_lease = plan.first_open_lease
        for message in plan.relayed.get(self.rank, ()):
            self._channel.send(message)
        if self._guard.problem is None:
            for save in plan.saves:
                self.saves.reserve(save.objects, save.origin)
            if not plan.runs_model:
                self._queue_saves()
        if self.pools.has_dead:
            self._channel.wake()

    def step_is_queued(self) -> None:
        """The forward pass is queued on the device, so this step's saves can follow it."""
        if self.saves.awaiting_step and not self._setup.capabilities.draft_kv_lags:
            self._queue_saves()
            if self._sleeps_unannounced:
                self.drain()

    def report_loads(self, finished_requests: Collection[str], report: LoadReport) -> None:
        """Adds each load that has ended to `report`, once."""
        if self.loads.all_reported:
            return
        with self._lock:
            self.loads.allow_failure(finished_requests)
            self.loads.pump()
            results = self.loads.take_results()
        failure_channel = self._setup.capabilities.failure_channel
        for load, succeeded in results:
            report.finished.add(load.request_id)
            if not succeeded and failure_channel is FailureChannel.REQUEST_IDS:
                report.failed.add(load.request_id)
            elif not succeeded and failure_channel is FailureChannel.BLOCK_IDS:
                report.invalid_blocks.update(load.block_ids)

    def take_relayed(self) -> list[Message]:
        return [self.relayed.popleft() for _ in range(len(self.relayed))]

    def _queue_saves(self) -> None:
        """Call it once all that writes the blocks of the saves so far is queued on the device."""
        if self.saves.awaiting_step and self.saves.step_is_queued():
            self._channel.wake()

    def drain(self, seconds: float = DEVICE_SECONDS) -> None:
        """Waits until no copy can touch the caches. Drops saves that the store is late for."""
        self._queue_saves()
        patience = 0 if self._store_is_late else min(seconds, self._setup.settings.lookup_timeout)
        self._wait_until(lambda: not self.saves, patience)
        with self._lock:
            unreserved = [save for save in self.saves.reading(None) if save.transfer is None]
            self._store_is_late |= bool(unreserved)
            self.saves.drop(unreserved, DropReason.STORE_DOWN)
        self._wait_until(lambda: not (self.saves or self.loads), seconds)

    def switch_off(self, problem: str) -> None:
        """Drops every save and tells the store. Loads that were promised go on."""
        self.saves.drop_all(DropReason.SWITCHED_OFF)
        self._channel.send(SwitchOff(problem))
        self._channel.wake()  # to give the saves' reservations back

    def close(self) -> None:
        if self._closed:
            return
        try:
            self.drain(CLOSE_SECONDS)
        finally:
            self._closed = True
            self._channel.wake()
            if self._thread.is_alive():
                self._thread.join(CLOSE_SECONDS)
        # A copy that has hung may still run, so its memory and its lease then last until exit.
        if not (self.saves or self.loads):
            self.pools.close()
            self.npu.close()
            self._channel.close()

    def pump(self, timeout: float = 0.0) -> None:
        """Hears what the store has to say, and advances every copy."""
        messages = self._channel.receive(timeout)
        with self._lock:
            for message in messages:
                self._handle(message)
            self._advance()

    def advance(self) -> None:
        """Advances every copy, beside the transfer thread."""
        with self._lock:
            self._advance()

    def _advance(self) -> None:
        self.loads.pump()
        self.saves.pump()
        if self.pools.has_dead:
            in_use = self.loads.pools_in_use + self.saves.pools_in_use
            self.pools.close_dead(self._first_open_lease, in_use)

    def _run(self) -> None:
        pause = POLL_SECONDS
        while not self._closed:
            try:
                before = self.saves.progress
                self.pump(POLL_SECONDS if self.loads else pause if before else IDLE_SECONDS)
                # A save waits behind its step, and each poll takes the GIL from the model's thread.
                is_stuck = before and self.saves.progress == before
                pause = min(4 * pause, SLOWEST_POLL_SECONDS) if is_stuck else POLL_SECONDS
            except Exception:
                self._guard.note_error()
                time.sleep(0.1)

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            if self._thread.is_alive():
                self.advance()
            else:
                self.pump()
            if not condition():
                time.sleep(0.0001)
        return True

    def _handle(self, message: Message) -> None:
        self._store_is_late = False
        if isinstance(message, Reserved):
            self.saves.on_reserved(message)
        elif isinstance(message, Leased):
            self.pools.note_lease(message.lease)
        elif isinstance(message, Share):
            self.saves.share, self._store_has_answered = message, True
        elif isinstance(message, Welcome):
            self.saves.drop_all(DropReason.STORE_DOWN)  # their requests went to no store
            self.welcome = msgspec.structs.replace(message, pool_fd=NO_FD)
            self.relayed.append(self.welcome)
            if self._guard.problem is None:
                self.pools.open(message)
                self._channel.send(Attach(message.generation, self.rank, self._shard))
            else:
                os.close(message.pool_fd)
                self._channel.send(SwitchOff(self._guard.problem))
        else:
            if isinstance(message, Lost):
                self.pools.live, self.welcome, self._store_has_answered = None, None, True
                self.saves.drop_all(DropReason.STORE_DOWN)
            elif isinstance(message, SwitchOff):
                self._store_has_answered = True
                self._guard.switch_off(message.problem)
            self.relayed.append(message)
