"""What a request holds besides its tokens, and what it asks of the cache."""

from collections.abc import Iterator
from typing import Any

from lmcache_ascend.config import is_true
from lmcache_ascend.core.keys import EmbeddedItem, Inputs, digest
from lmcache_ascend.integration.vllm.compat import config
from lmcache_ascend.integration.vllm.compat import request as read
from lmcache_ascend.integration.vllm.compat.fields import MissingField
from lmcache_ascend.integration.vllm.compat.types import Request, VllmConfig
from lmcache_ascend.integration.vllm.identity.adapters import Adapters
from lmcache_ascend.integration.vllm.identity.content import UnknownContent, content_digest
from lmcache_ascend.integration.vllm.identity.media import Media
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

_TOKENS_ONLY = Inputs()
_BYPASS = Inputs(limit=0)
_TAG_PREFIX = "lmcache.tag."
# Tags are hashed on the scheduler's thread, while every other request waits.
MAX_TAG_VALUES, MAX_TAG_CHARACTERS = 256, 16384
# Embeddings are hashed in runs of this many, so that prompts which share a prefix share keys.
_EMBEDDING_RUN_TOKENS = 128


class RequestInputs:
    """Works out what each of one engine's requests adds to its keys."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._adapters = Adapters(vllm_config)
        self._media = Media()
        self._is_causal = _is_causal(vllm_config)
        self._has_warned_of_tags = False

    def of(self, request: Request) -> Inputs:
        """The request's inputs, with a limit of 0 tokens if it must bypass the cache.

        Call it once for every request, cached or not: it watches for media identifiers that are
        used for two contents. Raises MissingField if vLLM has renamed one of the inputs.
        """
        if self._is_causal and read.has_only_tokens(request):
            return _TOKENS_ONLY
        try:
            return self._inputs(request)
        except MissingField:
            raise
        except Exception as error:  # clients choose these values, and may nest them to any depth
            logger.debug("A request bypasses the cache: %.200r", error)
            return _BYPASS

    def _inputs(self, request: Request) -> Inputs:
        items, limit = self._media.of(request)
        head = self._head(request)
        if not self._is_causal or _changes_attention(request):
            return _BYPASS
        items += _embedding_items(request)
        if read.has_streamed_input(request) and limit is None:
            limit = request.num_prompt_tokens  # later inputs replace tokens and bring new items
        return Inputs(head, tuple(items), limit)

    def _head(self, request: Request) -> bytes:
        """A digest of the inputs that apply from the first token. Empty if there are none."""
        lora = read.adapter(request)
        adapter = None if lora is None else self._adapters.digest(lora)
        tags = {
            key: value
            for key, value in read.transfer_params(request).items()
            if isinstance(key, str) and key.startswith(_TAG_PREFIX)
        }
        if not _are_small(tags):
            self._refuse_tags()
        parts = [read.cache_salt(request), adapter, tags]
        return content_digest(parts) if any(parts) else b""

    def _refuse_tags(self) -> None:
        if not self._has_warned_of_tags:
            logger.warning(
                "A request's lmcache.tag.* hold more than %d values or %d characters. Such "
                "requests are served without the cache, and this is not logged again.",
                MAX_TAG_VALUES,
                MAX_TAG_CHARACTERS,
            )
        self._has_warned_of_tags = True
        raise UnknownContent("its tags are too large")


def _are_small(tags: dict[str, Any]) -> bool:
    """Whether the tags are within both limits. Stops counting once it is past MAX_TAG_VALUES."""
    pending: list[Any] = [tags]
    values = characters = 0
    while pending:
        value = pending.pop()
        if isinstance(value, str | bytes):
            characters += len(value)
        elif isinstance(value, dict | list | tuple):
            values += len(value)
            if values > MAX_TAG_VALUES:
                return False
            pending += [*value, *value.values()] if isinstance(value, dict) else value
    return characters <= MAX_TAG_CHARACTERS


def needs_real_prefill(request: Request) -> bool:
    """Whether the answer needs the model's output at prompt positions, which a hit skips."""
    sampling = request.sampling_params
    wants_logprobs = sampling is not None and sampling.prompt_logprobs is not None
    return wants_logprobs or read.skips_cache_reads(request)


def skips_save(request: Request) -> bool:
    """Whether the client has asked that this request's KV not be saved, or only for a prefetch."""
    params = read.transfer_params(request)
    return is_true(params.get("lmcache.skip_save")) or is_true(params.get("lmcache.prefetch"))


def comes_from_prefill(request: Request) -> bool:
    """Whether a transfer connector is about to bring the request's KV from a prefill engine.

    Ask when the request is first seen, since that connector clears the flag as it loads.
    """
    return bool(read.transfer_params(request).get("do_remote_prefill"))


def _is_causal(vllm_config: VllmConfig) -> bool:
    """Where a token attends to later ones, equal prefixes do not have equal KV."""
    if (
        config.forces_non_causal_attention(vllm_config)
        or getattr(vllm_config.model_config.hf_config, "is_causal", True) is False
    ):
        logger.warning("This model's attention is not causal, so no request is cached.")
        return False
    return True


def _changes_attention(request: Request) -> bool:
    """Whether the client chose a two-way prefix, or shifted the positions."""
    shift = read.transfer_params(request).get("mrope_position_delta")
    return "prefix_lm_len" in read.extra_args(request) or bool(shift)


def _embedding_items(request: Request) -> Iterator[EmbeddedItem]:
    embeddings = read.prompt_embeds(request)
    if embeddings is None:
        return
    is_token = read.prompt_is_token(request)
    for start in range(0, len(embeddings), _EMBEDDING_RUN_TOKENS):
        run = slice(start, start + _EMBEDDING_RUN_TOKENS)
        content = digest(content_digest(embeddings[run]), bytes(is_token[run]))
        yield EmbeddedItem(start, len(embeddings[run]), content)
