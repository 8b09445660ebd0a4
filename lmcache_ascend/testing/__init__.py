"""The fake NPU, and what tests need to run vLLM on it. Importing this activates nothing."""

from lmcache_ascend.testing.simulation import (
    SimulationError,
    activate,
    environment,
    has_real_torch_npu,
    is_simulated,
)

__all__ = ["SimulationError", "activate", "environment", "has_real_torch_npu", "is_simulated"]
