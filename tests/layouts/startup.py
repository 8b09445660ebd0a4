"""Runs the installed release's own start-up, as far as the allocation of its caches."""

import contextlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm_ascend.utils import adapt_patch

from lmcache_ascend.testing.fake.imports import add_module

# It edits Huawei's graph compiler, which is not here.
_GRAPH_PATCH = "vllm_ascend.patch.worker.patch_npugraph_ex_triton"
sys.modules[_GRAPH_PATCH] = ModuleType(_GRAPH_PATCH)

if importlib.util.find_spec("vllm_ascend.worker.worker_v1"):
    from vllm_ascend.worker.worker_v1 import NPUWorker
else:
    from vllm_ascend.worker.worker import NPUWorker

NUM_BLOCKS = 16
# Operators that start-up looks up, and never calls.
_NAMED_AT_START = ("npu_sparse_attn_sharedkv", "npu_sparse_attn_sharedkv_metadata")


class Handover(NamedTuple):
    """What a worker's connector is given."""

    vllm_config: Any
    kv_cache_config: Any
    caches: dict | None = None


class Allocated(BaseException):
    """Ends start-up before the warm-up, which would need every model's operators."""


class Recorder(base.KVConnectorBase_V1, *filter(None, [getattr(base, "SupportsHMA", None)])):
    handover = None

    def __init__(self, vllm_config, role, kv_cache_config=None):
        super().__init__(vllm_config, role, *filter(None, [kv_cache_config]))
        Recorder.handover = Handover(vllm_config, kv_cache_config)

    def register_kv_caches(self, kv_caches):
        raise Allocated(dict(kv_caches))


Recorder.__abstractmethods__ = frozenset()


class Worker(NPUWorker):
    def determine_available_memory(self):
        self._block_size = self.cache_config.block_size
        return 1 << 40

    def initialize_from_config(self, kv_cache_config):
        """A worker in a process of its own would not see the engine shrink the block size."""
        self.cache_config.block_size = self._block_size
        super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self):
        """Reached only on the release whose runner hands nothing over."""
        layers = self.vllm_config.compilation_config.static_forward_context
        raise Allocated({name: layer.kv_cache[0] for name, layer in layers.items()})


def engine_config(family, **arguments):
    from vllm.config import KVTransferConfig

    connector = KVTransferConfig(
        kv_connector="Recorder", kv_connector_module_path=__name__, kv_role=family.role
    )
    defaults = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "max_model_len": 256,
        "max_num_seqs": 2,
        "num_gpu_blocks_override": NUM_BLOCKS,
        "worker_cls": f"{__name__}.Worker",
        "kv_transfer_config": connector,
    }
    return EngineArgs(**defaults | family.write(Path.cwd()) | arguments).create_engine_config()


def import_runner():
    """Pays once, and in a worker's order, for the imports that every fork would repeat."""
    load_general_plugins()
    current_platform.pre_register_and_update()
    adapt_patch()
    for module in ("ops", "worker.model_runner_v1", "worker.v2.model_runner"):
        with contextlib.suppress(ImportError):
            importlib.import_module(f"vllm_ascend.{module}")


def _leave_out_weights_and_operators():
    DummyModelLoader.load_weights = lambda *args, **kwargs: None
    base_loader.process_weights_after_loading = lambda *args, **kwargs: None
    registry._run_in_subprocess = lambda function: function()
    if not importlib.util.find_spec("custom_ops"):
        add_module("custom_ops")
    torch.distributed.ProcessGroupGloo.get_hccl_comm_name = lambda self, rank: ""
    for name in _NAMED_AT_START:
        if not hasattr(torch.ops._C_ascend, name):
            setattr(torch.ops._C_ascend, name, None)


def allocate(family, **arguments):
    _leave_out_weights_and_operators()
    os.environ.update(family.environ)
    config = engine_config(family, **arguments)
    try:
        EngineCore(config, Executor.get_class(config), False)
    except Allocated as allocated:
        return Recorder.handover._replace(caches=allocated.args[0])
    raise AssertionError("the engine started without allocating a cache")
