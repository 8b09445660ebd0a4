"""Identifies images, video and audio by their content.

vLLM's identifier for an item may be a counter, a client's own choice or a hash over the model's
path, and the scheduler cannot always tell which. So the tensors that the encoder gets are hashed.
"""

import os
import re
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from cachetools import LRUCache

from lmcache_ascend.core.keys import EmbeddedItem, digest
from lmcache_ascend.integration.vllm.compat.request import MediaItem, encoder_inputs, media_items
from lmcache_ascend.integration.vllm.compat.types import Request
from lmcache_ascend.integration.vllm.identity.content import UnknownContent, content_digest

# More items than vLLM's own caches hold at once.
_MAX_IDENTIFIERS = 1 << 16
_HASHED_BY_VLLM = re.compile(r"([0-9a-f]+:)?(content:)?[0-9a-f]{64,128}")


class RequestMedia(NamedTuple):
    items: list[EmbeddedItem]  # those whose content is known
    first_unknown: int | None  # the token position of the first other item


class _Seen(NamedTuple):
    data: weakref.ref[Any]
    digest: bytes | None  # None once the identifier has named two contents


class Media:
    """The items that one engine has been sent, by vLLM's identifier."""

    def __init__(self) -> None:
        self._engine_salt = os.urandom(32)
        self._seen: LRUCache[bytes, _Seen] = LRUCache(_MAX_IDENTIFIERS)

    def of(self, request: Request) -> RequestMedia:
        """Hashes the request's new items, and remembers which content each identifier named."""
        known, unknown = [], []
        for item in media_items(request):
            try:
                content = digest(self._content(item), content_digest(item.is_embed))
                known.append(EmbeddedItem(item.offset, item.length, content))
            except UnknownContent:
                unknown.append(item.offset)
        return RequestMedia(known, min(unknown, default=None))

    def _content(self, item: MediaItem) -> bytes:
        identifier, data = item.identifier, item.data
        if not data or "address" in data:  # the tensors go to the workers through shared memory
            if identifier and _HASHED_BY_VLLM.fullmatch(identifier):
                # vLLM may have hashed a client's own id, which means nothing to another engine.
                return digest(self._engine_salt, identifier.encode())
            raise UnknownContent("the item has no data")
        if identifier is None:
            return _data_digest(data)
        name = content_digest(identifier)
        seen = self._seen.pop(name, None)
        # vLLM's processor cache hands out the same object each time, so a repeat is not hashed.
        content = seen.digest if seen and seen.data() is data else _data_digest(data)
        if seen and seen.digest != content:
            content = None
        self._seen[name] = _Seen(weakref.ref(data), content)
        if content is None:
            # vLLM's caches go by the identifier, so the model may get either content.
            raise UnknownContent("one identifier names two items")
        return content


def _data_digest(data: Mapping[str, Any]) -> bytes:
    inputs = encoder_inputs(data)
    if any(value is None for value in inputs.values()):
        raise UnknownContent("part of the item's data is elsewhere")
    return content_digest(inputs)
