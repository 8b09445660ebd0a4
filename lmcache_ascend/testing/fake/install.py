"""Builds the fake `torch_npu`, and patches what else would fail on a host with no accelerator."""

import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from lmcache_ascend.testing.fake import (
    acl,
    aten,
    compiler,
    graphs,
    hccl,
    interpreter,
    loopback,
    npu,
    older,
    pinning,
    shared_memory,
    sleep,
    startup,
)
from lmcache_ascend.testing.fake.imports import absent, add_module, after_import
from lmcache_ascend.testing.fake.operators import (
    attention,
    experts,
    extension,
    gated_delta,
    int8,
    layers,
    triton_kernels,
)


def install() -> None:
    torch.utils.rename_privateuse1_backend("npu")
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu)
    aten.install()
    pinning.install()
    shared_memory.install()
    hccl.install()
    loopback.install()
    interpreter.install()
    extension.install()
    startup.install()
    _redirect_accelerator()
    _fill_torch_npu()
    compiler.install(sys.modules["torch_npu"])
    _add_vendor_packages()
    _mend_other_packages()
    older.install()


def _redirect_accelerator() -> None:
    """torch's device-neutral names are C++, and cannot reach a backend written in Python."""
    same_name = (
        *("current_stream", "set_stream", "synchronize", "device_count", "empty_cache"),
        *("memory_allocated", "memory_reserved", "memory_stats"),
        *("max_memory_allocated", "reset_peak_memory_stats"),
    )
    vars(torch.accelerator).update(
        {name: _distinct(getattr(npu, name)) for name in same_name},
        current_device_index=npu.current_device,
        set_device_index=npu.set_device,
        device_index=npu.device,
        get_memory_info=npu.mem_get_info,
        empty_host_cache=npu.empty_cache,
    )
    torch.Stream, torch.Event = npu.Stream, npu.Event
    torch.version.cann = None


def _distinct(function: Any) -> Any:
    """Dynamo refuses one function under two names, and vllm-ascend gives these CUDA's names too."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def _fill_torch_npu() -> None:
    names = vars(sys.modules["torch_npu"])
    for module in (attention, experts, gated_delta, int8, layers):
        names.update({k: v for k, v in vars(module).items() if k.startswith(("npu_", "_npu_"))})
    names.update(
        npu=npu,
        get_npu_format=layers.get_npu_format,
        npu_fusion_attention=absent("npu_fusion_attention"),
        _npu_paged_attention=absent("_npu_paged_attention"),
        # Data types that torch lacks go by their numbers.
        hifloat8=290,
        float8_e8m0fnu=293,
        float4_e2m1fn_x2=296,
    )
    sys.modules["torch_npu.npu"] = npu
    # A graph keeps its own tensors alive, so a weak reference may as well be a strong one.
    add_module("torch_npu._C", _NPUTaskGroupHandle=graphs.Tasks, _weak_ref_tensor=torch.detach)
    add_module("torch_npu._C._distributed_c10d", ProcessGroupHCCL=hccl.ProcessGroupHCCL)
    add_module("torch_npu._inductor")
    add_module("torch_npu.npu.streams", Event=npu.Event, Stream=npu.Stream)
    add_module("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=lambda: None)
    add_module("torch_npu.profiler", dynamic_profile=SimpleNamespace(step=lambda: None))


def _add_vendor_packages() -> None:
    add_module(
        "acl.rt",
        memcpy=sleep.memcpy,
        host_register=acl.host_register,
        host_unregister=acl.runtime.lib.aclrtHostUnregister,
    )
    add_module(
        "fla_npu.ops.ascendc",
        causal_conv1d_fn=gated_delta.causal_conv1d_fn,
        causal_conv1d_update=gated_delta.causal_conv1d_update,
        recurrent_gated_delta_rule=gated_delta.recurrent_gated_delta_rule,
        chunk_kda_fwd=absent("chunk_kda_fwd"),
        recurrent_kda=absent("recurrent_kda"),
    )


def _mend_other_packages() -> None:
    # vLLM's wheel has this CUDA extension, which Ascend's build of vLLM leaves out.
    sys.modules["vllm.cumem_allocator"] = None  # type: ignore[assignment]
    after_import("torchvision.extension", _define_torchvision_schemas)
    after_import("vllm_ascend._build_info", _match_the_chip)
    after_import("vllm_ascend.device_allocator.camem", sleep.patch_allocator)
    for module, function in triton_kernels.REPLACEMENTS:
        after_import(module, partial(_replace, function))


def _replace(function: Any, module: Any) -> None:
    setattr(module, function.__name__, function)


def _define_torchvision_schemas(extension: Any) -> None:
    """torchvision's CUDA wheel cannot load beside a CPU torch, and its Python half needs these."""
    if not extension._has_ops():
        for name in ("nms", "qnms"):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)


def _match_the_chip(build_info: Any) -> None:
    """Tells vllm-ascend that it was built for the simulated chip. Nothing else differs here."""
    if hasattr(build_info, "__device_type__"):
        build_info.__device_type__ = f"A{acl.runtime.get('chip')}"
