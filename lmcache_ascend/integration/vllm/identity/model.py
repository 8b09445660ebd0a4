"""The model's identity: the options that change its KV, and its weights."""

import dataclasses
import enum
import os
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from lmcache_ascend.config import Settings
from lmcache_ascend.core.keys import digest
from lmcache_ascend.integration.vllm.identity import weights
from lmcache_ascend.integration.vllm.identity.content import UnknownContent, content_digest
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

_MODEL_OPTIONS = (
    "dtype",
    "quantization",
    "quantization_config",
    "disable_sliding_window",
    "override_attention_dtype",
    "model_impl",
    "model_class_overrides",
    "code_revision",
)
_MULTIMODAL_OPTIONS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_encoder_fp8_scale_path",
    "video_pruning_rate",
)
_CACHE_OPTIONS = (
    "cache_dtype",
    "kv_cache_dtype_skip_layers",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "kv_sharing_fast_prefill",
    "use_replayssm",
)
_DRAFT_OPTIONS = ("method", "kv_cache_dtype", "parallel_drafting")
_ASCEND_OPTIONS = (
    "enable_kv_nz",
    "enable_sparse_c8",
    "enable_sparse_sfa_c8",
    "enable_sparse_li_c8",
    "c8_enable_reshape_optim",
    "fp8_mode",
    "hamming_sparse",
)
# Where a configuration came from, which says nothing of the model.
_PROVENANCE = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
# Loaders that take the weights from the model's own files.
_PICKLE_LOADERS = ("pt", "npcache")
_FILE_LOADERS = (
    *_PICKLE_LOADERS,
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "gguf"),
    *("bitsandbytes", "sharded_state", "runai_streamer", "runai_streamer_sharded"),
)

_futures: dict[tuple[Any, ...], Future[bytes]] = {}
_futures_lock = threading.Lock()


def model_identity(vllm_config: Any, settings: Settings) -> Future[bytes]:
    """Starts working out the identity in the background, once for each engine. Never fails."""
    future: Future[bytes] = Future()
    try:
        # Read now, since loading a model may edit its configuration.
        options = content_digest(_plain(_options(vllm_config)))
    except Exception as error:
        logger.warning(
            "The model cannot be identified (%s), so this engine shares no KV with any other, "
            "nor with itself after a restart.",
            error,
        )
        future.set_result(os.urandom(32))
        return future
    # A later engine in this process may find other weights at the same path, and a forked
    # process has no thread to finish its parent's future.
    key = (os.getpid(), id(vllm_config.model_config), options, settings.weights_id)
    with _futures_lock:
        if key in _futures:
            return _futures[key]
        _futures[key] = future
    weakref.finalize(vllm_config.model_config, _futures.pop, key, None)

    def identify() -> None:
        name = content_digest(settings.weights_id)
        try:
            found = _weights_fingerprint(vllm_config)
        except Exception as error:
            if isinstance(error, weights.NotDownloaded):
                _futures.pop(key, None)  # a call after the model has loaded will find them
            found = b"" if settings.weights_id else _random_weights(error)
        future.set_result(digest(options, found, name))

    future.set_running_or_notify_cancel()
    threading.Thread(target=identify, name="lmcache-ascend-identity", daemon=True).start()
    return future


def _random_weights(error: Exception) -> bytes:
    logger.warning(
        "The weights cannot be fingerprinted (%s), so this engine shares no KV with any other, nor "
        "with itself after a restart. To share, set LMCACHE_ASCEND_WEIGHTS_ID to a name that "
        "changes whenever the weights do.",
        error,
    )
    return os.urandom(32)


def chosen_options(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """The options that are set, so that one left alone equals one that a release lacks."""
    fields = config if isinstance(config, Mapping) else {n: getattr(config, n, None) for n in names}
    return {name: fields[name] for name in names if fields.get(name) and fields[name] != "auto"}


def _options(vllm_config: Any) -> dict[str, Any]:
    if getattr(vllm_config.cache_config, "calculate_kv_scales", False):
        raise UnknownContent("--calculate-kv-scales gives each run scales of its own")
    ascend = vllm_config.additional_config or {}
    options = {
        **_model_options(vllm_config.model_config),
        **chosen_options(vllm_config.cache_config, _CACHE_OPTIONS),
        **chosen_options(getattr(vllm_config, "attention_config", None), ("indexer_kv_dtype",)),
        **chosen_options(ascend, _ASCEND_OPTIONS),
        **chosen_options(ascend.get("torchair_graph_config"), ("enable_kv_nz",)),
    }
    if draft := _draft_model(vllm_config):
        speculative = chosen_options(vllm_config.speculative_config, _DRAFT_OPTIONS)
        options["draft"] = {**_model_options(draft), **speculative}
    return options


def _model_options(model_config: Any) -> dict[str, Any]:
    multimodal = getattr(model_config, "multimodal_config", None)
    options = {
        "config": _plain(model_config.hf_config),  # with every override applied
        **chosen_options(model_config, _MODEL_OPTIONS),
        **chosen_options(multimodal, _MULTIMODAL_OPTIONS),
    }
    if "video_pruning_rate" in options:
        options.update(chosen_options(multimodal, ("video_pruning_method",)))
    if "'long_factor'" in repr(options["config"]):
        # LongRoPE picks its factors for every position by the engine's length limit.
        options["max_model_len"] = model_config.max_model_len
    return options


def _draft_model(vllm_config: Any) -> Any:
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    # Methods with no model, such as n-gram, name the target as their draft.
    return None if draft is vllm_config.model_config else draft


def _plain(value: Any) -> Any:
    """A configuration as dictionaries, lists and scalars."""
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if key not in _PROVENANCE}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if hasattr(value, "tolist"):  # the text of a long array leaves out its middle
        return value.tolist()
    return value if value is None or isinstance(value, str | bool | int | float) else repr(value)


def _weights_fingerprint(vllm_config: Any) -> bytes:
    load_config = vllm_config.load_config
    sources = [_source(vllm_config.model_config, load_config)]
    if draft := _draft_model(vllm_config):
        speculative = vllm_config.speculative_config
        load_config = getattr(speculative, "draft_load_config", None) or load_config
        sources.append(_source(draft, load_config, getattr(speculative, "subfolder", None)))
    # MTP layers are in the target's own files, which are read once.
    return digest(*(weights.fingerprint(*source) for source in dict.fromkeys(sources)))


def _source(model_config: Any, load_config: Any, subfolder: str | None = None) -> tuple[Any, bool]:
    loader = _plain(load_config.load_format).lower()
    if loader not in _FILE_LOADERS:
        raise UnknownContent(f"the load format is {loader}")
    name = getattr(model_config, "model_weights", None) or model_config.model
    if "://" in name:
        raise UnknownContent("they are streamed")
    path = weights.locate(name, model_config.revision, load_config.download_dir)
    if subfolder and (path / subfolder).is_dir():
        path /= subfolder
    return path, loader in _PICKLE_LOADERS
