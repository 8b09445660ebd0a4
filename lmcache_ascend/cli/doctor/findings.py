"""What a check reports."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple
from urllib.parse import unquote

from lmcache_ascend.config import Settings, hide_secrets


class Finding(NamedTuple):
    name: str
    level: Literal["info", "warning", "problem"]  # with a problem, caching would not work
    detail: str
    cure: str | None = None


def info(name: str, detail: object) -> Finding:
    return Finding(name, "info", str(detail))


def warning(name: str, detail: str, cure: str) -> Finding:
    return Finding(name, "warning", detail, cure)


def problem(name: str, detail: str, cure: str) -> Finding:
    return Finding(name, "problem", detail, cure)


def describe(error: BaseException) -> str:
    """With its first cause, since torch and vLLM wrap the error that says what is missing."""
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
    return "\n".join(f"{type(e).__name__}: {e}" for e in dict.fromkeys([error, cause]))


def guarded(findings: Iterator[Finding]) -> Iterator[Finding]:
    """A check that breaks must not take the rest of the report with it."""
    try:
        yield from findings
    except Exception as error:
        yield problem("check", describe(error), "Report this, with the whole of this output.")


def scrub(finding: Finding, settings: Settings) -> Finding:
    options = [settings.extra_config, *settings.l2_adapters]
    if password := re.match(r"\w+://[^:/]*:(.+)@", settings.remote_url or ""):
        options.append({"password": [password[1], unquote(password[1])]})
    return finding._replace(detail=hide_secrets(finding.detail, *options))
