"""`lmcache-ascend demo`: asks about a long document twice, the second time from the cache."""

import argparse
import contextlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lmcache_ascend import install
from lmcache_ascend.config import SettingsError, load_settings
from lmcache_ascend.testing import simulation
from lmcache_ascend.testing.engine import DEFAULT_MODEL
from lmcache_ascend.testing.process import ProcessError

if TYPE_CHECKING:
    from vllm import LLM

PROMPT_TOKENS = 2048

_PORTS = ["Lisbon", "Oslo", "Busan", "Durban", "Callao", "Haifa", "Split"]
_CARGOES = ["timber", "rice", "copper", "wool", "salt", "glass", "tea", "paper", "olives"]
_ENDING = "\nThe last ship of the year carried coffee.\n\nWhat did the last ship of the year carry?"


class Answer(NamedTuple):
    text: str
    token_ids: list[int]
    restored_tokens: int
    first_token_seconds: float


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="lmcache-ascend demo", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", default=DEFAULT_MODEL, help="a model's id or folder")
    choice.add_argument("--offline", action="store_true", help="use a tiny model made on the spot")
    arguments = parser.parse_args(argv)
    folder = Path(tempfile.mkdtemp(prefix="lmcache-ascend-demo-"))
    try:
        passed = _run(None if arguments.offline else arguments.model, folder)
    except (ProcessError, SettingsError, simulation.SimulationError) as error:
        lines = str(error).splitlines()
        print("The demo could not run:", *lines[:1], *lines[1:][-8:], sep="\n", file=sys.stderr)
        passed = False
    except KeyboardInterrupt:
        passed = False
    log = folder / "vllm.log"
    if not passed and log.exists():
        print(f"vLLM's log is in {log}", file=sys.stderr)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    return 0 if passed else 1


def _run(model: str | None, folder: Path) -> bool:
    if importlib.util.find_spec("vllm") is None:
        print("vLLM is not installed here. Run: lmcache-ascend prepare", file=sys.stderr)
        return False
    if problem := install.lmcache_problem():
        print(problem, file=sys.stderr)
        return False
    from lmcache_ascend.testing import connector, engine, models

    load_settings()
    is_real = simulation.has_real_torch_npu()
    if is_real and not _npu_is_available():
        print("torch_npu finds no NPU. Run: lmcache-ascend doctor", file=sys.stderr)
        return False
    print("Running on a real NPU." if is_real else "No NPU here, so running on the fake NPU.")
    if not is_real:
        with _progress("Building the kernel for the emulator"):
            simulation.activate()
    if model is None:
        with _progress("Making a tiny model, whose answers are nonsense"):
            model = str(models.write_tiny_model("dense", folder / "model", num_hidden_layers=12))
    with _progress(f"Starting vLLM with {model}"):
        llm = engine.Engine(
            model,
            log=folder / "vllm.log",
            env={"LMCACHE_ASCEND_STORE_DIR": str(folder), "LMCACHE_MAX_LOCAL_CPU_SIZE": "1"},
            timeout_s=3600,  # the model may have to be downloaded
            kv_transfer_config=connector.KV_TRANSFER_CONFIG,
            max_num_batched_tokens=4096,
            **({"kv_cache_memory_bytes": None} if is_real else {"dtype": "float32"}),
        )
    with llm:
        prompt = llm.call(_write_prompt)
        salt = uuid.uuid4().hex  # keeps an earlier demo's KV in a disk tier from hitting
        with _progress("Warming up"):
            llm.call(_ask, prompt[-16:], salt)
        with _progress(f"Asking about a document of {len(prompt):,} tokens"):
            cold = llm.call(_ask, prompt, salt)
        with _progress("Wiping the device's cache"):
            connector.wipe_device_cache(llm)
        with _progress("Asking again"):
            warm = llm.call(_ask, prompt, salt)
        path = connector.copy_path(llm)
    route = "{}, {} copier".format(*path) if path else "none: caching is off"
    return _show(cold, warm, len(prompt), route, is_real)


def _show(cold: Answer, warm: Answer, prompt_tokens: int, route: str, is_real: bool) -> bool:
    """Prints both answers. Returns whether the second came from the cache and is the same."""
    speedup = cold.first_token_seconds / warm.first_token_seconds
    print(f"\nCold answer:      {cold.text.strip()!r}\nWarm answer:      {warm.text.strip()!r}")
    print(f"Tokens restored:  {warm.restored_tokens:,} of {prompt_tokens:,}")
    print(
        f"First token:      {cold.first_token_seconds:.2f} s cold, "
        f"{warm.first_token_seconds:.2f} s warm ({speedup:.1f} times sooner)"
    )
    print(f"Copy route:       {route}")
    if not is_real:
        print("These times are a CPU's, and say nothing of an NPU's.")
    if not warm.restored_tokens:
        print("FAILED: nothing was restored from the cache.", file=sys.stderr)
    elif cold.token_ids != warm.token_ids:
        print("FAILED: the answers differ.", file=sys.stderr)
    return warm.restored_tokens > 0 and cold.token_ids == warm.token_ids


def _npu_is_available() -> bool:
    # Another process asks, so that this one takes no hold on the device.
    probe = "import sys, torch, torch_npu; sys.exit(not torch.npu.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


@contextlib.contextmanager
def _progress(what: str) -> Iterator[None]:
    done, start = threading.Event(), time.monotonic()

    def tick() -> None:
        while not done.wait(3):
            print(".", end="", flush=True)

    print(f"{what} ...", end="", flush=True)
    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        print(f" {time.monotonic() - start:.1f} s", flush=True)


# The functions below run in the engine's process.


def _write_prompt(llm: "LLM") -> list[int]:
    """A harbour's log and a question, just over PROMPT_TOKENS long in any tokenizer."""
    tokenizer, document = llm.get_tokenizer(), "The harbour's log."
    tokens: list[int] = []
    while len(tokens) <= PROMPT_TOKENS:
        day = document.count("\n") + 1
        document += f"\nOn day {day} a ship left for {_PORTS[day % 7]} with {_CARGOES[day % 9]}."
        text = document + _ENDING
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer.encode(text, add_special_tokens=False)
    return list(tokens)


def _ask(llm: "LLM", prompt: list[int], salt: str) -> Answer:
    import vllm

    engine, first_token_seconds = llm.llm_engine, 0.0
    sampling = vllm.SamplingParams(temperature=0, max_tokens=12)
    start = time.perf_counter()
    engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt, "cache_salt": salt}, sampling)
    while engine.has_unfinished_requests():
        for result in engine.step():
            first_token_seconds = first_token_seconds or time.perf_counter() - start
            output, restored_tokens = result.outputs[0], result.num_cached_tokens or 0
    return Answer(output.text, list(output.token_ids), restored_tokens, first_token_seconds)
