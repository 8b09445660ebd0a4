"""The fake's `torch.npu` module: devices, streams, graphs and memory statistics."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from lmcache_ascend.testing.fake import acl, sleep
from lmcache_ascend.testing.fake import memory as _memory
from lmcache_ascend.testing.fake.acl import current_device, device_count, set_device  # noqa: F401
from lmcache_ascend.testing.fake.graphs import (  # noqa: F401
    ExternalEvent,
    NPUGraph,
    graph,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)
from lmcache_ascend.testing.fake.streams import (  # noqa: F401
    Event,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
    synchronize,
)

# What a device reports, and so what vLLM fills when it is left to size its KV cache. Nothing
# stops a benchmark from allocating more.
_TOTAL_MEMORY_BYTES = 4 << 30
_SOC_VERSIONS = {2: 220, 3: 250, 5: 260}

config = SimpleNamespace(allow_internal_format=False)
matmul = SimpleNamespace(allow_hf32=False, cube_math_type=None)
memory = SimpleNamespace(
    MemPool=sleep.MemPool,
    NPUPluggableAllocator=sleep.PluggableAllocator,
    use_mem_pool=sleep.use_mem_pool,
)


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    previous = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(previous)


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def is_current_stream_capturing() -> bool:
    return bool(acl.runtime.get("capturing"))


def graph_pool_handle() -> tuple[int, int]:
    return 0, 0


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def get_soc_version() -> int:
    return _SOC_VERSIONS[acl.runtime.get("chip")]


def get_device_name(device_name: Any = None) -> str:
    return str(acl.runtime.lib.aclrtGetSocName().decode())


def get_device_properties(device_name: Any = None) -> SimpleNamespace:
    cores = acl.runtime.get("cores")
    return SimpleNamespace(
        name=get_device_name(),
        uuid=f"fake-{acl.device_index(device_name)}",
        total_memory=_TOTAL_MEMORY_BYTES,
        vector_core_num=cores,
        cube_core_num=max(1, cores // 2),
        multi_processor_count=cores,
    )


def memory_allocated(device: Any = None) -> int:
    return _memory.allocated_bytes[acl.device_index(device)]


def max_memory_allocated(device: Any = None) -> int:
    return _memory.peak_bytes[acl.device_index(device)]


memory_reserved = memory_allocated


def reset_peak_memory_stats(device: Any = None) -> None:
    _memory.peak_bytes[acl.device_index(device)] = memory_allocated(device)


def memory_stats(device: Any = None) -> dict[str, int]:
    return {
        "allocated_bytes.all.current": memory_allocated(device),
        "allocated_bytes.all.peak": max_memory_allocated(device),
    }


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return max(0, _TOTAL_MEMORY_BYTES - memory_allocated(device)), _TOTAL_MEMORY_BYTES


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


# Nothing needs starting, freed memory is never cached, and random numbers are the CPU's.
init = empty_cache = manual_seed = manual_seed_all = set_compile_mode = _do_nothing
