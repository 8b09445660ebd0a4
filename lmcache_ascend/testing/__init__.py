"""The fake NPU, and what tests need to run vLLM on it. Importing this activates nothing.

- fixtures.py is the pytest plugin, and the place to start. docs/testing.md describes it.
- simulation.py switches the fake NPU on. fake/ is its torch device, and emulator.py its runtime.
- rig/ runs vLLM's real scheduler and a connector with no model, in the test's process.
- engine.py and server.py run a full vLLM in another process, on the tiny models of models.py.
- lmcache_server.py runs LMCache's own server.
"""

from lmcache_ascend.testing.simulation import (
    SimulationError,
    activate,
    environment,
    has_real_torch_npu,
    is_simulated,
)

__all__ = ["SimulationError", "activate", "environment", "has_real_torch_npu", "is_simulated"]
