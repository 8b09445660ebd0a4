"""Turns a vLLM request into the tracker's: its keys, and how far it may hit and be saved."""

import concurrent.futures
import dataclasses
import itertools

from lmcache_ascend.core.actions import TrackedRequest
from lmcache_ascend.core.keys import Inputs, KeyChain, digest, owner_of, root_key
from lmcache_ascend.core.transfers import Origin
from lmcache_ascend.integration.vllm import identity
from lmcache_ascend.integration.vllm.compat.config import lookahead_tokens
from lmcache_ascend.integration.vllm.compat.request import cache_salt
from lmcache_ascend.integration.vllm.compat.types import Request
from lmcache_ascend.integration.vllm.setup import Setup


class RequestReader:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._model_identity = identity.model_identity(setup.vllm_config, setup.settings)
        self._inputs = identity.RequestInputs(setup.vllm_config)
        self._lookahead_tokens = lookahead_tokens(setup.vllm_config)
        self._reset_salt = b""
        self._root: bytes | None = None
        self._serials = itertools.count()

    def wait_for_fingerprint(self, seconds: float) -> None:
        """Requests bypass the cache until the weights have been fingerprinted."""
        concurrent.futures.wait([self._model_identity], seconds)

    def change_keys(self) -> None:
        """Gives later requests keys that no earlier request, and no other engine, has had."""
        self._reset_salt, self._root = self._setup.runtime.random_bytes(32), None

    def read(self, request: Request) -> TrackedRequest:
        """Call it once for each request."""
        setup, root = self._setup, self._root_key()
        inputs = self._inputs.of(request)
        if root is None:
            inputs = Inputs(limit=0)
        elif not setup.settings.save_decode_cache:
            limit = request.num_prompt_tokens
            if inputs.limit is None or inputs.limit > limit:
                inputs = dataclasses.replace(inputs, limit=limit)
        return TrackedRequest(
            request._all_token_ids,  # the public view cannot be read without copying
            self._chain(root or b"", inputs),
            saves=setup.saves and not identity.skips_save(request),
            hit_limit=self._hit_limit(request, inputs),
            # With no transfer connector, a consumer gets its KV only from the producer's save.
            expected=setup.is_consumer and not setup.has_transfer_connector,
            origin=None if root is None else self._origin(request),
            is_transferred=setup.has_transfer_connector and identity.comes_from_prefill(request),
        )

    def _chain(self, root: bytes, inputs: Inputs) -> KeyChain:
        return KeyChain(root, inputs, self._setup.chunking.tokens, self._lookahead_tokens)

    def _origin(self, request: Request) -> Origin:
        owner = owner_of(self._model_identity.result(), cache_salt(request))
        return Origin(next(self._serials), owner)

    def _root_key(self) -> bytes | None:
        if self._root is None and self._model_identity.done():
            model = self._model_identity.result()
            if effects := self._setup.effects_on_kv:
                model = digest(model, *(name.encode() for name in effects))
            if self._reset_salt:
                model = digest(model, self._reset_salt)
            self._root = root_key(model, self._setup.chunking.tokens, self._lookahead_tokens)
        return self._root

    def _hit_limit(self, request: Request, inputs: Inputs) -> int | None:
        if identity.needs_real_prefill(request):
            return 0
        if self._setup.min_computed_tokens > 1:
            return request.num_tokens - self._setup.min_computed_tokens
        if self._setup.capabilities.hit_must_leave_image and inputs.items:
            return max(item.offset + item.length for item in inputs.items) - 1
        return None
