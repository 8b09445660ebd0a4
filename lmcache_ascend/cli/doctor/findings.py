"""What a check reports."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

from lmcache_ascend.config import Settings, redact

_SECRET_KEY = re.compile(r"pass|secret|token|credential|key(_id)?$|connection_string", re.I)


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
    """Other libraries' errors may quote what they were given."""
    detail = re.sub(r"\b[\w+-]+://[^\s'\"]+", lambda url: redact(url[0]), finding.detail)
    secrets = [*_secrets([settings.extra_config, *settings.l2_adapters])]
    if password := re.match(r"\w+://[^:/]*:(.+)@", settings.remote_url or ""):
        secrets += [password[1], unquote(password[1])]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:  # blanking a letter or two everywhere would only spell them out
            detail = detail.replace(secret, "***")
    return finding._replace(detail=detail)


def _secrets(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, str(name))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, key)
    elif value and _SECRET_KEY.search(key):
        yield str(value)
