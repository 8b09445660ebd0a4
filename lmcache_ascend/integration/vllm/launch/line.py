"""What the launch line and the checkpoint say of an engine, before its weights load."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import vllm.config
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from lmcache_ascend.config import Settings
from lmcache_ascend.core.labels import Role
from lmcache_ascend.integration.vllm.compat import config, kv_cache, releases
from lmcache_ascend.integration.vllm.compat.types import KVCacheConfig, ModelConfig, VllmConfig

_DESCRIPTION = "quant_model_description.json"
# Matches the names of connectors that store KV, as ours does. Any other connector is assumed to
# transfer KV from a prefill engine to a decode engine, as LayerwisePoolConnector does.
_CACHE = re.compile(
    "LMCache|Offload|Stor|UCM|FlexKV|HF3FS|(?<!Layerwise)Pool|HiSparse|Example|Bench"
)


@dataclass(frozen=True)
class Launch:
    """The facts that decide which of `EFFECTS` apply to an engine."""

    vllm_config: VllmConfig  # the engine's own; see `engine_config`
    release: int  # vllm-ascend's minor version
    role: Role  # the engine's, which under MultiConnector need not be this connector's
    has_transfer_connector: bool
    prefill_only: bool  # the setting of that name
    is_hybrid: bool  # it has recurrent layers beside its attention
    quantisation: Mapping[str, Any]  # ModelSlim's description; empty for other checkpoints

    @classmethod
    def of(
        cls,
        vllm_config: VllmConfig,
        settings: Settings,
        kv_cache_config: KVCacheConfig | None = None,
    ) -> "Launch":
        transfer = vllm_config.kv_transfer_config
        role = Role.PRODUCER if transfer.is_kv_producer else Role.CONSUMER
        children = transfer.kv_connector_extra_config.get("connectors", ())
        return cls(
            vllm_config,
            releases.minor_version(),
            Role.BOTH if transfer.is_kv_producer and transfer.is_kv_consumer else role,
            any(not _CACHE.search(child["kv_connector"]) for child in children),
            settings.prefill_only,
            bool(vllm_config.model_config.is_hybrid or _has_state_group(kv_cache_config)),
            _quantisation(vllm_config),
        )

    def with_role(self, role: Role) -> "Launch":
        return dataclasses.replace(self, role=role)

    @property
    def is_half(self) -> bool:
        """Whether it is one half of a prefill/decode deployment, and so runs only one phase."""
        if self.role == Role.PRODUCER:
            return self.has_transfer_connector or self.prefill_only
        return self.has_transfer_connector and self.role == Role.CONSUMER

    @property
    def model(self) -> ModelConfig:
        return self.vllm_config.model_config

    @property
    def model_type(self) -> str:
        return str(self.model.hf_text_config.model_type)

    @property
    def cache_dtype(self) -> str:
        return str(self.vllm_config.cache_config.cache_dtype)

    def option(self, name: str, default: Any = None) -> Any:
        """The value of one of vllm-ascend's options in --additional-config."""
        return (self.vllm_config.additional_config or {}).get(name, default)

    def schemes(self, tensor: str) -> set[str]:
        """How the tensors whose names end in `tensor` are quantised, such as W8A8 or FLOAT."""
        return {str(scheme) for name, scheme in self.quantisation.items() if name.endswith(tensor)}


def engine_config(given: VllmConfig) -> VllmConfig:
    """The engine's VllmConfig, for a connector that is being constructed with `given`.

    MultiConnector gives each child a copy that holds only the child's own transfer config, while
    the engine follows MultiConnector's. vLLM offers no way to ask for the original, so it is read
    from the call stack.
    """
    for frame in _callers():
        if isinstance(frame.f_locals.get("self"), KVConnectorBase_V1):
            given = frame.f_locals.get("vllm_config", given)
    return given


def config_being_built() -> VllmConfig | None:
    """The VllmConfig that is calling a hook of the connector's class, or None.

    Class hooks are the only ones that run before the weights load, and vLLM does not pass them the
    configuration. So it is read from the call stack.
    """
    callers = (frame.f_locals.get("self") for frame in _callers())
    return next((caller for caller in callers if isinstance(caller, vllm.config.VllmConfig)), None)


def _callers() -> Iterator[FrameType]:
    """vLLM's and vllm-ascend's frames on this thread's stack, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("vllm"):
            yield frame
        frame = frame.f_back


def _has_state_group(kv_cache_config: KVCacheConfig | None) -> bool:
    if kv_cache_config is None:
        return False
    several_groups = len(kv_cache_config.kv_cache_groups) > 1
    return kv_cache.has_recurrent_layers(kv_cache_config) and several_groups


def _quantisation(vllm_config: VllmConfig) -> Mapping[str, Any]:
    if description := config.quant_description(vllm_config):
        return description
    # Up to 0.30 the first hook comes before upstream has looked for this file.
    file = Path(vllm_config.model_config.model, _DESCRIPTION)
    if vllm_config.model_config.quantization in (None, "ascend") and file.is_file():
        return dict(json.loads(file.read_bytes()))
    return {}
