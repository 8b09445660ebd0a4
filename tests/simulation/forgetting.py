"""Checks that purged and expired KV is never loaded, by a record that owes nothing to the product.

The record has the last time at which the model computed some of each chunk. A chunk that is loaded
must have been computed since its tenant's last purge, and within `max_age`.
"""

import math

from lmcache_ascend.core.labels import Medium

_GRACE_SECONDS = 5.0
_TRAVEL_SECONDS = 0.5  # an answer may be on its way as its KV expires, from a store that stalls


class Forgetting:
    def __init__(self, simulation):
        self._simulation, self._clock, self._seen = simulation, simulation.clock, simulation.seen
        self._max_age = simulation.scenario.max_age or math.inf
        self._chunk_tokens = simulation.rig.connector.scheduler._setup.chunking.tokens
        self._computed_at = {}  # by salt and prefix
        self._purges = {}  # by salt: when each was asked for, and when every host had answered
        self._arrived_at = {}  # by request id
        if len(simulation.scenario.salts) > 1 or simulation.scenario.max_age:
            simulation.rig.hooks.listeners.append(self._watch_hook)

    def purged(self, salt, asked_at):
        self._seen["purges"] += 1
        self._purges.setdefault(salt, []).append((asked_at, self._clock.now))

    def at_rest(self):
        self._arrived_at.clear()
        oldest = self._clock.time_ns() - (self._max_age + _GRACE_SECONDS) * 1e9
        for host in self._simulation.hosts if self._max_age < math.inf else ():
            kept = [node for node in host.store.memory.index.all_nodes() if node.ready]
            for tier in host.tiers:
                if tier.capabilities.medium is Medium.DISK:
                    kept += tier.provenances().values()
            assert all(each.computed_at >= oldest for each in kept), "expired KV is left"

    def _watch_hook(self, call):
        if call.hook == "get_num_new_matched_tokens":
            request, self._local_tokens = call.arguments
            self._arrived_at.setdefault(request.request_id, self._clock.now)
        elif call.hook == "update_state_after_alloc" and call.arguments[2]:
            self._loaded(call.arguments[0], self._local_tokens, call.arguments[2])
        elif call.hook == "build_connector_meta":
            for request_id, tokens in call.arguments[0].num_scheduled_tokens.items():
                request = self._simulation.rig.scheduler.requests[request_id]
                for chunk in self._chunks(request, request.num_computed_tokens, tokens):
                    self._computed_at[chunk] = self._clock.now

    def _loaded(self, request, start, tokens):
        """A request that was looked up before a purge had ended may still load."""
        arrived_at = self._arrived_at[request.request_id]
        purges = self._purges.get(request.cache_salt, ())
        purged_at = max((asked for asked, ended in purges if ended < arrived_at), default=-math.inf)
        self._seen["hits_after_a_purge"] += purged_at > -math.inf
        for chunk in self._chunks(request, start, tokens):
            computed_at = self._computed_at[chunk]
            assert computed_at >= purged_at, "purged KV was loaded"
            age = self._clock.now - computed_at
            assert age <= self._max_age + _TRAVEL_SECONDS, f"expired KV was loaded, {age:.2f} s old"

    def _chunks(self, request, start, tokens):
        """Those that overlap these tokens. The rig knows in advance what the model will answer."""
        size, text = self._chunk_tokens, self._simulation.rig.requests[request.request_id].text
        ends = range(start // size * size + size, start + tokens + size, size)
        return [(request.cache_salt, *text.tokens[:end]) for end in ends]
