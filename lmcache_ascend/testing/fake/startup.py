"""Lets a plain `vllm serve` or `vllm.LLM` start on the fake NPU, and in reasonable time."""

import gc
import multiprocessing
from collections.abc import Callable
from typing import Any

from lmcache_ascend.log import get_logger
from lmcache_ascend.testing.fake.imports import after_import

logger = get_logger(__name__)

# vLLM profiles its largest batch at start, and its own defaults take a CPU many minutes.
_SMALL_BATCHES = {"max_num_batched_tokens": 512, "max_num_seqs": 32}
_UNCOMPILED, _COMPILED = 0, 3  # vLLM's `CompilationMode.NONE` and `VLLM_COMPILE`
# By the time that each of these is imported, so are hundreds of other modules.
_AFTER_MANY_IMPORTS = (
    "vllm.config",
    "vllm.v1.engine.core",
    "vllm_ascend.patch.worker",
    "vllm_ascend.worker.model_runner_v1",
    "vllm_ascend.worker.v2.model_runner",
)


def install() -> None:
    # Garbage collections that walk the modules would take a third of an engine's start.
    for name in _AFTER_MANY_IMPORTS:
        after_import(name, lambda _: gc.freeze())
    after_import("vllm_ascend.logger", _set_log_levels_once)
    after_import("vllm.engine.arg_utils", _adjust_servers)
    after_import("vllm.v1.engine.llm_engine", _adjust_offline_engines)
    after_import("vllm.model_executor.models.registry", _inspect_models_in_a_fork)


def adjust(arguments: Any) -> None:
    """Changes vLLM's `EngineArgs` in place, to suit the fake NPU.

    The engine runs eagerly unless it is asked for decode graphs, or for compilation by name. Batch
    sizes that the user has not set become small.
    """
    unset = {k: v for k, v in _SMALL_BATCHES.items() if getattr(arguments, k) is None}
    # A batch must hold a token of each request and, without chunking, a whole prompt.
    chunked = arguments.enable_chunked_prefill is not False
    if not chunked or (arguments.max_num_seqs or 0) > _SMALL_BATCHES["max_num_batched_tokens"]:
        unset.pop("max_num_batched_tokens", None)
    changes: dict[str, object] = dict(unset)
    if _asks_for_graphs(arguments.compilation_config):
        # Triton's kernels are interpreted here, so warming them up would only cost time.
        arguments.kernel_config.enable_jit_warmup = False
    elif not arguments.enforce_eager:
        changes["enforce_eager"] = True
    if changes:
        logger.warning("This is the fake NPU, so the engine runs with %s", changes)
        vars(arguments).update(changes)


def _asks_for_graphs(compilation: Any) -> bool:
    mode = getattr(compilation, "mode", None)
    graph_mode = getattr(compilation.cudagraph_mode, "name", None)
    return mode == _COMPILED or (mode, graph_mode) == (_UNCOMPILED, "FULL_DECODE_ONLY")


def _adjust_servers(arg_utils: Any) -> None:
    create = arg_utils.AsyncEngineArgs.create_engine_config

    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        adjust(self)
        return create(self, *args, **kwargs)

    arg_utils.AsyncEngineArgs.create_engine_config = create_engine_config


def _adjust_offline_engines(llm_engine: Any) -> None:
    create = llm_engine.LLMEngine.from_engine_args.__func__

    def from_engine_args(cls: type, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
        adjust(engine_args)
        return create(cls, engine_args, *args, **kwargs)

    llm_engine.LLMEngine.from_engine_args = classmethod(from_engine_args)


def _set_log_levels_once(ascend_logger: Any) -> None:
    """0.35 sets every logger's level for each engine, which is half the time of a test on a rig."""
    if apply := getattr(ascend_logger, "apply_ascend_log_level", None):
        last: list[str] = []

        def apply_if_new(*args: Any, **kwargs: Any) -> None:
            if last != (wanted := [repr((args, kwargs))]):
                apply(*args, **kwargs)
                last[:] = wanted

        ascend_logger.apply_ascend_log_level = apply_if_new


def _inspect_models_in_a_fork(registry: Any) -> None:
    """Has vLLM inspect a model's class in a fork, which saves importing everything again.

    vLLM starts a new process because a fork would break a real device. The fake has no such limit.
    """
    run_in_new_process = registry._run_in_subprocess

    def run(inspect: Callable[[], object]) -> object:
        if multiprocessing.current_process().daemon:
            return run_in_new_process(inspect)
        reader, writer = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=lambda: writer.send(inspect()))
        with reader:
            with writer:
                child.start()
            try:
                return reader.recv()
            except EOFError:
                return run_in_new_process(inspect)  # the fork failed, and this reports why
            finally:
                child.join()

    registry._run_in_subprocess = run
