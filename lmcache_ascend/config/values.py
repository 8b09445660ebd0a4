"""The types of the settings' values, for pydantic. Each description completes "It must be ..."."""

import json
import math
import os
import re
import string
from collections.abc import Mapping, ValuesView
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter

from lmcache_ascend.config import remote_url

MAX_DEPTH = 16
MAX_ITEMS = 10_000

_BOOL = TypeAdapter(bool)
# LMCache's "GB" is 2**30 bytes, so these are too.
_GIB_UNITS = {
    letter + suffix: 1024.0**power
    for power, letter in enumerate("mgt", -1)
    for suffix in ("", "b", "i", "ib")
}
_AGE_UNITS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def is_true(value: object) -> bool:
    """Reads a flag with the settings' words, but never fails: any other text counts as true."""
    if not isinstance(value, str):
        return bool(value)
    try:
        return _BOOL.validate_python(value.strip() or False)
    except ValueError:
        return True


def _text(raw: object) -> str:
    text = str(raw).strip() if isinstance(raw, str | int | float | os.PathLike) else "\0"
    # Chinese text may hold U+3000, a wide space. U+FFFD is what a failed decoding leaves.
    if not text.replace("\u3000", " ").isprintable() or "\ufffd" in text:
        raise ValueError("not one line of text")
    return text


def _number(**units: float) -> BeforeValidator:
    def scale(raw: object) -> float:
        text = _text(raw).lower().replace("_", "")
        number = text.rstrip(string.ascii_lowercase)
        unit = text.removeprefix(number)
        return float(number) * (units.get(unit, math.nan) if unit else 1)  # NaN is in no range

    return BeforeValidator(scale)


def _share(raw: object) -> float:
    text = _text(raw).replace("\uff05", "%")  # the full-width sign of Chinese keyboards
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def _pool_gib(raw: object) -> object:
    return "auto" if _text(raw).lower() == "auto" else TypeAdapter(Gib).validate_python(raw)


def _directory(raw: object) -> str:
    path = os.path.expanduser(re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", _text(raw)))
    if not path or "://" in path or path.startswith("~") or isinstance(raw, bool):
        raise ValueError("not a path")
    os.fsencode(path)  # raises if this locale cannot name the path
    return os.path.abspath(path)  # the store's process has another working directory


def _directories(raw: object) -> str | None:
    parts = raw if isinstance(raw, list) else _text(raw).split(",")
    return ",".join(_directory(part) for part in parts if part) or None


def _json(raw: object) -> object:
    """Returns plain JSON values. The limits stop a YAML alias that contains itself."""
    value = json.loads(raw) if isinstance(raw, str) else raw
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        nested = [item.values() if isinstance(item, Mapping) else item for item in level]
        level = [x for item in nested if isinstance(item, ValuesView | list | tuple) for x in item]
        if (count := count + len(level)) > MAX_ITEMS:
            break
    if level:
        raise ValueError("too deep or too large")
    return json.loads(json.dumps(value, default=str))


def _specs(raw: object) -> list[object]:
    if isinstance(raw, str) and raw.strip().lower() in ("none", "null"):
        return []
    found = _json(raw)
    specs = [_json(spec) for spec in (found if isinstance(found, list) else [found])]
    if not all(isinstance(spec, dict) and isinstance(spec.get("type"), str) for spec in specs):
        raise ValueError("a spec has no type")
    return specs


def _with_disk_paths(specs: tuple[Mapping[str, Any], ...]) -> tuple[Mapping[str, Any], ...]:
    """Reads each disk's path as `local_disk` is read."""
    return tuple(
        {**spec, "path": _directory(spec["path"])}
        if spec["type"] == "disk" and "path" in spec
        else spec
        for spec in specs
    )


_AS_TEXT = BeforeValidator(_text)
_AS_WORD = BeforeValidator(lambda raw: _text(raw).lower())
_TOKENS = f"a whole number of tokens from {{}} to {1 << 20}"
_SIZE = f"a size in GiB from 0 to {1 << 20}, such as 5, 0.5, 5GB or 512MB"
_TIME = "seconds from 0.001 to 3600, such as 2, 0.5 or 500ms"
_NAME = "up to 64 letters, digits and _.-, not starting with . or -"
_DIRECTORY = Field(description="a directory, as a path or file://path, in UTF-8")
_NESTED = f"in YAML or JSON, at most {MAX_DEPTH} levels deep"

Flag = Annotated[bool, Field(description="true or false"), _AS_TEXT]
Text = Annotated[str, Field(description="one line of UTF-8 text"), _AS_TEXT]
# A built-in name, in any case, or a module path.
ClassName = Annotated[Text, AfterValidator(lambda text: text if "." in text else text.lower())]
Name = Annotated[str, Field(pattern=r"^(?-u)\w[\w.-]{0,63}$", description=_NAME), _AS_TEXT]
Tokens = Annotated[int, Field(ge=0, le=1 << 20, description=_TOKENS.format(0)), _number()]
ChunkTokens = Annotated[int, Field(ge=1, le=1 << 20, description=_TOKENS.format(1)), _number()]
Cores = Annotated[int, Field(ge=1, le=1024, description="a whole number from 1 to 1024"), _number()]
Gib = Annotated[float, Field(ge=0, le=1 << 20, description=_SIZE), _number(**_GIB_UNITS)]
PoolGib = Annotated[
    float | Literal["auto"], Field(description=f"auto, or {_SIZE}"), PlainValidator(_pool_gib)
]
Seconds = Annotated[
    float, Field(ge=0.001, le=3600, description=_TIME), _number(s=1, sec=1, ms=0.001)
]
Age = Annotated[
    float,
    Field(ge=1, le=3650 * 86400, description="a time from 1s to 3650d, such as 90s, 12h or 7d"),
    _number(**_AGE_UNITS),
]
Share = Annotated[
    float,
    Field(gt=0, le=1, description="a share above 0 and up to 100%, such as 50% or 0.5"),
    BeforeValidator(_share),
]
ShareOrZero = Annotated[
    float,
    Field(ge=0, le=1, description="a share from 0 to 100%, such as 50% or 0.5"),
    BeforeValidator(_share),
]
RouteName = Annotated[
    str,
    Field(pattern="^(auto|direct|staged|bounce)$", description="auto, direct, staged or bounce"),
    _AS_WORD,
]
CopierName = Annotated[
    str, Field(pattern="^(auto|kernel|torch)$", description="auto, kernel or torch"), _AS_WORD
]
Directory = Annotated[str, _DIRECTORY, BeforeValidator(_directory)]
Directories = Annotated[str, _DIRECTORY, BeforeValidator(_directories)]
Url = Annotated[
    str, Field(description=remote_url.FORM), BeforeValidator(remote_url.normalise), _AS_TEXT
]
Options = Annotated[
    Mapping[str, Any], Field(description=f"a mapping, {_NESTED}"), BeforeValidator(_json)
]
Specs = Annotated[
    tuple[Mapping[str, Any], ...],
    Field(description=f'a list of specs, each a mapping with a "type", {_NESTED}'),
    BeforeValidator(_specs),
]
TierSpecs = Annotated[Specs, AfterValidator(_with_disk_paths)]
