"""Requests that repeat, continue and branch off one another, and their cancels."""

import functools
from collections import deque

import numpy as np
from vllm import SamplingParams

from lmcache_ascend.testing.rig import Request, engine
from lmcache_ascend.testing.rig.requests import Text, digest
from tests.simulation.scenario import MAX_OUTPUT, MAX_PROMPT

_SPARE_TOKENS = 16  # drafts and steps planned ahead run past a request's last token
_HINTS = {
    "pin": {"lmcache.pin": 1},
    "named pin": {"lmcache.pin": 5, "lmcache.pin_id": "name"},
    "unpin": {"lmcache.unpin": "name"},
    "prefetch": {"lmcache.prefetch": True},
}


class RequestId(str):
    """Hashes alike in every process, since vLLM frees blocks in the order of sets of ids."""

    def __hash__(self):
        return int(self)


class Clients:
    def __init__(self, rig, random, seen, scenario):
        self.live = {}
        self.sent = 0
        self._rig, self._random, self._seen = rig, random, seen
        self._priorities = 3 if scenario.priorities else 1
        self._salts, self._has_hints = scenario.salts, scenario.has_hints
        self._recent = deque([([], None)], maxlen=16)
        self._weights = np.uint64(0)

    def send_any(self, is_talkative):
        random = self._random
        earlier, salt = random.choice(self._recent)
        shared = random.choice([0, *[len(earlier)] * 4, random.randint(0, len(earlier))])
        tokens = earlier[:shared] + self.new_tokens(
            random.choice([0, 1, 5, 12] if shared else [6, 25])
        )
        max_tokens = random.randint(1, MAX_OUTPUT) if is_talkative else random.choice([1, 1, 2])
        if len(self._salts) > 1 and (not shared or random.random() < 0.1):
            salt = random.choice(self._salts)
        request = self.send(tokens[:MAX_PROMPT] or self.new_tokens(6), max_tokens, salt)
        for _ in range(random.choice([0] * 7 + [2]) if shared else 0):  # as with n=3
            self.send(request.prompt, max_tokens, salt)
        known = len(request.prompt) + random.choice([0, max_tokens])
        self._recent.append((request.text.tokens[:known], salt))

    def new_tokens(self, count):
        return [self._random.randrange(10, 30000) for _ in range(count)]

    def send(self, tokens, max_tokens, salt=None):
        self.sent += 1
        root = digest(salt) if salt else 0
        text = Text(tokens, len(tokens) + max_tokens + _SPARE_TOKENS, root, [])
        hint = self._random.choice([None] * 12 + [*_HINTS]) if self._has_hints and salt else None
        text.hashes ^= self._weights
        request = Request(RequestId(self.sent), tokens, max_tokens, text)
        self.live[request.id] = self._rig.requests[request.id] = request
        engine.add_request(
            self._rig.core,
            request,
            [],
            sampling_params=_sampling(max_tokens, hint),
            lora_request=None,
            cache_salt=salt,
            priority=self._random.randrange(self._priorities),
        )
        return request

    def cancel_any(self):
        """Picks a state first, so that the brief ones are cancelled as often as the others."""
        by_state = {}
        for request in self.live.values():
            if request.finish_reason is None and request.id in self._rig.scheduler.requests:
                by_state.setdefault(self._state(request), []).append(request)
        if by_state:
            state = self._random.choice(sorted(by_state))
            self._seen[f"cancel_{state}"] += 1
            self._rig.abort(self._random.choice(by_state[state]))

    def take_finished(self):
        gone = [request_id for request_id in self.live if request_id not in self._rig.requests]
        return [self.live.pop(request_id) for request_id in gone]

    def change_weights(self):
        """From now on the model writes other KV for the same tokens."""
        change = np.uint64(self._random.getrandbits(64))
        self._weights ^= change
        for request in self.live.values():
            request.text.hashes ^= change

    def _state(self, request):
        scheduler = self._rig.scheduler
        theirs = scheduler.requests[request.id]
        if theirs.status.name == "WAITING_FOR_REMOTE_KVS":
            return "loaded" if request.id in scheduler.finished_recving_kv_req_ids else "loading"
        if theirs.status.name == "RUNNING":
            return "decoding" if request.output else "prefilling"
        state = self._rig.connector.scheduler.tracker._states.get(request.id)
        if lookup := state and state.lookup:
            if lookup.result is None:
                return "looking_up"
            if lookup.result.end_chunk > lookup.first_chunk and lookup.loaded_tokens is None:
                return "offered"
        return theirs.status.name.lower()


@functools.cache
def _sampling(max_tokens, hint):
    extra = hint and {"kv_transfer_params": _HINTS[hint]}
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0, extra_args=extra)
