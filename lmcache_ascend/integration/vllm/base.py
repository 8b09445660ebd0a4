"""What both of our connectors answer when vLLM asks the class, and the hooks that neither needs."""

from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from lmcache_ascend.config import Settings, load_settings
from lmcache_ascend.integration.vllm import identity
from lmcache_ascend.integration.vllm.compat import connector_api
from lmcache_ascend.integration.vllm.compat.types import KVCacheConfig, VllmConfig
from lmcache_ascend.integration.vllm.guard import Guard
from lmcache_ascend.integration.vllm.launch import verdict
from lmcache_ascend.integration.vllm.launch.line import Launch, config_being_built
from lmcache_ascend.integration.vllm.setup import Runtime
from lmcache_ascend.transfer.stats import StatsCollector


class ConnectorBase(base.KVConnectorBase_V1, connector_api.SupportsHMA):
    runtime = Runtime()
    requires_kv_delivery = False  # a dropped save is only a later miss

    def __init__(
        self, vllm_config: VllmConfig, role: Any, kv_cache_config: KVCacheConfig | None
    ) -> None:
        super().__init__(vllm_config, role, *([kv_cache_config] if kv_cache_config else []))

    @classmethod
    def read_settings(cls, extra_config: Mapping[str, Any]) -> Settings:
        return load_settings(extra_config)

    @classmethod
    def check(cls, launch: Launch) -> None:
        """Raises SettingsError if this engine must not start."""
        verdict.check(launch)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        cls._check_before_the_weights_load(kv_transfer_config.kv_connector_extra_config)
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        cls._check_before_the_weights_load(extra_config)
        return False

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> None:
        # This is the first hook that sees the model, so its weights are fingerprinted from here on,
        # while the workers warm up.
        settings = cls.read_settings(vllm_config.kv_transfer_config.kv_connector_extra_config)
        with Guard(StatsCollector(), settings.strict):
            identity.model_identity(vllm_config, settings)

    @classmethod
    def _check_before_the_weights_load(cls, extra_config: Mapping[str, Any]) -> None:
        """Raises SettingsError. The constructor checks again: older releases may skip this."""
        settings = cls.read_settings(extra_config)
        with Guard(StatsCollector(), settings.strict):
            vllm_config = config_being_built()
            if vllm_config is not None and vllm_config.model_config is not None:
                cls.check(Launch.of(vllm_config, settings))

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass
