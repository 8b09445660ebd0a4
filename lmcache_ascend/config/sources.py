"""Reads the YAML file, the environment and the launch line into entries, with no value parsed."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from lmcache_ascend.config.settings import SettingsError
from lmcache_ascend.config.values import MAX_DEPTH

FILE_VARIABLE = "LMCACHE_CONFIG_FILE"
LAUNCH_LINE = "kv_connector_extra_config"
ENVIRONMENT = "the environment"
MAX_FILE_BYTES = 64 << 10
MAX_ALIASES = 16  # each can double the work of reading a file


class Entry(NamedTuple):
    key: str  # as it was written
    value: object
    source: str

    @property
    def name(self) -> str:
        """The key in lower case, without any prefix of LMCache's or ours."""
        key = re.sub(r"[-\s]", "_", self.key.strip().lower())
        return re.sub(r"^(lmcache[._])?(ascend[._])?", "", key)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keeps credentials as written: YAML would read the password 012345 as 5349."""
        for key, value in node.value:
            is_credential = re.search("password|secret|username|key_id", str(key.value))
            if is_credential and value.tag.endswith((":int", ":float", ":bool", ":timestamp")):
                value.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def read(extra_config: Mapping[str, object], environ: Mapping[str, str]) -> Iterator[Entry]:
    """Yields the weakest source's entries first. Raises SettingsError for a bad file."""
    if path := path_in(environ, FILE_VARIABLE):
        yield from _from_file(path)
    for key in sorted(environ):
        if key.startswith("LMCACHE_"):
            yield Entry(key, _unquoted(environ[key]), ENVIRONMENT)
    for key, value in extra_config.items():
        if key == "lmcache" and isinstance(value, Mapping):  # vLLM's dotted options nest them
            yield from (Entry(f"lmcache.{k}", v, LAUNCH_LINE) for k, v in value.items())
        else:
            yield Entry(str(key), value, LAUNCH_LINE)


def path_in(environ: Mapping[str, str], variable: str) -> str | None:
    name = _unquoted(environ.get(variable, "")).removeprefix("file://")
    return None if name in ("", os.devnull) else os.path.expanduser(name)


def read_json(variable: str, path: str) -> dict[str, Any]:
    """The object in the file that this variable names. Raises SettingsError."""
    try:
        if isinstance(found := json.loads(_read(path)), dict):
            return found
        problem = 'it does not hold an object, as {"key": value}'
    except OSError as error:
        problem = f"it cannot be read: {error.strerror}"
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno} is not valid JSON: {error.msg}"
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
    raise SettingsError(f"{variable} is {path!r}, but {problem}.")


def _from_file(path: str) -> list[Entry]:
    try:
        text = _read(path)
        try:
            return _entries(text, path)
        except yaml.scanner.ScannerError:  # YAML allows no tab where an editor puts one
            return _entries(text.expandtabs(2), path)
    except OSError as error:
        problem = f"it cannot be read: {error.strerror}"
    except yaml.MarkedYAMLError as error:
        # The parser's message quotes the file, which may hold a password.
        reason = re.sub(r"(['\"])[^<].+\1", "...", error.problem or "")
        is_unfinished = isinstance(error, yaml.scanner.ScannerError) and error.context_mark
        mark = error.context_mark if is_unfinished else error.problem_mark
        problem = f"line {mark.line + 1 if mark else 1} is not valid YAML: {reason}"
    except yaml.reader.ReaderError as error:
        problem = f"position {error.position} is not text. Save the file as UTF-8"
    except ValueError as error:
        problem = str(error)
    raise SettingsError(f"{FILE_VARIABLE} is {path!r}, but {problem}.")


def _unquoted(text: str) -> str:
    """`docker run --env-file` keeps the quotes around a value."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _read(path: str) -> str:
    # A pipe would block, and could not be read by every process of an engine.
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("it is not a regular file")
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 10} KiB")
    # Comments may be in any encoding, such as GBK. A value with undecodable bytes is refused later.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\u00a0", " ")  # text copied from a web page has no-break spaces


def _entries(text: str, path: str) -> list[Entry]:
    _check_limits(text)
    loader = _Loader(text)
    entries = []
    while loader.check_node():
        root = loader.get_node()
        if root is None or root.tag.endswith(":null"):
            continue
        if not isinstance(root, yaml.MappingNode):
            line = root.start_mark.line + 1
            raise ValueError(f"line {line} is not `key: value`, with a space after an ASCII colon")
        loader.flatten_mapping(root)
        for key, node in root.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"the key on line {line} is not a name")
            entries.append(Entry(key.value, _value(loader, node, line), f"{path}, line {line}"))
    return entries


def _value(loader: yaml.SafeLoader, node: yaml.Node, line: int) -> object:
    if isinstance(node, yaml.ScalarNode):
        # As written: YAML would read 010 as eight, and the name 1.10 as 1.1.
        return None if node.tag.endswith(":null") else node.value
    try:
        return loader.construct_document(node)
    except (ValueError, LookupError, AttributeError):  # such as a date that does not exist
        raise ValueError(f"a value under line {line} needs quotes") from None


def _check_limits(text: str) -> None:
    depth = aliases = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        if aliases > MAX_ALIASES:
            raise ValueError(f"it has more than the limit of {MAX_ALIASES} aliases")
