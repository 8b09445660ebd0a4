"""Arguments for an `Engine` or a `Server` that runs as `vllm serve` does on an NPU."""

from typing import Any

# vLLM's default: compiled, with full graphs for decode steps and piecewise ones for the rest. The
# mode is the one that vLLM would choose, and is named only because the fake NPU is otherwise eager.
COMPILED: dict[str, Any] = {"enforce_eager": False, "compilation_config": {"mode": 3}}
