"""What only vllm-ascend 0.9.2rc1 and 0.11.0 need of the fake NPU, to run a DeepSeek model.

Their operators are written with the fake's other operators, and with torch's on the device.
"""

import sys
from typing import Any

from lmcache_ascend.testing.fake.imports import add_module
from lmcache_ascend.testing.fake.older import attention, experts, layers, startup, torchair
from lmcache_ascend.testing.simulation import has_older_release


def install() -> None:
    """Call it after the rest of the fake is installed. It does nothing on later releases."""
    if not has_older_release():
        return
    torch_npu: Any = sys.modules["torch_npu"]
    for module in (attention, experts, layers):
        vars(torch_npu).update(module.operators(torch_npu))
    add_module(
        "torch_npu.atb",
        npu_paged_cache_load=attention.npu_paged_cache_load,
        npu_ring_mla=attention.npu_ring_mla,
    )
    torchair.install()
    startup.install()
