"""Starts LMCache's services in one process, as LMCache's own vLLM connector would.

Those are the engine, the lookup client or server, the controller's worker, the internal API server,
runtime plugins and the health monitor. Only what this connector must choose is overridden.
"""

import dataclasses
import threading
from contextlib import suppress
from typing import Any

import msgspec
import torch
import zmq
from lmcache.inprocess.integration.vllm.vllm_service_factory import VllmServiceFactory
from lmcache.inprocess.v1.cache_engine import LMCacheEngine, LMCacheEngineBuilder
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.lookup_client import async_lookup_message as messages
from lmcache.inprocess.v1.lookup_client.factory import LookupClientFactory
from lmcache.inprocess.v1.manager import LMCacheManager
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.rpc_utils import get_zmq_rpc_path_lmcache

from lmcache_ascend.config import SettingsError
from lmcache_ascend.core.keys import digest
from lmcache_ascend.integration.lmcache.leases import Leases
from lmcache_ascend.integration.lmcache.npu_connector import PagedNpuConnector
from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.integration.vllm.setup import Setup


class Services(VllmServiceFactory):
    """The scheduler's. After `start`, the caller must call `stop` in the end."""

    # Where this process receives asynchronous lookups or answers, and a message that does nothing.
    _INBOX, _NOTHING = "lookup_scheduler", messages.LookupResponseMsg("", 0)

    def __init__(self, config: LMCacheEngineConfig, setup: Setup, role: str = "scheduler") -> None:
        super().__init__(config, setup.vllm_config, role)
        vllm_config = setup.vllm_config
        rank, ranks_on_host = layout.worker_rank(vllm_config), layout.ranks_on_host(vllm_config)
        # The scheduler has no use for the objects' shape, which a worker takes from its tensors.
        self.metadata: LMCacheMetadata = LMCacheMetadata(
            model_name=vllm_config.model_config.model,
            world_size=layout.world_size(vllm_config),
            local_world_size=ranks_on_host,
            worker_id=rank,
            local_worker_id=rank % ranks_on_host,
            kv_dtype=torch.uint8,
            kv_shape=(0, 0, config.chunk_size, 0, 0),
            role=role,
            served_model_name=vllm_config.model_config.served_model_name,
            chunk_size=config.chunk_size,
            # It names the lookup sockets. vLLM's own id is often the same on all engines of a host.
            engine_id=digest(setup.access.engine.encode()).hex()[:16],
        )

    def start(self) -> LMCacheManager:
        """Raises SettingsError if LMCache cannot start, which it would only log."""
        manager = LMCacheManager(self.lmcache_config, self)
        # LMCache's storage thread would keep the process from ending if a backend fails to start,
        # or if vLLM calls no `shutdown`. A thread that a daemon starts is a daemon too.
        starter = threading.Thread(target=self._start_storage, args=(manager,), daemon=True)
        starter.start()
        starter.join()
        if manager._init_failed:
            self.stop(manager)
            cause = manager._init_failed_reason.strip().splitlines()[-1]
            raise SettingsError(f"LMCache's engine does not start with its configuration: {cause}")
        manager.start_services()
        return manager

    def stop(self, manager: LMCacheManager) -> None:
        """Keeps waking LMCache's thread for asynchronous lookups, so that it sees the end.

        LMCache would close that thread's socket while it waits there, which aborts the process.
        """
        if not self.lmcache_config.enable_async_loading:
            manager.stop_services()
            return
        rank = self.metadata.worker_id if self.role == "worker" else 0
        path = get_zmq_rpc_path_lmcache(self.metadata.engine_id, self._INBOX, 0, rank)
        stopper = threading.Thread(target=manager.stop_services, daemon=True)
        with zmq.Context() as context, context.socket(zmq.PUSH) as inbox:
            inbox.linger = 0
            inbox.connect(f"ipc://{path}")
            stopper.start()
            while stopper.is_alive():
                with suppress(zmq.Again):
                    inbox.send(msgspec.msgpack.encode(self._NOTHING), zmq.NOBLOCK)
                stopper.join(0.02)

    def _start_storage(self, manager: LMCacheManager) -> None:
        manager.post_init()

    def get_engine_instance_id(self) -> str:
        return f"{self.metadata.engine_id}-{self.role}-{self.metadata.worker_id}"

    def maybe_create_offload_server(self) -> None:
        """There is none: it would save any blocks under any hashes, in no order with the model."""


class WorkerServices(Services):
    _INBOX, _NOTHING = "lookup_worker", messages.LookupCleanupMsg("")
    leases: Leases

    def __init__(
        self, config: LMCacheEngineConfig, setup: Setup, npu: PagedNpuConnector, model_name: str
    ) -> None:
        super().__init__(config, setup, "worker")
        self._npu = npu
        self.lmcache_engine: LMCacheEngine | None = None
        self.metadata = dataclasses.replace(
            self.metadata,
            model_name=model_name,
            kv_shape=npu.kv_shape(config.chunk_size),
            kv_dtype=npu.dtype,
            use_mla=npu.use_mla,
        )

    def _start_storage(self, manager: LMCacheManager) -> None:
        torch.npu.set_device(self._npu.device)  # a new thread would pin memory through device 0
        super()._start_storage(manager)

    def get_or_create_lmcache_engine(self) -> LMCacheEngine:
        # The engine broadcasts only in `retrieve`, which leases take the place of.
        self.lmcache_engine = LMCacheEngineBuilder.get_or_create(
            self.get_engine_instance_id(), self.lmcache_config, self.metadata, self._npu, None, None
        )
        return self.lmcache_engine

    def maybe_create_lookup_server(self) -> Any:
        self.leases = Leases(self.lmcache_engine)
        server = LookupClientFactory.create_lookup_server(self.leases, self.metadata)
        if server is not None and self.lmcache_config.enable_async_loading:
            self.leases.reply = server.send_response_to_scheduler
        return server
