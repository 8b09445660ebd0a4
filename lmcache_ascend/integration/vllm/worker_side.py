"""Carries out each step's plan on one NPU.

The model's thread only queues work. A transfer thread listens to the store and sees copies to their
end, since an idle engine calls no hook.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from lmcache_ascend.core.transfers import Load
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.loads import Loads
from lmcache_ascend.integration.vllm.metadata import StepPlan
from lmcache_ascend.integration.vllm.metrics import Tally
from lmcache_ascend.integration.vllm.pools import Pools
from lmcache_ascend.integration.vllm.saves import Saves
from lmcache_ascend.integration.vllm.setup import START_SECONDS, Setup
from lmcache_ascend.npu.connector import NpuConnector
from lmcache_ascend.npu.planes import GroupPlanes
from lmcache_ascend.store import protocol
from lmcache_ascend.store.protocol import Channel, Message, Shard

POLL_SECONDS, SLOWEST_POLL_SECONDS = 0.002, 0.02
DEVICE_SECONDS = 60.0  # a device that has not finished a copy by then has hung
# A load queues behind earlier steps, which may wait for a peer for as long as vLLM lets them.
BLOCKING_SECONDS = 600.0
CLOSE_SECONDS = 5.0


class LoadFailed(RuntimeError):
    """The model is about to read blocks that could not be filled, and cannot be told so."""


class WorkerSide:
    def __init__(
        self,
        setup: Setup,
        planes: Mapping[int, GroupPlanes],
        shard: Shard,
        channel: Channel,
        tally: Tally,
        on_bug: Callable[[], None],
    ) -> None:
        self._setup = setup
        self._shard = shard
        self._channel = channel
        self._on_bug = on_bug
        self.rank = layout.worker_rank(setup.vllm_config)
        self.npu = NpuConnector(planes, setup.settings.route, setup.settings.copier)
        self.pools = Pools(self.npu)
        clock = setup.runtime.clock
        self.loads = Loads(self.npu, self.pools, channel, shard, tally, clock, on_bug)
        self.saves = Saves(self.npu, self.pools, channel, shard, tally, clock)
        self._lock = threading.Lock()
        self._protected: StepPlan | None = None
        self._settled = False  # attached to the store, or told that there is none
        self._sleeps_unannounced = setup.may_sleep and not hasattr(
            KVConnectorBase_V1, "unregister_kv_caches"
        )
        self._off = self._closed = False
        self._first_open_lease = 0
        self._store_is_late = False
        self.welcome: protocol.Welcome | None = None
        self.mail: deque[Message] = deque(maxlen=4096)  # some releases never collect it
        self._thread = threading.Thread(target=self._run, name="kv-transfers", daemon=True)

    def start(self, wait_for_store: bool) -> None:
        clock = self._setup.runtime.clock
        deadline = clock() + START_SECONDS
        self.pump()
        while wait_for_store and not self._settled and clock() < deadline:
            self.pump(0.1)
        if self._setup.runtime.threaded:
            self._thread.start()

    def protect_blocks(self, plan: StepPlan) -> None:
        """Must precede the step's first write. May be called any number of times."""
        if plan is self._protected:
            return
        self._protected = plan
        if not self.saves:
            return
        self._queue_saves()  # of a step that had no `wait_for_save`, or had it too soon
        if self._sleeps_unannounced:
            self.drain()
        if plan.foreign_blocks != [] and (jobs := self.saves.reading(plan.foreign_blocks)):
            with self._lock:
                self.saves.spoil(jobs, "blocks_reused")
        if plan.fresh_blocks and (jobs := self.saves.reading(plan.fresh_blocks)):
            with self._lock:
                self.saves.fence(jobs)

    def start_loads(self, plan: StepPlan) -> None:
        may_fail = plan.loads_block or self._setup.capabilities.failure_channel != "none"
        try:
            after = self.npu.mark()
        except Exception:
            self._on_bug()
            after = None
        with self._lock:
            for load in plan.loads:
                self.loads.start(load, after, may_fail)
        if plan.loads_block:
            self._finish_loads()
        else:
            self._channel.wake()

    def _finish_loads(self) -> None:
        """Reporting a failure would come too late: this step's KV would be saved by other ranks."""
        deadline = time.monotonic() + BLOCKING_SECONDS
        while True:
            with self._lock:  # the transfer thread may be ending one
                self.loads.pump()
                ended, self.loads.ended, is_done = self.loads.ended, [], not self.loads
            if not all(succeeded for _, succeeded in ended):
                raise LoadFailed("KV that this step needs was not loaded; see the errors above")
            if is_done:
                return
            if time.monotonic() > deadline:
                raise LoadFailed(f"the NPU has not run a load of KV in {BLOCKING_SECONDS:g} s")
            time.sleep(0.0001)

    def start_saves(self, plan: StepPlan) -> None:
        self._first_open_lease = plan.first_open_lease
        for message in plan.mail.get(self.rank, ()):
            self._channel.send(message)
        if not self._off:
            for save in plan.saves:
                self.saves.reserve(save)
            if not plan.runs_model:
                self._queue_saves()
        if self.pools.has_dead:
            self._channel.wake()

    def step_is_queued(self) -> None:
        if self.saves.unwritten and not self._setup.capabilities.draft_kv_lags:
            self._queue_saves()
            if self._sleeps_unannounced:
                self.drain()

    def report_loads(
        self, gone: Collection[str], finished: set[str], failed: set[str], bad_blocks: set[int]
    ) -> None:
        """Adds the loads that have ended, and names failures in the way this release allows."""
        for load, succeeded in self._take_ended_loads(gone):
            finished.add(load.request_id)
            if succeeded:
                continue
            if self._setup.capabilities.failure_channel == "request_ids":
                failed.add(load.request_id)
            elif self._setup.capabilities.failure_channel == "block_ids":
                bad_blocks.update(block_id for part in load.parts for block_id in part.block_ids)

    def take_mail(self) -> list[Message]:
        return [self.mail.popleft() for _ in range(len(self.mail))]

    def _queue_saves(self) -> None:
        """Everything that writes the blocks of the saves so far is queued on the device."""
        if self.saves.unwritten and self.saves.step_is_queued():
            self._channel.wake()

    def _take_ended_loads(self, gone: Collection[str]) -> list[tuple[Load, bool]]:
        if not (self.loads or self.loads.ended):
            return []
        with self._lock:
            self.loads.requests_gone(gone)
            self.loads.pump()
            ended, self.loads.ended = self.loads.ended, []
        return ended

    def drain(self, seconds: float = DEVICE_SECONDS) -> None:
        """Leaves no copy that could touch the caches."""
        self._queue_saves()
        patience = 0 if self._store_is_late else min(seconds, self._setup.settings.lookup_timeout)
        self._wait_until(lambda: not self.saves, patience)
        with self._lock:
            unreserved = [job for job in self.saves.reading(None) if job.transfer is None]
            self._store_is_late |= bool(unreserved)
            self.saves.spoil(unreserved, "store_down")
        self._wait_until(lambda: not (self.saves or self.loads), seconds)

    def switch_off(self, problem: str) -> None:
        """No more saves or offers. Loads that were promised go on."""
        self._off = True
        self.saves.spoil_all("switched_off")
        self._channel.send(protocol.Detach(problem))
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
        # Under a copy that has hung, the memory and the store's pins must last until we exit.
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
                self.pump(POLL_SECONDS if self.loads else pause if before else 60.0)
                # A save waits behind its step, and each poll takes the GIL from the model's thread.
                is_stuck = before and self.saves.progress == before
                pause = min(2 * pause, SLOWEST_POLL_SECONDS) if is_stuck else POLL_SECONDS
            except Exception:
                self._on_bug()
                time.sleep(0.1)

    def _wait_until(self, condition: Callable[[], Any], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            if self._thread.is_alive():
                with self._lock:
                    self._advance()
            else:
                self.pump()
            if not condition():
                time.sleep(0.0001)
        return True

    def _handle(self, message: Message) -> None:
        self._store_is_late = False
        if isinstance(message, protocol.Reserved):
            self.saves.on_reserved(message)
        elif isinstance(message, protocol.Leased):
            self.pools.note_lease(message.lease)
        elif isinstance(message, protocol.Turn):
            self.saves.turn, self._settled = message, True
        elif isinstance(message, protocol.Welcome):
            self.saves.spoil_all("store_down")  # any asked for between the two connections
            self.pools.open(message)
            if not self._off:
                self._channel.send(protocol.Attach(message.generation, self.rank, self._shard))
            self.welcome = msgspec.structs.replace(message, pool_fd=-1)
            self.mail.append(self.welcome)
        else:
            if isinstance(message, protocol.Lost):
                self.pools.live, self.welcome, self._settled = None, None, True
                self.saves.spoil_all("store_down")
            self.mail.append(message)
