"""Reads what a request holds besides its tokens, in the same form on every release.

Each function raises MissingField if vLLM has renamed what it reads.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lmcache_ascend.integration.vllm.compat.fields import Field
from lmcache_ascend.integration.vllm.compat.types import Request

if TYPE_CHECKING:
    import torch

# The request itself.

_CACHE_SALT = Field("cache_salt")
_TRANSFER_PARAMS = Field("kv_transfer_params")
_EXTRA_ARGS = Field("extra_args")
_PROMPT_EMBEDS = Field("prompt_embeds", since=11)
_PROMPT_IS_TOKEN = Field("prompt_is_token_ids", since=22)
_RESUMABLE = Field("resumable", since=18, default=False)
_SKIPS_PREFIX_CACHE = Field("skip_reading_prefix_cache", since=18)
_SKIPS_EXTERNAL_KV = Field("skip_reading_external_kv", since=35, default=False)


def has_only_tokens(request: Request) -> bool:
    """Whether the request has none of the inputs that this module reads."""
    return not (
        _HAS_MEDIA.of(request)
        or _CACHE_SALT.of(request)
        or _LORA.of(request) is not None
        or _TRANSFER_PARAMS.of(request)
        or _EXTRA_ARGS.of(request.sampling_params)
        or _PROMPT_EMBEDS.of(request) is not None
        or _RESUMABLE.of(request)
    )


def cache_salt(request: Request) -> str | None:
    return _CACHE_SALT.of(request) or None


def transfer_params(request: Request) -> dict[Any, Any]:
    """The client's `kv_transfer_params`. Empty if the client sent anything but a JSON object."""
    params = _TRANSFER_PARAMS.of(request)
    return params if isinstance(params, dict) else {}


def extra_args(request: Request) -> Mapping[str, Any]:
    return _EXTRA_ARGS.of(request.sampling_params) or {}


def prompt_embeds(request: Request) -> "torch.Tensor | None":
    return _PROMPT_EMBEDS.of(request)


def prompt_is_token(request: Request) -> Sequence[bool]:
    """For a prompt that mixes tokens and embeddings, which positions are tokens. Else empty."""
    return _PROMPT_IS_TOKEN.of(request) or ()


def has_streamed_input(request: Request) -> bool:
    """Whether the client may send further parts of the prompt."""
    return bool(_RESUMABLE.of(request))


def skips_cache_reads(request: Request) -> bool:
    """Whether vLLM has marked the request as one that must not start from cached KV."""
    if request.sampling_params is None:
        # Before 0.18 nothing says which poolers read only the last position, so none gets a hit.
        return _SKIPS_PREFIX_CACHE.of(request.pooling_params) is not False
    return bool(_SKIPS_PREFIX_CACHE.of(request.sampling_params) or _SKIPS_EXTERNAL_KV.of(request))


# Its `kv_hints`, which decide no key.

_KV_HINTS = Field("kv_hints", since=35)


class RetentionHints(NamedTuple):
    message_id: str | None
    releases: list[str]
    retains: dict[str, float]  # seconds, by the lease's id


def has_kv_hints(request: Request) -> bool:
    return _KV_HINTS.or_default(request) is not None


def retention_hints(request: Request) -> RetentionHints:
    """`cpu.release` and `cpu.retain`, as vLLM's own parser reads them."""
    if (envelope := _KV_HINTS.or_default(request)) is not None:
        with contextlib.suppress(ImportError):  # a release may carry hints and define none
            from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

            return RetentionHints(envelope.message_id, *parse_cpu_actions(envelope))
    return RetentionHints(None, [], {})


# Its LoRA adapter.

_LORA = Field("lora_request")
_LORA_ID = Field("lora_int_id")
_LORA_NAME = Field("lora_name")
_LORA_PATH = Field("lora_path")
_LORA_RELOADS = Field("load_inplace", since=18, default=False)
_LORA_IS_3D = Field("is_3d_lora_weight", since=22, default=False)


class Adapter(NamedTuple):
    id: int
    name: str
    path: str
    reloads: bool  # workers read the files again, even if they already hold this id
    is_3d: bool  # the weights of all experts are in one tensor


def adapter(request: Request) -> Adapter | None:
    if (lora := _LORA.of(request)) is None:
        return None
    return Adapter(
        _LORA_ID.of(lora),
        _LORA_NAME.of(lora),
        _LORA_PATH.of(lora),
        _LORA_RELOADS.of(lora),
        _LORA_IS_3D.of(lora),
    )


# Its images, video and audio.

_HAS_MEDIA = Field("has_encoder_inputs")
_FEATURES = Field("mm_features", since=11)
_POSITION = Field("mm_position", since=11)
_IDENTIFIER = Field("identifier", since=11)
_DATA = Field("data", since=11)
_IS_METADATA_ONLY = Field("is_metadata_only", since=35, default=False)
_OFFSET = Field("offset")
_LENGTH = Field("length")
_IS_EMBED = Field("is_embed")
_POSITIONS_0_9_2 = Field("mm_positions", until=9)
_IDENTIFIERS_0_9_2 = Field("mm_hashes", until=9)
_DATA_0_9_2 = Field("mm_inputs", until=9)


class MediaItem(NamedTuple):
    offset: int  # of its first placeholder token
    length: int
    is_embed: "torch.Tensor | None"  # which placeholders take an embedding; None if all do
    identifier: str | None
    data: Mapping[str, Any] | None  # the encoder's input; None if the scheduler is not given it


def media_items(request: Request) -> Iterator[MediaItem]:
    if (features := _FEATURES.of(request)) is not None:
        for feature in features:
            data = None if _IS_METADATA_ONLY.of(feature) else _DATA.of(feature)
            yield _media_item(_POSITION.of(feature), _IDENTIFIER.of(feature), data)
        return
    positions = _POSITIONS_0_9_2.of(request)
    identifiers = _IDENTIFIERS_0_9_2.of(request) or [None] * len(positions)
    for parts in zip(positions, identifiers, _DATA_0_9_2.of(request), strict=True):
        yield _media_item(*parts)


def encoder_inputs(data: Mapping[str, Any]) -> dict[str, Any]:
    """A `MediaItem`'s tensors by name. From 0.11, vLLM wraps each in a MultiModalFieldElem."""
    return {name: _DATA.of(item) if hasattr(item, "field") else item for name, item in data.items()}


def _media_item(position: object, identifier: str | None, data: Any) -> MediaItem:
    return MediaItem(
        _OFFSET.of(position), _LENGTH.of(position), _IS_EMBED.of(position), identifier, data
    )
