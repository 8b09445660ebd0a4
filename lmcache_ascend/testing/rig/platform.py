"""Loads the real Ascend platform of whichever release is installed."""

import sys

from lmcache_ascend.testing.fake.imports import absent, add_module

# What older releases import from Huawei's packages. None of it is called without a model.
_NAMES = {
    "torchair": ["patch_for_hcom"],
    "torchair._contrib.custom_torch_ops": [],
    "torchair.core._concrete_graph": ["_is_symlist"],
    "torchair.npu_fx_compiler": ["_unpack_meta_list"],
    "torchair.ops": ["NpuStreamSwitch", "npu_wait_tensor"],
    "torchair.scope": ["npu_stream_switch", "npu_wait_tensor", "super_kernel"],
    "mooncake.engine": ["TransferEngine"],
}


def load() -> None:
    """Call this before importing vLLM's scheduler, since the platform replaces parts of it."""
    for module, names in _NAMES.items():
        if module not in sys.modules:
            add_module(module, **{name: absent(f"{module}.{name}") for name in names})
    from vllm.platforms import current_platform

    current_platform.pre_register_and_update()
