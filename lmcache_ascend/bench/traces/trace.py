"""A trace of requests, and the reader of Mooncake's format: one JSON object a line."""

import io
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

TRACE_BLOCK_TOKENS = 512  # what one of a line's `hash_ids` stands for


class TraceError(ValueError):
    """A trace cannot be read. The message gives the place and the cause."""


class Line(msgspec.Struct):
    """A request as a file gives it. Other fields, such as `timestamp`, are ignored."""

    input_length: Annotated[int, msgspec.Meta(ge=1)]
    hash_ids: list[int | str]
    output_length: Annotated[int, msgspec.Meta(ge=0)] = 1

    def __post_init__(self) -> None:
        whole, rest = divmod(self.input_length, TRACE_BLOCK_TOKENS)
        if len(self.hash_ids) not in (whole, whole + bool(rest)):
            raise ValueError(
                f"input_length {self.input_length} needs {whole + bool(rest)} hash_ids, one for "
                f"each {TRACE_BLOCK_TOKENS} tokens, but there are {len(self.hash_ids)}"
            )


class TraceRequest(NamedTuple):
    blocks: tuple[int, ...]  # its whole blocks, each a number from 1 that names the whole prefix
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Trace:
    requests: tuple[TraceRequest, ...]

    @classmethod
    def of(cls, lines: Iterable[Line]) -> "Trace":
        """Two blocks are the same only if all before them are too, whatever their hash ids."""
        numbers: dict[tuple[int, int | str], int] = {}  # by the block before, and the hash id
        requests = []
        for line in lines:
            blocks = [0]
            for hash_id in line.hash_ids[: line.input_length // TRACE_BLOCK_TOKENS]:
                blocks.append(numbers.setdefault((blocks[-1], hash_id), len(numbers) + 1))
            requests.append(TraceRequest(tuple(blocks[1:]), line.input_length, line.output_length))
        return cls(tuple(requests))

    @cached_property
    def prompt_tokens(self) -> int:
        return sum(request.prompt_tokens for request in self.requests)

    @cached_property
    def unique_blocks(self) -> int:
        return len({block for request in self.requests for block in request.blocks})

    @cached_property
    def repeated_tokens(self) -> int:
        """The prompt tokens that a cache with no limit would hit."""
        blocks = sum(len(request.blocks) for request in self.requests)
        return (blocks - self.unique_blocks) * TRACE_BLOCK_TOKENS

    def first(self, count: int | None) -> "Trace":
        return Trace(self.requests[:count])

    def cut_to(self, max_blocks: int) -> "Trace":
        """The same prompts, of which only this many blocks can be cached."""
        return Trace(tuple(r._replace(blocks=r.blocks[:max_blocks]) for r in self.requests))


def read_trace(path: Path | str) -> Trace:
    """Raises TraceError at the first line that is not a request. Blank lines are skipped."""
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data), errors="replace")
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}") from error
    lines = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                lines.append(msgspec.json.decode(line, type=Line, strict=False))  # takes 5.0 for 5
        except msgspec.ValidationError as error:
            raise TraceError(f"{path}, line {number}: {error}") from error
        except msgspec.DecodeError as error:
            problem = f"{error}. Each line must be one JSON object, and this one starts"
            raise TraceError(f"{path}, line {number}: {problem} {line.strip()[:40]!r}") from error
    if not lines:
        raise TraceError(f"{path}: there is no request in it")
    return Trace.of(lines)
