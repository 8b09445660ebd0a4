"""What `torch.compile` needs of the vendor: operators that it can trace, and a compiler.

Dynamo's tracing, vLLM's splitting and vllm-ascend's graph wrappers are the real ones. The stand-in
for the vendor's compiler, `npugraph_ex`, fuses nothing and runs each piece as it was traced.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from lmcache_ascend.testing.fake.imports import add_module
from lmcache_ascend.testing.fake.operators import int8, layers

# Dynamo meets these in a model's own code. The others are called only inside vLLM's custom
# operators, which it does not enter.
_TRACED = (
    *(layers.npu_rms_norm, layers.npu_add_rms_norm, layers.npu_swiglu),
    *(int8.npu_quantize, int8.npu_dynamic_quant, int8.npu_quant_matmul),
)

_library = torch.library.Library("npu", "FRAGMENT")


def install(torch_npu: Any) -> None:
    for function in _TRACED:
        setattr(torch_npu, function.__name__, _register(function))
    add_module(
        "npugraph_ex",
        CompilerConfig=SimpleNamespace,
        get_npu_backend=lambda compiler_config: _compile,
        register_replacement=lambda search_fn, replace_fn, example_inputs, extra_check: None,
    )
    add_module("npugraph_ex.configs.compiler_config", _process_kwargs_options=_check_options)
    # vllm-ascend wraps this method to cache the generated code. None is generated here.
    add_module("npugraph_ex.npu_fx_compiler", _NpuFxCompiler=SimpleNamespace(_get_compiled_gm=None))


def _register(function: Any) -> Any:
    """Makes it one of `torch.ops.npu`. Its plain torch, run on fake tensors, gives the shapes."""
    name, plain = function.__name__, function.__wrapped__
    _library.define(torch.library.infer_schema(plain, op_name=name, mutates_args=()))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"npu::{name}", plain, lib=_library)
    return getattr(torch.ops.npu, name)


def _check_options(config: object, arguments: dict[str, Any]) -> None:
    if not arguments["options"].get("force_eager"):
        raise NotImplementedError("the fake NPU's compiler captures no graphs of its own")


def _compile(graph: torch.fx.GraphModule, example_inputs: object) -> Callable[..., Any]:
    return graph.forward
