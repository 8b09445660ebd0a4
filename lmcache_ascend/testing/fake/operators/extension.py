"""The part of vllm-ascend's compiled extension, `torch.ops._C_ascend`, that has no fallback."""

import ctypes

import torch
from torch import Tensor

from lmcache_ascend.testing.fake import acl, streams
from lmcache_ascend.testing.fake.operators import experts, int8, layers

_KINDS_BY_DIRECTION = (acl.HOST_TO_DEVICE, acl.DEVICE_TO_HOST, acl.DEVICE_TO_DEVICE)

_library = torch.library.Library("_C_ascend", "FRAGMENT")


def _swap_blocks_batch(sources: Tensor, targets: Tensor, sizes: Tensor, direction: int) -> None:
    """One DMA for each entry, as on A2 and A3. The loop is native, like the real one."""
    stream, kind = streams.current_stream(), _KINDS_BY_DIRECTION[direction]
    tables = [table.to(torch.int64).contiguous() for table in (targets, sources, sizes)]
    pointers = [ctypes.c_void_p(table.data_ptr()) for table in tables]
    acl.call(
        stream.device_index,
        "emu_memcpy_batch",
        *pointers,
        ctypes.c_uint64(len(sizes)),
        kind,
        ctypes.c_void_p(stream.npu_stream),
    )


def _register(tensor: Tensor) -> None:
    mapped = ctypes.byref(ctypes.c_void_p())
    acl.call(acl.current_device(), "aclrtHostRegister", tensor.data_ptr(), tensor.nbytes, 0, mapped)


def _unregister(tensor: Tensor) -> None:
    acl.call(acl.current_device(), "aclrtHostUnregister", tensor.data_ptr())


_OPERATORS = {
    "swap_blocks_batch(Tensor src, Tensor dst, Tensor sizes, int direction) -> ()": (
        _swap_blocks_batch
    ),
    "register_pinned_host_mmap(Tensor tensor) -> ()": _register,
    "unregister_pinned_host_mmap(Tensor tensor) -> ()": _unregister,
    "supports_eccpu_offload() -> bool": lambda: False,
    "npu_gemma_rms_norm(Tensor x, Tensor gamma, float epsilon) -> (Tensor, Tensor)": (
        layers.npu_gemma_rms_norm
    ),
    "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, "
    "Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None, "
    "Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=True, "
    "int quant_mode=0, int swiglu_mode=0, float clamp_limit=0.0, float glu_alpha=1.0, "
    "float glu_bias=0.0) -> (Tensor, Tensor)": int8.dequant_swiglu_quant,
    "grouped_matmul_swiglu_quant_weight_nz(Tensor x, Tensor weight, Tensor weight_scale, "
    "Tensor x_scale, Tensor group_list, *, Tensor? bias=None, float swiglu_limit=0.0) "
    "-> (Tensor, Tensor, Tensor)": experts.grouped_matmul_swiglu_quant,
    "bgmv_shrink(Tensor x, Tensor w, Tensor i, Tensor(a!) y, float scale) -> ()": (
        experts.bgmv_shrink
    ),
    "bgmv_expand(Tensor x, Tensor w, Tensor i, Tensor(a!) y, int offset, int size) -> ()": (
        experts.bgmv_expand
    ),
    "sgmv_shrink(Tensor x, Tensor w, Tensor i, Tensor n, Tensor(a!) y, float scale) -> ()": (
        experts.sgmv_shrink
    ),
    "sgmv_expand(Tensor x, Tensor w, Tensor i, Tensor n, Tensor(a!) y, int at, int size) -> ()": (
        experts.sgmv_expand
    ),
}


def install() -> None:
    for schema, function in _OPERATORS.items():
        _library.impl(_library.define(schema), function, "CompositeExplicitAutograd")
