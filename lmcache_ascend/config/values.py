"""Kinds of value: how each is read as people write it, and shown without its secrets."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from lmcache_ascend.config.secrets import redact

MAX_DEPTH = 16
MAX_ITEMS = 10_000

REMOTE_SCHEMES = ("redis", "rediss", "valkey", "valkeys", "s3", "mooncakestore")
# LMCache has these too. They are accepted, and then left out with a note.
OTHER_SCHEMES = (
    *("lm", "fs", "resp", "redis-sentinel", "infinistore", "blackhole", "audit", "mock", "eic"),
    *("external", "plugin", "hf", "hf3fs", "azure", "bigtable", "sagemaker-hyperpod", "unix"),
)

_NUMBER = re.compile(r"\+?((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?)\s*([a-z]*)")
# LMCache's "GB" is 2**30 bytes, so these are too.
_GIB_UNITS = {"": 1.0} | {
    letter + suffix: 1024.0**power
    for power, letter in enumerate("mgt", -1)
    for suffix in ("", "b", "i", "ib")
}
_TRUE, _FALSE = ("true", "1", "yes", "on", "y"), ("false", "0", "no", "off", "n")


@dataclass(frozen=True)
class Kind:
    allowed: str
    parse: Callable[[Any], Any]  # raises ValueError
    show: Callable[[Any], Any] = lambda value: value
    optional: bool = False  # "none" switches it off
    secret: bool = False


def _text(raw: Any) -> str:
    if not isinstance(raw, str | int | float | os.PathLike):
        raise ValueError
    text = str(raw).strip()
    if not all(letter.isprintable() or letter == "\u3000" for letter in text) or "\ufffd" in text:
        raise ValueError
    return text


def _quantity(raw: Any, units: Mapping[str, float], lowest: float, highest: float) -> float:
    match = _NUMBER.fullmatch(_text(raw).lower().replace("_", ""))
    if not match or match[2] not in units:
        raise ValueError
    value = float(match[1]) * units[match[2]]
    if not lowest <= value <= highest:
        raise ValueError
    return value


def _flag(raw: Any) -> bool:
    word = _text(raw).lower()
    if word not in _TRUE + _FALSE:
        raise ValueError
    return word in _TRUE


def _name(raw: Any) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name := _text(raw)):
        raise ValueError
    return name


def _directory(raw: Any) -> str:
    path = os.path.expanduser(re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", _text(raw)))
    if not path or "://" in path or path.startswith("~") or isinstance(raw, bool):
        raise ValueError
    os.fsencode(path)  # raises if this locale cannot name it
    return os.path.abspath(path)  # the store's process has another working directory


def _directories(raw: Any) -> str:
    parts = raw if isinstance(raw, list) else _text(raw).split(",")
    if not (paths := [_directory(part) for part in parts if part]):
        raise ValueError
    return ",".join(paths)


def _url(raw: Any) -> str:
    scheme, separator, rest = _text(raw).partition("://")
    url = f"{scheme.lower()}://{rest}"
    if separator and scheme.lower() in OTHER_SCHEMES:
        return url
    parts = urlsplit(url)
    # A password with a bare "/", "?" or "#" would be taken for the host, and be logged as one.
    if parts.scheme not in REMOTE_SCHEMES or not parts.netloc or "@" in "".join(parts[2:]):
        raise ValueError
    for node in parts.netloc.rpartition("@")[2].split(","):
        address = urlsplit(f"//{node}")
        if not address.hostname or " " in node or address.port == 0:
            raise ValueError
    return url


def _structure(raw: Any) -> Any:
    """A copy as plain JSON values, within the limits."""
    try:
        value = json.loads(raw) if isinstance(raw, str) else raw
    except RecursionError:
        raise ValueError from None
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        inner = [
            item.values() if isinstance(item, Mapping) else item
            for item in level
            if isinstance(item, Mapping | list | tuple)
        ]
        count += sum(map(len, inner))
        if count > MAX_ITEMS:
            break
        if not (level := [child for children in inner for child in children]):
            try:
                return json.loads(json.dumps(value, default=str))
            except TypeError:
                break
    raise ValueError


def _options(raw: Any) -> dict[str, Any]:
    if not isinstance(options := _structure(raw), dict):
        raise ValueError
    return options


def _adapters(raw: Any) -> tuple[dict[str, Any], ...]:
    if isinstance(raw, str) and raw.strip().lower() in ("none", "null"):
        return ()
    found = _structure(raw)
    specs = tuple(map(_options, found if isinstance(found, list) else [found]))
    if not all(isinstance(spec.get("type"), str) for spec in specs):
        raise ValueError
    return specs


def tokens(minimum: int, maximum: int = 1 << 20) -> Kind:
    def parse(raw: Any) -> int:
        if not (value := _quantity(raw, {"": 1}, minimum, maximum)).is_integer():
            raise ValueError
        return int(value)

    return Kind(f"a whole number of tokens from {minimum} to {maximum}", parse)


def one_of(*words: str) -> Kind:
    def parse(raw: Any) -> str:
        return words[words.index(_text(raw).lower())]

    return Kind(f"{', '.join(words[:-1])} or {words[-1]}", parse)


_WITHIN = f"at most {MAX_DEPTH} levels deep"

FLAG = Kind("true or false", _flag)
GIB = Kind(
    "a size in GiB from 0 to 1048576, such as 5, 0.5, 5GB or 512MB",
    lambda raw: _quantity(raw, _GIB_UNITS, 0, 1 << 20),
)
SECONDS = Kind(
    "seconds from 0.001 to 3600, such as 2, 0.5 or 500ms",
    lambda raw: _quantity(raw, {"": 1, "s": 1, "sec": 1, "ms": 0.001}, 0.001, 3600),
)
NAME = Kind("up to 64 letters, digits and _.-, not starting with . or -", _name)
TEXT = Kind("one line of UTF-8 text", _text, optional=True)
DIRECTORY = Kind("a directory, as a path or file://path, in UTF-8", _directory, optional=True)
DIRECTORIES = Kind(DIRECTORY.allowed, _directories, optional=True)
URL = Kind(
    f"scheme://[user:password@]host[:port], with the scheme one of {', '.join(REMOTE_SCHEMES)}, "
    "and any / ? # @ in the password percent-encoded",
    _url,
    show=lambda url: url and redact(url),
    optional=True,
    secret=True,
)
OPTIONS = Kind(
    f"a mapping, in YAML or JSON, {_WITHIN}",
    _options,
    show=lambda options: options and dict.fromkeys(options, "***"),
    optional=True,
    secret=True,
)
ADAPTERS = Kind(
    f'a list of LMCache adapter specs, each a mapping with a "type", in YAML or JSON, {_WITHIN}',
    _adapters,
    show=lambda specs: [spec.get("type") for spec in specs],
    secret=True,
)
