"""Has requests with a common prefix load it once, and share its blocks.

vLLM adds a load's blocks to its prefix cache only when the load has ended. Until then, each request
with the same prefix would be given blocks of its own, and a load of its own. So such a request
waits, and then finds the prefix on the device.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from vllm.v1.request import RequestStatus

from lmcache_ascend.core.groups import Chunking
from lmcache_ascend.integration.vllm.compat.scheduler_output import set_prefill_stop
from lmcache_ascend.integration.vllm.compat.types import Request

# A load that cannot be reported as failed is retried for ever, and must not hold others that long.
MAX_WAIT_SECONDS = 10.0


class _Wait(NamedTuple):
    loader: "ref[Request]"  # weak, or two requests that wait for each other in turn never go
    local_tokens: int  # the waiting request's hit on the device, when the wait began
    deadline: float


class SharedLoads:
    """Goes by vLLM's own status of each request, so no way in which a load ends can be missed."""

    def __init__(self, chunking: Chunking) -> None:
        self._chunking = chunking
        # Entries go with their requests.
        self._loaders: WeakValueDictionary[bytes, Request] = WeakValueDictionary()
        self._waits: WeakKeyDictionary[Request, _Wait] = WeakKeyDictionary()

    def must_wait(
        self, request: Request, local_tokens: int, keys: Sequence[bytes], now: float
    ) -> bool:
        """Takes the keys of an offer. If the answer is no, others will wait for this request."""
        wait = self._waits.get(request)
        # A request waits again only if the last wait made its hit on the device longer, or if its
        # loader has left. Where vLLM does not share the blocks, a burst would otherwise load them
        # one request at a time.
        if wait is None or local_tokens > wait.local_tokens:
            wait = self._start_wait(request, local_tokens, keys, now + MAX_WAIT_SECONDS)
        elif _has_left(wait.loader()):
            wait = self._start_wait(request, local_tokens, keys, wait.deadline)
        if wait and _is_loading(wait.loader()) and now < wait.deadline:
            return True
        # A load helps whoever needs its first chunk. With windows or states it helps only those
        # who need its last chunk too, since they can resume nowhere else.
        self._loaders[keys[-1] if self._chunking.tail_groups else keys[0]] = request
        return False

    def _start_wait(
        self, request: Request, local_tokens: int, keys: Sequence[bytes], deadline: float
    ) -> _Wait | None:
        for key in keys if self._chunking.tail_groups else keys[:1]:
            loader = self._loaders.get(key)
            if loader is not None and _is_loading(loader):
                if self._chunking.tail_groups:
                    # vLLM keeps one such position, so the loader's first step loses its own stop.
                    set_prefill_stop(loader, loader.num_computed_tokens)
                self._waits[request] = _Wait(ref(loader), local_tokens, deadline)
                return self._waits[request]
        return None


def _has_left(request: Request | None) -> bool:
    return request is None or RequestStatus.is_finished(request.status)


def _is_loading(request: Request | None) -> bool:
    return request is not None and request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
