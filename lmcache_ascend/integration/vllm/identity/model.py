"""The model's identity: a digest of the options that change its KV, and of its weights."""

import dataclasses
import enum
import os
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from lmcache_ascend.config import Settings
from lmcache_ascend.core.keys import digest
from lmcache_ascend.integration.vllm.compat import config, options
from lmcache_ascend.integration.vllm.compat.fields import MissingField
from lmcache_ascend.integration.vllm.compat.types import LoadConfig, ModelConfig, VllmConfig
from lmcache_ascend.integration.vllm.identity import weights
from lmcache_ascend.integration.vllm.identity.content import UnknownContent, content_digest
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

# These entries say where a Hugging Face configuration came from, and nothing about the model.
_PROVENANCE = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
# The values of --load-format that take the weights from the model's own files.
_PICKLE_LOADERS = ("pt", "npcache")
_FILE_LOADERS = (
    *_PICKLE_LOADERS,
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "gguf"),
    *("bitsandbytes", "sharded_state", "runai_streamer", "runai_streamer_sharded"),
)


class _Engine(NamedTuple):
    """Calls of `model_identity` share their result if all of this is the same."""

    pid: int  # a forked process has no thread to finish its parent's future
    model_config_id: int  # a later engine in this process may find other weights at the same path
    options: bytes
    weights_id: str | None


class _Checkpoint(NamedTuple):
    """Where vLLM is told to load a model's weights from."""

    name: str
    revision: str | None
    load_config: LoadConfig
    subfolder: str | None = None


class _Files(NamedTuple):
    path: Path
    pickled: bool


_futures: dict[_Engine, Future[bytes]] = {}
_futures_lock = threading.Lock()


def model_identity(vllm_config: VllmConfig, settings: Settings) -> Future[bytes]:
    """Starts working out the identity on a thread, once for each engine.

    Raises MissingField if vLLM has renamed an option. The future never fails: a model that cannot
    be identified gets a random identity, and a warning.
    """
    future: Future[bytes] = Future()
    try:
        # The options are read now, since loading a model may edit its configuration.
        options_digest = content_digest(_plain(_options(vllm_config)))
        checkpoints = _checkpoints(vllm_config)
    except MissingField:
        raise
    except Exception as error:
        logger.warning(
            "The model cannot be identified (%s), so this engine shares no KV with any other, "
            "nor with itself after a restart.",
            error,
        )
        future.set_result(os.urandom(32))
        return future
    engine = _Engine(os.getpid(), id(vllm_config.model_config), options_digest, settings.weights_id)
    with _futures_lock:
        if engine in _futures:
            return _futures[engine]
        _futures[engine] = future
    weakref.finalize(vllm_config.model_config, _futures.pop, engine, None)

    def identify() -> None:
        name = content_digest(settings.weights_id)
        try:
            found = _weights_fingerprint(checkpoints)
        except Exception as error:
            if isinstance(error, weights.NotDownloaded):
                _futures.pop(engine, None)  # a call after the model has loaded will find the files
            found = b"" if settings.weights_id else _random_weights(error)
        future.set_result(digest(options_digest, found, name))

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


def _options(vllm_config: VllmConfig) -> dict[str, Any]:
    if config.calculates_kv_scales(vllm_config):
        raise UnknownContent("--calculate-kv-scales gives each run scales of its own")
    found = _model_options(vllm_config.model_config) | options.of_cache(vllm_config)
    if draft := _own_draft_model(vllm_config):
        found["draft"] = _model_options(draft) | options.of_drafting(vllm_config)
    return found


def _model_options(model: ModelConfig) -> dict[str, Any]:
    # `hf_config` has every override from the launch line applied.
    found = {"config": _plain(model.hf_config), **options.of_model(model)}
    if "'long_factor'" in repr(found["config"]):
        # LongRoPE picks its factors for every position by the engine's length limit.
        found["max_model_len"] = model.max_model_len
    return found


def _own_draft_model(vllm_config: VllmConfig) -> ModelConfig | None:
    draft = config.draft_model(vllm_config)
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


def _checkpoints(vllm_config: VllmConfig) -> list[_Checkpoint]:
    model = vllm_config.model_config
    found = [_Checkpoint(config.weights_name(model), model.revision, vllm_config.load_config)]
    if draft := _own_draft_model(vllm_config):
        where = config.draft_load_config(vllm_config), config.draft_subfolder(vllm_config)
        found.append(_Checkpoint(config.weights_name(draft), draft.revision, *where))
    return found


def _weights_fingerprint(checkpoints: list[_Checkpoint]) -> bytes:
    # An MTP draft's layers are in the target model's own files, which are then read only once.
    distinct = dict.fromkeys(map(_locate, checkpoints))
    return digest(*(weights.fingerprint(files.path, files.pickled) for files in distinct))


def _locate(checkpoint: _Checkpoint) -> _Files:
    name, revision, load_config, subfolder = checkpoint
    loader = _plain(load_config.load_format).lower()
    if loader not in _FILE_LOADERS:
        raise UnknownContent(f"the load format is {loader}")
    if "://" in name:
        raise UnknownContent("they are streamed")
    path = weights.locate(name, revision, load_config.download_dir)
    if subfolder and (path / subfolder).is_dir():
        path /= subfolder
    return _Files(path, pickled=loader in _PICKLE_LOADERS)
