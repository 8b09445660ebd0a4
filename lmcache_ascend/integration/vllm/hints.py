"""What a request asks of the store besides a hit: to pin its prefix, to unpin one, or to prefetch.

As in vLLM's OffloadingConnector, a release applies when its request arrives, and a pin when its
request has finished. A value that cannot be used is logged, and its request is served all the same.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from pydantic import Field, StrictInt, TypeAdapter

from lmcache_ascend.config import is_true, values
from lmcache_ascend.config.secrets import quoted
from lmcache_ascend.core.actions import TrackedRequest
from lmcache_ascend.core.keys import digest
from lmcache_ascend.integration.vllm.compat import request as read
from lmcache_ascend.integration.vllm.compat.types import Request
from lmcache_ascend.log import get_logger
from lmcache_ascend.protocol.messages import MAX_PIN_SECONDS, Message, Pin, Prefetch, Unpin
from lmcache_ascend.transfer.links import StoreLinks

logger = get_logger(__name__)

DEFAULT_PIN_SECONDS = 300.0
LOG_SECONDS = 60.0  # between two warnings, since clients choose what causes them

_PIN, _PIN_ID, _UNPIN = "lmcache.pin", "lmcache.pin_id", "lmcache.unpin"
_PREFETCH = "lmcache.prefetch"
_KNOWN = (_PIN, _PIN_ID, _UNPIN, _PREFETCH, "lmcache.skip_save")
_AGE: TypeAdapter[float] = TypeAdapter(values.Age)
_NAME: TypeAdapter[str] = TypeAdapter(Annotated[str, Field(min_length=1, max_length=256)])
_TOKENS: TypeAdapter[list[int]] = TypeAdapter(
    Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
)


class _PendingPins(NamedTuple):
    request: TrackedRequest
    owner: bytes
    message_id: str  # the samples of one request share it, and do not release each other's pins
    seconds: dict[bytes, float]  # by the pin's name


class Hints:
    def __init__(self, links: StoreLinks, max_tokens: int, clock: Callable[[], float]) -> None:
        self._links, self._max_tokens, self._clock = links, max_tokens, clock
        self._pending: dict[str, _PendingPins] = {}  # by request id
        self._warned_at = -math.inf

    @staticmethod
    def are_in(request: Request) -> bool:
        return read.has_kv_hints(request) or bool(_our_params(request))

    def arrive(self, request: Request, tracked: TrackedRequest) -> None:
        """Sends the request's releases and its prefetch. Call `finish` when it leaves."""
        self._pending.pop(request.request_id, None)
        if tracked.origin is None or not self.are_in(request):
            return
        params, hints = _our_params(request), read.retention_hints(request)
        if unknown := [key for key in params if key not in _KNOWN]:
            self._warn(
                f"there is no {quoted(unknown[0])}, only {', '.join(_KNOWN)} and lmcache.tag.*"
            )
        pins = _PendingPins(
            tracked,
            tracked.origin.owner,
            hints.message_id or request.request_id,
            {_named(name): seconds for name, seconds in hints.retains.items()},
        )
        for lease_id in hints.releases:
            self._release(_named(lease_id), pins)
        if params.get(_UNPIN) and (name := self._name(params, _UNPIN, tracked)):
            self._release(name, pins)
        if (seconds := self._seconds(params)) and (name := self._name(params, _PIN_ID, tracked)):
            pins.seconds[name] = max(seconds, pins.seconds.get(name, 0))
        if pins.seconds:
            self._pending[request.request_id] = pins
        if keys := self._keys_to_fetch(params.get(_PREFETCH), tracked):
            self._send(Prefetch(keys, tracked.origin))

    def finish(self, request_id: str) -> None:
        if pins := self._pending.pop(request_id, None):
            tokens, chain = pins.request.tokens, pins.request.chain
            # The last token was only sampled, so it has no KV.
            if keys := chain.keys(tokens, 0, chain.num_chunks(len(tokens) - 1)):
                for name, seconds in pins.seconds.items():
                    self._send(Pin(name, pins.owner, keys, seconds))

    def clear(self) -> None:
        self._pending.clear()

    def _release(self, name: bytes, asker: _PendingPins) -> None:
        for pins in self._pending.values():
            if pins.owner == asker.owner and pins.message_id != asker.message_id:
                pins.seconds.pop(name, None)
        self._send(Unpin(name, asker.owner))

    def _name(self, params: dict[str, Any], key: str, tracked: TrackedRequest) -> bytes | None:
        """A pin with no id is named by the prompt's last whole chunk."""
        tokens, chain, value = tracked.tokens, tracked.chain, params.get(key)
        if value is None or value is True:
            return chain.key_before(tokens, chain.num_chunks(len(tokens)))
        try:
            return _named(_NAME.validate_python(value))
        except ValueError:
            self._warn(f"{key} must be a text of 1 to 256 characters")
            return None

    def _seconds(self, params: dict[str, Any]) -> float:
        value = params.get(_PIN)
        if value is True or not value:
            return DEFAULT_PIN_SECONDS if value else 0
        try:
            return min(_AGE.validate_python(value), MAX_PIN_SECONDS)
        except ValueError:
            self._warn(f'{_PIN} must be true, or a time of at least 1 s, such as 600 or "10m"')
            return 0

    def _keys_to_fetch(self, value: object, tracked: TrackedRequest) -> list[bytes]:
        """Of the request's own prompt, or of the prompt whose token ids it gives."""
        tokens, chain = tracked.tokens, tracked.chain
        if not (is_true(value) and chain.has_keys and self._links.have_lower_tiers):
            return []
        if not isinstance(value, list):
            return chain.keys(tokens, 0, chain.num_chunks(len(tokens)))
        try:
            return chain.keys_of(_TOKENS.validate_python(value[: self._max_tokens]))
        except ValueError:
            self._warn(f"{_PREFETCH} must be true, or a list of token ids")
            return []

    def _send(self, message: Message) -> None:
        for link in self._links.all:
            if link.welcome and link.welcome.takes_hints:
                link.channel.send(message)
            elif link.welcome:
                self._warn("the running KV store is an earlier release's, and must be restarted")

    def _warn(self, problem: str) -> None:
        if (now := self._clock()) >= self._warned_at + LOG_SECONDS:
            self._warned_at = now
            logger.warning(
                "Ignoring what a request asks of the cache: %s. (Logged once a minute at most.)",
                problem,
            )


def _our_params(request: Request) -> dict[str, Any]:
    return {
        key: value
        for key, value in read.transfer_params(request).items()
        if isinstance(key, str)
        and key.startswith("lmcache.")
        and not key.startswith("lmcache.tag.")
    }


def _named(name: str) -> bytes:
    return digest(b"pin", name.encode(errors="surrogatepass"))
