"""Keeps a store that runs inside a test's process away from that process's NPU."""

import sys
from types import SimpleNamespace

_SYNCHRONIZING_MODULES = (
    "lmcache.v1.memory_allocators.mixed_memory_allocator",
    "lmcache.v1.memory_management",
)
_NO_DEVICE = SimpleNamespace(is_available=lambda: False)


def hide_the_npu_from_lmcache():
    """Lasts for the rest of the process, and does nothing before LMCache has been imported.

    LMCache synchronizes any device that it sees up to two seconds after a store was closed, from
    a thread. That would run the work which a later test has queued, and swallow that work's
    faults. A store's own process sees no NPU either.
    """
    for name in _SYNCHRONIZING_MODULES:
        if module := sys.modules.get(name):
            module.torch_dev = _NO_DEVICE
