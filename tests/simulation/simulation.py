"""Runs a scenario in rounds: traffic under faults, then rest, checks and proof that hits resume."""

import hashlib
import math
import random
import tempfile
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from lmcache_ascend.testing.rig import DEEPSEEK, DENSE, OURS, Caches, Rig, engine  # isort: skip

from lmcache_ascend.core.groups import Group, Retention
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.integration.vllm import lmcache_ascend_connector_v1
from lmcache_ascend.integration.vllm import worker as worker_side
from lmcache_ascend.integration.vllm.setup import Runtime
from lmcache_ascend.testing.device import Npu
from lmcache_ascend.testing.rig.compat import since
from lmcache_ascend.transfer import prefill_speed
from tests.simulation import faults
from tests.simulation.checks import Checks
from tests.simulation.clients import Clients
from tests.simulation.clock import Clock
from tests.simulation.forgetting import Forgetting
from tests.simulation.hosts import Channel, Host
from tests.simulation.ranks import PromptNpuConnector, Rank, run_devices, watch_for_other_threads
from tests.simulation.scenario import LOOKUP_SECONDS, MAX_OUTPUT, MAX_PROMPT, SPAN, TIER_SECONDS
from tests.simulation.tiers import SimulatedTier, Threads

ROUND_REQUESTS = 250
_CONNECTOR = lmcache_ascend_connector_v1.LMCacheAscendConnectorV1Dynamic
_FULL, _WINDOW = Group(SPAN), Group(SPAN, Retention.WINDOW, window=10)
_STATE = Group(2 * SPAN, Retention.SNAPSHOT)
_GROUPS = {
    "dense": [_FULL],
    "mla": [_FULL],
    "window": [_FULL, _WINDOW],
    "state": [Group(2 * SPAN), _STATE],
    "window+state": [Group(2 * SPAN), Group(2 * SPAN, Retention.WINDOW, window=10), _STATE],
}
# Watching these would take a tenth of the time, and show nothing.
_IDLE_HOOKS = (
    "clear_connector_metadata",
    "finish_forward",
    "get_kv_connector_kv_cache_events",
    "get_kv_connector_stats",
    "save_kv_layer",
    "start_load_kv",
    "wait_for_layer_load",
)
_DENSE = DENSE | {"head_dim": 16}  # so that a page can hold a state
_SMALL_MLA = DEEPSEEK | {"kv_lora_rank": 16, "qk_rope_head_dim": 8}


class SimulationFailed(AssertionError):
    pass


class Simulation:
    """`seen` counts what happened, and `trace` is a digest of it all, in order.

    With `has_bug`, the caller makes our code raise, and the connector is not strict about it.
    """

    def __init__(self, scenario, has_bug=False):
        self.scenario, self.has_bug = scenario, has_bug
        self.random = random.Random(scenario.seed)
        self.clock = Clock()
        self.seen = Counter()
        self.trace = hashlib.sha256()
        self.on_step = lambda: None
        self._requests_run = 0
        with ExitStack() as self._cleanup:
            self._start()
            self._cleanup = self._cleanup.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self._cleanup.close()
        if isinstance(error, Exception):
            raise SimulationFailed(
                f"seed {self.scenario.seed} failed in step {self.seen['steps']}: {error!r}\n"
                f"{self.scenario}\nReplay it with: python -m tests.simulation "
                f"{self.scenario.seed} --requests {self._requests_run}"
            ) from error

    def run(self, requests):
        for first in range(0, requests, ROUND_REQUESTS):
            count = min(ROUND_REQUESTS, requests - first)
            self._requests_run += count
            self._serve(self.clients.sent + count)
            self._come_to_rest()
            if not self.has_bug:
                assert self.a_repeat_hits(), "caching has not resumed"
                self.checks.nothing_has_grown()

    def a_repeat_hits(self):
        """Whether a new prompt is saved, and restored once the device has forgotten it."""
        # Steps carry the news of other hosts' stores, and each store answers for itself.
        for _ in range(2):
            self.clients.send(self.clients.new_tokens(2), 4)
            self._come_to_rest()
        tokens = self.clients.new_tokens(self.rig.connector.scheduler._setup.chunking.tokens + 2)
        for _ in range(2):
            request = self.clients.send(tokens, 1)
            if self.scenario.max_age is None:
                self._come_to_rest()
            else:  # it would expire
                self._finish_requests()
                self.clock.advance(0.3)
            assert self.rig.scheduler.kv_cache_manager.reset_prefix_cache()
        self._come_to_rest()
        return request.restored > 0

    def _serve(self, until_sent):
        draw, clients = self.random, self.clients
        concurrency, is_talkative = 6, draw.random() < 0.5
        while clients.sent < until_sent:
            if draw.random() < 0.04:
                concurrency, is_talkative = draw.choice([0, 3, 6, 12, 24]), draw.random() < 0.25
            for _ in range(min(concurrency - len(clients.live), draw.choice([0, 2, 8]))):
                clients.send_any(is_talkative)
            danger = 0.12 if self.checks.has_loads else 0.06
            if draw.random() < danger:
                clients.cancel_any()
            if draw.random() < danger:
                self.faults.strike()
            self._step()

    def _step(self):
        if engine.has_work(self.rig.core):
            self.rig.step()
            self.seen["steps"] += 1
            self.checks.after_step()
            self.clock.advance(self.random.uniform(0.001, 0.005))
        else:
            self.clock.advance(0.02)
        for request in self.clients.take_finished():
            self.checks.finished(request)
            self.seen["requests"] += 1
            self.seen["hits"] += request.restored > 0
            self.seen["preemptions"] += max(0, request.admissions - 1)
            self.trace.update(f"{request} {self.clock.now}".encode())
        while self.rig.stats:
            stats = self.rig.stats.popleft()
            for name in "hit_tokens", "missed_tokens", "dropped_objects", "load_errors", "bugs":
                for label, count in getattr(stats, "data", stats).get(name, {}).items():
                    self.seen[f"{name} {label}".strip()] += count
        self.on_step()

    def _finish_requests(self):
        while self.clients.live or engine.has_work(self.rig.core):
            self._step()
            if self.clients.live and not engine.has_work(self.rig.core):
                assert self.rig.scheduler.requests.keys() >= self.clients.live.keys(), "one is lost"

    def _come_to_rest(self):
        self._finish_requests()
        self.clock.advance(faults.LONGEST_SECONDS + (20 if self.tiers else 1))  # to reconnect
        self.checks.at_rest()
        self.forgetting.at_rest()

    def _between_hooks(self, call):
        """Stores, transfer threads and devices do not wait for a step to end."""
        luck = self.random.random()
        if luck < 0.03:
            self.clock.advance(self.random.expovariate(2000))
        elif luck < 0.04:
            run_devices()

    def _start(self):
        scenario, enter = self.scenario, self._cleanup.enter_context
        npu = Npu()
        npu.reset()
        self._cleanup.callback(npu.reset)
        self.other_threads = enter(watch_for_other_threads())
        npu.set(chip=3 if scenario.route == "direct" else 2)
        self.hosts = self._make_hosts()
        self.tiers = list({tier: None for host in self.hosts for tier in host.tiers})
        enter(
            mock.patch.object(prefill_speed, "_MIN_PREFILL_TOKENS", 2 * SPAN)
        )  # prompts are short
        for host in self.hosts:
            self._cleanup.callback(host.close)
        runtime = Runtime(
            self.clock, self._connect, False, self.random.randbytes, self.clock.time_ns
        )
        enter(mock.patch.object(_CONNECTOR, "runtime", runtime))
        enter(mock.patch.object(worker_side, "NpuConnector", self._make_npu_connector))
        if since("0.35"):  # its runner polls for as long as the last step is recent
            clock = SimpleNamespace(monotonic=self.clock)
            enter(mock.patch("vllm.v1.worker.gpu.kv_connector.time", clock))
        self.rig = enter(_make_rig(scenario, enter(tempfile.TemporaryDirectory()), self.has_bug))
        self._cleanup.callback(self._calm_down, npu)
        self.ranks = [Rank(w, self.clock, self.random, scenario.patience) for w in self.rig.workers]
        self.clients = Clients(self.rig, self.random, self.seen, scenario)
        self.checks = Checks(self)
        self.forgetting = Forgetting(self)
        self.faults = faults.Faults(self)
        self.rig.hooks.listeners.append(self._between_hooks)
        for rank in self.ranks:
            for hook in _IDLE_HOOKS:
                vars(rank.connector).pop(hook, None)

    def _make_hosts(self):
        scenario, threads, hosts = self.scenario, Threads(self.clock), []
        remote = SimulatedTier(threads, "remote", Medium.REMOTE, is_shared=True, tracks_use=False)
        for _ in range(scenario.hosts):
            tiers = [
                SimulatedTier(threads, f"disk {n}", stripe="disks") for n in range(scenario.disks)
            ]
            tiers += [remote] * scenario.has_remote
            hosts.append(Host(self.clock, self.random, scenario, threads, tiers))
        return hosts

    def _make_npu_connector(self, *arguments, **options):
        connector = PromptNpuConnector(*arguments, **options)
        self._cleanup.callback(connector.close)  # a planted bug may keep its worker from that
        return connector

    def _connect(self, settings, hello, workers):
        return Channel(self.hosts[int(settings.store)], hello)

    def _calm_down(self, npu):
        """After a failure too, the engine must shut down at once."""
        self.rig.hooks.listeners.clear()
        for rank in self.ranks:
            rank.patience = 0
        npu.reset()


def _make_rig(scenario, store_dir, has_bug):
    groups = _GROUPS[scenario.caches]
    longest = MAX_PROMPT + MAX_OUTPUT + 2 * scenario.drafts
    blocks = sum(math.ceil(longest / group.span) + scenario.drafts for group in groups)
    settings = {
        "LMCACHE_CHUNK_SIZE": scenario.chunk_tokens,
        "LMCACHE_ASCEND_STORE_DIR": store_dir,
        "LMCACHE_ASCEND_STORE": 0,
        "LMCACHE_ASCEND_LOOKUP_TIMEOUT": LOOKUP_SECONDS,
        "LMCACHE_ASCEND_BLOCKING_LOADS": scenario.blocking_loads,
        "LMCACHE_ASCEND_ROUTE": scenario.route,
        "LMCACHE_ASCEND_COPIER": scenario.copier,
        "LMCACHE_ASCEND_STRICT": int(not has_bug),
    }
    if scenario.has_fixed_wait:
        settings["LMCACHE_ASCEND_TIER_TIMEOUT"] = TIER_SECONDS
    rig = Rig(
        OURS | {"kv_role": scenario.role, "kv_load_failure_policy": scenario.failure_policy},
        caches=Caches(groups, int(blocks * scenario.device_requests), layers=scenario.stages),
        model=_SMALL_MLA if scenario.caches == "mla" else _DENSE,
        drafts=scenario.drafts,
        environ={name: str(value) for name, value in settings.items()},
        store_seconds=0,
        rank_environ={
            rank: {"LMCACHE_ASCEND_STORE": str(rank * scenario.hosts // scenario.ranks)}
            for rank in range(scenario.ranks)
        },
        tensor_parallel_size=scenario.tensor_ranks,
        pipeline_parallel_size=scenario.stages,
        async_scheduling=scenario.async_scheduling,
        enable_prefix_caching=scenario.prefix_caching,
        scheduling_policy="priority" if scenario.priorities else "fcfs",
        max_num_batched_tokens=scenario.step_tokens,
        max_model_len=128,
    )
    # The settings have been read, and setting them again for every hook is slow.
    for part in rig, *rig.workers:
        part._environ = {}
    return rig
