"""What a request holds besides its tokens, and what it asks of the cache."""

from collections.abc import Iterator
from typing import Any

from lmcache_ascend.core.keys import Inputs, Item, digest
from lmcache_ascend.integration.vllm.identity.adapters import Adapters
from lmcache_ascend.integration.vllm.identity.content import content_digest
from lmcache_ascend.integration.vllm.identity.media import Media
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

_TOKENS_ONLY = Inputs()
_BYPASS = Inputs(limit=0)
_TAG_PREFIX = "lmcache.tag."
# Embeddings are hashed in runs of this many, so that prompts which share a prefix share keys.
_EMBEDDING_RUN_TOKENS = 128


class RequestInputs:
    def __init__(self, vllm_config: Any) -> None:
        self._adapters = Adapters(vllm_config.lora_config)
        self._media = Media()
        self._is_causal = _is_causal(vllm_config)

    def of(self, request: Any) -> Inputs:
        """Call it once for every request, cached or not: it watches for reused identifiers."""
        if self._is_causal and not (
            request.has_encoder_inputs
            or request.cache_salt
            or request.lora_request is not None
            or request.kv_transfer_params
            or getattr(request.sampling_params, "extra_args", None)
            or getattr(request, "prompt_embeds", None) is not None
            or getattr(request, "resumable", False)
        ):
            return _TOKENS_ONLY
        try:
            return self._inputs(request)
        except Exception as error:  # clients choose these values, nested to any depth
            logger.debug("A request bypasses the cache: %.200r", error)
            return _BYPASS

    def _inputs(self, request: Any) -> Inputs:
        items, limit = self._media.items(request)
        head = self._head(request)
        if not self._is_causal or _changes_attention(request):
            return _BYPASS
        items += _embedding_items(request)
        if getattr(request, "resumable", False) and limit is None:
            limit = request.num_prompt_tokens  # later inputs replace tokens and bring new items
        return Inputs(head, tuple(items), limit)

    def _head(self, request: Any) -> bytes:
        lora = request.lora_request
        adapter = None if lora is None else self._adapters.digest(lora)
        tags = {
            key: value
            for key, value in _transfer_params(request).items()
            if isinstance(key, str) and key.startswith(_TAG_PREFIX)
        }
        parts = [request.cache_salt or None, adapter, tags]
        return content_digest(parts) if any(parts) else b""


def needs_real_prefill(request: Any) -> bool:
    """Whether the answer needs the model's output at prompt positions, which a hit skips."""
    sampling = request.sampling_params
    if sampling is None:
        # Releases that cannot say which poolers read only the last position get no hits.
        return getattr(request.pooling_params, "skip_reading_prefix_cache", None) is not False
    return bool(
        sampling.prompt_logprobs is not None
        or getattr(sampling, "skip_reading_prefix_cache", False)
        or getattr(request, "skip_reading_external_kv", False)
    )


def skips_save(request: Any) -> bool:
    value = _transfer_params(request).get("lmcache.skip_save")
    if isinstance(value, str):
        return value.strip().lower() not in ("", "0", "false", "no", "off")
    return bool(value)


def comes_from_prefill(request: Any) -> bool:
    """Ask when the request is first seen: the transfer connector clears the flag as it loads."""
    return bool(_transfer_params(request).get("do_remote_prefill"))


def _transfer_params(request: Any) -> dict[Any, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def _is_causal(vllm_config: Any) -> bool:
    """Where a token attends to later ones, equal prefixes do not have equal KV."""
    if (
        getattr(getattr(vllm_config, "attention_config", None), "use_non_causal", False)
        or getattr(vllm_config.model_config.hf_config, "is_causal", True) is False
    ):
        logger.warning("This model's attention is not causal, so no request is cached.")
        return False
    return True


def _changes_attention(request: Any) -> bool:
    """Whether the client chose a two-way prefix, or shifted the positions."""
    extra_args = getattr(request.sampling_params, "extra_args", None) or {}
    shift = _transfer_params(request).get("mrope_position_delta")
    return "prefix_lm_len" in extra_args or bool(shift)


def _embedding_items(request: Any) -> Iterator[Item]:
    embeddings = getattr(request, "prompt_embeds", None)
    if embeddings is None:
        return
    is_token = getattr(request, "prompt_is_token_ids", None) or ()
    for start in range(0, len(embeddings), _EMBEDDING_RUN_TOKENS):
        run = slice(start, start + _EMBEDDING_RUN_TOKENS)
        content = digest(content_digest(embeddings[run]), bytes(is_token[run]))
        yield Item(start, len(embeddings[run]), content)
