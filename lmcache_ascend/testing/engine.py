"""A `vllm.LLM` in a process of its own, driven from a test."""

import os
import pickle
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from lmcache_ascend.testing.process import LoggedProcess
from lmcache_ascend.testing.simulation import NO_USAGE_REPORTS, has_older_release

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # of the demo and the benchmark

T = TypeVar("T")

# Small, so that an engine starts quickly. Every one can be overridden.
DEFAULT_ARGUMENTS: dict[str, Any] = {
    "enforce_eager": True,
    "kv_cache_memory_bytes": 256 << 20,
    "max_model_len": 4096,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 8,
}
# Whole decode steps as graphs, not compiled. `modes.COMPILED` is vLLM's default.
DECODE_GRAPHS: dict[str, Any] = {
    "enforce_eager": False,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}
SHUTDOWN_GRACE_S = 30.0


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    text: str
    logprobs: list[dict[int, float]]  # for each generated token, the likeliest candidates
    prompt_token_ids: list[int] = field(repr=False)
    num_cached_tokens: int
    seconds: float = field(compare=False)  # the whole call, timed in the engine's process


@dataclass(frozen=True)
class Embedding:
    values: list[float] = field(repr=False)
    num_cached_tokens: int


class Engine:
    """Starts `vllm.LLM(model, **arguments)` with `env` added to this process's environment."""

    def __init__(
        self,
        model: str | Path,
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        timeout_s: float = 600,
        **arguments: Any,
    ) -> None:
        self._timeout_s = timeout_s
        self._connection, theirs = Pipe()
        # Without insecure serialization, vLLM refuses to send a function to its workers.
        base = os.environ | NO_USAGE_REPORTS | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
        with theirs:
            command = [sys.executable, "-c", _CHILD, str(theirs.fileno())]
            self.process = LoggedProcess(command, log, base | dict(env or {}), [theirs.fileno()])
        model = str(Path(model).resolve() if Path(model).exists() else model)
        try:
            self._connection.send([os.path.abspath(entry) for entry in sys.path])
            self._request({"model": model, **default_arguments(), **arguments})
        except BaseException:
            self.kill()
            raise

    def generate(self, prompt: Any, **sampling: Any) -> Completion:
        """`prompt` is text, token ids or any vLLM prompt; `sampling` goes to `SamplingParams`.

        Unless told otherwise it is greedy, for 8 tokens, with 5 log-probabilities for each.
        `lora` is an adapter's folder, or a `LoRARequest`.
        """
        return self.generate_batch([prompt], **sampling)[0]

    def generate_batch(self, prompts: list[Any], **sampling: Any) -> list[Completion]:
        return self.call(_generate, prompts, **sampling)

    def embed(self, prompt: Any) -> Embedding:
        """For an engine started with `runner="pooling"`. It takes the prompts of `generate`."""
        return self.call(_embed, prompt)

    def reset_prefix_cache(self, **options: Any) -> bool:
        """Whether it was reset. The older releases do not say, and are taken to have done it."""
        return self.call(lambda llm: llm.reset_prefix_cache(**options) is not False)

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Runs `function(llm, ...)` in the engine's process."""
        result: T = self._request((function, args, kwargs))
        return result

    def collective_rpc(self, function: Callable[..., T], /, *args: Any) -> list[T]:
        """Runs `function(worker, ...)` in every worker, and returns their results by rank."""
        call = cloudpickle.dumps((function, args, {}))
        replies = self.call(lambda llm: llm.collective_rpc(_call_in_worker, args=(call,)))
        outcomes = [pickle.loads(reply) for reply in replies]
        return [self._unwrap(*outcome) for outcome in outcomes]

    def read_log(self) -> str:
        return self.process.read_log()

    def close(self) -> None:
        """Lets the engine shut down, then kills whatever is left of its processes."""
        self._connection.close()
        self.process.end(SHUTDOWN_GRACE_S)

    def kill(self) -> None:
        self._connection.close()
        self.process.end(0)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, message: object) -> Any:
        payload, deadline = cloudpickle.dumps(message), time.monotonic() + self._timeout_s
        try:
            self._connection.send_bytes(payload)
            # Forked workers hold the pipe open, so the child's death need not close it.
            while not self._connection.poll(0.5):
                if not self.process.is_running():
                    raise EOFError
                if time.monotonic() > deadline:
                    self.kill()
                    raise self.process.error(f"the engine was silent for {self._timeout_s} s")
            outcome = self._connection.recv()
        except (EOFError, OSError):
            raise self.process.error("the engine has ended") from None
        return self._unwrap(*outcome)

    def _unwrap(self, succeeded: bool, result: Any) -> Any:
        if not succeeded:
            raise self.process.error(f"the engine raised an exception:\n{result}")
        return result


def default_arguments() -> dict[str, Any]:
    """The older releases cannot size a KV cache in bytes, and would fill the device."""
    arguments = dict(DEFAULT_ARGUMENTS)
    if has_older_release():
        del arguments["kv_cache_memory_bytes"]
        arguments["num_gpu_blocks_override"] = 128
    return arguments


# What follows runs in the engine's processes.

_CHILD = f"import sys, {__name__} as engine; engine._serve(int(sys.argv[1]))"


def _serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    # Functions from a test's module are pickled by name, so that module must be found here too.
    sys.path += [entry for entry in connection.recv() if entry not in sys.path]
    arguments = connection.recv()
    import vllm

    started, llm = _attempt(lambda: vllm.LLM(**arguments))
    connection.send((started, None if started else llm))
    if not started:
        return
    try:
        while True:
            connection.send_bytes(_call(llm, connection.recv_bytes()))
    except (EOFError, ConnectionError):
        llm.llm_engine.engine_core.shutdown()


def _attempt(action: Callable[[], Any]) -> tuple[bool, Any]:
    """Returns True and the result, or False and the traceback."""
    try:
        return True, action()
    except Exception:
        return False, traceback.format_exc()


def _call(subject: Any, call: bytes) -> bytes:
    """Runs a pickled call on the LLM or a worker, and pickles the outcome as `_attempt` has it."""

    def run() -> bytes:
        function, args, kwargs = pickle.loads(call)
        return bytes(cloudpickle.dumps((True, function(subject, *args, **kwargs))))

    succeeded, reply = _attempt(run)
    return reply if succeeded else pickle.dumps((False, reply))


def _call_in_worker(worker: Any, call: bytes) -> bytes:
    import torch

    with torch.inference_mode():  # the only mode in which the KV cache may be written
        return _call(worker, call)


def _as_prompt(prompt: Any) -> Any:
    return {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt


def _embed(llm: Any, prompt: Any) -> Embedding:
    (result,) = llm.embed(_as_prompt(prompt), use_tqdm=False)
    return Embedding(list(result.outputs.embedding), result.num_cached_tokens or 0)


def _generate(llm: Any, prompts: list[Any], **sampling: Any) -> list[Completion]:
    import vllm
    from vllm.lora.request import LoRARequest

    lora_request = sampling.pop("lora", None)
    if isinstance(lora_request, str | Path):
        name = str(lora_request)
        lora_request = LoRARequest(name, zlib.crc32(name.encode()) // 4 + 1, name)
    params = vllm.SamplingParams(**{"temperature": 0, "max_tokens": 8, "logprobs": 5} | sampling)
    prompts = [_as_prompt(prompt) for prompt in prompts]
    start = time.perf_counter()
    results = llm.generate(prompts, params, lora_request=lora_request, use_tqdm=False)
    seconds = time.perf_counter() - start
    return [
        Completion(
            token_ids=list(result.outputs[0].token_ids),
            text=result.outputs[0].text,
            logprobs=[
                {token: entry.logprob for token, entry in candidates.items()}
                for candidates in result.outputs[0].logprobs or []
            ],
            prompt_token_ids=list(result.prompt_token_ids or []),
            num_cached_tokens=result.num_cached_tokens or 0,
            seconds=seconds,
        )
        for result in results
    ]
