"""What must hold. The rig's model adds the main rule: no block is read with wrong bytes."""

from collections import deque

from tests.simulation.scenario import COPY_FAULTS, LOOKUP_SECONDS, TIER_SECONDS

_RELAY_STEPS = 25  # a relayed lookup is given its steps, however slow they are
_STUCK_STEPS = 3000
_PACED_SECONDS = 6.0  # three stalls of the default `tier_timeout`: a probe, a turn and a read
_FILL_UP_TO = {"DeviceAges._newer": 4200, "DeviceAges._older": 4200}
_OUR_MODULES = (
    "lmcache_ascend.core",
    "lmcache_ascend.integration",
    "lmcache_ascend.npu",
    "lmcache_ascend.transfer",
    "tests.simulation.ranks",
)


class Checks:
    def __init__(self, simulation):
        self._simulation = simulation
        self._rig, self._seen = simulation.rig, simulation.seen
        self._blocks = self._rig.scheduler.kv_cache_manager.block_pool
        self._owed = set()  # (rank, request id) of each load that has yet to be reported
        self._failed = set()  # requests with a load that was reported as failed
        self._deferred = {}  # request id -> its local hit, and the time and step of the first None
        self._waited_for = set()  # requests whose load another has waited for
        self._last_progress = 0
        self._footprint = None
        self._lookup_seconds = LOOKUP_SECONDS
        if simulation.scenario.has_tiers:
            is_fixed = simulation.scenario.has_fixed_wait
            self._lookup_seconds += TIER_SECONDS if is_fixed else _PACED_SECONDS
        self._rig.hooks.listeners.append(self._watch_hook)
        self._watch_frees()

    @property
    def has_loads(self):
        return bool(self._owed)

    def after_step(self):
        threads = self._simulation.other_threads
        assert not threads, f"other threads have used the device: {threads}"
        unused = sum(not block.ref_cnt and not block.is_null for block in self._blocks.blocks)
        assert unused == self._blocks.get_num_free_blocks(), "the free list is corrupt"
        steps = self._seen["steps"]
        assert steps - self._last_progress < _STUCK_STEPS, (
            f"the engine is stuck, with {[*self._rig.requests.values()]}"
        )
        if steps % 64 == 0:
            self._check_stores()

    def finished(self, request):
        self._last_progress = self._seen["steps"]
        self._deferred.pop(request.id, None)
        may_fail = request.id in self._failed and self._simulation.scenario.failure_policy == "fail"
        if request.id in self._waited_for:
            self._waited_for.remove(request.id)
            self._seen["waited_for_a_failed_load"] += request.id in self._failed
            self._seen["waited_for_a_cancelled_request"] += request.finish_reason == "abort"
        self._failed.discard(request.id)
        excused = request.finish_reason == "abort" or (
            may_fail and request.finish_reason == "error"
        )
        assert request.answered or excused, f"{request} got no answer, or a wrong one"

    def at_rest(self):
        """Every request has finished, and every fault and copy has ended."""
        assert not self._rig.requests and not self._rig.scheduler.requests, "a request is left"
        assert not self._owed, f"loads were never reported: {self._owed}"
        assert self._blocks.get_num_free_blocks() == len(self._blocks.blocks) - 1, "a block is held"
        assert not len(self._rig.connector.scheduler.tracker), "the tracker has an entry left"
        self._check_stores()
        for host in self._simulation.hosts:
            status = host.store.status()
            assert not status.leases, "a lease is left"
            assert not status.reservations, "a reservation is left"
            assert not status.tier_jobs, "a lower tier's call is left"
            assert not any(tier.problem for tier in status.tiers), "a tier has not come back"
        for rank in self._simulation.ranks:
            side = rank.connector.worker
            assert side is None or not (side.loads or side.saves), "a copy is left"
            assert rank.worker.model.block_0_is_untouched(), "the placeholder block was written"

    def nothing_has_grown(self):
        """At rest, the connector's containers hold no more than they did at first."""
        connectors = [self._rig.connector, *(rank.connector for rank in self._simulation.ranks)]
        sizes = _container_sizes(connectors)
        self._footprint = self._footprint or sizes
        grown = {k: n for k, n in sizes.items() if n > 2 * self._footprint.get(k, 0) + 24}
        grown = {k: n for k, n in grown.items() if n > _FILL_UP_TO.get(k, 0)}
        assert not grown, f"these keep growing: {grown}"
        for rank in self._simulation.ranks:
            assert not rank.connector.worker.pools.has_dead, "a dead pool is mapped"

    def _check_stores(self):
        for host in self._simulation.hosts:
            if host.store is not None:
                host.store.check_integrity()

    def _watch_frees(self):
        free_blocks = self._blocks.free_blocks

        def checked(blocks, *arguments, **keywords):
            blocks = list(blocks)
            free_blocks(blocks, *arguments, **keywords)
            assert all(b.ref_cnt >= 0 or b.is_null for b in blocks), "a block was freed twice"

        self._blocks.free_blocks = checked

    def _watch_hook(self, call):
        if call.hook == "get_num_new_matched_tokens":
            self._offered(*call.arguments, call.result[0])
        elif call.hook == "update_state_after_alloc" and call.arguments[2]:
            if self._rig.connector.scheduler.loads_async:
                request_id = call.arguments[0].request_id
                self._owed.update((rank, request_id) for rank in range(len(self._rig.workers)))
        elif call.hook == "get_transfer_results":
            self._reported(call.rank, call.result.finished_recving, call.result.failed_recving)
        elif call.hook == "get_finished":
            self._reported(call.rank, call.result[1] or (), ())
        elif call.hook == "build_connector_meta":
            self._seen["second_saves"] += len(call.result.second_saves)
        elif call.hook == "reset_cache":
            self._deferred.clear()

    def _offered(self, request, local_tokens, tokens):
        if tokens is not None:
            self._deferred.pop(request.request_id, None)
            assert 0 <= tokens < request.num_tokens - local_tokens, "a hit leaves no token to run"
            return
        self._seen["deferred_lookups"] += 1
        now, step = self._simulation.clock.now, self._seen["steps"]
        local, since, first_step, last_step = self._deferred.get(request.request_id, (-1, 0, 0, 0))
        is_looked_up_anew = local != local_tokens or step > last_step + 1
        if is_looked_up_anew or self._waits_for_a_load(request):
            since, first_step = now, step
        self._deferred[request.request_id] = local_tokens, since, first_step, step
        steps_allowed = _RELAY_STEPS if self._simulation.scenario.hosts > 1 else 0
        assert now - since <= self._lookup_seconds + 0.02 or step - first_step <= steps_allowed, (
            f"request {request.request_id} has waited {now - since:.3f} s for a lookup"
        )

    def _waits_for_a_load(self, request):
        """Whether another request, with the same first chunk, is loading right now."""
        first = slice(self._simulation.scenario.chunk_tokens)
        loading = [
            other.request_id
            for other in self._rig.scheduler.requests.values()
            if other.status.name == "WAITING_FOR_REMOTE_KVS"
            and other.all_token_ids[first] == request.all_token_ids[first]
        ]
        if loading and self._rig.connector.scheduler.tracker.offer(request.request_id):
            self._waited_for.update(loading)
            self._seen["waits_for_a_load"] += 1
        return bool(loading)

    def _reported(self, rank, finished, failed):
        for request_id in finished:
            assert (rank, request_id) in self._owed, "a load was reported twice, or never asked for"
            self._owed.remove((rank, request_id))
        self._failed.update(failed)
        self._seen["failed_loads"] += len(failed)
        may_fail = self._simulation.has_bug or set(COPY_FAULTS) & {
            *self._simulation.scenario.faults
        }
        assert may_fail or not failed, "a promised load failed on a healthy device"


def _container_sizes(roots):
    """The entries of all that our objects hold, by the class and attribute that holds them."""
    sizes, seen, pending = {}, set(), [("", root) for root in roots]
    while pending:
        name, value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | set | deque):
            sizes[name] = sizes.get(name, 0) + len(value)
            pending += [(name, v) for v in (value.values() if isinstance(value, dict) else value)]
        elif type(value).__module__.startswith(_OUR_MODULES):
            fields = getattr(value, "__dict__", None) or {
                key: getattr(value, key) for key in getattr(value, "__slots__", ())
            }
            pending += [(f"{type(value).__name__}.{key}", item) for key, item in fields.items()]
    return sizes
