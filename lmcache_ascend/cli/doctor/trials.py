"""What the checklist's steps do, each in its own process: small engines, and the benchmark."""

import json
import random
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lmcache_ascend.cli.doctor.findings import Finding, info, problem, warning

if TYPE_CHECKING:
    from vllm import LLM

HIT_TOKENS = 2048
_QUESTION_TOKENS, _ANSWER_TOKENS = 16, 4
_ROUNDS = 3  # a stale cache on the device shows only when the same memory is used again
_ENGINE_ARGUMENTS = {
    "max_model_len": 4096,
    "max_num_batched_tokens": 4096,
    "max_num_seqs": 4,
    "enable_prefix_caching": True,
    # Every release has these two, and 0.9.2 has no `kv_cache_memory_bytes`.
    "num_gpu_blocks_override": 128,
    "gpu_memory_utilization": 0.5,
}
_WRONG_CURE = "Do not serve with the connector here. Send this report to its maintainers."


class Answer(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    cached_tokens: int
    seconds: float


class Setup(NamedTuple):
    folder: Path  # for what the engines share: the model, and the expected answer
    is_eager: bool
    settings: Mapping[str, object] | None  # the connector's; None for an engine without one


def save_and_hit(setup: Setup) -> Iterator[Finding]:
    """Compares hits with a hit in vLLM's own cache, since a cold run may round differently."""
    from lmcache_ascend.testing import connector

    start = time.monotonic()
    llm = _start(setup)
    yield _started(llm, start)
    if not (path := connector.copy_path(llm)):
        yield problem("copy route", "none: caching is off", "The connector's log says why.")
        return
    yield info("copy route", "{}, {} copier".format(*path))
    yield info("computed", _describe(_ask(llm)))
    expected = _ask(llm)
    (setup.folder / "answer.json").write_text(json.dumps(expected))
    yield info("hit on the device", _describe(expected))
    for _ in range(_ROUNDS):
        if llm.reset_prefix_cache() is False:  # older releases return None
            raise RuntimeError("vLLM would not reset its prefix cache: some block is still held")
        llm.collective_rpc(_overwrite_caches)
        yield judge("hit in host memory", _ask(llm), expected)


def hit_after_restart(setup: Setup) -> Iterator[Finding]:
    """Needs `save_and_hit` to have run with the same disk, and a new store."""
    expected = Answer(*json.loads((setup.folder / "answer.json").read_text()))
    yield judge("hit on disk", _ask(_start(setup)), expected)


def answer(setup: Setup) -> Iterator[Finding]:
    yield info("computed", _describe(_ask(_start(setup))))


def benchmark() -> Iterator[Finding]:
    from lmcache_ascend.bench import copies, results
    from lmcache_ascend.testing import is_simulated

    yield info("routes", results.table(list(copies.routes(quick=is_simulated()))))


def judge(name: str, found: Answer, expected: Answer) -> Finding:
    detail = _describe(found)
    if found.cached_tokens != HIT_TOKENS:
        detail += f"\n{HIT_TOKENS:,} cached tokens were expected"
        return problem(name, detail, "The connector's log and the store's status say why.")
    if found.token_ids != expected.token_ids:
        return problem(name, f"{detail}\nThe answer should be {expected.token_ids}", _WRONG_CURE)
    if found.logprobs != expected.logprobs:
        detail += f"\nThe log-probabilities are {found.logprobs}, not {expected.logprobs}"
        cure = "If the NPU's operators vary between runs, HCCL_DETERMINISTIC=true may end this."
        return warning(name, detail, cure)
    return info(name, f"the same answer: {detail}")


def _start(setup: Setup) -> "LLM":
    import vllm

    from lmcache_ascend.integration.vllm.compat import releases
    from lmcache_ascend.testing import connector, is_simulated, models

    model = setup.folder / "model"
    if not (model / "tokenizer.json").exists():  # the last file to be written
        models.write_tiny_model("dense", model, head_dim=128)  # as in Qwen3's real models
    arguments: dict[str, Any] = {**_ENGINE_ARGUMENTS, "enforce_eager": setup.is_eager}
    if is_simulated() and not setup.is_eager:
        arguments["compilation_config"] = 3  # the default on an NPU, which the fake must be told
    if setup.settings is not None:
        release = releases.installed_release()
        arguments["kv_transfer_config"] = connector.KV_TRANSFER_CONFIG | {
            "kv_role": release.usual_role.value,
            "kv_connector_extra_config": dict(setup.settings),
        }
        if not release.calls_worker_hooks:
            arguments["worker_cls"] = releases.WORKER_0_9_2
    return vllm.LLM(str(model), **arguments)


def _started(llm: "LLM", start: float) -> Finding:
    compilation = llm.llm_engine.vllm_config.compilation_config
    # 0.9.2 has no `cudagraph_mode`, and graphs go with its level of compilation.
    name = "cudagraph_mode" if hasattr(compilation, "cudagraph_mode") else "level"
    seconds = time.monotonic() - start
    return info("started", f"in {seconds:.0f} s, with {name} {getattr(compilation, name)!s}")


def _ask(llm: "LLM") -> Answer:
    import vllm

    from lmcache_ascend.testing.models import VOCAB_SIZE

    prompt = random.Random(0).choices(range(10, VOCAB_SIZE), k=HIT_TOKENS + _QUESTION_TOKENS)
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=_ANSWER_TOKENS, ignore_eos=True, logprobs=1
    )
    start = time.perf_counter()
    (result,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    seconds, (output,) = time.perf_counter() - start, result.outputs
    tokens = list(output.token_ids)
    logprobs = [each[token].logprob for token, each in zip(tokens, output.logprobs, strict=True)]
    return Answer(tokens, logprobs, result.num_cached_tokens or 0, seconds)


def _describe(answer: Answer) -> str:
    cached, milliseconds = answer.cached_tokens, answer.seconds * 1e3
    return f"{answer.token_ids} in {milliseconds:,.0f} ms, with {cached:,} cached tokens"


def _overwrite_caches(worker: Any) -> None:
    import torch

    from lmcache_ascend.testing import connector

    with torch.inference_mode():  # the only mode in which the KV cache may be written
        connector.overwrite_caches(worker)
