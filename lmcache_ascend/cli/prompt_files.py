"""Reads the files that `lmcache-ascend warm` takes, as bodies of OpenAI requests."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

FORMATS = "lines", "whole", "json"

_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_JSON_START = re.compile(r'\s*(\{|\[\s*[{"])')  # not any `[`, since a text may begin with [INST]
_NOT_BLANK = re.compile(r"\S")


class BadFile(ValueError):
    """The message names the file, and the line if there is one."""


class Prompt(NamedTuple):
    place: str  # the file and the line, for a message
    body: dict[str, Any]  # has either `messages` or `prompt`


def read(name: str, file_format: str | None) -> list[Prompt]:
    """The file `-` is standard input. With no format, the file's name or start gives it."""
    source, name = (sys.stdin.fileno(), "standard input") if name == "-" else (name, name)
    try:
        with open(source, encoding="utf-8-sig") as file:
            text = file.read()
    except OSError as error:
        raise BadFile(f"{name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadFile(f"{name}, line {line}: this is not UTF-8. Save the file as UTF-8") from None
    prompts = list(_parse(name, text, file_format or _format_of(name, text)))
    if not prompts:
        raise BadFile(f"{name}: there is no prompt in it")
    return prompts


def _format_of(name: str, text: str) -> str:
    suffix = Path(name).suffix.lower()
    if suffix in (".csv", ".tsv"):
        raise BadFile(f"{name}: tables are not read. Give JSON lines, or use --format lines")
    return "json" if suffix in _JSON_SUFFIXES or _JSON_START.match(text) else "lines"


def _parse(name: str, text: str, file_format: str) -> Iterator[Prompt]:
    if file_format == "json":
        for place, value in _json_values(name, text):
            yield Prompt(place, _body_of(place, value))
    elif file_format == "lines":
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield Prompt(f"{name}, line {number}", {"prompt": line})
    elif text.strip():
        yield Prompt(name, {"prompt": text})


def _json_values(name: str, text: str) -> Iterator[tuple[str, object]]:
    """Each value with its place. One may span lines, and an array stands for its items."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line += text.count("\n", start, found.start())
        start, place = found.start(), f"{name}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise BadFile(f"{place}: this is not JSON ({error}). For text, give --format") from None
        if isinstance(value, list):
            yield from ((f"{place}, item {index}", item) for index, item in enumerate(value, 1))
        else:
            yield place, value


def _body_of(place: str, value: object) -> dict[str, Any]:
    if isinstance(value, str):
        value = {"prompt": value}
    if isinstance(value, dict) and isinstance(value.get("body"), dict):  # a line of an OpenAI batch
        value = value["body"]
    if not isinstance(value, dict) or not (value.get("messages") or value.get("prompt")):
        raise BadFile(f'{place}: there is neither a "prompt" nor "messages", or it is empty')
    if not isinstance(value.get("kv_transfer_params") or {}, dict):
        raise BadFile(f'{place}: "kv_transfer_params" must be an object')
    unused = "prompt" if value.get("messages") else "messages"
    return {key: item for key, item in value.items() if key != unused and item is not None}
