"""`lmcache-ascend warm`: sends prompts to a running server, so that their KV is stored."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from pydantic import TypeAdapter

from lmcache_ascend.cli import prompt_files, words
from lmcache_ascend.cli.api_server import ApiServer, ServerError
from lmcache_ascend.cli.prompt_files import BadFile, Prompt
from lmcache_ascend.config import Settings, values
from lmcache_ascend.protocol.messages import MAX_PIN_SECONDS

_PROGRESS_SECONDS = 2.0
_MAX_SHOWN_FAILURES = 20
_MAX_PIN_ID = 256
# These fields shape only the answer. Some contradict an answer of one token, and the log
# probabilities of a prompt would keep it from the cache.
_DROPPED_FIELDS = (
    *("stream", "stream_options", "n", "best_of", "use_beam_search"),
    *("max_completion_tokens", "min_tokens", "echo", "prompt_logprobs"),
)


def main(argv: Sequence[str]) -> int:
    options = _parse(argv)
    server = ApiServer(options.url, options.api_key, options.timeout)
    try:
        prompts = [p for name in options.files for p in prompt_files.read(name, options.format)]
        default_model = server.first_model()
        # Any request can release a pin that has a name.
        prompts = prompts or [Prompt("--unpin", {"prompt": "."})]
        requests = [Prompt(p.place, _request(p.body, options, default_model)) for p in prompts]
        lengths = _send(server, requests, options.concurrency)
    except (BadFile, ServerError) as error:
        _say(str(error))
        return 1
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    _summarise(lengths, len(prompts), options)
    return int(len(lengths) < len(prompts))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="lmcache-ascend warm",
        description="Send prompts to a running vLLM server, each for an answer of one token, so "
        "that their KV is stored. It exits with 1 if any failed.",
    )
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help="text with a prompt on each line; or JSON lines, each with `prompt` or `messages`, or "
        "of an OpenAI batch. - is standard input",
    )
    add(
        "--format",
        choices=prompt_files.FORMATS,
        help="whole takes each file as one prompt (default: json or lines, as the file looks)",
    )
    add(
        "--role",
        choices=("system", "user"),
        help="send each text as a chat message of this role. Chat requests do not hit on bare text",
    )
    add("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    add("--api-key", default=os.environ.get("VLLM_API_KEY"), help="default: VLLM_API_KEY")
    add("--model", type=words.not_empty, help="default: the line's own, or else the server's first")
    add(
        "--salt",
        type=words.not_empty,
        help="the tenant's cache_salt (default: the line's own, or none)",
    )
    pins = parser.add_mutually_exclusive_group().add_argument
    pins("--pin", type=_pin_seconds, metavar="TIME", help="keep them in memory, such as for 12h")
    pins("--unpin", action="store_true", help="release their pins. With --pin-id, give no FILE")
    add(
        "--pin-id",
        type=words.not_empty,
        metavar="NAME",
        help="one name for the pin of all these prompts",
    )
    add("--concurrency", type=int, default=4, metavar="N", help="requests at once (default: 4)")
    add("--timeout", type=int, default=600, metavar="SECONDS", help="for each (default: 600)")
    options = parser.parse_intermixed_args(argv)
    if not (options.files or (options.unpin and options.pin_id)):
        parser.error("give a FILE of prompts")
    if options.pin_id and not (options.pin or options.unpin):
        parser.error("--pin-id needs --pin or --unpin")
    if len(options.pin_id or "") > _MAX_PIN_ID:
        parser.error(f"--pin-id has at most {_MAX_PIN_ID} characters")
    if min(options.concurrency, options.timeout) < 1:
        parser.error("--concurrency and --timeout must be 1 or more")
    if (key := options.api_key) and not (key.isascii() and key.isprintable()):
        parser.error("the API key must be one line of ASCII")
    return options


def _pin_seconds(raw: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := float(TypeAdapter(values.Age).validate_python(raw))) <= MAX_PIN_SECONDS:
            return seconds
    raise argparse.ArgumentTypeError(f"{raw!r} is not a time from 1s to 30d, such as 10m or 12h")


def _request(body: dict[str, Any], options: argparse.Namespace, model: str) -> dict[str, Any]:
    """Keeps a line's other fields, since some of them, such as `tools`, are part of the prompt."""
    request = {key: value for key, value in body.items() if key not in _DROPPED_FIELDS}
    request |= {"model": options.model or body.get("model") or model, "max_tokens": 1}
    if options.role and isinstance(body.get("prompt"), str):
        request["messages"] = [{"role": options.role, "content": request.pop("prompt")}]
        if options.role == "system":  # some chat templates refuse a chat with no user
            request["messages"].append({"role": "user", "content": "."})
    if options.salt:
        request["cache_salt"] = options.salt
    if hints := _hints(options):
        request["kv_transfer_params"] = (body.get("kv_transfer_params") or {}) | hints
    return request


def _hints(options: argparse.Namespace) -> dict[str, object]:
    if options.unpin:
        return {"lmcache.unpin": options.pin_id or True}
    hints = {"lmcache.pin": options.pin, "lmcache.pin_id": options.pin_id}
    return {key: value for key, value in hints.items() if value}


def _send(server: ApiServer, prompts: list[Prompt], concurrency: int) -> list[int]:
    """Prints progress and failures. Returns the length in tokens of each prompt that was served."""
    lengths: list[int] = []
    threads, shown_at = ThreadPoolExecutor(concurrency), time.monotonic()
    try:
        places = {threads.submit(server.prefill, each.body): each.place for each in prompts}
        for done, future in enumerate(as_completed(places), 1):
            try:
                lengths.append(future.result())
            except ServerError as error:
                if done - len(lengths) <= _MAX_SHOWN_FAILURES:
                    _say(f"{places[future]}: {error}")
            if time.monotonic() >= shown_at + _PROGRESS_SECONDS and done < len(prompts):
                shown_at = time.monotonic()
                _say(f"{done:,} of {len(prompts):,} prompts, {sum(lengths):,} tokens")
    finally:
        threads.shutdown(cancel_futures=True)
    return lengths


def _summarise(lengths: list[int], total: int, options: argparse.Namespace) -> None:
    failed = f" {total - len(lengths):,} failed." if len(lengths) < total else ""
    print(f"Sent {len(lengths):,} of {total:,} prompts, {sum(lengths):,} tokens.{failed}")
    if options.unpin:
        return
    if short := sum(length < Settings.chunk_size for length in lengths):
        print(
            f"{short:,} had fewer than {Settings.chunk_size} tokens, the default chunk, and only "
            "whole chunks are stored. If a file is one prompt, give --format whole."
        )
    if options.pin and lengths:
        print(
            f"Asked to pin them for {words.duration(options.pin)}. "
            "`lmcache-ascend status` on the server's host shows what is pinned."
        )


def _say(text: str) -> None:
    print(f"lmcache-ascend warm: {text}", file=sys.stderr)
