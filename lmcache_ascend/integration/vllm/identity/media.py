"""Images, video and audio by content.

vLLM's identifier for an item may be a counter, a client's own choice or a hash over the model's
path, and which it is cannot always be told. So the tensors that the encoder gets are hashed.
"""

import os
import re
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from lmcache_ascend.core.keys import Item, digest
from lmcache_ascend.integration.vllm.identity.content import UnknownContent, content_digest

# More items than vLLM's own caches hold at once.
_MAX_IDENTIFIERS = 1 << 16
_HASHED_BY_VLLM = re.compile(r"([0-9a-f]+:)?(content:)?[0-9a-f]{64,128}")


class _Seen(NamedTuple):
    data: weakref.ref[Any]
    digest: bytes | None  # None once the identifier has named two contents


class Media:
    def __init__(self) -> None:
        self._engine = os.urandom(32)
        self._seen: OrderedDict[bytes, _Seen] = OrderedDict()

    def items(self, request: Any) -> tuple[list[Item], int | None]:
        """The request's items, and the position of the first whose content is unknown."""
        items, unknown = [], []
        for position, identifier, data in _features(request):
            try:
                content = self._content(identifier, data)
                mask = content_digest(getattr(position, "is_embed", None))
                items.append(Item(position.offset, position.length, digest(content, mask)))
            except UnknownContent:
                unknown.append(position.offset)
        return items, min(unknown, default=None)

    def _content(self, identifier: str | None, data: Any) -> bytes:
        if not data or "address" in data:  # it goes to the workers through shared memory
            if identifier and _HASHED_BY_VLLM.fullmatch(identifier):
                # This may be the hash of a client's id, which means nothing to another engine.
                return digest(self._engine, identifier.encode())
            raise UnknownContent("the item has no data")
        if identifier is None:
            return _data_digest(data)
        name = content_digest(identifier)
        seen = self._seen.pop(name, None)
        # The processor cache hands out the same object each time, so a repeat is not hashed.
        content = seen.digest if seen and seen.data() is data else _data_digest(data)
        if seen and seen.digest != content:
            content = None
        self._seen[name] = _Seen(weakref.ref(data), content)
        if len(self._seen) > _MAX_IDENTIFIERS:
            self._seen.popitem(last=False)
        if content is None:
            # vLLM's caches go by the identifier, so the model may get the other content.
            raise UnknownContent("one identifier names two items")
        return content


def _features(request: Any) -> Iterator[tuple[Any, str | None, Any]]:
    if hasattr(request, "mm_features"):
        for feature in request.mm_features:
            is_partial = getattr(feature, "is_metadata_only", False)
            yield feature.mm_position, feature.identifier, None if is_partial else feature.data
    else:
        identifiers = request.mm_hashes or [None] * len(request.mm_positions)
        yield from zip(request.mm_positions, identifiers, request.mm_inputs, strict=True)


def _data_digest(data: Any) -> bytes:
    fields = {name: item.data if hasattr(item, "field") else item for name, item in data.items()}
    if any(value is None for value in fields.values()):
        raise UnknownContent("part of the item's data is elsewhere")
    return content_digest(fields)
